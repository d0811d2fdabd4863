"""`build --compare`, against a stand-in for the official wheel whose ptxas is older than ours."""

import json
import shutil
import tarfile
import zipfile
from dataclasses import replace
from types import SimpleNamespace

import pytest
from conftest import make_compiler, private_cache
from hypothesis import given
from hypothesis import strategies as st
from support import CUTLASS_FILES, TOY, Compiler, commit, git, kiln, official_wheel

from vllm_kiln.base.files import hash_file
from vllm_kiln.kernels.code import make_comparable_name, read_codes
from vllm_kiln.kernels.cubin import read_cubin_options
from vllm_kiln.kernels.elf import read_library
from vllm_kiln.native.assembler import pin_exact_assembler, provision_assembler
from vllm_kiln.policy.known import unmangle

ONLY_PTX = "upstream ships them only as PTX for this GPU"
GEMM = "csrc/quantization/cutlass/scaled_mm_sm100.cu"


@pytest.fixture(scope="module")
def official(cache, tmp_path_factory):
    folder = tmp_path_factory.mktemp("official")
    ours = make_compiler(cache, "thor", folder, cuda=None).toolchain
    theirs = replace(ours, root=folder / "toolchain")
    (theirs.cuda / "bin").mkdir(parents=True)
    for place in ("", "cuda", "cuda/bin"):
        for entry in (ours.root / place).iterdir():
            if entry.name != "ptxas" and not (theirs.root / place / entry.name).exists():
                (theirs.root / place / entry.name).symlink_to(entry)
    older = provision_assembler(cache, pin_exact_assembler(cache, "13.2.78")).folder
    (theirs.cuda / "bin/ptxas").symlink_to(older / "nvidia/cu13/bin/ptxas")
    return official_wheel(Compiler(theirs, folder), folder)


def cutlass_mirror(folder, tile):
    commit(folder, CUTLASS_FILES | {"include/cutlass/cutlass.h": f"#define CUTLASS_TILE {tile}\n"})
    git(folder, "tag", "v1.0")
    return folder


def archive(tree, folder):
    with tarfile.open(path := folder / "vllm-0.35.0.tar.gz", "w:gz") as tar:
        tar.add(tree, "vllm-0.35.0")
    return path


@pytest.fixture(scope="module")
def matrix(profiles, official, tmp_path_factory):
    """An unchanged release with a cloned CUTLASS, built by a matrix without the comparison, and then twice with it.

    These are the first builds in a cache of their own, so that no other test decides what is found there.
    """
    folder = tmp_path_factory.mktemp("release")
    (root := folder / "cache").mkdir()
    settings = {
        "vllm": archive(TOY, folder),
        "release_wheel": official,
        "cutlass_url": cutlass_mirror(folder / "cutlass", 4),
    }
    text = "".join(f'{key} = "{value}"\n' for key, value in ({"profiles": profiles["thor"]} | settings).items())
    options = ["--cache-dir", private_cache(root), "--json"]

    def run(more):
        shutil.rmtree(root / "work", ignore_errors=True)
        (folder / "matrix.toml").write_text(text + more)
        result = kiln("matrix", "matrix.toml", *options, cwd=folder)
        assert result.code == 0, result.err
        [cell] = result.json["cells"]
        wheel = folder / cell["wheel"]
        manifest = json.loads(wheel.with_name("manifest.json").read_text())
        cubins = set(root.glob("cubins/*.fatbin"))
        return SimpleNamespace(status=cell["status"], wheel=wheel, manifest=manifest, cubins=cubins)

    runs = [run(more) for more in ("", "compare = true\n", "compare = true\n")]
    inputs = (f"--{key.replace('_', '-')}={value}" for key, value in settings.items())
    return SimpleNamespace(runs=runs, cache=root, options=["-p", profiles["thor"], *inputs, *options])


@pytest.fixture
def release(matrix):
    """The options that build the same release."""
    return matrix.options


def compared(*options, out):
    result = kiln("build", *options, "--compare", "--out", out)
    assert result.code == 0, result.err
    return result.json["manifest"]


def test_a_release_has_upstreams_kernels_and_the_wheel_of_a_plain_build(matrix, profiles, official):
    plain, checked, _ = matrix.runs
    assert ("comparison" in plain.manifest, list(plain.manifest["verification"]["compilers"])) == (False, ["13.2.86"])
    assert kiln("verify", official, "-p", profiles["thor"], "--json").json["compilers"] == {"13.2.78": 3}
    assert checked.cubins > plain.cubins, "the two ptxas must differ for this test to tell"
    assert checked.manifest["comparison"] == {
        "wheel": official.name,
        "same": 3,
        "different": [],
        "explained": {},
        "not_compared": {ONLY_PTX: 4},
    }
    assert checked.manifest["wheel"] == plain.manifest["wheel"]
    assert {unit["cached"] for unit in plain.manifest["units"]} == {False}
    assert {unit["cached"] for unit in checked.manifest["units"]} == {True}, "no front end runs twice"


