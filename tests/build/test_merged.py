"""Small units that compile together."""

import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import ROOT, TOY, kiln, write_files

from vllm_kiln.build.inputs.request import holding_patches
from vllm_kiln.files import PACKAGE, shipped
from vllm_kiln.records.plan import Plan, Unit
from vllm_kiln.sources.index import Index
from vllm_kiln.sources.patches import Patch, apply_patch, shipped_patches
from vllm_kiln.sources.vllm import Source, open_source
from vllm_kiln.targets.profile import find_profile

SAME_KERNELS = ROOT / "scripts/same_kernels.py"
CHECK_MERGED = SAME_KERNELS.with_name("check_merged.py")
# vllm-0.35.0.tar.gz, as PyPI lists it.
RELEASE = "758a8282ddf63ef398bed8a94f4721f7030c97b87a9224ff3fae7039d83a538a"
MARLIN = "quantization/marlin/marlin.cu"
GEMM = "quantization/cutlass/scaled_mm_sm100.cu"


def touching(path):
    return Patch("mine", f"--- a/{path}\n+++ b/{path}\n@@ -1 +1 @@\n-a\n+b\n".encode())


def kept(archive=RELEASE, mine=(), profile=None, tree=TOY):
    source = Source("vllm-0.35.0.tar.gz", archive, tree, "0.35.0")
    patches = holding_patches([*mine, *shipped_patches("0.35.0")], source, profile or find_profile("thor"))
    return {patch.name for patch in patches}


def test_only_the_checked_sources_are_merged():
    every = {patch.name for patch in shipped_patches("0.35.0")}
    apart = every - {"merge-small-units"}
    assert kept() == every != apart
    assert kept(mine=[touching("vllm/envs.py")]) == every | {"mine"}
    assert kept(mine=[touching("csrc/ops.h")]) == apart | {"mine"}
    assert kept(archive="0" * 64) == apart
    mention = Patch("mine", b"--- a/vllm/envs.py\n+++ b/vllm/envs.py\n@@ -1 +1 @@\n-a\n+# See csrc/ops.h\n")
    assert kept(mine=[mention]) == every | {"mine"}


@pytest.mark.release
@pytest.mark.parametrize("version", ["0.35.0", "0.36.0"])
def test_a_checkout_with_the_kernels_of_a_checked_release_is_merged(cache, version):
    release = open_source(Index(cache).sdist("vllm", version), cache)
    assert "merge-small-units" in kept(archive=release.sha256) & kept(archive="0" * 64, tree=release.tree)


def test_a_profile_with_families_of_its_own_keeps_its_sources_apart():
    thor = find_profile("thor")
    own = thor.catalogue["marlin"].model_copy(update={"name": "mine"})
    assert "merge-small-units" not in kept(profile=thor.model_copy(update={"family": (own,)}))


@pytest.mark.parametrize("profile", ["thor", "spark", "ampere", "hopper"])
def test_each_shipped_group_is_of_one_family_and_shares_no_source(toy, profile):
    apply_patch(next(it for it in shipped_patches("0.35.0") if it.name == "merge-small-units"), toy, "0.35.0")
    groups = [
        [line.split('"')[1] for line in file.read_text().splitlines() if line.startswith("#include")]
        for file in toy.glob("csrc/merged/*.cu")
    ]
    profile = find_profile(profile)
    families = [{profile.catalogue.of_source("_C", f"csrc/{it}", profile.families).name for it in g} for g in groups]
    assert {len(names) for names in families} == {1}
    # Each release has one of these two sources, and so one of the two groups that hold them.
    for absent in ("quantization/gptq/q_gemm.cu", "quantization/gptq/shuffle.cu"):
        sources = [source for group in groups if absent not in group for source in group]
        assert len(set(sources)) == len(sources)


def test_each_shipped_group_has_a_measured_cost():
    patch = next(it for it in shipped_patches("0.35.0") if it.name == "merge-small-units")
    groups = re.findall(r"(?m)^\+\+\+ b/(csrc/merged/.+)", patch.content.decode())
    assert (
        sorted(groups)
        == sorted(re.findall(r"(?m)^csrc/merged/\S+", (PACKAGE / "build/compile/tables/costs.tsv").read_text()))
        != []
    )


def merge(toy, groups):
    """Gives the option that has the toy's groups merged."""
    write_files(toy / "csrc/merged", {name: "".join(f'#include "{it}"\n' for it in g) for name, g in groups.items()})
    return ["--patch", shutil.copy(next(shipped("patches").glob("*-merge-small-units.patch")), toy.parent)]


