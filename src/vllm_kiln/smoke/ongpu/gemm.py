"""Cases for the CUTLASS GEMMs on 8-bit and mixed inputs, and for AllSpark."""

from . import tensors
from .harness import Expected, Harness, Tensor, torch
from .tensors import GROUP, UINT4B8, draw_normal, draw_positive, sum_offsets, to_int32

_M = 48
_N = 256
_K = 512


def _draw_fp8(*shape: int) -> Tensor:
    return torch.randn(shape).to(torch.float8_e4m3fn)


def _check_scaled_mm(gpu: Harness, what: str, inputs: Tensor, weight: Tensor) -> None:
    a_scales = draw_positive(_M, 1)
    b_scales = draw_positive(1, _N)
    expected = Expected(inputs.float() @ weight.float() * a_scales * b_scales, label=f"cutlass_scaled_mm, {what}")
    gpu.call("_C::cutlass_scaled_mm", out=expected, a=inputs, b=weight, a_scales=a_scales, b_scales=b_scales)


def check_cutlass_fp8(gpu: Harness) -> None:
    _check_scaled_mm(gpu, "FP8", _draw_fp8(_M, _K), _draw_fp8(_N, _K).T)


def check_cutlass_int8(gpu: Harness) -> None:
    inputs, weight = (torch.randint(-127, 128, (rows, _K), dtype=torch.int8) for rows in (_M, _N))
    _check_scaled_mm(gpu, "INT8", inputs, weight.T)


def check_cutlass_fp8_and_int8(gpu: Harness) -> None:
    check_cutlass_fp8(gpu)
    check_cutlass_int8(gpu)


def check_cutlass_moe(gpu: Harness) -> None:
    # Over 64 rows in all; with fewer the op wants the sizes' M and N swapped.
    rows = [48, 64, 32]
    inputs = _draw_fp8(sum(rows), _K)
    weights = _draw_fp8(len(rows), _N, _K).mT
    a_scales = draw_positive(sum(rows), 1)
    b_scales = draw_positive(len(rows), _N)
    groups = zip((inputs.float() * a_scales).split(rows), weights.float() * b_scales[:, None], strict=True)
    gpu.call(
        "_C::cutlass_moe_mm",
        out_tensors=Expected(torch.cat([tokens @ weight for tokens, weight in groups])),
        a_tensors=inputs,
        b_tensors=weights,
        a_scales=a_scales,
        b_scales=b_scales,
        expert_offsets=sum_offsets(rows)[:-1].long(),
        problem_sizes=to_int32([[count, _N, _K] for count in rows]),
        a_strides=torch.full((len(rows),), _K),
        b_strides=torch.full((len(rows),), _K),
        c_strides=torch.full((len(rows),), _N),
        per_act_token=True,
        per_out_ch=True,
    )


def check_machete(gpu: Harness) -> None:
    inputs = draw_normal(_M, _K)
    packed, scales, weight = tensors.draw_int4_weight(_K, _N)
    types = {"a_type": inputs.dtype, "b_type": UINT4B8, "group_scales_type": scales.dtype}
    tiles = gpu.call("_C::machete_prepack_B", B=tensors.to_column_major(packed), **types)
    out = gpu.call("_C::machete_mm", A=inputs, B=tiles, b_type=UINT4B8, group_scales=scales, group_size=GROUP)
    gpu.expect("machete_mm", out, inputs.float() @ weight)


def check_w4a8(gpu: Harness) -> None:
    # The kernel rounds each scaled weight to FP8, which powers of two survive.
    inputs = _draw_fp8(_M, _K)
    codes = torch.randint(-8, 8, (_K, _N))
    scales = tensors.draw_powers_of_two(_K // GROUP, _N)
    token_scales, channel_scales = map(draw_positive, (_M, _N))
    out = gpu.call(
        "_C::cutlass_w4a8_mm",
        A=inputs,
        B=gpu.call("_C::cutlass_encode_and_reorder_int4b", B=tensors.to_column_major(tensors.pack_rows(codes & 15))),
        group_scales=gpu.call("_C::cutlass_pack_scale_fp8", scales=scales.to(inputs.dtype)),
        group_size=GROUP,
        channel_scales=channel_scales,
        token_scales=token_scales,
    )
    weight = codes * scales.repeat_interleave(GROUP, 0) * channel_scales
    gpu.expect("cutlass_w4a8_mm", out, inputs.float() * token_scales[:, None] @ weight)


def check_allspark(gpu: Harness) -> None:
    inputs = draw_normal(_M, _K)
    codes = torch.randint(256, (_K, _N), dtype=torch.uint8)
    scales = draw_positive(1, _N).bfloat16() / 64
    tiles = torch.zeros(_N, _K, dtype=torch.uint8)
    tile_scales = torch.zeros_like(scales)
    gpu.call(
        "_C::rearrange_kn_weight_as_n32k16_order",
        b_qweight=codes,
        b_scales=scales,
        has_zp=False,
        b_qweight_reorder=tiles,
        b_scales_reorder=tile_scales,
        K=_K,
        N=_N,
        N_32align=_N,
    )
    out = gpu.call(
        "_C::allspark_w8a16_gemm",
        a=inputs,
        b_qweight=tiles,
        b_scales=tile_scales,
        n=_N,
        group_size=-1,
        sm_count=gpu.device.multi_processor_count,
        sm_version=10 * gpu.device.major + gpu.device.minor,
        CUBLAS_M_THRESHOLD=1024,
        has_zp=False,
        n32k16_reorder=True,
    )
    gpu.expect("allspark_w8a16_gemm", out, inputs.float() @ (codes.float() - 128) * scales.float())
