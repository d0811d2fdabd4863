"""Which case serves which family. Where families share an op, vLLM picks the kernel by the GPU."""

from collections.abc import Callable
from typing import Any

from . import attention, basic, delta_rule, fp4, gemm, loading, marlin
from .harness import Harness, KernelError, NotRunError, torch

CASES: dict[str, Callable[[Harness], None]] = {
    "load": loading.load,
    "core": basic.core,
    "moe": basic.moe,
    "hadacore": basic.hadacore,
    "sm90_fused": basic.sm90_fused,
    "cutlass_moe_data": basic.cutlass_moe_data,
    "fa2": attention.fa2,
    "fa3": attention.fa3,
    "flashmla": attention.flashmla,
    "cutlass_mla": attention.cutlass_mla,
    "gdn_decode": delta_rule.gdn_decode,
    "kda_decode": delta_rule.kda_decode,
    "flashkda": delta_rule.flashkda,
    "marlin": marlin.marlin,
    "marlin_fp8": marlin.marlin_fp8,
    "marlin_moe": marlin.marlin_moe,
    "cutlass_int8_sm80": gemm.cutlass_int8,
    "cutlass_sm89": gemm.cutlass_fp8_and_int8,
    "cutlass_sm90": gemm.cutlass_fp8_and_int8,
    "cutlass_fp8_sm100": gemm.cutlass_fp8,
    "cutlass_fp8_sm120": gemm.cutlass_fp8,
    "cutlass_moe_sm90": gemm.cutlass_moe,
    "cutlass_moe_sm100": gemm.cutlass_moe,
    "machete": gemm.machete,
    "w4a8": gemm.w4a8,
    "allspark": gemm.allspark,
    "fp4_quant": fp4.fp4_quant,
    "fp4_quant_sm100": fp4.mxfp4_quant,
    "nvfp4_sm100": fp4.nvfp4,
    "nvfp4_sm120": fp4.nvfp4,
    "fp4_moe_sm100": fp4.fp4_moe_sm100,
    "fp4_moe_sm120": fp4.nvfp4_moe,
}


def run_case(case: str, **setting: Any) -> dict[str, Any]:
    if case not in CASES:
        return {"not_run": "there is no case for it"}
    torch.manual_seed(0)
    gpu = Harness(**setting)
    try:
        CASES[case](gpu)
    except NotRunError as reason:
        return {"checks": gpu.checks, "not_run": str(reason)}
    except KernelError as error:
        return {"checks": gpu.checks, "failure": str(error)}
    return {"checks": gpu.checks}
