"""Cases for NVFP4 and MXFP4. The GEMMs' operands are packed here, so they do not depend on the quantisers."""

from contextlib import suppress

from .harness import Harness, NotRunError, Tensor, torch
from .tensors import fp4_matrix, fp4_values, int32, positive, starts, swizzle, unswizzle, unwritten

# Whole tiles of scales, so that none is padding.
_M, _N, _K = 128, 256, 512


def _tiled(scales: Tensor) -> Tensor:
    return swizzle(scales).to(torch.float8_e4m3fn)


def fp4_quant(gpu: Harness) -> None:
    *_, x = fp4_matrix(_M, _K)
    packed, scales = torch.zeros(_M, _K // 2, dtype=torch.uint8), torch.zeros(_M, _K // 64, dtype=torch.int32)
    returned = gpu.call(
        "_C::scaled_fp4_quant",
        {"output": packed, "output_scale": scales, "is_sf_swizzled_layout": True},
        input=x.bfloat16(),
        input_scale=torch.tensor(2.0),
    )
    packed, scales = returned or (packed, scales)
    gpu.expect("scaled_fp4_quant", fp4_values(packed, unswizzle(scales.view(torch.float8_e4m3fn).float())) / 2, x)


def mxfp4_quant(gpu: Harness) -> None:
    *_, x = fp4_matrix(2 * _M, _K, block=32)
    packed, scales = torch.zeros(2 * _M, _K // 2, dtype=torch.uint8), torch.zeros(2 * _M, _K // 128, dtype=torch.int32)
    gpu.call(
        "_C::mxfp4_experts_quant",
        output=packed,
        output_scale=scales,
        input=x.bfloat16(),
        input_offset_by_experts=starts([_M, _M]),
        output_scale_offset_by_experts=starts([_M, _M]),
        n_experts=2,
    )
    exponents = unswizzle(scales.view(torch.uint8)).float() - 127
    gpu.expect("mxfp4_experts_quant", fp4_values(packed, exponents.exp2()), x)


def nvfp4(gpu: Harness) -> None:
    (a, a_scales, x), (b, b_scales, weight), out = fp4_matrix(_M, _K), fp4_matrix(_N, _K), unwritten(_M, _N)
    gpu.call(
        "_C::cutlass_scaled_fp4_mm",
        out=out,
        a=a,
        b=b,
        block_scale_a=_tiled(a_scales),
        block_scale_b=_tiled(b_scales),
        alpha=torch.tensor(0.25),
    )
    gpu.expect("cutlass_scaled_fp4_mm", out, x @ weight.T / 4)


def nvfp4_moe(gpu: Harness) -> None:
    experts = 2
    (a, a_scales, x), (b, b_scales, weights) = fp4_matrix(experts * _M, _K), fp4_matrix(experts * _N, _K)
    alphas, offsets, out = positive(experts), starts([_M] * experts)[:-1], unwritten(experts * _M, _N)
    gpu.call(
        "_C::cutlass_fp4_group_mm",
        out=out,
        a=a,
        b=b.view(experts, _N, -1),
        a_blockscale=_tiled(a_scales),
        b_blockscales=_tiled(b_scales).view(experts, _N, -1),
        alphas=alphas,
        problem_sizes=int32([[_M, _N, _K]] * experts),
        expert_offsets=offsets,
        sf_offsets=offsets,
    )
    expected = x.view(experts, _M, _K) @ weights.view(experts, _N, _K).mT * alphas.view(-1, 1, 1)
    gpu.expect("cutlass_fp4_group_mm", out, expected.flatten(0, 1))


def _mxfp4_moe(gpu: Harness) -> None:
    experts = 2
    (a, a_scales, x), (b, b_scales, weights) = (fp4_matrix(experts * rows, _K, block=32) for rows in (_M, _N))
    a_exponents, b_exponents = ((swizzle(scales).log2() + 127).to(torch.uint8) for scales in (a_scales, b_scales))
    offsets, out = starts([_M] * experts)[:-1], unwritten(experts * _M, _N)
    gpu.call(
        "_C::cutlass_mxfp4_group_mm",
        out=out,
        a=a,
        b=b.view(experts, _N, -1),
        a_blockscale=a_exponents,
        b_blockscales=b_exponents.view(experts, _N, -1),
        problem_sizes=int32([[_M, _N, _K]] * experts),
        expert_offsets=offsets,
        sf_offsets=offsets,
    )
    expected = x.view(experts, _M, _K) @ weights.view(experts, _N, _K).mT
    gpu.expect("cutlass_mxfp4_group_mm", out, expected.flatten(0, 1))


def fp4_moe_sm100(gpu: Harness) -> None:
    """Older releases have no MXFP4 half. Where there is one, it is the only half that vLLM calls on Thor."""
    with suppress(NotRunError):
        _mxfp4_moe(gpu)
    if gpu.major != 11 or not gpu.checks:
        nvfp4_moe(gpu)