def same_kernels(*folders):
    wheels = [next(folder.glob("*.whl")) for folder in folders]
    return subprocess.run([sys.executable, SAME_KERNELS, *wheels], capture_output=True, text=True)


def test_merged_units_hold_the_same_kernels_and_keep_their_family(profiles, arm_wheel, toy, tmp_path):
    groups = {
        "core.cu": ["layernorm.cu", "entry.cu"],
        "gemm.cu": [MARLIN],
        "a_missing_source.cu": ["entry.cu", "absent.cu"],
        "a_second_arch.cu": ["entry.cu", GEMM],
        "a_second_library.cu": ["entry.cu", "moe/topk.cu"],
    }
    norm = toy / "csrc/layernorm.cu"
    norm.write_text(norm.read_text().replace("rsqrtf", "sqrtf"))
    options = ["--profile", profiles["thor"], "--vllm", toy, "--release-wheel", arm_wheel, "--cutlass", "bundled"]
    merging = [*options, *merge(toy, groups)]

    plan = kiln("plan", *merging, "--json").json
    assert {(it["source"], it["family"], *it["merges"]) for it in plan["units"] if it["cuda"]} == {
        ("csrc/merged/core.cu", "core", "csrc/layernorm.cu", "csrc/entry.cu"),
        ("csrc/merged/gemm.cu", "marlin", f"csrc/{MARLIN}"),
        (f"csrc/{GEMM}", "cutlass_fp8_sm100"),
        ("csrc/moe/topk.cu", "moe"),
    }
    for name, arguments in (("merged", merging), ("apart", options)):
        built = kiln("build", *arguments, "--out", tmp_path / name)
        assert built.code == 0, built.err
    compared = same_kernels(tmp_path / "apart", tmp_path / "merged")
    assert compared.returncode == 0, compared.stdout + compared.stderr

    # The stand-in for the official wheel has the norm as it was before the edit.
    compared = same_kernels(tmp_path / "merged", arm_wheel.parent)
    assert compared.returncode == 1
    assert re.findall(r"^(.) \S+ sm_110 kernel _ZN15rms_norm_kernelEPf ", compared.stdout, re.MULTILINE) == ["-", "+"]


def test_a_partial_build_that_leaves_out_a_merged_unit_resumes(profiles, arm_wheel, toy):
    options = ["--profile", profiles["thor"], "--vllm", toy, "--release-wheel", arm_wheel, "--cutlass", "bundled"]
    options += [*merge(toy, {"gemm.cu": [MARLIN]}), "--families", "none", "--json"]
    first, again = kiln("plan", *options), kiln("plan", *options)
    assert again.code == 0, again.err
    assert first.json["families"]["marlin"]["origin"] == "left out"
    assert again.json["units"] == first.json["units"]


def test_a_macro_that_reaches_the_next_source_is_found(profiles, arm_wheel, toy):
    with (toy / "csrc/layernorm.cu").open("a") as norm:
        norm.write("#ifdef __CUDA_ARCH__\n#define ON_DEVICE 1\n#else\n#define ON_HOST 2\n#endif\n")
    with (toy / "csrc/entry.cu").open("a") as entry:
        entry.write("int device = ON_DEVICE;\nint host = ON_HOST;\n")
    options = ["--profile", profiles["thor"], "--vllm", toy, "--release-wheel", arm_wheel]
    options += merge(toy, {"core.cu": ["layernorm.cu", "entry.cu"], "gemm.cu": [MARLIN]})
    checked = subprocess.run([sys.executable, CHECK_MERGED, *options], capture_output=True, text=True)
    assert checked.stdout.splitlines() == [
        "csrc/merged/core.cu changes entry.cu for csrc/entry.cu, on the device: int device = 1;",
        "csrc/merged/core.cu changes entry.cu for csrc/entry.cu, on the host: int host = 2;",
        "2 changes, for 3 sources in 2 units.",
    ], checked.stderr
    assert checked.returncode == 1


def test_a_bench_of_a_merged_source_gives_stock_the_whole_group(monkeypatch):
    monkeypatch.syspath_prepend(SAME_KERNELS.parent)
    goals = import_module("bench").goals

    def plan(**units):
        made = (Unit(source=name, library="_C", family="core", cuda=True, merges=it) for name, it in units.items())
        return Plan(targets=("_C",), units=tuple(made))

    space, ours, stock = SimpleNamespace(source=Path()), plan(both=("x", "y"), z=()), plan(x=(), y=(), z=())
    for pattern in map(re.compile, ("x", "both")):
        assert goals(space, ours, pattern, ours) == ["both^"]
        assert set(goals(space, stock, pattern, ours)) == {"x^", "y^"}
