"""Cases for Marlin. The weights go through vLLM's own repacking kernel, as a model's do."""

from .harness import Harness, Tensor, torch
from .tensors import UINT4B8, int4_weight, int32, marlin_scales, normal, positive, unwritten

_M, _N, _K = 16, 256, 512
_SETTINGS = {
    "b_type_id": UINT4B8,
    "size_m": _M,
    "size_n": _N,
    "size_k": _K,
    "use_atomic_add": False,
    "use_fp32_reduce": True,
    "is_zp_float": False,
}


def _weight(gpu: Harness, fp8_input: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    packed, scales, weight = int4_weight(_K, _N)
    tiles = gpu.call(
        "_C::gptq_marlin_repack",
        {"perm": int32([]), "is_a_8bit": fp8_input},
        b_q_weight=packed,
        size_k=_K,
        size_n=_N,
        num_bits=4,
    )
    return tiles, marlin_scales(scales, fp8_input), weight


def _locks(gpu: Harness) -> Tensor:
    return torch.zeros(4 * gpu.multiprocessors, dtype=torch.int32)


def _multiply(gpu: Harness, **operands: Tensor) -> Tensor:
    out = unwritten(_M, _N)
    gpu.call("_C::marlin_gemm", {"is_k_full": True}, **operands, c_or_none=out, workspace=_locks(gpu), **_SETTINGS)
    return out


def marlin(gpu: Harness) -> None:
    x, (tiles, scales, weight) = normal(_M, _K), _weight(gpu)
    gpu.expect("marlin_gemm", _multiply(gpu, a=x, b_q_weight=tiles, b_scales=scales), x.float() @ weight)


def marlin_fp8(gpu: Harness) -> None:
    x, x_scales = normal(_M, _K).to(torch.float8_e4m3fn), positive(_M, 1)
    tiles, scales, weight = _weight(gpu, fp8_input=True)
    tiles = gpu.call("_C::marlin_int4_fp8_preprocess", qweight=tiles, inplace=False)
    # The codes are read as FP8 subnormals, which are 512 times smaller.
    out = _multiply(gpu, a=x, a_scales=x_scales, b_q_weight=tiles, b_scales=scales * 512)
    gpu.expect("marlin_gemm", out, x.float() * x_scales @ weight)


def marlin_moe(gpu: Harness) -> None:
    # A token goes to an expert at most once, so one block of _M routes is enough for each.
    experts, top_k = 4, 2
    x, chosen = normal(_M, _K), torch.rand(_M, experts).topk(top_k).indices.flatten()
    tiles, scales, weights = map(torch.stack, zip(*(_weight(gpu) for _ in range(experts)), strict=True))
    blocks = torch.full((experts, _M), len(chosen), dtype=torch.int32)
    for expert, block in enumerate(blocks):
        routes = (chosen == expert).nonzero().flatten()
        block[: len(routes)] = routes
    shares, out = positive(_M, top_k), unwritten(_M * top_k, _N)
    gpu.call(
        "_moe_C::moe_wna16_marlin_gemm",
        {"is_full_k": True, "thread_k": -1, "thread_n": -1, "blocks_per_sm": -1},
        a=x,
        c_or_none=out,
        b_q_weight=tiles,
        b_scales=scales,
        workspace=_locks(gpu),
        sorted_token_ids=blocks.flatten(),
        expert_ids=torch.arange(experts, dtype=torch.int32),
        num_tokens_past_padded=int32([blocks.numel()]),
        topk_weights=shares,
        moe_block_size=_M,
        top_k=top_k,
        mul_topk_weights=True,
        **_SETTINGS,
    )
    expected = torch.einsum("rk,rkn->rn", x.float().repeat_interleave(top_k, 0), weights[chosen])
    gpu.expect("moe_wna16_marlin_gemm", out, expected * shares.view(-1, 1))
