"""Small units that compile together."""

import json
import re
import sys

import pytest
from support import ROOT, kiln, write_files

from vllm_kiln.base.errors import InputError
from vllm_kiln.kernels.subject import read_wheel
from vllm_kiln.pipeline.compile.costs import Cost
from vllm_kiln.pipeline.merge.groups import HOMES, choose_groups
from vllm_kiln.pipeline.workspace import launcher
from vllm_kiln.pipeline.workspace.journal import read_journal
from vllm_kiln.records.plan import Plan, Unit
from vllm_kiln.records.stored import read_lock
from vllm_kiln.workflows.bench.run import choose_units, plan_rounds
from vllm_kiln.workflows.bench.sides import KernelDigest, compare_kernels, digest_kernels

MARLIN = "quantization/marlin/marlin.cu"
GEMM = "quantization/cutlass/scaled_mm_sm100.cu"
SMALL = ["csrc/activation_kernels.cu", "csrc/cuda_view.cu", "csrc/pos_encoding_kernels.cu"]
# Names that only the preprocessor puts together, and that no reading of the source finds.
TWICE = "#define DECLARE(a, b) static int a##b = 1;\nDECLARE(tw, ice)\n#undef DECLARE\n"
PASTED = "#define TEXT(x) #x\n#define VALUE(x) TEXT(x)\n#define ON(x) VALUE(ON_##x)\nauto text = ON(DEVICE);\n"


def merge(toy):
    groups = {"core.cu": ["layernorm.cu", "entry.cu"], "gemm.cu": [MARLIN]}
    texts = {name: "".join(f'#include "{source}"\n' for source in group) for name, group in groups.items()}
    write_files(toy / "csrc/merged", texts)


def contents(folder):
    """Each library's kernels with their machine code, and the symbols that it imports."""
    libraries = read_wheel(next(folder.glob("*.whl")), folder / "tree").libraries
    code = {(library.name, kernel) for library in libraries for kernel in digest_kernels(library)}
    return code | {(library.name, symbol.name) for library in libraries for symbol in library.imports}


def test_merged_units_hold_the_same_kernels(profiles, arm_wheel, toy, tmp_path):
    options = ["--profile", profiles["thor"], "--vllm", toy, "--release-wheel", arm_wheel, "--cutlass", "bundled"]
    merge(toy)
    for name, skipping, count in (("merged", [], 2), ("apart", ["--skip-patch", "merge-small-units"], 0)):
        built = kiln("build", *options, *skipping, "--out", tmp_path / name, "--json")
        assert built.code == 0, built.err
        assert sum("csrc/merged/" in unit["source"] for unit in built.json["manifest"]["units"]) == count
    assert contents(tmp_path / "apart") == contents(tmp_path / "merged") != set()


def test_merged_units_keep_their_family_and_a_partial_build_that_leaves_one_out_resumes(profiles, arm_wheel, toy):
    options = ["--profile", profiles["thor"], "--vllm", toy, "--release-wheel", arm_wheel, "--cutlass", "bundled"]
    merge(toy)
    first, again = (kiln("plan", *options, "--families", "none", "--json") for _ in range(2))
    assert again.code == 0, again.err
    assert {(unit["source"], unit["family"], *unit["merges"]) for unit in first.json["units"]} == {
        ("csrc/bindings.cpp", "core"),
        ("csrc/merged/core.cu", "core", "csrc/layernorm.cu", "csrc/entry.cu"),
        ("csrc/merged/gemm.cu", "marlin", f"csrc/{MARLIN}"),
        (f"csrc/{GEMM}", "cutlass_fp8_sm100"),
        ("csrc/moe/topk.cu", "moe"),
    }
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
    assert {SMALL[0], "csrc/merged/cuda_view_and_1_more.cu"} <= units

    (tmp_path / "other.lock").write_text(json.dumps(lock | {"merged": [SMALL]}))
    clashing = build("--locked", tmp_path / "other.lock")
    assert clashing.code == 1
    assert "shared_name" in clashing.out

    append(small / SMALL[2], "__global__ void edited() {}\n")
    compiled = [unit["source"] for unit in build().json["manifest"]["units"] if not unit["cached"]]
    assert compiled == ["csrc/merged/activation_kernels_and_1_more.cu"]


def test_a_printf_for_debugging_moves_no_source(small):
    append(small / SMALL[1], '#include <cstdio>\n__global__ void debug() { printf("here"); }\n')
    units = tuple(Unit(source=source, library="_C", family="core", cuda=True) for source in SMALL)
    costs = dict.fromkeys(SMALL, Cost(10, 500))
    assert choose_groups(small, Plan(targets=("_C",), units=units), dict.fromkeys(SMALL), costs) == [tuple(SMALL)]


