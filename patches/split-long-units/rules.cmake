function(kiln_split_launcher name count scope launcher)
  set(settings "#define KILN_SCOPE ${scope}\n#define KILN_LAUNCHER ${launcher}\n")
  # Only the definition has a bracket right after the name. The calls give template arguments first.
  set(renaming "#define ${launcher}(...) kiln_whole(__VA_ARGS__)\n")
  kiln_split(
    split-long-units
    ${name}
    ${count}
    "${settings}#include <kiln_before.h>\n${renaming}"
    "#include <kiln_after.h>\n"
  )
endfunction()

function(kiln_split_long_units)
  kiln_split_launcher(fused_minimax_m3_qknorm_rope_kv_insert_kernel 4 vllm::minimax_m3_fused_ops launchFusedMiniMaxM3)
  kiln_split_launcher(fp32_router_gemm 3 vllm launchFp32RouterGemm)
endfunction()
# Deferred twice, to come after the other modules' changes to flags.
cmake_language(DEFER CALL cmake_language DEFER CALL kiln_split_long_units)
