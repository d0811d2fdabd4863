"""Small units that compile together."""

import json
import re
import sys
from importlib import import_module

import pytest
from bench_sides import kernels
from support import ROOT, TOY, kiln, write_files

from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.kernels.subject import read_wheel
from vllm_kiln.pipeline.workspace import launcher
from vllm_kiln.pipeline.workspace.journal import read_journal
from vllm_kiln.records.lock import Lock
from vllm_kiln.records.plan import Plan, Unit
from vllm_kiln.sources.patches import Patch, superseded_patches
from vllm_kiln.sources.vllm import Source

# vllm-0.35.0.tar.gz, as PyPI lists it.
RELEASE = "758a8282ddf63ef398bed8a94f4721f7030c97b87a9224ff3fae7039d83a538a"
MARLIN = "quantization/marlin/marlin.cu"
GEMM = "quantization/cutlass/scaled_mm_sm100.cu"
SMALL = ["csrc/cache_kernels.cu", "csrc/pos_encoding_kernels.cu", "csrc/sampler.cu"]
# Names that only the preprocessor puts together, and that no reading of the source finds.
TWICE = "#define DECLARE(a, b) static int a##b = 1;\nDECLARE(tw, ice)\n#undef DECLARE\n"
PASTED = "#define TEXT(x) #x\n#define VALUE(x) TEXT(x)\n#define ON(x) VALUE(ON_##x)\nauto text = ON(DEVICE);\n"


def test_the_released_filter_keeps_a_patch_to_its_own_archive():
    limited = [it for it in superseded_patches() if it.only_archive][:1]
    mine = Patch("mine", b"--- a/csrc/ops.h\n+++ b/csrc/ops.h\n@@ -1 +1 @@\n-a\n+b\n")
    holding_patches = import_module("vllm_kiln.pipeline.request").holding_patches

    def kept(patches, archive):
        return holding_patches(patches, Source("vllm-0.35.0.tar.gz", archive, TOY, "0.35.0"), find_profile("thor"))

    assert kept(limited, RELEASE) == limited != []
    assert kept(limited, "0" * 64) == []
    assert kept([mine, *limited], RELEASE) == [mine]


def merge(toy, groups):
    write_files(toy / "csrc/merged", {name: "".join(f'#include "{it}"\n' for it in g) for name, g in groups.items()})


def contents(folder):
    """Each library's kernels with their machine code, and the symbols that it imports."""
    libraries = read_wheel(next(folder.glob("*.whl")), folder / "tree").libraries
    return {(it.name, item) for it in libraries for item in (*kernels(it), *(symbol.name for symbol in it.imports))}


def test_merged_units_hold_the_same_kernels_and_keep_their_family(profiles, arm_wheel, toy, tmp_path):
    groups = {
        "core.cu": ["layernorm.cu", "entry.cu"],
        "gemm.cu": [MARLIN],
        "a_missing_source.cu": ["entry.cu", "absent.cu"],
        "a_second_arch.cu": ["entry.cu", GEMM],
        "a_second_library.cu": ["entry.cu", "moe/topk.cu"],
    }
    options = ["--profile", profiles["thor"], "--vllm", toy, "--release-wheel", arm_wheel, "--cutlass", "bundled"]
    merge(toy, groups)

    plan = kiln("plan", *options, "--json").json
    assert {(it["source"], it["family"], *it["merges"]) for it in plan["units"] if it["cuda"]} == {
        ("csrc/merged/core.cu", "core", "csrc/layernorm.cu", "csrc/entry.cu"),
        ("csrc/merged/gemm.cu", "marlin", f"csrc/{MARLIN}"),
        (f"csrc/{GEMM}", "cutlass_fp8_sm100"),
        ("csrc/moe/topk.cu", "moe"),
    }
    for name, arguments in (("merged", options), ("apart", [*options, "--skip-patch", "merge-small-units"])):
        built = kiln("build", *arguments, "--out", tmp_path / name)
        assert built.code == 0, built.err
    assert contents(tmp_path / "apart") == contents(tmp_path / "merged") != set()


