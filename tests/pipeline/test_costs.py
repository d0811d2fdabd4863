"""What a unit is expected to cost."""

import pytest
from support import ROOT

from vllm_kiln.base.errors import InputError
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.pipeline.compile.costs import REFERENCE, Cost, estimate, read_costs, remember
from vllm_kiln.records.plan import Unit

LONGEST = "csrc/fused_minimax_m3_qknorm_rope_kv_insert_kernel.cu"
# From compiling vLLM 0.22.0 for ampere: source, library, family and peak MiB.
OLDER_UNITS = [
    ("csrc/moe/grouped_topk_kernels.cu", "_moe_C", "moe", 2720),
    ("csrc/moe/marlin_moe_wna16/sm80_kernel_float16_u8b128_float16.cu", "_moe_C", "marlin_moe", 2797),
    ("csrc/quantization/marlin/sm80_kernel_bfloat16_u8b128_bfloat16.cu", "_C", "marlin", 2775),
    ("csrc/libtorch_stable/quantization/w8a8/cutlass/scaled_mm_c2x.cu", "_C_stable_libtorch", "core", 3364),
]
# From compiling vLLM 0.35.0 for rtx-blackwell. Thor's table lacks the first, and has 4,404 MiB for the second.
SM120_GEMMS = [
    ("csrc/libtorch_stable/quantization/w8a8/cutlass/c3x/scaled_mm_sm120_fp8.cu", "cutlass_fp8_sm120", 9029),
    ("csrc/libtorch_stable/quantization/fp4/nvfp4_blockwise_moe_kernel.cu", "fp4_moe_sm120", 5646),
]


def cost_of_the_longest(profile, cache, library="_C_stable_libtorch", vllm="0.35.0"):
    unit = Unit(source=LONGEST, library=f"{library}.abi3.so", family="core", cuda=True)
    return estimate([unit], find_profile(profile), cache, "build.tsv", vllm)[LONGEST]


@pytest.mark.parametrize(("profile", "peak_mib"), [("ampere", 2762), ("orin", 2762), ("thor", 1539), ("spark", 1564)])
def test_a_first_build_expects_the_memory_of_its_generation_of_gpu(tmp_path, profile, peak_mib):
    assert cost_of_the_longest(profile, Cache(tmp_path)).peak_mib == peak_mib


def copy_profile(folder, name, costs):
    lines = (ROOT / f"profiles/{name}.toml").read_text().splitlines(keepends=True)
    kept = "".join(line for line in lines if not line.startswith("costs ="))
    (path := folder / "mine.toml").write_text(costs + kept.replace(f'name = "{name}"', 'name = "mine"'))
    return str(path)


@pytest.mark.parametrize(
    ("name", "costs", "peak_mib"),
    [("thor", 'costs = "ampere"\n', 2762), ("ampere", 'costs = "rtx-blackwell"\n', 1564), ("ampere", "", 2762)],
)
def test_a_profile_names_its_table_or_takes_that_of_its_gpu(tmp_path, name, costs, peak_mib):
    assert cost_of_the_longest(copy_profile(tmp_path, name, costs), Cache(tmp_path / "cache")).peak_mib == peak_mib


def test_a_table_that_is_not_shipped_is_refused(tmp_path):
    with pytest.raises(InputError, match="mine has costs = 'ampre'") as raised:
        cost_of_the_longest(copy_profile(tmp_path, "thor", 'costs = "ampre"\n'), Cache(tmp_path / "cache"))
    assert "ampere" in raised.value.remedy


@pytest.mark.parametrize(("profile", "whole_seconds"), [("thor", 581), ("ampere", 1716.8)])
def test_the_pieces_of_the_longest_unit_share_its_time_for_that_gpu(tmp_path, profile, whole_seconds):
    names = (f"csrc/pieces/longest_{number}.cu" for number in range(4))
    units = [Unit(source=name, library="_C", family="core", cuda=True, merges=(LONGEST,)) for name in names]
    pieces = estimate(units, find_profile(profile), Cache(tmp_path), "build.tsv", "0.36.0").values()
    assert [piece.cpu_seconds for piece in pieces] == [whole_seconds / 4] * 4
    assert min(piece.peak_mib for piece in pieces) >= 639


@pytest.mark.parametrize("profile", ["ampere", "rtx-blackwell"])
def test_the_tables_that_one_estimate_mixes_are_of_machines_of_like_speed(tmp_path, profile):
    source = "csrc/moe/grouped_topk_kernels.cu"
    unit = Unit(source=source, library="_moe_C_stable_libtorch.abi3.so", family="moe", cuda=True)
    own, thors = (estimate([unit], find_profile(name), Cache(tmp_path), "none")[source] for name in (profile, "thor"))
    assert 0.5 < own.cpu_seconds / thors.cpu_seconds < 1.3


