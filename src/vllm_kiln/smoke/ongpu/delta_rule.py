"""Cases for linear attention by the gated delta rule: Gated DeltaNet and KDA."""

from .harness import Expected, Harness, Tensor, torch
from .tensors import draw_normal, sum_offsets, to_int32

_HEAD = 128
_LOWER_BOUND = -5.0
functional = torch.nn.functional


def _apply_delta_rule(qkv: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor) -> Tensor:
    """Take each of `qkv` as tokens by heads by channels, `beta` before its sigmoid, and a state as values by keys."""
    queries, keys = functional.normalize(qkv[:2].float(), dim=-1)
    tokens = zip(queries, keys, qkv[2].float(), log_decay.exp(), beta.float().sigmoid(), strict=True)
    outputs = []
    for query, key, value, decay, rate in tokens:
        state = state * decay[:, None]
        surprise = value - torch.einsum("hvk,hk->hv", state, key)
        state = state + torch.einsum("h,hv,hk->hvk", rate, surprise, key)
        outputs.append(torch.einsum("hvk,hk->hv", state, query) * _HEAD**-0.5)
    return torch.stack(outputs)


def _draw_kda_decay(gate: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Draw each head's A_log and bias, and give the logarithm of the decay that they make of this gate."""
    a_log = torch.randn(gate.shape[1]) / 2
    bias = torch.randn(gate.shape[1:]) / 8
    return a_log, bias, _LOWER_BOUND * (a_log.exp()[:, None] * (gate.float() + bias)).sigmoid()


def check_gdn_decode(gpu: Harness) -> None:
    tokens = 2
    heads = 4
    qkv = draw_normal(tokens, 3, heads, _HEAD)
    alpha, beta = draw_normal(2, tokens, heads)
    gate = draw_normal(tokens, heads, _HEAD)
    a_log, bias = torch.randn(2, heads) / 2
    weight = torch.randn(_HEAD)
    state = torch.randn(tokens + 1, heads, _HEAD, _HEAD) / 4  # Slot 0 means no state.
    log_decay = -a_log.exp() * functional.softplus(alpha.float() + bias)
    mixed = _apply_delta_rule(qkv.transpose(0, 1), log_decay[..., None], beta, state[1])
    gpu.call(
        "_C::fused_gdn_decode_post_conv_mtp",
        mixed_qkv=qkv.flatten(1),
        a=alpha,
        b=beta,
        A_log=a_log,
        dt_bias=bias,
        state_indices=to_int32([[1, 2]]),
        cu_seqlens=sum_offsets([tokens]),
        num_accepted_tokens=to_int32([1]),
        state=state,
        output_gate=gate,
        norm_weight=weight,
        out=Expected(functional.rms_norm(mixed, (_HEAD,), weight, 1e-6) * functional.silu(gate.float())),
        scale=_HEAD**-0.5,
        norm_eps=1e-6,
    )


def check_kda_decode(gpu: Harness) -> None:
    heads = 12  # The fewest that it is compiled for.
    inputs = draw_normal(1, 3 * heads * _HEAD)
    history = draw_normal(2, 3, 3 * heads * _HEAD)
    taps = torch.randn(3, 4, heads * _HEAD) / 2
    gate = draw_normal(1, 1, heads, _HEAD)
    beta = draw_normal(1, 1, heads)
    a_log, bias, log_decay = _draw_kda_decay(gate[0])
    state = torch.randn(2, heads, _HEAD, _HEAD) / 4
    window = torch.cat((history[1], inputs)).float().view(4, 3, -1).transpose(0, 1)
    qkv = functional.silu((window * taps).sum(1)).reshape(3, 1, heads, _HEAD)
    gpu.call(
        "_C::fused_kda_decode",
        x=inputs,
        weight=taps,
        conv_state=history.mT,
        raw_g=gate,
        raw_beta=beta,
        A_log=a_log,
        dt_bias=bias.flatten(),
        state_indices=to_int32([1]),
        state=state,
        out=Expected(_apply_delta_rule(qkv, log_decay, beta[0], state[1])[None]),
        lower_bound=_LOWER_BOUND,
    )


def check_flashkda(gpu: Harness) -> None:
    tokens = 48
    heads = 2
    query, key, value, gate = draw_normal(4, 1, tokens, heads, _HEAD)
    beta = draw_normal(1, tokens, heads)
    a_log, bias, log_decay = _draw_kda_decay(gate[0])
    state = torch.randn(1, heads, _HEAD, _HEAD)
    size = gpu.call("_flashkda_C::get_workspace_size", T_total=tokens, H=heads, N=1)
    gpu.call(
        "_flashkda_C::fwd",
        q=query,
        k=key,
        v=value,
        g=gate,
        beta=beta,
        scale=_HEAD**-0.5,
        out=Expected(_apply_delta_rule(torch.cat((query, key, value)), log_decay, beta[0], state[0])[None]),
        workspace=torch.zeros(size, dtype=torch.uint8),
        A_log=a_log,
        dt_bias=bias,
        lower_bound=_LOWER_BOUND,
        cu_seqlens=sum_offsets([tokens]),
        initial_state=state,
        final_state=torch.zeros_like(state),
    )
