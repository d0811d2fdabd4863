"""Which compiler a build gets, and what is said of one with a known fault."""

import json

import pytest
from packaging.specifiers import SpecifierSet
from support import TOY, Warnings, commit, git, kiln, write_files

from vllm_kiln.base.progress import reporting_to
from vllm_kiln.base.values import Minor
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.gpus.profile import read_profiles
from vllm_kiln.gpus.target import resolve
from vllm_kiln.native.assembler import pin_assembler, pin_exact_assembler, warn_of_ptxas
from vllm_kiln.pipeline.inputs.gathering import gather_inputs
from vllm_kiln.pipeline.request import Request
from vllm_kiln.pipeline.workspace.probe import probe
from vllm_kiln.policy.arch import Arch
from vllm_kiln.policy.compilers import find_compiler_faults, find_sound_versions, find_upstream_series
from vllm_kiln.records.lock import BuildLock
from vllm_kiln.sources.index import Index
from vllm_kiln.sources.vllm import open_source
from vllm_kiln.toolchain.pins import pin_toolchain
from vllm_kiln.toolchain.provision import provision

PUBLISHED = "13.0.48 13.0.88 13.1.80 13.1.115 13.2.51 13.2.78 13.2.86 13.3.33 13.3.73 13.4.92 13.5.79".split()  # noqa: SIM905


@pytest.mark.parametrize(
    ("series", "profile", "newest"),
    [
        ("13.2", "thor", "13.2.86"),
        ("13.2", "rtx5090", "13.2.86"),
        ("13.0", "ampere", "13.2.86"),
        ("13.2", "hopper", "13.3.73"),
        ("13.0", "ampere+hopper", "13.3.73"),
        ("13.4", "spark", "13.4.92"),
    ],
)
def test_the_first_series_from_upstreams_that_has_a_version_without_a_fault(series, profile, newest):
    allowed = SpecifierSet(find_sound_versions(Minor.parse(series), find_profile(profile).gpus))
    assert [*allowed.filter(PUBLISHED)][-1] == newest


def test_no_profile_is_ever_offered_a_version_with_a_fault():
    for profile in read_profiles():
        for minor in range(6):
            offered = [*SpecifierSet(find_sound_versions(Minor(13, minor), profile.gpus)).filter(PUBLISHED)]
            assert offered
            assert [version for version in offered if find_compiler_faults(version, profile.gpus)] == []


@pytest.mark.parametrize(
    ("version", "gpu", "names"),
    [
        ("13.0.88", "12.0", ["nested-divergence", "cute-gemm", "ffma2"]),
        ("13.0.88", "8.6", ["nested-divergence"]),
        ("13.2.78", "12.0", ["nested-divergence", "byte-mask"]),
        ("13.2.86", "9.0", ["wgmma-wait"]),
        ("12.6.85", "8.7", []),
    ],
)
def test_the_faults_of_a_version(version, gpu, names):
    assert [fault.name for fault in find_compiler_faults(version, [Arch.parse(gpu)])] == names


@pytest.mark.release
@pytest.mark.parametrize(("vllm", "series"), [("0.36.0", "13.2"), ("0.22.0", "13.0")])
def test_a_release_states_its_series(cache, vllm, series):
    source = open_source(Index(cache).fetch_sdist("vllm", vllm), cache)
    installed = find_upstream_series(lambda name: source.text(name) if name.startswith("vllm/") else "", Minor(13, 9))
    assert (str(find_upstream_series(source.text, Minor(13, 9))), str(installed)) == (series, series)


@pytest.fixture
def gathered(cache, arm_wheel):
    """Gives the inputs of a build for Thor, and its warnings. No toolchain is installed."""

    def ask(source=TOY, **options):
        options = {"release_wheel": arm_wheel, "cutlass": "bundled", "externals": "release"} | options
        with reporting_to(heard := Warnings()):
            return gather_inputs(Request(find_profile("thor"), str(source), **options), cache), heard.said

    return ask


def runtime_of(pins):
    return next(package.version for package in pins.target_packages if package.name == "nvidia-cuda-runtime")


