"""Cases for Marlin. The weights go through vLLM's own repacking kernel, as a model's do."""

from .harness import Expected, Harness, Tensor, torch
from .tensors import UINT4B8, draw_int4_weight, draw_normal, draw_positive, permute_marlin_scales, to_int32

_M = 16
_N = 256
_K = 512
_SETTINGS = {
    "b_type_id": UINT4B8,
    "size_m": _M,
    "size_n": _N,
    "size_k": _K,
    "use_atomic_add": False,
    "use_fp32_reduce": True,
    "is_zp_float": False,
}


def _draw_weight(gpu: Harness, fp8_input: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    packed, scales, weight = draw_int4_weight(_K, _N)
    if_taken = {"perm": to_int32([]), "is_a_8bit": fp8_input}
    tiles = gpu.call("_C::gptq_marlin_repack", if_taken, b_q_weight=packed, size_k=_K, size_n=_N, num_bits=4)
    return tiles, permute_marlin_scales(scales, fp8_input), weight


def _make_locks(gpu: Harness) -> Tensor:
    return torch.zeros(4 * gpu.device.multi_processor_count, dtype=torch.int32)


def _check_product(gpu: Harness, product: Tensor, **operands: Tensor) -> None:
    operands |= {"c_or_none": Expected(product), "workspace": _make_locks(gpu)}
    gpu.call("_C::marlin_gemm", {"is_k_full": True}, **operands, **_SETTINGS)


def check_marlin(gpu: Harness) -> None:
    inputs = draw_normal(_M, _K)
    tiles, scales, weight = _draw_weight(gpu)
    _check_product(gpu, inputs.float() @ weight, a=inputs, b_q_weight=tiles, b_scales=scales)


def check_marlin_fp8(gpu: Harness) -> None:
    inputs = draw_normal(_M, _K).to(torch.float8_e4m3fn)
    a_scales = draw_positive(_M, 1)
    tiles, scales, weight = _draw_weight(gpu, fp8_input=True)
    tiles = gpu.call("_C::marlin_int4_fp8_preprocess", qweight=tiles, inplace=False)
    product = inputs.float() * a_scales @ weight
    # The codes are read as FP8 subnormals, which are 512 times smaller.
    _check_product(gpu, product, a=inputs, a_scales=a_scales, b_q_weight=tiles, b_scales=scales * 512)


def check_marlin_moe(gpu: Harness) -> None:
    # A token goes to an expert at most once, so one block of _M routes is enough for each.
    experts = 4
    top_k = 2
    inputs = draw_normal(_M, _K)
    chosen = torch.rand(_M, experts).topk(top_k).indices.flatten()
    tiles, scales, weights = map(torch.stack, zip(*(_draw_weight(gpu) for _ in range(experts)), strict=True))
    blocks = torch.full((experts, _M), len(chosen), dtype=torch.int32)
    for expert, block in enumerate(blocks):
        routes = (chosen == expert).nonzero().flatten()
        block[: len(routes)] = routes
    shares = draw_positive(_M, top_k)
    products = torch.einsum("rk,rkn->rn", inputs.float().repeat_interleave(top_k, 0), weights[chosen])
    gpu.call(
        "_moe_C::moe_wna16_marlin_gemm",
        {"is_full_k": True, "thread_k": -1, "thread_n": -1, "blocks_per_sm": -1},
        a=inputs,
        c_or_none=Expected(products * shares.view(-1, 1)),
        b_q_weight=tiles,
        b_scales=scales,
        workspace=_make_locks(gpu),
        sorted_token_ids=blocks.flatten(),
        expert_ids=torch.arange(experts, dtype=torch.int32),
        num_tokens_past_padded=to_int32([blocks.numel()]),
        topk_weights=shares,
        moe_block_size=_M,
        top_k=top_k,
        mul_topk_weights=True,
        **_SETTINGS,
    )
