"""What a unit is expected to cost."""

import pytest

from vllm_kiln.build.costs import Cost, estimate, remember
from vllm_kiln.build.plan import Unit
from vllm_kiln.cache import Cache
from vllm_kiln.progress import Reporter
from vllm_kiln.targets.profile import find_profile

LONGEST = "csrc/fused_minimax_m3_qknorm_rope_kv_insert_kernel.cu"


def cost_of_the_longest(profile, cache):
    unit = Unit(source=LONGEST, library="_C_stable_libtorch.abi3.so", family="core", cuda=True)
    return estimate([unit], find_profile(profile), cache, "build.tsv")[LONGEST]


@pytest.mark.parametrize(("profile", "peak_mib"), [("ampere", 2762), ("orin", 2762), ("thor", 1539), ("spark", 1539)])
def test_a_first_build_expects_the_memory_of_its_generation_of_gpu(tmp_path, profile, peak_mib):
    assert cost_of_the_longest(profile, Cache(tmp_path, Reporter())).peak_mib == peak_mib


@pytest.mark.parametrize("profile", ["ampere", "thor"])
def test_this_machines_measurement_replaces_the_shipped_one(tmp_path, profile):
    cache = Cache(tmp_path, Reporter())
    remember({LONGEST: Cost(12, 345)}, cache, "build.tsv")
    assert cost_of_the_longest(profile, cache) == Cost(12, 345)