def test_the_compiler_follows_the_source_and_the_runtime_and_name_follow_torch(gathered, toy):
    write_files(toy, {"docker/versions.json": json.dumps({"variable": {"CUDA_VERSION": {"default": "13.4.1"}}})})
    for source, nvcc in ((TOY, "13.2.86"), (toy, "13.4.")):
        inputs, warnings = gathered(source)
        pins = inputs.compilation.toolchain
        assert (pins.versions()["nvcc"].startswith(nvcc), runtime_of(pins)[:5], warnings) == (True, "13.0.", [])
        assert inputs.target.wheel_version == "0.35.0+thor.cu130"


def test_another_torch_can_be_asked_for(gathered):
    compilation = gathered(torch="2.14.1")[0].compilation
    assert (compilation.toolchain.versions()["torch"], compilation.torch) == ("2.14.1", "2.14.1")
    assert compilation.environment["VLLM_VERSION_OVERRIDE"] == "0.35.0+thor.cu130.torch2.14.1"


@pytest.mark.parametrize(("torch", "cuda"), [("2.14.1", "13.0"), ("2.16.0", "13.2")])
def test_the_toolchain_follows_a_patch_that_moves_torch(gathered, toy, tmp_path, torch, cuda):
    commit(toy)
    (toy / "pyproject.toml").write_text((toy / "pyproject.toml").read_text().replace("2.14.0", torch))
    git(toy, "diff", f"--output={tmp_path / 'torch.patch'}")
    inputs, _ = gathered(patches=(tmp_path / "torch.patch",))
    pins = inputs.compilation.toolchain
    assert (pins.versions()["torch"], runtime_of(pins)[:4]) == (torch, cuda)
    assert inputs.compilation.environment["VLLM_VERSION_OVERRIDE"].startswith(
        f"0.35.0+thor.cu{cuda.replace('.', '')}.p"
    )


def test_a_faulty_compiler_that_is_asked_for_gets_a_warning(gathered, cache):
    inputs, [warning] = gathered(cuda=Minor(13, 0))
    assert inputs.compilation.toolchain.versions()["nvcc"] == "13.0.88"
    assert warning.startswith("nvcc 13.0.88 is known to make wrong code for sm_110: registers can keep stale values")
    lock = BuildLock(
        externals_route="release",
        profile=inputs.target.profile,
        vllm="0.35.0",
        driver_cuda="13.0",
        release_wheel=inputs.release_wheel,
        assembler=(),
        compilation=inputs.compilation,
    )
    assert gathered(locked=lock, cutlass=None, externals=None)[1] == [warning]


@pytest.mark.release
@pytest.mark.parametrize("series", ["13.1", "13.5"])
def test_another_series_compiles_and_links_with_torchs_runtime(cache, series):
    """These two have the oldest and the newest layout of a toolkit."""
    target = resolve(find_profile("ampere"))
    requires = open_source(TOY, cache).build_requires
    pins = pin_toolchain(cache, target, requires, cuda=Minor.parse(series))
    assert (pins.nvcc_series, runtime_of(pins)[:5]) == (Minor.parse(series), "13.0.")
    probe(toolchain := provision(cache, pins), target)
    assert (toolchain.cuda / "lib/libcudadevrt.a").is_file()


def test_retarget_takes_its_ptxas_by_the_same_rule(cache):
    def ptxas(profile):
        return pin_assembler(cache, Minor(13, 0), find_profile(profile).gpus)[0].version

    assert (ptxas("spark"), ptxas("hopper")[:5]) == ("13.2.86", "13.3.")
    with reporting_to(heard := Warnings()):
        warn_of_ptxas(pin_exact_assembler(cache, "13.2.78"), [Arch(12, 0)])
    assert "can lose its mask (fixed in 13.2.86; https://github.com/ggml-org/" in heard.said[0]


def test_verify_names_the_compiler_and_its_faults(x86_wheel, profiles):
    assert "Compiled by: CUDA 13.0.88 (" in kiln("verify", x86_wheel, "-p", profiles["ampere"]).out

    def fault(profile):
        findings = kiln("verify", x86_wheel, "-p", profile, "--json").json["findings"]
        [finding] = [finding for finding in findings if finding["id"] == "compiler-fault"]
        return finding["severity"], "wgmma" in finding["message"]

    # On Hopper the toy's only machine code is of FlashAttention 3, which a build takes as it is.
    assert (fault(profiles["ampere"]), fault(profiles["hopper"])) == (("warning", False), ("note", True))
