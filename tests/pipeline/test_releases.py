"""Real vLLM releases: plans from the source, verdicts on the official wheels, and an installed vllm-kiln."""

import codecs
import json
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from support import ROOT, TOY, Result, git, kiln
from uv import find_uv_bin

from vllm_kiln.base.files import hash_file
from vllm_kiln.sources.index import Index
from vllm_kiln.sources.vllm import open_source

pytestmark = pytest.mark.release
COUNTS = json.loads((ROOT / "tests/data/release-wheel-images.json").read_text())
# The renaming also edits the external projects' CMake files, which would have them compiled.
AS_RELEASED = ("--externals", "release")
# Merging takes a second run of CMake, and changes no arch.
UNMERGED = ("--skip-patch", "merge-small-units")


def plan(profile, *options):
    return kiln("plan", "--profile", profile, "--cutlass", "bundled", "--memory", 16, "--json", *options)


def archs(result):
    return {name: family["archs"] for name, family in result.json["families"].items()}


def failing(report):
    return {name for name, family in report["families"].items() if family["verdict"] == "fails"}


@pytest.fixture(scope="module")
def renamed(cache, tmp_path_factory):
    """vLLM 0.35.0, with other names for its arch helpers, its arch lists and the file of the helpers."""
    tree = tmp_path_factory.mktemp("renamed")
    shutil.copytree(open_source(Index(cache).fetch_sdist("vllm", "0.35.0"), cache).tree, tree, dirs_exist_ok=True)
    helpers = re.findall(
        r"(?m)^(?:function|macro) ?\((\w*(?:arch|gencode)\w*)", (tree / "cmake/utils.cmake").read_text()
    )
    assert {"cuda_archs_loose_intersection", "set_gencode_flag_for_srcs"} <= set(helpers)
    # CMake puts `arg_` before a keyword's name to make its variable.
    names = re.compile(rf"(?:\b(?!arg_)|(?<=\barg_))({'|'.join(helpers)}|\w+_ARCHS|utils(?=\.cmake\b))\b")
    for file in (tree / "CMakeLists.txt", *tree.glob("cmake/**/*.cmake")):
        file.write_text(names.sub(lambda name: codecs.encode(name[0], "rot13"), file.read_text()))
    (tree / "cmake/utils.cmake").rename(tree / "cmake/hgvyf.cmake")
    assert not re.search("MARLIN_ARCHS|cuda_archs_loose", (tree / "CMakeLists.txt").read_text())
    return tree


@pytest.mark.parametrize("source", ["the default", "renamed"])
def test_thor_plan(cache, request, source):
    result = plan(
        "thor", *(["--vllm", request.getfixturevalue("renamed"), *AS_RELEASED] if source == "renamed" else [])
    )
    assert result.code == 0, result.err
    assert result.json["vllm"] == ("0.35.0" if source == "renamed" else "0.36.0")
    assert [finding["message"] for finding in result.json["findings"]] == [
        "The patch 'exact-arch' applied and changed nothing."
    ]
    planned = archs(result)
    assert planned["marlin"] == planned["marlin_moe"] == planned["hadacore"] == planned["fa2"] == ["sm_110"]
    assert planned["cutlass_fp8_sm100"] == planned["cutlass_mla"] == planned["nvfp4_sm100"] == ["sm_110f"]
    sources = Counter(source for unit in result.json["units"] for source in unit["merges"] or [unit["source"]])
    assert len(sources) == 114
    pieces = {Path(source).stem: count for source, count in sources.items() if count > 1}
    assert pieces == {
        "scaled_mm_sm100_fp8": 3,
        "scaled_mm_blockwise_sm100_fp8": 2,
        "fused_minimax_m3_qknorm_rope_kv_insert_kernel": 4,
        "fp32_router_gemm": 3,
    }
    assert len(result.json["units"]) < 90
    assert "vllm/vllm_flash_attn/_vllm_fa3_C.abi3.so" in result.json["externals"]["left_out"]


def test_without_the_marlin_patch_gate_1_names_marlin(renamed):
    result = plan("thor", "--vllm", renamed, *AS_RELEASED, "--skip-patch", "marlin-native", *UNMERGED)
    assert result.code == 1
    assert {finding["message"].partition(":")[0] for finding in result.errors("wrong-arch")} == {
        "Marlin (marlin)",
        "Marlin MoE (marlin_moe)",
        "Hadamard transform (hadacore)",
    }


def test_spark_plan_keeps_fp4_on_the_family_target(cache):
    planned = archs(plan("spark", *UNMERGED))
    assert planned["fp4_quant"] == planned["nvfp4_sm120"] == planned["cutlass_fp8_sm120"] == ["sm_120f"]
    assert planned["marlin"] == planned["moe"] == ["sm_121"]
    assert planned["sm90_fused"] == ["sm_120f"]


def test_orin_plan_is_sm_87_throughout(cache):
    planned = archs(plan("orin", *UNMERGED))
    assert {arch for found in planned.values() for arch in found} == {"sm_87"}
    assert "gdn_decode" in planned


def official(cache, version, *options):
    wheel = Index(cache).fetch_wheel("vllm", version, "aarch64")
    result = kiln("verify", f"vllm=={version}", "--profile", "thor,spark", "--json", *options)
    assert hash_file(wheel) == COUNTS[wheel.name]["sha256"]
    assert result.json["profiles"]["thor"]["libraries"] == COUNTS[wheel.name]["libraries"]
    return result.code, result.json["profiles"]["thor"], result.json["profiles"]["spark"]


def test_official_0_11_0(cache):
    code, thor, spark = official(cache, "0.11.0")
    assert (code, thor["families"]["core"]["status"]) == (1, "absent")
    assert {"cutlass_fp8_sm120", "nvfp4_sm120"} <= failing(spark)
    assert spark["families"]["core"]["status"] == "compatible"
    assert any("[sm_120a]" in line for finding in spark["findings"] for line in finding["evidence"])


