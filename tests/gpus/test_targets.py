"""Arch rules, profiles and resolve."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, kiln

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.values import Minor
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.gpus.profile import read_profiles
from vllm_kiln.gpus.target import resolve
from vllm_kiln.policy.arch import Arch, find_cuda_for_ptx
from vllm_kiln.policy.families import read_families

THOR = (ROOT / "profiles/thor.toml").read_text()


@pytest.mark.parametrize(
    ("code", "gpu", "sass", "ptx"),
    [
        ("11.0", "11.0", "native", "jit"),
        ("11.0f", "11.0", "native", "jit"),
        ("12.0", "12.1", "compatible", "jit"),
        ("12.0f", "12.1", "compatible", "jit"),
        ("12.0a", "12.1", "absent", "absent"),
        ("12.1", "12.0", "absent", "absent"),
        ("10.0f", "11.0", "absent", "absent"),
        ("9.0a", "12.0", "absent", "absent"),
        ("8.0", "11.0", "absent", "jit"),
        ("8.0", "8.6", "compatible", "jit"),
        ("8.0", "8.7", "absent", "jit"),
        ("8.6", "8.7", "absent", "jit"),
        ("8.9", "8.7", "absent", "absent"),
        ("10.1a", "11.0", "native", "jit"),
        ("10.1", "10.3", "absent", "absent"),
    ],
)
def test_which_code_runs_where(code, gpu, sass, ptx):
    code = Arch.parse(code)
    gpu = Arch.parse(gpu)
    assert (code.rate_sass_on(gpu), code.rate_ptx_on(gpu)) == (sass, ptx)


@given(st.builds(Arch, st.integers(1, 99), st.integers(0, 9), st.sampled_from(["", "a", "f"])))
def test_both_spellings_of_an_arch_read_back(arch):
    assert Arch.parse(str(arch)) == Arch.parse(arch.sm) == Arch.parse(f" {arch.sm.upper()} ") == arch


@pytest.mark.parametrize(("isa", "cuda"), [("7.8", "11.8"), ("8.7", "12.8"), ("8.8", "12.9"), ("9.2", "13.2")])
def test_cuda_of_ptx(isa, cuda):
    assert str(find_cuda_for_ptx(Minor.parse(isa))) == cuda


@pytest.mark.parametrize(
    ("name", "cuda", "cpu", "torch", "cutlass", "fa2", "fa3"),
    [
        ("thor", None, "aarch64", "11.0", "11.0f", "11.0", []),
        ("thor", "12.9", "aarch64", "10.1", "10.1a", "10.1", []),
        ("spark", None, "aarch64", "12.1", "12.0f", "12.1", []),
        ("spark", "12.9", "aarch64", "12.1", "12.1a", "12.1", []),
        ("rtx-blackwell", None, "x86_64", "12.0", "12.0f", "12.0", []),
        ("rtx-blackwell", "12.8", "x86_64", "12.0", "12.0a", "12.0", []),
        ("orin", None, "aarch64", "8.7", "8.7", "8.7", []),
        ("orin-jp6", None, "aarch64", "8.7", "8.7", "8.7", []),
        ("ampere", None, "x86_64", "8.6", "8.6", "8.6", []),
        ("a100", None, "x86_64", "8.0", "8.0", "8.0", []),
        ("ada", None, "x86_64", "8.9", "8.9", "8.9", []),
        ("b200", None, "x86_64", "10.0", "10.0f", "10.0", []),
        ("b300", None, "x86_64", "10.3", "10.0f", "10.3", []),
        ("b300", "12.9", "x86_64", "10.3", "10.3a", "10.3", []),
        ("gh200", None, "aarch64", "9.0a", "9.0a", "9.0", ["9.0a"]),
        ("hopper", None, "x86_64", "9.0a", "9.0a", "9.0", ["9.0a"]),
    ],
)
def test_resolve(name, cuda, cpu, torch, cutlass, fa2, fa3):
    target = resolve(find_profile(name), cuda=Minor.parse(cuda) if cuda else None)
    sets = target.archs.model_dump(mode="json")
    assert (target.profile.cpu, target.environment()["TORCH_CUDA_ARCH_LIST"]) == (cpu, torch)
    assert (sets["cutlass"], sets["fa2"], sets["fa3"], sets["marlin"]) == ([cutlass], [fa2], fa3, [torch])


def test_resolve_command():
    answer = kiln("resolve", "--profile", "RTX 5090", "--json").json
    assert answer["profile"] == "rtx-blackwell"
    assert answer["arch_sets"] == {"cutlass": ["12.0f"], "fa2": ["12.0"], "fa3": [], "marlin": ["12.0"]}
    assert answer["env"]["VLLM_VERSION_OVERRIDE"] == "0.36.0+rtx.blackwell.cu130"


def test_profiles_command():
    listed = kiln("profiles").out
    assert all(path.stem in listed for path in ROOT.glob("profiles/*.toml"))


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("build --profile spark --cuda 12.6", "needs CUDA 12.9 or newer"),
        ("build --profile thor --python 3.10", "needs Python >=3.11"),
        ("build --profile orin-jp6 --vllm 0.35.0", "needs Python >=3.11"),
        ("build --profile thor --vllm 0.11.0", "its list of supported archs lacks 11.0"),
        ("build --profile ampere --vllm 0.16.0", "patches are written for vLLM >=0.20"),
        ("plan --profile orin-jp6", "On JetPack 6: --python VENV --cuda-home /usr/local/cuda"),
        ("resolve --profile orin-jp6 --cuda 13.0", "does not load with orin-jp6's CUDA 12.6 driver"),
        ("plan --profile thro", "Did you mean 'thor'?"),
        ("plan --profile thor --vllm newest", "'newest' is not a vLLM release"),
        ("plan --profile ~nobody-here/p.toml", "is not a file"),
        ("plan --profile thor --cuda thirteen", "--cuda: 'thirteen' is not a version"),
    ],
)
def test_impossible_requests_are_refused_before_any_download(arguments, reason, tmp_path):
    result = kiln(*arguments.split(), "--json", env={"VLLM_KILN_CACHE": str(tmp_path / "cache")})
    assert result.code == 2
    assert reason in result.err
    assert result.json["ok"] is False
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("spelling", ["Orin JP6", "orin_jp6", " ORIN-JP6 ", "orinjp6"])
def test_spelling_of_a_name_does_not_matter(spelling):
    assert find_profile(spelling).name == "orin-jp6"


def test_a_profile_as_people_save_it(tmp_path):
    text = THOR.replace('"aarch64"', '"ARM64"').replace('"marlin"', '" Marlin "').replace('"11.0f"', '"SM_110F"')
    (tmp_path / "Mine.TOML").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n\r\n").encode())
    assert find_profile(str(tmp_path / "Mine.TOML")) == find_profile("thor")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('python = "3.12"', "python = 3.10", "platform.python: write the version in quotes"),
        ("title =", "titel =", "titel: unknown key"),
        ('"marlin",', '"marlim",', "Did you mean 'marlin'"),
        ('cutlass = ["11.0f"]', 'cutlass = ["10.0f"]', "code for 10.0f does not run on a 11.0 GPU"),
        ('cpu = "aarch64"', 'cpu = ["arm64"]', "cpu: Input should be 'aarch64' or 'x86_64'"),
        ("'jetson',", "'(jetson',", "cards.1: Input should be a valid regular expression"),
        ("format = 1", "format = 2", "has format 2"),
        ('name = "thor"', 'name = "../thor"', "name: String should match"),
        ('name = "thor"', "name = thor", "not valid TOML"),
        ("format = 1", "#" * (1 << 20), "1 MiB limit"),
    ],
    ids=range(10),
)
def test_a_bad_profile_names_its_fault(tmp_path, old, new, message):
    (tmp_path / "p.toml").write_text(THOR.replace(old, new))
    with pytest.raises(InputError, match=message):
        find_profile(str(tmp_path / "p.toml"))


def test_a_profile_can_add_a_family(tmp_path):
    family = '\n[[family]]\nname = "mine"\ntitle = "Mine"\nkernel = "my_kernel"\n'
    (tmp_path / "p.toml").write_text(THOR.replace('"core",', '"core", "mine",') + family)
    found = find_profile(str(tmp_path / "p.toml")).catalogue.classify_kernels(
        "vllm/_C.so", ["_Z9my_kernelv", "_Z3newv"]
    )
    assert [family.name for family in found] == ["mine", "core"]


def test_shipped_data_agrees_with_itself():
    families = read_families()
    assert len(set(families.names())) == len(families.names())
    assert {name for feature in families.feature for name in (*feature.families, *feature.fallback)} <= set(
        families.names()
    )
    assert all(("fa3" in profile.families) == (profile.gpu.major == 9) for profile in read_profiles())
