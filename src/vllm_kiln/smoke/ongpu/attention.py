"""Cases for FlashAttention and MLA, against torch's scaled_dot_product_attention."""

from typing import Any

from .harness import Expected, Harness, Tensor, torch
from .tensors import draw_normal, sum_offsets, to_int32

_KV_PAGE = 16
_MLA_PAGE = 64
_LATENT = 512
_ROPE = 64
_MLA_SCALE = (_LATENT + _ROPE) ** -0.5


def _attend(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Tensor:
    """Take tensors of tokens by heads by channels, where several query heads may share a key head."""
    shared = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
    by_head = (part.float().transpose(0, 1) for part in (query, *shared))
    return torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=causal).transpose(0, 1)


def _make_prefill(gpu: Harness, label: str = "") -> dict[str, Any]:
    """Make the arguments that FA2 and FA3 share, for two causal sequences."""
    lengths = [37, 200]
    query, key, value = (
        draw_normal(sum(lengths), heads, gpu.head_size).to(getattr(torch, gpu.dtype)) for heads in (4, 2, 2)
    )
    sequences = zip(query.split(lengths), key.split(lengths), value.split(lengths), strict=True)
    return {
        "q": query,
        "k": key,
        "v": value,
        "out": Expected(torch.cat([_attend(*sequence, causal=True) for sequence in sequences]), query.dtype, label),
        "cu_seqlens_q": sum_offsets(lengths),
        "cu_seqlens_k": sum_offsets(lengths),
        "max_seqlen_q": max(lengths),
        "max_seqlen_k": max(lengths),
        "softmax_scale": gpu.head_size**-0.5,
        "is_causal": True,
        "window_size_left": -1,
        "window_size_right": -1,
        "softcap": 0.0,
    }


def _page(arguments: dict[str, Any]) -> dict[str, Any]:
    """Put the same keys and values in the shuffled pages of a KV cache, which is how vLLM serves."""
    lengths = arguments["cu_seqlens_k"].diff().tolist()
    table = torch.randperm(len(lengths) * (pages := -(-max(lengths) // _KV_PAGE))).int().view(-1, pages)
    caches = {}
    for name in ("k", "v"):
        caches[name] = draw_normal(table.numel(), _KV_PAGE, *arguments[name].shape[1:]).to(arguments[name].dtype)
        for row, tokens in zip(table.long(), arguments[name].split(lengths), strict=True):
            places = torch.arange(len(tokens))
            caches[name][row[places // _KV_PAGE], places % _KV_PAGE] = tokens
    unused = torch.zeros_like(arguments["cu_seqlens_k"])
    return arguments | caches | {"block_table": table, "seqused_k": to_int32(lengths), "cu_seqlens_k": unused}


def check_fa2(gpu: Harness) -> None:
    settings = {"p_dropout": 0.0, "zero_tensors": False, "return_softmax": False}
    for arguments in (_make_prefill(gpu), _page(_make_prefill(gpu, "varlen_fwd, paged"))):
        gpu.call("_vllm_fa2_C::varlen_fwd", {"num_splits": 0}, **arguments, **settings)


def check_fa3(gpu: Harness) -> None:
    settings = {"is_rotary_interleaved": True, "num_splits": 0, "sm_margin": 0}
    gpu.call("_vllm_fa3_C::fwd", {"cp_world_size": 1, "cp_rank": 0}, **_make_prefill(gpu), **settings)


def _make_mla_decode() -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Make queries, a paged cache, its table and lengths, and the answer. A value is the latent part of its key."""
    lengths = [100, 256]
    queries = draw_normal(2, 128, _LATENT + _ROPE)
    cache = draw_normal(8, _MLA_PAGE, _LATENT + _ROPE)
    table = torch.randperm(8).view(2, 4)
    answers = []
    for query, pages, length in zip(queries, table, lengths, strict=True):
        keys = cache[pages].flatten(0, 1)[:length, None]
        # All heads share the keys, so they can stand as the tokens of one head.
        answers.append(_attend(query[:, None], keys, keys[..., :_LATENT], causal=False)[:, 0])
    return queries, cache, table.int(), to_int32(lengths), torch.stack(answers)


def _check_dense_mla(gpu: Harness) -> None:
    queries, cache, table, lengths, expected = _make_mla_decode()
    out, *_ = gpu.call(
        "_flashmla_C::dense_decode_fwd",
        q=queries.unsqueeze(1),
        kcache=cache.unsqueeze(2),
        head_size_v=_LATENT,
        seqlens_k=lengths,
        block_table=table,
        softmax_scale=_MLA_SCALE,
        is_causal=False,
    )
    gpu.expect("dense_decode_fwd", out, expected.unsqueeze(1))


def _check_sparse_mla(gpu: Harness) -> None:
    """Let each of three tokens attend to 128 keys of its own choice."""
    queries = draw_normal(3, 128, _LATENT + _ROPE)
    keys = draw_normal(300, 1, _LATENT + _ROPE)
    chosen = torch.rand(len(queries), len(keys)).topk(128).indices
    answers = (
        _attend(query[:, None], keys[places], keys[places, :, :_LATENT], causal=False)[:, 0]
        for query, places in zip(queries, chosen, strict=True)
    )
    out, *_ = gpu.call(
        "_flashmla_C::sparse_prefill_fwd",
        q=queries,
        kv=keys,
        indices=chosen.int().unsqueeze(1),
        sm_scale=_MLA_SCALE,
        d_v=_LATENT,
    )
    gpu.expect("sparse_prefill_fwd", out, torch.stack(list(answers)))


def check_flashmla(gpu: Harness) -> None:
    # Only Hopper has the dense kernel.
    if gpu.device.major == 9:
        _check_dense_mla(gpu)
    _check_sparse_mla(gpu)


def check_cutlass_mla(gpu: Harness) -> None:
    queries, cache, table, lengths, expected = _make_mla_decode()
    size = gpu.call(
        "_C::sm100_cutlass_mla_get_workspace_size",
        max_seq_len=table.shape[1] * _MLA_PAGE,
        num_batches=len(queries),
        sm_count=gpu.device.multi_processor_count,
        num_kv_splits=1,
    )
    gpu.call(
        "_C::sm100_cutlass_mla_decode",
        out=Expected(expected),
        lse=torch.zeros(queries.shape[:2]),
        q_nope=queries[..., :_LATENT].contiguous(),
        q_pe=queries[..., _LATENT:].contiguous(),
        kv_c_and_k_pe_cache=cache,
        seq_lens=lengths,
        page_table=table,
        workspace=torch.zeros(size, dtype=torch.uint8),
        scale=_MLA_SCALE,
        num_kv_splits=1,
    )
