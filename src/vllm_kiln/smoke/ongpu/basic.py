"""Cases for the core kernels, expert routing and the Hadamard transform."""

from functools import reduce

from .harness import Expected, Harness, make_output, torch
from .tensors import draw_normal, sum_offsets, to_int32


def check_core(gpu: Harness) -> None:
    inputs = draw_normal(8, 512) * 3
    weight = draw_normal(512)
    expected = torch.nn.functional.rms_norm(inputs.float(), (512,), weight.float(), 1e-6)
    gpu.call("_C::rms_norm", result=Expected(expected), input=inputs, weight=weight, epsilon=1e-6)

    gate, up = inputs.float().chunk(2, -1)
    gpu.call("_C::silu_and_mul", result=Expected(torch.nn.functional.silu(gate) * up), input=inputs)

    # Blocks of 16 tokens, with 2 heads of 64.
    new = draw_normal(2, 8, 2, 64)
    cache = draw_normal(2, 3, 16, 2, 64)
    slots = torch.randperm(48)[:8]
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


def check_moe(gpu: Harness) -> None:
    # Well apart, so that no two experts tie.
    logits = torch.rand(16, 8).argsort().float() / 2
    weights, experts = logits.softmax(-1).topk(2)
    gpu.call(
        "_moe_C::topk_softmax",
        {"renormalize": False},
        topk_weights=Expected(weights, torch.float32, "topk_softmax weights"),
        topk_indices=Expected(experts, torch.int32, "topk_softmax experts"),
        token_expert_indices=make_output(16, 2, dtype=torch.int32),
        gating_output=logits,
    )
    parts = draw_normal(16, 2, 256)
    gpu.call("_moe_C::moe_sum", input=parts, output=Expected(parts.float().sum(1)))


def check_cutlass_moe_data(gpu: Harness) -> None:
    inner = 128
    hidden = 256
    # 48 tokens go to 2 of 4 experts each. With no more than 64 routes, the op swaps the sizes' M and N.
    chosen = torch.rand(48, 4).topk(2).indices.int()
    counts = chosen.flatten().bincount(minlength=4).tolist()
    first, second = make_output(2, 4, 3, dtype=torch.int32)
    gather, scatter = make_output(2, chosen.numel(), dtype=torch.int32)
    gpu.call(
        "_C::get_cutlass_moe_mm_data",
        {"is_gated": True},
        topk_ids=chosen,
        expert_offsets=Expected(sum_offsets(counts), torch.int32, "expert offsets"),
        problem_sizes1=first,
        problem_sizes2=second,
        input_permutation=gather,
        output_permutation=scatter,
        num_experts=len(counts),
        n=inner,
        k=hidden,
    )
    sizes = to_int32([[rows, 2 * inner, hidden, rows, hidden, inner] for rows in counts])
    gpu.expect("problem sizes", torch.cat((first, second), 1), sizes)
    # The order within an expert is left to a race.
    routes = scatter.argsort()
    gpu.expect("sorted experts", chosen.flatten()[routes], chosen.flatten().sort().values)
    gpu.expect("sorted tokens", gather, routes // chosen.shape[1])


def check_hadacore(gpu: Harness) -> None:
    inputs = draw_normal(16, 256)
    matrix = reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 8)
    out = gpu.call("_C::hadacore_transform", x=inputs.clone(), inplace=True)
    gpu.expect("hadacore_transform", out, inputs.float() @ matrix / 16)


def check_sm90_fused(gpu: Harness) -> None:
    # Both are compiled for a few models' shapes only.
    inputs = draw_normal(4, 3072)
    router = torch.randn(256, 3072)
    expected = Expected(inputs.float() @ router.T, torch.float32)
    gpu.call("_C::fp32_router_gemm", output=expected, mat_a=inputs, mat_b=router)
    if gpu.device.major in (9, 10):  # Where DeepSeek's model uses it.
        inputs = draw_normal(4, 7168)
        weight = draw_normal(2112, 7168).T
        gpu.call("_C::dsv3_fused_a_gemm", output=Expected(inputs.float() @ weight.float()), mat_a=inputs, mat_b=weight)