@pytest.mark.parametrize("profile", ["hopper", "gh200"])
@pytest.mark.parametrize(
    ("source", "family", "peak_mib"),
    [
        ("csrc/quantization/cutlass_w4a8/w4a8_mm_entry.cu", "w4a8", 11318),
        ("csrc/quantization/machete/generated/machete_prepack.cu", "machete", 1540),
    ],
)
def test_a_first_build_for_hopper_expects_the_memory_of_its_own_gemms(tmp_path, profile, source, family, peak_mib):
    unit = Unit(source=source, library="_C_stable_libtorch.abi3.so", family=family, cuda=True)
    assert estimate([unit], find_profile(profile), Cache(tmp_path), "none")[source].peak_mib == peak_mib


def test_a_merged_unit_costs_less_time_and_more_memory_than_its_sources(tmp_path):
    sources = ("csrc/layernorm_kernels.cu", "csrc/cache_kernels.cu")
    apart = [Unit(source=source, library="_C_stable_libtorch.abi3.so", family="core", cuda=True) for source in sources]
    merged = apart[0].model_copy(update={"source": "csrc/merged/both.cu", "merges": sources})
    *each, both = estimate([*apart, merged], find_profile("thor"), Cache(tmp_path), "build.tsv", "0.35.0").values()
    assert max(cost.cpu_seconds for cost in each) / 2 < both.cpu_seconds < sum(cost.cpu_seconds for cost in each)
    assert both.peak_mib > max(cost.peak_mib for cost in each)


@pytest.mark.parametrize("profile", ["rtx-blackwell", "spark"])
@pytest.mark.parametrize(("source", "family", "peak_mib"), SM120_GEMMS)
def test_a_first_build_leaves_room_for_the_sm120_gemms(tmp_path, profile, source, family, peak_mib):
    unit = Unit(source=source, library="_C_stable_libtorch.abi3.so", family=family, cuda=True)
    expected = estimate([unit], find_profile(profile), Cache(tmp_path), "build.tsv", "0.35.0")[source]
    assert peak_mib <= expected.peak_mib < 1.05 * peak_mib


def test_a_gemm_never_measured_gets_the_room_of_the_largest_known(tmp_path):
    unit = Unit(source="csrc/new_gemm.cu", library="_C_stable_libtorch.abi3.so", family="nvfp4_sm120", cuda=True)
    expected = estimate([unit], find_profile("spark"), Cache(tmp_path), "build.tsv")[unit.source]
    tables = map(read_costs, (REFERENCE, *ROOT.glob("profiles/costs/*.tsv")))
    assert expected.peak_mib >= max(cost.peak_mib for table in tables for cost in table.values())


@pytest.mark.parametrize("family", ["fa2", "fa3"])
def test_the_host_code_of_flash_attention_is_expected_to_cost_less_than_a_kernel(tmp_path, family):
    units = [
        Unit(source=source, library=f"_vllm_{family}_C.abi3.so", family=family, cuda=source.endswith(".cu"))
        for source in ("flash_api.cpp", "flash_fwd_hdim64_bf16_sm80.cu")
    ]
    host, kernel = estimate(units, find_profile("hopper"), Cache(tmp_path), "none").values()
    assert host.cpu_seconds < kernel.cpu_seconds and host.peak_mib < kernel.peak_mib


def test_the_longest_units_of_flash_attention_are_expected_to_be_so(tmp_path):
    measured = {"hdim64_bf16": 95, "hdim64_bf16_causal": 70, "split_hdim64_bf16": 312, "split_align_hdim64_bf16": 213}
    units = [
        Unit(source=f"src/flash_fwd_{name}_sm80.cu", library="_vllm_fa2_C.abi3.so", family="fa2", cuda=True)
        for name in measured
    ]
    expected = estimate(units, find_profile("ampere"), Cache(tmp_path), "none").values()
    for cost, seconds in zip(expected, measured.values(), strict=True):
        assert seconds / 1.5 < cost.cpu_seconds < seconds * 2


@pytest.mark.parametrize("profile", ["ampere", "orin"])
@pytest.mark.parametrize(("source", "library", "family", "peak_mib"), OLDER_UNITS)
def test_a_first_build_of_an_older_release_leaves_room_for_torch(tmp_path, profile, source, library, family, peak_mib):
    unit = Unit(source=source, library=f"{library}.abi3.so", family=family, cuda=True)
    expected = estimate([unit], find_profile(profile), Cache(tmp_path), "build.tsv", "0.22.0")[source]
    assert peak_mib <= expected.peak_mib < 1.25 * peak_mib


def test_a_new_release_may_use_an_old_librarys_name(tmp_path):
    assert cost_of_the_longest("thor", Cache(tmp_path), "_C", "0.36.0.dev1").peak_mib == 1539


@pytest.mark.parametrize(("profile", "library"), [("ampere", "_C_stable_libtorch"), ("thor", "_C")])
def test_this_machines_measurement_replaces_the_shipped_one(tmp_path, profile, library):
    cache = Cache(tmp_path)
    remember({LONGEST: Cost(12, 345)}, cache, "build.tsv")
    assert cost_of_the_longest(profile, cache, library, "0.22.0") == Cost(12, 345)
