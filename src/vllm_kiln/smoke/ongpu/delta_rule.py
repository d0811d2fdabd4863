"""Cases for linear attention by the gated delta rule: Gated DeltaNet and KDA."""

from .harness import Harness, Tensor, torch
from .tensors import int32, normal, starts, unwritten

_HEAD = 128
_LOWER_BOUND = -5.0
functional = torch.nn.functional


def delta_rule(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor) -> Tensor:
    """Inputs are tokens by heads by channels, `beta` is before its sigmoid, and a head's state is values by keys."""
    q, k = functional.normalize(q.float(), dim=-1), functional.normalize(k.float(), dim=-1)
    outputs = []
    for query, key, value, decay, rate in zip(q, k, v.float(), log_decay.exp(), beta.float().sigmoid(), strict=True):
        state = state * decay[:, None]
        surprise = value - torch.einsum("hvk,hk->hv", state, key)
        state = state + torch.einsum("h,hv,hk->hvk", rate, surprise, key)
        outputs.append(torch.einsum("hvk,hk->hv", state, query) * _HEAD**-0.5)
    return torch.stack(outputs)


def _kda_decay(gate: Tensor, a_log: Tensor, bias: Tensor) -> Tensor:
    return _LOWER_BOUND * (a_log.exp()[:, None] * (gate.float() + bias)).sigmoid()


def gdn_decode(gpu: Harness) -> None:
    tokens, heads = 2, 4
    qkv, (a, b), gate = normal(tokens, 3, heads, _HEAD), normal(2, tokens, heads), normal(tokens, heads, _HEAD)
    (a_log, bias), weight = torch.randn(2, heads) / 2, torch.randn(_HEAD)
    # Slot 0 means no state.
    state, out = torch.randn(tokens + 1, heads, _HEAD, _HEAD) / 4, unwritten(*gate.shape)
    gpu.call(
        "_C::fused_gdn_decode_post_conv_mtp",
        mixed_qkv=qkv.flatten(1),
        a=a,
        b=b,
        A_log=a_log,
        dt_bias=bias,
        state_indices=int32([[1, 2]]),
        cu_seqlens=starts([tokens]),
        num_accepted_tokens=int32([1]),
        state=state.clone(),
        output_gate=gate,
        norm_weight=weight,
        out=out,
        scale=_HEAD**-0.5,
        norm_eps=1e-6,
    )
    q, k, v = qkv.unbind(1)
    log_decay = -a_log.exp() * functional.softplus(a.float() + bias)
    mixed = delta_rule(q, k, v, log_decay[..., None], b, state[1])
    expected = functional.rms_norm(mixed, (_HEAD,), weight, 1e-6) * functional.silu(gate.float())
    gpu.expect("fused_gdn_decode_post_conv_mtp", out, expected)


def kda_decode(gpu: Harness) -> None:
    heads = 12  # The fewest that it is compiled for.
    channels = heads * _HEAD
    x, history, taps = normal(1, 3 * channels), normal(2, 3, 3 * channels), torch.randn(3, 4, channels) / 2
    gate, beta = normal(1, 1, heads, _HEAD), normal(1, 1, heads)
    a_log, bias = torch.randn(heads) / 2, torch.randn(heads, _HEAD) / 8
    state, out = torch.randn(2, heads, _HEAD, _HEAD) / 4, unwritten(*gate.shape)
    gpu.call(
        "_C::fused_kda_decode",
        x=x,
        weight=taps,
        conv_state=history.clone().mT,
        raw_g=gate,
        raw_beta=beta,
        A_log=a_log,
        dt_bias=bias.flatten(),
        state_indices=int32([1]),
        state=state.clone(),
        out=out,
        lower_bound=_LOWER_BOUND,
    )
    window = torch.cat((history[1], x)).float().view(4, 3, channels).transpose(0, 1)
    q, k, v = functional.silu((window * taps).sum(1)).reshape(3, 1, heads, _HEAD)
    gpu.expect("fused_kda_decode", out[0], delta_rule(q, k, v, _kda_decay(gate[0], a_log, bias), beta[0], state[1]))


def flashkda(gpu: Harness) -> None:
    tokens, heads = 48, 2
    (q, k, v, gate), beta = normal(4, 1, tokens, heads, _HEAD), normal(1, tokens, heads)
    a_log, bias = torch.randn(heads) / 2, torch.randn(heads, _HEAD) / 8
    state, out = torch.randn(1, heads, _HEAD, _HEAD), unwritten(*v.shape)
    size = gpu.call("_flashkda_C::get_workspace_size", T_total=tokens, H=heads, N=1)
    gpu.call(
        "_flashkda_C::fwd",
        q=q,
        k=k,
        v=v,
        g=gate,
        beta=beta,
        scale=_HEAD**-0.5,
        out=out,
        workspace=torch.zeros(size, dtype=torch.uint8),
        A_log=a_log,
        dt_bias=bias,
        lower_bound=_LOWER_BOUND,
        cu_seqlens=starts([tokens]),
        initial_state=state.clone(),
        final_state=torch.zeros_like(state),
    )
    gpu.expect("fwd", out[0], delta_rule(q[0], k[0], v[0], _kda_decay(gate[0], a_log, bias), beta[0], state[0]))
