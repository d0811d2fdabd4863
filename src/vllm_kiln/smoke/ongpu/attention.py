"""Cases for FlashAttention and MLA, against torch's scaled_dot_product_attention."""

from typing import Any

from .harness import Harness, Tensor, torch
from .tensors import int32, normal, starts, unwritten

_KV_PAGE = 16
_LATENT, _ROPE, _PAGE = 512, 64, 64
_MLA_SCALE = (_LATENT + _ROPE) ** -0.5


def _attend(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """For tensors of tokens by heads by channels, where several query heads may share a key head."""
    shared = (part.repeat_interleave(q.shape[1] // k.shape[1], 1) for part in (k, v))
    by_head = (part.float().transpose(0, 1) for part in (q, *shared))
    return torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=causal).transpose(0, 1)


def _prefill(gpu: Harness) -> tuple[dict[str, Any], Tensor]:
    """The arguments that FA2 and FA3 share, for two causal sequences, and their answer."""
    lengths = [37, 200]
    q, k, v = (normal(sum(lengths), heads, gpu.head_size).to(gpu.dtype) for heads in (4, 2, 2))
    sequences = zip(q.split(lengths), k.split(lengths), v.split(lengths), strict=True)
    arguments = {
        "q": q,
        "k": k,
        "v": v,
        "out": unwritten(*q.shape).to(gpu.dtype),
        "cu_seqlens_q": starts(lengths),
        "cu_seqlens_k": starts(lengths),
        "max_seqlen_q": max(lengths),
        "max_seqlen_k": max(lengths),
        "softmax_scale": gpu.head_size**-0.5,
        "is_causal": True,
        "window_size_left": -1,
        "window_size_right": -1,
        "softcap": 0.0,
    }
    return arguments, torch.cat([_attend(query, key, value, causal=True) for query, key, value in sequences])


def _paged(arguments: dict[str, Any]) -> dict[str, Any]:
    """The same keys and values in the shuffled pages of a KV cache, which is how vLLM serves."""
    lengths = arguments["cu_seqlens_k"].diff().tolist()
    table = torch.randperm(len(lengths) * (pages := -(-max(lengths) // _KV_PAGE))).int().view(-1, pages)
    caches = {}
    for name in ("k", "v"):
        caches[name] = normal(table.numel(), _KV_PAGE, *arguments[name].shape[1:]).to(arguments[name].dtype)
        for row, tokens in zip(table.long(), arguments[name].split(lengths), strict=True):
            places = torch.arange(len(tokens))
            caches[name][row[places // _KV_PAGE], places % _KV_PAGE] = tokens
    unused = torch.zeros_like(arguments["cu_seqlens_k"])
    return arguments | caches | {"block_table": table, "seqused_k": int32(lengths), "cu_seqlens_k": unused}


def fa2(gpu: Harness) -> None:
    for name, layout in (("varlen_fwd", dict), ("varlen_fwd, paged", _paged)):
        given, expected = _prefill(gpu)
        arguments = layout(given)
        gpu.call(
            "_vllm_fa2_C::varlen_fwd",
            {"num_splits": 0},
            **arguments,
            p_dropout=0.0,
            zero_tensors=False,
            return_softmax=False,
        )
        gpu.expect(name, arguments["out"], expected)


def fa3(gpu: Harness) -> None:
    arguments, expected = _prefill(gpu)
    gpu.call(
        "_vllm_fa3_C::fwd",
        {"cp_world_size": 1, "cp_rank": 0},
        **arguments,
        is_rotary_interleaved=True,
        num_splits=0,
        sm_margin=0,
    )
    gpu.expect("fwd", arguments["out"], expected)


def _mla_decode() -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Queries, a paged cache, its table and lengths, and the answer. A value is the latent part of its key."""
    lengths = [100, 256]
    q, cache = normal(2, 128, _LATENT + _ROPE), normal(8, _PAGE, _LATENT + _ROPE)
    table = torch.randperm(8).view(2, 4)
    answers = []
    for query, pages, length in zip(q, table, lengths, strict=True):
        keys = cache[pages].flatten(0, 1)[:length, None]
        # All heads share the keys, so they can stand as the tokens of one head.
        answers.append(_attend(query[:, None], keys, keys[..., :_LATENT], causal=False)[:, 0])
    return q, cache, table.int(), int32(lengths), torch.stack(answers)


def flashmla(gpu: Harness) -> None:
    q, cache, table, lengths, expected = _mla_decode()
    out, *_ = gpu.call(
        "_flashmla_C::dense_decode_fwd",
        q=q.unsqueeze(1),
        kcache=cache.unsqueeze(2),
        head_size_v=_LATENT,
        seqlens_k=lengths,
        block_table=table,
        softmax_scale=_MLA_SCALE,
        is_causal=False,
    )
    gpu.expect("dense_decode_fwd", out, expected.unsqueeze(1))


def cutlass_mla(gpu: Harness) -> None:
    q, cache, table, lengths, expected = _mla_decode()
    size = gpu.call(
        "_C::sm100_cutlass_mla_get_workspace_size",
        max_seq_len=table.shape[1] * _PAGE,
        num_batches=len(q),
        sm_count=gpu.multiprocessors,
        num_kv_splits=1,
    )
    out = unwritten(*expected.shape)
    gpu.call(
        "_C::sm100_cutlass_mla_decode",
        out=out,
        lse=torch.zeros(q.shape[:2]),
        q_nope=q[..., :_LATENT].contiguous(),
        q_pe=q[..., _LATENT:].contiguous(),
        kv_c_and_k_pe_cache=cache,
        seq_lens=lengths,
        page_table=table,
        workspace=torch.zeros(size, dtype=torch.uint8),
        scale=_MLA_SCALE,
        num_kv_splits=1,
    )
    gpu.expect("sm100_cutlass_mla_decode", out, expected)