def test_a_matrix_cell_is_built_again_once_it_asks_for_the_comparison(matrix):
    assert [run.status for run in matrix.runs] == ["built", "built", "unchanged"]
    last = matrix.runs[-1]
    assert (last.manifest["comparison"]["same"], last.manifest["wheel"]["sha256"]) == (3, hash_file(last.wheel))


def test_an_index_shows_the_comparison(matrix, tmp_path):
    assert kiln("index", matrix.runs[-1].wheel.parent, "--out", tmp_path).code == 0
    assert "3 of 3 kernels are the same" in (tmp_path / "index.html").read_text()


def test_a_unit_whose_ptx_is_gone_from_the_cache_is_compiled_again(matrix, release, tmp_path):
    for file in matrix.cache.glob("ptx/*.zip"):
        with zipfile.ZipFile(file) as ptx:
            if any(b"rms_norm_kernel" in ptx.read(name) for name in ptx.namelist()):
                file.unlink()
    again = compared(*release, out=tmp_path)
    assert [unit["source"] for unit in again["units"] if not unit["cached"]] == ["csrc/layernorm.cu"]
    first = matrix.runs[1].manifest
    assert (again["comparison"], again["wheel"]) == (first["comparison"], first["wheel"])
    assert not list(matrix.cache.glob("work/*/build/CMakeFiles/*.dir/**/*.ptx"))


def test_a_patch_to_one_kernel_shows_as_that_kernel_alone(release, tmp_path):
    commit(checkout := shutil.copytree(TOY, tmp_path / "checkout"))
    norm = checkout / "csrc/layernorm.cu"
    norm.write_text(norm.read_text().replace("*= rsqrtf", "+= rsqrtf"))
    git(checkout, "diff", f"--output={tmp_path / 'add.patch'}")
    comparison = compared(*release, "--patch", tmp_path / "add.patch", out=tmp_path)["comparison"]
    assert (comparison["same"], list(map(unmangle, comparison["different"]))) == (2, ["rms_norm_kernel"])


def test_a_patch_to_the_flags_and_a_new_kernel_are_not_put_down_to_another_cutlass(release, tmp_path):
    more = "set_property(SOURCE csrc/entry.cu APPEND PROPERTY COMPILE_OPTIONS -include ${CMAKE_SOURCE_DIR}/csrc/new.h)"
    commit(checkout := shutil.copytree(TOY, tmp_path / "checkout"))
    with (checkout / "CMakeLists.txt").open("a") as lists:
        lists.write(f'set_property(SOURCE {GEMM} APPEND PROPERTY COMPILE_OPTIONS "-Xcicc=-O0")\n{more}\n')
    commit(checkout, {"csrc/new.h": "__global__ void added_kernel(int* x) { ++*x; }\n"})
    (tmp_path / "flags.patch").write_text(git(checkout, "show") + "\n")
    comparison = compared(*release, "--cutlass", "bundled", "--patch", tmp_path / "flags.patch", out=tmp_path)[
        "comparison"
    ]
    assert sorted(map(unmangle, comparison["different"])) == ["added_kernel", "gemm_enable_sm100"]


def test_a_difference_in_an_unchanged_release_fails_the_build(release, tmp_path):
    """The mirror calls another CUTLASS by the pinned tag."""
    options = [*release, "--cutlass-url", cutlass_mirror(tmp_path / "cutlass", 8), "--out", tmp_path / "dist"]
    result = kiln("build", *options, "--compare")
    [finding] = result.errors("kernels-differ")
    assert (result.code, len(finding["evidence"]), unmangle(finding["evidence"][0])) == (1, 1, "gemm_enable_sm100")
    assert not (tmp_path / "dist").exists()


def test_what_another_cutlass_or_arch_changes_is_not_compared(release, profiles, official, toy, tmp_path):
    (toy / GEMM).write_text((toy / GEMM).read_text().replace("CUTLASS_TILE", "8"))
    options = [*release, "--vllm", archive(toy, tmp_path), "--cutlass", "bundled"]
    comparison = compared(*options, out=tmp_path)["comparison"]
    assert comparison["not_compared"] == {ONLY_PTX: 4, "they are built with another CUTLASS than upstream's": 1}
    assert (comparison["same"], comparison["different"]) == (2, [])
    # A Spark runs upstream's sm_120 code, and ours is for sm_121.
    spark = compared(*release, "-p", profiles["spark"], out=tmp_path / "spark")["comparison"]
    assert (spark["same"], spark["different"]) == (2, [])