def test_a_partial_build_that_leaves_out_a_merged_unit_resumes(profiles, arm_wheel, toy):
    options = ["--profile", profiles["thor"], "--vllm", toy, "--release-wheel", arm_wheel, "--cutlass", "bundled"]
    merge(toy, {"gemm.cu": [MARLIN]})
    options += ["--families", "none", "--json"]
    first, again = kiln("plan", *options), kiln("plan", *options)
    assert again.code == 0, again.err
    assert first.json["families"]["marlin"]["origin"] == "left out"
    assert again.json["units"] == first.json["units"]


@pytest.fixture
def small(toy):
    """The small project with three more sources, which parse a header of torch's as vLLM's do."""
    write_files(toy / "csrc", {"torch/large.h": "#pragma once\n"})
    for number, name in enumerate(SMALL):
        (toy / name).write_text(f'#include "torch/large.h"\n__global__ void fill_{number}(int* to) {{ *to = 1; }}\n')
    lists = toy / "CMakeLists.txt"
    lists.write_text(lists.read_text().replace("csrc/entry.cu", " ".join(["csrc/entry.cu", *SMALL]), 1))
    return toy


@pytest.fixture
def build(profiles, arm_wheel, small, tmp_path):
    def run(*more):
        options = more or ["--profile", profiles["thor"], "--cutlass", "bundled"]
        return kiln("build", *options, "--vllm", small, "--release-wheel", arm_wheel, "--out", tmp_path, "--json")

    return run


def append(file, text):
    file.write_text(file.read_text() + text)


def merged(folder):
    return json.loads((folder / "kiln.lock").read_text()).get("merged", [])


def test_groups_come_from_the_source_and_a_lock_pins_them(build, small, tmp_path):
    append(small / SMALL[0], "static int shared_name() { return 1; }\n")
    append(small / SMALL[1], "static int shared_name() { return 2; }\n")
    first = build()
    assert first.code == 0, first.err
    assert merged(tmp_path) == [[SMALL[0], SMALL[2]]]

    lock = json.loads((tmp_path / "kiln.lock").read_text())
    (tmp_path / "other.lock").write_text(json.dumps(lock | {"merged": [SMALL[1:]]}))
    locked = build("--locked", tmp_path / "other.lock")
    assert locked.code == 0, locked.err
    units = {unit["source"] for unit in locked.json["manifest"]["units"]}
    assert {SMALL[0], "csrc/merged/pos_encoding_kernels_and_1_more.cu"} <= units

    (tmp_path / "other.lock").write_text(json.dumps(lock | {"merged": [SMALL]}))
    clashing = build("--locked", tmp_path / "other.lock")
    assert clashing.code == 1
    assert "shared_name" in clashing.out

    append(small / SMALL[2], "__global__ void edited() {}\n")
    compiled = [unit["source"] for unit in build().json["manifest"]["units"] if not unit["cached"]]
    assert compiled == ["csrc/merged/cache_kernels_and_1_more.cu"]


def test_a_printf_for_debugging_moves_no_source(profiles, arm_wheel, small):
    append(small / SMALL[1], '#include <cstdio>\n__global__ void debug() { printf("here"); }\n')
    options = ["--profile", profiles["thor"], "--vllm", small, "--release-wheel", arm_wheel, "--cutlass", "bundled"]
    units = kiln("plan", *options, "--json").json["units"]
    assert [it["merges"] for it in units if it["merges"]] == [SMALL]


@pytest.mark.parametrize(
    ("hidden", "reason"),
    [
        ({0: TWICE, 1: TWICE}, "twice"),
        ({0: "#define ON_DEVICE 1\n", 1: PASTED}, "change pos_encoding_kernels.cu"),
    ],
    ids=["a clash", "a silent change"],
)
def test_a_group_that_fails_is_compiled_apart(build, small, tmp_path, hidden, reason):
    for number, text in hidden.items():
        append(small / SMALL[number], text)
    result = build()
    assert result.code == 0, result.err
    assert re.search(rf"do not compile together, and so compile apart: .*{reason}", " ".join(result.err.split()))
    assert merged(tmp_path) == []
    assert set(SMALL) <= {unit["source"] for unit in result.json["manifest"]["units"]}