@pytest.mark.parametrize(
    ("hidden", "reason"),
    [
        ({0: TWICE, 1: TWICE}, "twice"),
        ({0: "#define ON_DEVICE 1\n", 1: PASTED}, "change cuda_view.cu"),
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


def test_a_group_is_not_blamed_for_what_fails_apart_too(build, small, profiles, arm_wheel):
    append(small / SMALL[0], "#error as if the disk were full\n")
    assert "so compile apart" in " ".join(build().err.split())
    options = ["--profile", profiles["thor"], "--cutlass", "bundled", "--release-wheel", arm_wheel]
    units = kiln("plan", *options, "--vllm", small, "--json").json["units"]
    assert "csrc/merged/activation_kernels_and_2_more.cu" in [unit["source"] for unit in units]


def test_only_a_source_that_needs_the_real_headers_gets_them(build, small, cache):
    # These are found after the lean ones, and before CUDA's own, which take long to parse.
    stand_ins = {
        "cub/cub.cuh": "cub { struct DeviceScan {}; }",
        "thrust/complex.h": "thrust { template <class> struct complex {}; }",
    }
    write_files(small / "csrc", {name: f"namespace {text}\n" for name, text in stand_ins.items()})
    append(small / SMALL[0], "#include <cub/cub.cuh>\nusing namespace cub;\nint size = sizeof(DeviceScan);\n")
    complex_numbers = "#include <thrust/complex.h>\nusing thrust ::complex;\n"
    append(small / "csrc/entry.cu", complex_numbers + "int pair_size = sizeof(complex<float>);\n")
    append(small / "csrc/layernorm.cu", complex_numbers + "static_assert(CUB_VERSION && THRUST_VERSION);\n")
    sources = f"{SMALL[0]} csrc/entry.cu csrc/layernorm.cu"
    append(small / "CMakeLists.txt", f"set_property(SOURCE {sources} APPEND PROPERTY COMPILE_OPTIONS -std=c++17)\n")
    result = build()
    assert result.code == 0, result.err
    assert (cache.root / "work/thor-0.35.0/build.log").read_text().count("Compiled again without the lean") == 2


def test_a_units_cost_counts_the_try_with_lean_headers(arm, tmp_path):
    large = f"int numbers[] = {{{'1,' * 2_000_000}}};\n#error\n"
    write_files(tmp_path, {"lean-headers/a.h": large, "whole/a.h": "", "unit.cpp": "#include <a.h>\n"})
    journal = tmp_path / "journal"
    folders = [f"-I{tmp_path / name}" for name in ("lean-headers", "whole")]
    command = [arm.toolchain.gnu("g++"), *folders, "-c", tmp_path / "unit.cpp", "-o", tmp_path / "unit.o"]
    arm.run("env", "CCACHE_DISABLE=1", sys.executable, "-I", launcher.__file__, journal, tmp_path, *command)
    assert read_journal(journal)["unit.cpp"].peak_mib > 100


@pytest.mark.parametrize("source", ["/etc/passwd.cu", "csrc/../../x.cu", 'csrc/a"\n#include "b.cu'])
def test_a_lock_merges_only_sources_of_vllm(source, tmp_path):
    def read_with(second):
        lock = json.loads((ROOT / "tests/data/formats/1/kiln.lock").read_text())
        (tmp_path / "kiln.lock").write_text(json.dumps(lock | {"merged": [["csrc/a.cu", second]]}))
        return read_lock(tmp_path / "kiln.lock")

    assert read_with("csrc/b/c.cu").merged
    with pytest.raises(InputError, match=r"merged\.0"):
        read_with(source)


def test_a_bench_of_a_merged_source_gives_stock_the_whole_group():
    def plan(**merges):
        units = (Unit(source=name, library="_C", family="core", cuda=True, merges=merges[name]) for name in merges)
        return Plan(targets=("_C",), units=tuple(units))

    ours = plan(both=("x", "y"), z=())
    stock = plan(x=(), y=(), z=(), only_stock=())
    for pattern in map(re.compile, ("x", "both")):
        assert [unit.source for unit in choose_units(ours, pattern, ours)] == ["both"]
        assert [unit.source for unit in choose_units(stock, pattern, ours)] == ["x", "y"]
    turns = plan_rounds(ours.units, stock.units, {"both": 10, "z": 20})
    assert turns == [(["z"], ["z", "only_stock"]), (["both"], ["x", "y"])]


def test_the_bench_tells_changed_code_from_code_for_another_arch():
    def side(*texts):
        return {KernelDigest(*text.split()) for text in texts}

    stock = side("norm sm_110 a", "norm sm_103a b", "rope sm_110 c", "marlin sm_80 d", "c2x sm_80 e")
    ours = side("norm sm_110 a", "rope sm_110 x", "marlin sm_110 y", "new sm_110 z")
    expected = {"same": "norm", "changed": "rope", "other_arch": "marlin", "only_stock": "c2x", "only_kiln": "new"}
    assert compare_kernels(stock, ours) == {fate: [name] for fate, name in expected.items()}


def test_a_source_that_is_added_or_removed_disturbs_only_its_own_group(tmp_path):
    listed = HOMES.read_text().split()
    added = ["csrc/aaa.cu", "csrc/fused_one.cu", "csrc/fused_two.cu", "csrc/moe/topk_three.cu"]
    write_files(tmp_path, dict.fromkeys([*listed, *added], '#include "torch/large.h"\n'))

    def group(sources):
        plan = Plan(targets=(), units=[Unit(source=name, library="_C", family="core", cuda=True) for name in sources])
        return set(choose_groups(tmp_path, plan, dict.fromkeys(sources), dict.fromkeys(sources, Cost(20, 500))))

    everything = group([*listed, *added])
    assert everything == {*(tuple(home.split()) for home in HOMES.read_text().split("\n\n")), tuple(added[1:3])}
    for removed in [*listed[::5], *added]:
        rest = group([name for name in (*listed, *added) if name != removed])
        assert all(removed in members for members in everything - rest)
        assert len(rest - everything) <= 1