def test_what_another_series_of_the_compiler_changes_is_not_compared(release, arm_wheel, tmp_path):
    result = kiln("build", *release, "--release-wheel", arm_wheel, "--compare", "--out", tmp_path)
    assert (result.code, "To compare them all, pass --cuda 13.0." in result.err) == (0, True), result.err
    assert result.json["manifest"]["comparison"]["not_compared"]["upstream's compiler is of another CUDA series"] >= 1


def test_there_is_nothing_to_compare_where_nothing_is_compiled(release):
    result = kiln("plan", *release, "--compare", "--reuse-release")
    assert (result.code, "--compare has no use" in result.err) == (2, True)


def cubin_of(compiler, source, *flags):
    library = read_library("unit", compiler.unit(source, "sm_110", *flags))
    with library.file.open("rb") as stream:
        return library.containers[0].images[0].code(stream)


def code_of(compiler, source):
    return read_codes(cubin_of(compiler, source))["kernel"]


SAYS = '#include <cstdio>\n%s\nextern "C" __global__ void kernel(float* x) { if (x[0] > %s) printf("%s"); }'
NEIGHBOUR = "__device__ int table[4] = {1}; __global__ void other(int* x) { x[0] = table[x[1]]; }"


def test_another_slot_of_the_same_address_is_told_from_another_address_or_number(arm):
    alone = code_of(arm, SAYS % ("", 1, "big"))
    moved = code_of(arm, SAYS % (NEIGHBOUR, 1, "big"))
    assert (moved.is_same(alone), moved.differs_only_in_slots(alone)) == (False, True)
    for limit, text in ((2, "big"), (1, "small")):
        assert not code_of(arm, SAYS % (NEIGHBOUR, limit, text)).differs_only_in_slots(alone)


def test_the_same_instructions_with_another_variable_are_a_difference(arm):
    source = '__device__ int %s[4]; extern "C" __global__ void kernel(int* x) { x[0] = %s[x[1]]; }'
    first, second = (code_of(arm, source % (name, name)) for name in ("even", "odd"))
    assert (first.instructions == second.instructions, first.is_same(second)) == (True, False)


def test_other_indexing_is_told_from_other_work(arm):
    source = 'extern "C" __global__ void kernel(float* x, int* at) { x[%s] = %s; }'
    index = "at[0] * 5 + threadIdx.x"
    work = "x[1] * 2.5f"
    first = code_of(arm, source % (index, work))
    others = [("at[0] * 5 + threadIdx.x * blockIdx.x", work), (index.replace("5", "7"), work)]
    others += [(others[0][0], other) for other in ("x[1] + 2.5f", "x[1] * 3.5f", "x[2] * 2.5f", "-x[1] * 2.5f")]
    assert [code_of(arm, source % parts).differs_only_in_indexing(first) for parts in others] == [True, *[False] * 5]


def test_a_table_or_shared_memory_of_another_size_is_a_difference(arm):
    source = """__constant__ float table[2] = {1, %d};
    extern "C" __global__ void kernel(int* x) {
      __shared__ volatile int row[%d]; row[x[2]] = 1; x[0] = table[x[1]] + row[0];
    }"""
    first, *others = (code_of(arm, source % values) for values in ((2, 64), (3, 64), (2, 128)))
    assert [(code.instructions == first.instructions, code.is_same(first)) for code in others] == [(True, False)] * 2


@pytest.mark.parametrize("body", ["x[0] = 1;", "__shared__ volatile int row[3]; row[x[1]] = 1; x[0] = row[0];"])
def test_a_neighbours_dynamic_shared_memory_is_no_difference(arm, body):
    source = f'extern "C" __global__ void kernel(int* x) {{ {body} }}'
    neighbour = "__global__ void other(int* x) { extern __shared__ int rest[]; x[0] = rest[x[1]]; }"
    assert code_of(arm, source + neighbour).is_same(code_of(arm, source))


def test_the_second_assembly_has_the_options_of_the_first(arm):
    cubin = cubin_of(arm, SAYS % ("", 1, "big"), "-Xptxas=-O2,--maxrregcount=64")
    assert read_cubin_options(cubin) == ["-maxrregcount", "64", "-O2"]


@given(st.text("abc_0123456789", min_size=1, max_size=60), st.sampled_from(["4vllm", "5sm100", ""]))
def test_a_name_is_the_same_in_every_unit(unit, outer):
    namespace = f"_GLOBAL__N__{unit}"
    assert make_comparable_name(f"_ZN{outer}{len(namespace)}{namespace}4normEPf") == f"_ZN{outer}4normEPf"
