function(kiln_lean_cub)
  set(folder "${CMAKE_BINARY_DIR}/lean-cub")
  file(GLOB_RECURSE files csrc/*.cu csrc/*.cuh csrc/*.h csrc/*.hpp)
  set(sources)
  foreach(file IN LISTS files)
    kiln_find_words("${file}" "(cub|thrust)::[A-Za-z_]*" uses)
    string(
      REGEX REPLACE "cub::(Block(Reduce|Scan|RadixSort)|BLOCK_|Traits|Sum|Max|ArgMax|KeyValuePair)"
      ""
      uses
      "${uses}"
    )
    if(uses MATCHES "cub::|thrust::")
      # A source that needs more keeps the whole library. For a header, its users are not known.
      if(NOT file MATCHES "[.]cu$")
        return()
      endif()
    elseif(file MATCHES "[.]cu$")
      list(APPEND sources "${file}")
    endif()
  endforeach()
  set(
    headers
    block/block_radix_sort
    block/block_reduce
    block/block_scan
    util_device
    version
  )
  list(TRANSFORM headers REPLACE ".+" "#include <cub/\\0.cuh>\n")
  string(JOIN "" text "#pragma once\n" ${headers} "#include <cuda/functional>\n")
  file(CONFIGURE OUTPUT "${folder}/cub/cub.cuh" CONTENT "${text}")
  set_property(SOURCE ${sources} APPEND PROPERTY INCLUDE_DIRECTORIES "${folder}")
  kiln_changed(lean-cub)
endfunction()
cmake_language(DEFER CALL kiln_lean_cub)
