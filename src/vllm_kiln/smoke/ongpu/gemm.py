"""Cases for the CUTLASS GEMMs on 8-bit and mixed inputs, and for AllSpark."""

from .harness import Harness, Tensor, torch
from .tensors import (
    GROUP,
    UINT4B8,
    column_major,
    int4_weight,
    int32,
    normal,
    pack_rows,
    positive,
    powers_of_two,
    starts,
    unwritten,
)

_M, _N, _K = 48, 256, 512


def _fp8(*shape: int) -> Tensor:
    return torch.randn(shape).to(torch.float8_e4m3fn)


def _scaled_mm(gpu: Harness, what: str, a: Tensor, b: Tensor) -> None:
    a_scales, b_scales, out = positive(_M, 1), positive(1, _N), unwritten(_M, _N)
    gpu.call("_C::cutlass_scaled_mm", out=out, a=a, b=b, a_scales=a_scales, b_scales=b_scales)
    gpu.expect(f"cutlass_scaled_mm, {what}", out, a.float() @ b.float() * a_scales * b_scales)


def cutlass_fp8(gpu: Harness) -> None:
    _scaled_mm(gpu, "FP8", _fp8(_M, _K), _fp8(_N, _K).T)


def cutlass_int8(gpu: Harness) -> None:
    a, b = (torch.randint(-127, 128, (rows, _K), dtype=torch.int8) for rows in (_M, _N))
    _scaled_mm(gpu, "INT8", a, b.T)


def cutlass_fp8_and_int8(gpu: Harness) -> None:
    cutlass_fp8(gpu)
    cutlass_int8(gpu)


def cutlass_moe(gpu: Harness) -> None:
    # Over 64 rows in all; with fewer the op wants the sizes' M and N swapped.
    rows = [48, 64, 32]
    a, b, out = _fp8(sum(rows), _K), _fp8(len(rows), _N, _K).mT, unwritten(sum(rows), _N)
    a_scales, b_scales = positive(sum(rows), 1), positive(len(rows), _N)
    gpu.call(
        "_C::cutlass_moe_mm",
        out_tensors=out,
        a_tensors=a,
        b_tensors=b,
        a_scales=a_scales,
        b_scales=b_scales,
        expert_offsets=starts(rows)[:-1].long(),
        problem_sizes=int32([[m, _N, _K] for m in rows]),
        a_strides=torch.full((len(rows),), _K),
        b_strides=torch.full((len(rows),), _K),
        c_strides=torch.full((len(rows),), _N),
        per_act_token=True,
        per_out_ch=True,
    )
    groups = zip((a.float() * a_scales).split(rows), b.float() * b_scales[:, None], strict=True)
    gpu.expect("cutlass_moe_mm", out, torch.cat([x @ weight for x, weight in groups]))


def machete(gpu: Harness) -> None:
    x, (packed, scales, weight) = normal(_M, _K), int4_weight(_K, _N)
    tiles = gpu.call(
        "_C::machete_prepack_B", B=column_major(packed), a_type=x.dtype, b_type=UINT4B8, group_scales_type=scales.dtype
    )
    out = gpu.call("_C::machete_mm", A=x, B=tiles, b_type=UINT4B8, group_scales=scales, group_size=GROUP)
    gpu.expect("machete_mm", out, x.float() @ weight)


def w4a8(gpu: Harness) -> None:
    # The kernel rounds each scaled weight to FP8, which powers of two survive.
    x, codes, scales = _fp8(_M, _K), torch.randint(-8, 8, (_K, _N)), powers_of_two(_K // GROUP, _N)
    token_scales, channel_scales = positive(_M), positive(_N)
    out = gpu.call(
        "_C::cutlass_w4a8_mm",
        A=x,
        B=gpu.call("_C::cutlass_encode_and_reorder_int4b", B=column_major(pack_rows(codes & 15))),
        group_scales=gpu.call("_C::cutlass_pack_scale_fp8", scales=scales.to(x.dtype)),
        group_size=GROUP,
        channel_scales=channel_scales,
        token_scales=token_scales,
    )
    weight = codes * scales.repeat_interleave(GROUP, 0) * channel_scales
    gpu.expect("cutlass_w4a8_mm", out, x.float() * token_scales[:, None] @ weight)


def allspark(gpu: Harness) -> None:
    x, codes, scales = normal(_M, _K), torch.randint(256, (_K, _N), dtype=torch.uint8), positive(1, _N).bfloat16() / 64
    tiles, tile_scales = torch.zeros(_N, _K, dtype=torch.uint8), torch.zeros_like(scales)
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
        a=x,
        b_qweight=tiles,
        b_scales=tile_scales,
        n=_N,
        group_size=-1,
        sm_count=gpu.multiprocessors,
        sm_version=10 * gpu.major + gpu.minor,
        CUBLAS_M_THRESHOLD=1024,
        has_zp=False,
        n32k16_reorder=True,
    )
    gpu.expect("allspark_w8a16_gemm", out, x.float() @ (codes.float() - 128) * scales.float())
