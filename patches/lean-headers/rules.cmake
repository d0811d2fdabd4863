# Each of these headers only specialises a template for its own kind of GEMM, so one that is missed is an error.
function(kiln_lean_cutlass folder)
  set(cutlass "$ENV{VLLM_CUTLASS_SRC_DIR}/include")
  set(gemm "${cutlass}/cutlass/gemm")
  file(GLOB kernels RELATIVE "${cutlass}" "${gemm}/kernel/sm*_gemm*.hpp")
  file(GLOB loops RELATIVE "${cutlass}" "${gemm}/collective/sm*.hpp")
  file(GLOB builders RELATIVE "${cutlass}" "${gemm}/collective/builders/sm*_builder.inl")
  # A source may name the GEMMs of both kinds of Blackwell, and 12.x builds on Hopper's kernels.
  set(used "100|120|90_gemm|${KILN_MAJOR}${KILN_MINOR}")
  foreach(header IN LISTS kernels loops builders)
    if(
      header MATCHES "sparse|complex|emulated|mixed|cpasync|rcggemm|input_transform|9xBF16|simt"
      OR NOT header MATCHES "/sm(${used})_|/builders/sm90_"
    )
      # The other headers count on these having been included.
      file(STRINGS "${cutlass}/${header}" includes REGEX "^#include .cutlass/detail/[a-z0-9_]+[.]hpp.$")
      list(JOIN includes "\n" text)
      file(CONFIGURE OUTPUT "${folder}/${header}" CONTENT "${text}\n")
    endif()
  endforeach()
  file(COPY "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/lean-headers/cutlass" DESTINATION "${folder}")
endfunction()

function(kiln_lean_headers)
  set(folder "${CMAKE_BINARY_DIR}/lean-headers")
  file(COPY "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/lean-headers/thrust" DESTINATION "${folder}")
  # Older GPUs, also beside a newer one, need CUTLASS 2.x.
  if(KILN_ARCH MATCHES "^1[0-2][0-9][af]?$")
    kiln_lean_cutlass("${folder}")
  endif()
  file(GLOB_RECURSE sources csrc/*.cu)
  set_property(SOURCE ${sources} APPEND PROPERTY INCLUDE_DIRECTORIES "${folder}")
  kiln_changed(lean-headers)
endfunction()
cmake_language(DEFER CALL kiln_lean_headers)
