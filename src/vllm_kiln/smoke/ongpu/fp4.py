"""Cases for NVFP4 and MXFP4. The GEMMs' operands are packed here, so they do not depend on the quantisers."""

from contextlib import suppress

from .harness import Expected, Harness, NotRunError, Tensor, torch
from .tensors import decode_fp4, draw_fp4_matrix, draw_positive, sum_offsets, swizzle, to_int32, unswizzle

# Whole tiles of scales, so that none is padding.
_M = 128
_N = 256
_K = 512
_EXPERTS = 2


def _encode_scales(scales: Tensor, block: int = 16) -> Tensor:
    """Write NVFP4's, for blocks of 16, as FP8, and MXFP4's as exponents."""
    return swizzle(scales).to(torch.float8_e4m3fn) if block == 16 else (swizzle(scales).log2() + 127).to(torch.uint8)


def check_fp4_quant(gpu: Harness) -> None:
    *_, inputs = draw_fp4_matrix(_M, _K)
    packed = torch.zeros(_M, _K // 2, dtype=torch.uint8)
    scales = torch.zeros(_M, _K // 64, dtype=torch.int32)
    outputs = {"output": packed, "output_scale": scales, "is_sf_swizzled_layout": True}
    returned = gpu.call("_C::scaled_fp4_quant", outputs, input=inputs.bfloat16(), input_scale=torch.tensor(2.0))
    packed, scales = returned or (packed, scales)
    gpu.expect("scaled_fp4_quant", decode_fp4(packed, unswizzle(scales.view(torch.float8_e4m3fn).float())) / 2, inputs)


def check_mxfp4_quant(gpu: Harness) -> None:
    *_, inputs = draw_fp4_matrix(_EXPERTS * _M, _K, block=32)
    packed = torch.zeros(len(inputs), _K // 2, dtype=torch.uint8)
    scales = torch.zeros(len(inputs), _K // 128, dtype=torch.int32)
    gpu.call(
        "_C::mxfp4_experts_quant",
        output=packed,
        output_scale=scales,
        input=inputs.bfloat16(),
        input_offset_by_experts=sum_offsets([_M] * _EXPERTS),
        output_scale_offset_by_experts=sum_offsets([_M] * _EXPERTS),
        n_experts=_EXPERTS,
    )
    exponents = unswizzle(scales.view(torch.uint8)).float() - 127
    gpu.expect("mxfp4_experts_quant", decode_fp4(packed, exponents.exp2()), inputs)


def check_nvfp4(gpu: Harness) -> None:
    input_codes, input_scales, inputs = draw_fp4_matrix(_M, _K)
    weight_codes, weight_scales, weight = draw_fp4_matrix(_N, _K)
    gpu.call(
        "_C::cutlass_scaled_fp4_mm",
        out=Expected(inputs @ weight.T / 4),
        a=input_codes,
        b=weight_codes,
        block_scale_a=_encode_scales(input_scales),
        block_scale_b=_encode_scales(weight_scales),
        alpha=torch.tensor(0.25),
    )


def _make_grouped_gemm(block: int) -> tuple[dict[str, Tensor], Tensor]:
    """Make the operands that NVFP4 and MXFP4 share, and each expert's product."""
    input_codes, input_scales, inputs = draw_fp4_matrix(_EXPERTS * _M, _K, block)
    weight_codes, weight_scales, weights = draw_fp4_matrix(_EXPERTS * _N, _K, block)
    operands = {
        "a": input_codes,
        "b": weight_codes.view(_EXPERTS, _N, -1),
        "a_blockscale": _encode_scales(input_scales, block),
        "b_blockscales": _encode_scales(weight_scales, block).view(_EXPERTS, _N, -1),
        "problem_sizes": to_int32([[_M, _N, _K]] * _EXPERTS),
        **dict.fromkeys(("expert_offsets", "sf_offsets"), sum_offsets([_M] * _EXPERTS)[:-1]),
    }
    return operands, inputs.view(_EXPERTS, _M, _K) @ weights.view(_EXPERTS, _N, _K).mT


def check_nvfp4_moe(gpu: Harness) -> None:
    operands, products = _make_grouped_gemm(block=16)
    alphas = draw_positive(_EXPERTS)
    expected = Expected((products * alphas.view(-1, 1, 1)).flatten(0, 1))
    gpu.call("_C::cutlass_fp4_group_mm", out=expected, alphas=alphas, **operands)


def check_fp4_moe_sm100(gpu: Harness) -> None:
    """Older releases have no MXFP4 half. Where there is one, it is the only half that vLLM calls on Thor."""
    operands, products = _make_grouped_gemm(block=32)
    with suppress(NotRunError):
        gpu.call("_C::cutlass_mxfp4_group_mm", out=Expected(products.flatten(0, 1)), **operands)
    if gpu.device.major != 11 or not gpu.checks:
        check_nvfp4_moe(gpu)
