"""Which case serves which family. Where families share an op, vLLM picks the kernel by the GPU."""

from collections.abc import Callable
from typing import Any

from . import attention, basic, delta_rule, fp4, gemm, loading, marlin
from .harness import Harness, KernelError, NotRunError, torch

CASES: dict[str, Callable[[Harness], None]] = {
    "load": loading.check_load,
    "core": basic.check_core,
    "moe": basic.check_moe,
    "hadacore": basic.check_hadacore,
    "sm90_fused": basic.check_sm90_fused,
    "cutlass_moe_data": basic.check_cutlass_moe_data,
    "fa2": attention.check_fa2,
    "fa3": attention.check_fa3,
    "flashmla": attention.check_flashmla,
    "cutlass_mla": attention.check_cutlass_mla,
    "gdn_decode": delta_rule.check_gdn_decode,
    "kda_decode": delta_rule.check_kda_decode,
    "flashkda": delta_rule.check_flashkda,
    "marlin": marlin.check_marlin,
    "marlin_fp8": marlin.check_marlin_fp8,
    "marlin_moe": marlin.check_marlin_moe,
    "cutlass_int8_sm80": gemm.check_cutlass_int8,
    "cutlass_sm89": gemm.check_cutlass_fp8_and_int8,
    "cutlass_sm90": gemm.check_cutlass_fp8_and_int8,
    "cutlass_fp8_sm100": gemm.check_cutlass_fp8,
    "cutlass_fp8_sm120": gemm.check_cutlass_fp8,
    "cutlass_moe_sm90": gemm.check_cutlass_moe,
    "cutlass_moe_sm100": gemm.check_cutlass_moe,
    "machete": gemm.check_machete,
    "w4a8": gemm.check_w4a8,
    "allspark": gemm.check_allspark,
    "fp4_quant": fp4.check_fp4_quant,
    "fp4_quant_sm100": fp4.check_mxfp4_quant,
    "nvfp4_sm100": fp4.check_nvfp4,
    "nvfp4_sm120": fp4.check_nvfp4,
    "fp4_moe_sm100": fp4.check_fp4_moe_sm100,
    "fp4_moe_sm120": fp4.check_nvfp4_moe,
}


def run_case(case: str, **setting: Any) -> dict[str, Any]:
    if case not in CASES:
        return {"not_run": "there is no case for it"}
    torch.manual_seed(0)
    gpu = Harness(torch.cuda.get_device_properties(0), **setting)
    try:
        CASES[case](gpu)
    except NotRunError as reason:
        return {"checks": gpu.checks, "not_run": str(reason)}
    except KernelError as error:
        return {"checks": gpu.checks, "failure": str(error)}
    return {"checks": gpu.checks}
