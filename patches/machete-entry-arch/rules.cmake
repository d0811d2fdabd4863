# Deferred ahead of the rules, which drop a flag that is given twice.
function(kiln_machete_entry_arch)
  file(GLOB_RECURSE entry csrc/machete_pytorch.cu)
  set_property(SOURCE ${entry} APPEND PROPERTY COMPILE_OPTIONS "-gencode=arch=compute_90a,code=sm_90a")
endfunction()
cmake_language(DEFER CALL kiln_machete_entry_arch)
