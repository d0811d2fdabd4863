"""Cases for the core kernels, expert routing and the Hadamard transform."""

from .harness import Harness, torch
from .tensors import int32, normal, starts, unwritten


def core(gpu: Harness) -> None:
    x, weight, out = normal(8, 512) * 3, normal(512), unwritten(8, 512)
    gpu.call("_C::rms_norm", result=out, input=x, weight=weight, epsilon=1e-6)
    gpu.expect("rms_norm", out, torch.nn.functional.rms_norm(x.float(), (512,), weight.float(), 1e-6))

    out, (gate, up) = unwritten(8, 256), x.float().chunk(2, -1)
    gpu.call("_C::silu_and_mul", result=out, input=x)
    gpu.expect("silu_and_mul", out, torch.nn.functional.silu(gate) * up)

    # Blocks of 16 tokens, with 2 heads of 64.
    new, cache, slots = normal(2, 8, 2, 64), normal(2, 3, 16, 2, 64), torch.randperm(48)[:8]
    expected = cache.clone()
    expected.view(2, 48, 2, 64)[:, slots] = new
    gpu.call(
        "_C_cache_ops::reshape_and_cache_flash",
        key=new[0],
        value=new[1],
        key_cache=cache[0],
        value_cache=cache[1],
        slot_mapping=slots,
        kv_cache_dtype="auto",
        k_scale=torch.tensor(1.0),
        v_scale=torch.tensor(1.0),
    )
    gpu.expect("reshape_and_cache_flash", cache, expected)


def moe(gpu: Harness) -> None:
    # Well apart, so that no two experts tie.
    logits = torch.rand(16, 8).argsort().float() / 2
    weights, experts = unwritten(16, 2, dtype=torch.float32), unwritten(16, 2, dtype=torch.int32)
    gpu.call(
        "_moe_C::topk_softmax",
        {"renormalize": False},
        topk_weights=weights,
        topk_indices=experts,
        token_expert_indices=experts.clone(),
        gating_output=logits,
    )
    best = logits.softmax(-1).topk(2)
    gpu.expect("topk_softmax weights", weights, best.values)
    gpu.expect("topk_softmax experts", experts, best.indices)

    parts, out = normal(16, 2, 256), unwritten(16, 256)
    gpu.call("_moe_C::moe_sum", input=parts, output=out)
    gpu.expect("moe_sum", out, parts.float().sum(1))


def cutlass_moe_data(gpu: Harness) -> None:
    # Over 64 routes; with fewer the op swaps the sizes' M and N.
    tokens, top_k, experts, n, k = 48, 2, 4, 128, 256
    chosen = torch.rand(tokens, experts).topk(top_k).indices.int()
    offsets = unwritten(experts + 1, dtype=torch.int32)
    first, second = unwritten(2, experts, 3, dtype=torch.int32)
    gather, scatter = unwritten(2, tokens * top_k, dtype=torch.int32)
    gpu.call(
        "_C::get_cutlass_moe_mm_data",
        {"is_gated": True},
        topk_ids=chosen,
        expert_offsets=offsets,
        problem_sizes1=first,
        problem_sizes2=second,
        input_permutation=gather,
        output_permutation=scatter,
        num_experts=experts,
        n=n,
        k=k,
    )
    counts = chosen.flatten().bincount(minlength=experts).tolist()
    gpu.expect("expert offsets", offsets, starts(counts))
    gpu.expect("problem sizes", torch.cat((first, second), 1), int32([[m, 2 * n, k, m, k, n] for m in counts]))
    # The order within an expert is left to a race.
    routes = scatter.argsort()
    gpu.expect("sorted experts", chosen.flatten()[routes], chosen.flatten().sort().values)
    gpu.expect("sorted tokens", gather, routes // top_k)


def hadacore(gpu: Harness) -> None:
    x, matrix = normal(16, 256), torch.ones(1, 1)
    while len(matrix) < 256:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    out = gpu.call("_C::hadacore_transform", x=x.clone(), inplace=True)
    gpu.expect("hadacore_transform", out, x.float() @ matrix / 16)


def sm90_fused(gpu: Harness) -> None:
    # Both are compiled for a few models' shapes only.
    x, router, out = normal(4, 3072), torch.randn(256, 3072), unwritten(4, 256, dtype=torch.float32)
    gpu.call("_C::fp32_router_gemm", output=out, mat_a=x, mat_b=router)
    gpu.expect("fp32_router_gemm", out, x.float() @ router.T)
    if gpu.major in (9, 10):  # Where DeepSeek's model uses it.
        x, weight, out = normal(4, 7168), normal(2112, 7168).T, unwritten(4, 2112)
        gpu.call("_C::dsv3_fused_a_gemm", output=out, mat_a=x, mat_b=weight)
        gpu.expect("dsv3_fused_a_gemm", out, x.float() @ weight.float())
