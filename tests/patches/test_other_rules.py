"""The rules that choose sources, headers, options and external projects."""

import pytest
from rules import run_rules

UNIT = "csrc/unit.cu"
ROUTER = "csrc/fp32_router_gemm.cu"


@pytest.mark.parametrize(
    ("second", "is_merged"), [("alike.cu", True), ("absent.cu", False), ("other_arch.cu", False), ("moe.cu", False)]
)
def test_sources_merge_only_within_a_library_and_with_the_same_flags(tmp_path, second, is_merged):
    units = {UNIT: "sm_110", "csrc/alike.cu": "sm_80 compute_80", "csrc/other_arch.cu": "sm_110f"}
    more = "extension(_moe_C csrc/moe.cu)\nset_property(TARGET _moe_C PROPERTY CUDA_ARCHITECTURES 110-real)"
    files = {"csrc/moe.cu": "", "csrc/merged/both.cu": f'#include "unit.cu"\n#include "{second}"\n'}
    held = ["csrc/merged/both.cu"] if is_merged else [UNIT, "csrc/alike.cu"]
    expected = dict.fromkeys([*held, "csrc/moe.cu"], "sm_110") | {"csrc/other_arch.cu": "sm_110f"}
    assert run_rules(tmp_path, "thor", units, more, files).codes == expected


def test_pieces_take_a_sources_place_and_its_archs(tmp_path):
    outcome = run_rules(tmp_path, "spark", {ROUTER: "sm_120", "csrc/c3x/scaled_mm_sm120_fp8.cu": "sm_120f"})
    router = {f"csrc/pieces/fp32_router_gemm_{number}.cu": "sm_121" for number in (1, 2, 3)}
    assert outcome.codes == router | {f"csrc/pieces/scaled_mm_sm120_fp8_{number}.cu": "sm_120f" for number in (1, 2)}


def test_a_source_that_registers_ops_stays_whole(tmp_path):
    outcome = run_rules(tmp_path, "spark", {ROUTER: "sm_121"}, files={ROUTER: "STABLE_TORCH_LIBRARY_IMPL(_C) {}\n"})
    assert list(outcome.codes) == [ROUTER]


def test_the_tightest_compression_becomes_the_default_one(tmp_path):
    outcome = run_rules(tmp_path, "thor", {UNIT: ""}, "target_compile_options(_C PRIVATE -O3 --compress-mode=size)")
    assert outcome.properties["_C"]["COMPILE_OPTIONS"] == ["-O3", "--compress-mode=default"]


@pytest.mark.parametrize(("header", "lean"), [("", [UNIT]), ("cub::DeviceScan scan;\n", [])])
def test_only_sources_that_are_known_to_use_little_of_cub_get_the_lean_one(tmp_path, header, lean):
    files = {UNIT: "cub::BlockReduce sum;\n", "csrc/sort.cu": "cub::DeviceRadixSort sort;\n", "csrc/any.h": header}
    outcome = run_rules(tmp_path, "thor", {UNIT: "", "csrc/sort.cu": ""}, files=files, only="lean-cub")
    assert [source for source in outcome.codes if outcome.properties[source]["INCLUDE_DIRECTORIES"]] == lean


@pytest.mark.parametrize(("when", "included"), [("externals-not-compiled", []), ("externals-compiled", ["wanted"])])
def test_only_the_external_projects_that_are_to_be_compiled_are_included(tmp_path, when, included):
    modules = ("cmake/utils.cmake", "cmake/external_projects/wanted.cmake", "cmake/external_projects/other.cmake")
    text = "cmake_path(GET CMAKE_CURRENT_LIST_FILE STEM name)\ntarget_compile_definitions(_C PRIVATE ${name})\n"
    files = dict.fromkeys(modules, text) | {"kiln-externals/wanted/README": ""}
    more = "\n".join(f"include({module})" for module in modules)
    outcome = run_rules(tmp_path, "thor", {UNIT: ""}, more, files, when=[when])
    assert outcome.properties["_C"]["COMPILE_DEFINITIONS"] == ["utils", *included]
