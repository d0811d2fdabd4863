"""A source's CUTLASS kernels, compiled in pieces."""

import zipfile
from dataclasses import replace

import pytest
from support import kiln, write_files

from vllm_kiln.base.errors import BuildError
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.host.machine import Capacity
from vllm_kiln.kernels.elf import read_library
from vllm_kiln.pipeline.compile.budgets import LocalBudget
from vllm_kiln.pipeline.compile.costs import estimate
from vllm_kiln.pipeline.compile.schedule import replay_turns
from vllm_kiln.records.plan import Unit
from vllm_kiln.records.stored import read_lock
from vllm_kiln.workflows.bench.sides import digest_kernels

SOURCE = "csrc/quantization/w8a8/cutlass/c3x/scaled_mm_sm100_fp8.cu"
ADAPTER = """
#pragma once
#include "mma.cuh"
namespace cutlass {
enum class Status { kSuccess };
template <class K> __global__ void device_kernel(typename K::Arguments const to) { multiply(to.data); }
namespace gemm::device {
template <class K> struct GemmUniversalAdapter {
  using Arguments = typename K::Arguments;
  static Status can_implement(Arguments const&) { return {}; }
  static size_t get_workspace_size(Arguments const&) { return 0; }
  Status initialize(Arguments const&, void*, cudaStream_t) { return {}; }
  Status run(Arguments const& to, void*, cudaStream_t) { return device_kernel<K><<<1, 1>>>(to), Status(); }
  void update() {}
};
}
}
"""
GEMMS = """
#include "cutlass/gemm/device/gemm_universal_adapter.h"
template <int N> struct Int { static constexpr int value = N; };
template <class...> struct Shape {};
template <int M, int N> struct Gemm { struct Arguments { unsigned* data; }; using TileShape = Shape<Int<M>, Int<N>>; };
template <int M, int N> struct enable_sm100 : Gemm<M, N> {};
namespace { struct hidden_enable_sm100 : Gemm<64, 64> {}; }
template <class K> void run() {
  cutlass::gemm::device::GemmUniversalAdapter<K> gemm;
  gemm.can_implement({});
  gemm.run({}, nullptr, nullptr);
}
void scaled_mm() {
  run<enable_sm100<128, 128>>();
  run<hidden_enable_sm100>();
  run<enable_sm100<256, 128>>();
  run<enable_sm100<128, 32>>();
}
"""


def gemms_by_container(wheel, folder):
    library = read_library("_C", folder / zipfile.ZipFile(wheel).extract("vllm/_C.abi3.so", folder))
    assert [symbol.name for symbol in library.imports if "kiln_call" in symbol.name] == []
    found = (set(digest_kernels(replace(library, containers=(box,)))) for box in library.containers)
    return [held for held in found if any("device_kernel" in kernel.name for kernel in held)]


@pytest.fixture
def build(profiles, arm_wheel, toy, tmp_path):
    write_files(toy, {"csrc/cutlass/gemm/device/gemm_universal_adapter.h": ADAPTER, SOURCE: GEMMS})
    with (toy / "CMakeLists.txt").open("a") as lists:
        lists.write(f"gencode({SOURCE} 11.0f)\ntarget_sources(_C PRIVATE {SOURCE})\n")
        lists.write(f"set_property(SOURCE {SOURCE} APPEND PROPERTY COMPILE_OPTIONS -std=c++17)\n")
    options = ["--profile", profiles["thor"], "--vllm", toy, "--release-wheel", arm_wheel, "--cutlass", "bundled"]

    def built(name):
        result = kiln("build", *options, "--out", tmp_path / name, "--json")
        assert result.code == 0, result.err
        return result, gemms_by_container(result.json["wheel"], tmp_path / name)

    return built


def test_each_kernel_is_in_one_piece_with_the_same_code_as_where_pieces_fail(build, toy, tmp_path):
    _, pieces = build("pieces")
    assert list(map(len, pieces)) == [2, 1, 1]
    write_files(toy, {SOURCE: GEMMS.replace("gemm.can_implement({})", "gemm.update()")})
    result, [whole] = build("whole")
    assert "The patch 'split-large-gemms' is left out, since csrc/pieces/" in result.err
    compilation = read_lock(tmp_path / "whole/kiln.lock").compilation
    assert "split-large-gemms" not in [patch.name for patch in compilation.patches]
    assert compilation.skipped_patches == ("split-large-gemms",)
    assert set().union(*pieces) == whole


@pytest.mark.parametrize(
    ("profile", "name", "count"),
    [
        ("thor", "scaled_mm_sm100_fp8", 3),
        ("thor", "scaled_mm_blockwise_sm100_fp8", 2),
        ("rtx-blackwell", "scaled_mm_sm120_fp8", 2),
        ("spark", "scaled_mm_blockwise_sm120_fp8", 2),
    ],
)
def test_only_the_pieces_fit_in_8_gib(profile, name, count, tmp_path):
    source = SOURCE.replace("scaled_mm_sm100_fp8", name)

    def schedule(sources, merges=()):
        fields = {"library": "_C", "family": "cutlass_fp8_sm100", "cuda": True, "merges": merges}
        units = [Unit(source=path, **fields) for path in sources]
        costs = estimate(units, find_profile(profile), Cache(tmp_path), "none", "0.36.0")
        return replay_turns(costs, LocalBudget(Capacity(2, 8 * 1024)))

    assert schedule([f"csrc/pieces/{name}_{number + 1}.cu" for number in range(count)], (source,)).heavy_jobs == 1
    with pytest.raises(BuildError, match="Too little memory"):
        schedule([source])
