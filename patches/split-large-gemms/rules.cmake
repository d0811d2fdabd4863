function(kiln_split_large_gemms)
  kiln_split(split-large-gemms scaled_mm_sm100_fp8 3 "" "")
  kiln_split(split-large-gemms "scaled_mm_(sm120|blockwise_sm1[02]0)_fp8" 2 "" "")
endfunction()
# Deferred twice, to come after the other modules' changes to flags.
cmake_language(DEFER CALL cmake_language DEFER CALL kiln_split_large_gemms)