def test_official_0_35_0(cache):
    code, thor, spark = official(cache, "0.35.0", "--driver-cuda", "13.0")
    assert code == 1
    assert failing(thor) == failing(spark) == {"fa2", "marlin", "marlin_moe", "hadacore"}
    kernels = {name: thor["families"][name]["kernels"] for name in ("moe", "marlin", "marlin_moe", "fa2")}
    assert kernels == {"moe": 1725, "marlin": 484, "marlin_moe": 480, "fa2": 2040}
    code, thor, _ = official(cache, "0.35.0", "--driver-cuda", "13.2")
    assert code == 0
    assert {finding["id"] for finding in thor["findings"] if finding["severity"] == "warning"} == {
        "ptx-jit",
        "compiler-fault",
    }


def test_official_0_35_0_for_x86_64(cache):
    wheel = Index(cache).fetch_wheel("vllm", "0.35.0", "x86_64")
    reports = kiln("verify", wheel, "-p", "ampere,thor,hopper", "--driver-cuda", "13.2", "--json").json["profiles"]
    assert (reports["ampere"]["ok"], reports["hopper"]["ok"]) == (True, True)
    assert reports["thor"]["findings"][0]["id"] == "wrong-cpu"


def test_official_0_36_0(cache):
    def verdicts(cpu, profiles, driver):
        wheel = Index(cache).fetch_wheel("vllm", "0.36.0", cpu)
        return kiln("verify", wheel, "-p", profiles, "--driver-cuda", driver, "--json").json["profiles"]

    for report in verdicts("aarch64", "thor,spark", "13.0").values():
        assert failing(report) == {"fa2", "marlin", "marlin_moe", "hadacore"}
        assert (report["features"]["MoE"]["verdict"], "unknown" in report["families"]) == ("works", False)
    reports = verdicts("x86_64", "rtx-blackwell,hopper", "13.2")
    assert [(report["ok"], "unknown" in report["families"]) for report in reports.values()] == [(True, False)] * 2
    assert reports["hopper"]["families"]["multicast"]["status"] == "native"


def test_orin_runs_the_official_ampere_code_from_a_13_2_driver_on(cache):
    def orin(driver):
        return kiln("verify", "vllm==0.36.0", "-p", "orin", "--driver-cuda", driver, "--json")

    new = orin("13.2")
    old = orin("13.0")
    assert (new.code, new.statuses()["gdn_decode"], new.statuses()["fa2"]) == (0, "compatible", "compatible")
    assert (old.code, old.statuses()["gdn_decode"], old.statuses()["fa2"]) == (1, "absent", "jit")
    planned = archs(plan("orin", "--reuse-release"))
    assert (planned["gdn_decode"], planned["fa2"]) == (["sm_86"], ["sm_87"])


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_installed_outside_the_checkout(route, profiles, arm_wheel, tmp_path):
    def uv(*arguments):
        subprocess.run([find_uv_bin(), "--quiet", *arguments], check=True, cwd=tmp_path)

    project = tmp_path / "project"
    project.mkdir()
    for name in ("pyproject.toml", "README.md", "LICENSE", "src", "profiles", "patches", "scripts"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, project / name)
    for command in (["init"], ["add", "."], ["commit", "-m", "snapshot"]):
        git(project, *command)
    if route == "wheel":
        uv("build", "--python", sys.executable, "--out-dir", "dist", project)
    uv("venv", "--python", sys.executable, "venv")
    uv("pip", "install", "--python", "venv", next(tmp_path.glob("dist/*.whl"), f"git+{project.as_uri()}"))
    shutil.rmtree(project)

    def installed(*arguments):
        done = subprocess.run(
            ["venv/bin/vllm-kiln", *arguments, "--json"], cwd=tmp_path, capture_output=True, text=True
        )
        return Result(done.returncode, done.stdout, done.stderr)

    assert len(installed("profiles").json["profiles"]) == len([*ROOT.glob("profiles/*.toml")])
    assert "--units" in installed("bench", "--help").out
    options = ["-p", profiles["spark"], "--vllm", TOY, "--release-wheel", arm_wheel, "--cutlass", "bundled"]
    assert archs(installed("plan", *options))["marlin"] == ["sm_121"]


def ampere_changed_to(gpu, folder):
    """A shipped profile, as a user would change it for another GPU."""
    (path := folder / "mine.toml").write_text((ROOT / "profiles/ampere.toml").read_text().replace('"8.6"', f'"{gpu}"'))
    return path


def test_an_rtx_4090_is_judged_on_the_gemms_that_vllm_calls_there(cache, tmp_path):
    report = kiln("verify", "vllm==0.36.0", "-p", ampere_changed_to("8.9", tmp_path), "--json").json
    assert (report["ok"], "cutlass_int8_sm80" in report["families"]) == (True, False)
    assert report["families"]["cutlass_sm89"]["status"] == "native"
    assert report["features"]["FP8"] == report["features"]["INT8 W8A8"] == {"verdict": "works", "note": ""}


def test_a_b200_profile_without_its_families_is_told_so_and_judged_on_them(cache, tmp_path):
    profile = ampere_changed_to("10.0", tmp_path)
    report = kiln("verify", "vllm==0.36.0", "-p", profile, "--driver-cuda", "13.2", "--json").json
    [told] = [finding for finding in report["findings"] if finding["id"] == "profile-incomplete"]
    assert (told["severity"], "cutlass_fp8_sm100" in told["message"]) == ("warning", True)
    assert report["families"]["cutlass_fp8_sm100"]["status"] == "native"