def test_only_a_source_that_needs_the_real_headers_gets_them(build, small, cache):
    append(small / SMALL[0], "#include <cub/cub.cuh>\nusing namespace cub;\nint size = sizeof(DeviceScan);\n")
    complex_numbers = "#include <thrust/complex.h>\nusing thrust ::complex;\n"
    append(small / "csrc/entry.cu", complex_numbers + "int pair_size = sizeof(complex<float>);\n")
    append(small / "csrc/layernorm.cu", complex_numbers + "static_assert(CUB_VERSION && THRUST_VERSION);\n")
    append(small / "CMakeLists.txt", "set_property(TARGET _C PROPERTY CUDA_STANDARD 17)\n")
    result = build()
    assert result.code == 0, result.err
    assert (cache.root / "work/thor-0.35.0/build.log").read_text().count("Compiled again without the lean") == 2


def test_a_units_cost_counts_the_try_with_lean_headers(arm, tmp_path):
    large = f"int numbers[] = {{{'1,' * 2_000_000}}};\n#error\n"
    write_files(tmp_path, {"lean-headers/a.h": large, "whole/a.h": "", "unit.cpp": "#include <a.h>\n"})
    journal, folders = tmp_path / "journal", [f"-I{tmp_path / name}" for name in ("lean-headers", "whole")]
    command = [arm.toolchain.gnu("g++"), *folders, "-c", tmp_path / "unit.cpp", "-o", tmp_path / "unit.o"]
    arm.run("env", "CCACHE_DISABLE=1", sys.executable, "-I", launcher.__file__, journal, tmp_path, *command)
    assert read_journal(journal)["unit.cpp"].peak_mib > 100


@pytest.mark.parametrize("source", ["/etc/passwd.cu", "csrc/../../x.cu", 'csrc/a"\n#include "b.cu'])
def test_a_lock_merges_only_sources_of_vllm(source):
    lock = json.loads((ROOT / "tests/data/formats/1/kiln.lock").read_text())
    assert Lock.model_validate(lock | {"merged": [["csrc/a.cu", "csrc/b/c.cu"]]}).merged
    with pytest.raises(ValueError, match="merged"):
        Lock.model_validate(lock | {"merged": [["csrc/a.cu", source]]})


def test_a_bench_of_a_merged_source_gives_stock_the_whole_group():
    bench = import_module("bench")

    def plan(**units):
        made = (Unit(source=name, library="_C", family="core", cuda=True, merges=it) for name, it in units.items())
        return Plan(targets=("_C",), units=tuple(made))

    ours, stock = plan(both=("x", "y"), z=()), plan(x=(), y=(), z=(), only_stock=())
    for pattern in map(re.compile, ("x", "both")):
        assert [it.source for it in bench.chosen_units(ours, pattern, ours)] == ["both"]
        assert [it.source for it in bench.chosen_units(stock, pattern, ours)] == ["x", "y"]
    turns = bench.rounds(ours.units, stock.units, {"both": 10, "z": 20})
    assert turns == [(["z"], ["z", "only_stock"]), (["both"], ["x", "y"])]


def test_the_bench_tells_changed_code_from_code_for_another_arch():
    script = import_module("bench_sides")

    def side(*texts):
        return {script.Kernel(*text.split()) for text in texts}

    stock = side("norm sm_110 a", "norm sm_103a b", "rope sm_110 c", "marlin sm_80 d", "c2x sm_80 e")
    ours = side("norm sm_110 a", "rope sm_110 x", "marlin sm_110 y", "new sm_110 z")
    expected = {"same": "norm", "changed": "rope", "other_arch": "marlin", "only_stock": "c2x", "only_kiln": "new"}
    assert script.kernels_by_fate(stock, ours) == {fate: [name] for fate, name in expected.items()}
