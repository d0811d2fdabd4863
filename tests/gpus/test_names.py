"""Cards and archs as people name them, and profiles joined for several GPUs."""

import re

import pytest
from support import ROOT, kiln, small_profile, write_files

from vllm_kiln.base import files
from vllm_kiln.base.errors import InputError
from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.base.values import Minor
from vllm_kiln.gpus.combining import combine_profiles
from vllm_kiln.gpus.matching import find_device, find_profile, fit_profile, match_card
from vllm_kiln.gpus.profile import Profile, read_profiles
from vllm_kiln.gpus.target import resolve
from vllm_kiln.host.gpu import replace_driver
from vllm_kiln.models.selection import find_unused_families
from vllm_kiln.policy.arch import Arch
from vllm_kiln.records.lock import redact_profile

NAMES = {
    "ampere": "rtx3060;RTX 3060 12GB;3080 Ti;RTX A6000;NVIDIA RTX A4500;A10G;A40;A10 24GB;RTX A1000;sm_86;RTX 2050",
    "ada": "NVIDIA GeForce RTX 4070 Ti SUPER;rtx4070ti;RTX 4090 D;RTX 4060 Laptop GPU;L40S;NVIDIA L4;RTX 40 series;"
    "NVIDIA RTX 6000 Ada Generation;RTX 4000 SFF Ada;8.9;sm89",
    "rtx-blackwell": "RTX 5080;rtx-5060-ti-16g;RTX PRO 4500;NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition;"
    "SM_120a;12.0f",
    "a100": "NVIDIA A100-SXM4-80GB;A100 80GB PCIe;A800;DGX A100;compute_80",
    "hopper": "NVIDIA H100 80GB HBM3;H100 NVL;H800;H20",
    "gh200": "NVIDIA GH200 480GB;GH200 144G HBM3e",
    "b200": "NVIDIA B200;HGX B200;sm_100",
    "b300": "NVIDIA B300 SXM6;HGX B300;sm_103",
    "thor": "sm_110;sm_101;NVIDIA Jetson AGX Thor",
    "spark": "12.1;NVIDIA GB10;NVIDIA DGX Spark;NVIDIA RTX Spark N1X;RTX Spark;"
    "NVIDIA RTX Spark N1X (6144-core Blackwell RTX GPU)",
    "orin": "Jetson Orin Nano Super;Orin NX 16GB",
}


@pytest.fixture
def shipped_folder(tmp_path, monkeypatch):
    """Ship only the profiles that these tests name, since a new one may rightly change what a name means."""
    names = [f"profiles/{name}.toml" for name in (*NAMES, "orin-jp6")]
    write_files(tmp_path, {name: ROOT / name for name in names})
    monkeypatch.setattr(files, "PACKAGE", tmp_path)
    read_profiles.cache_clear()
    yield tmp_path / "profiles"
    read_profiles.cache_clear()


def refusal(name):
    with pytest.raises(InputError) as caught:
        find_profile(name)
    return f"{caught.value.message} {caught.value.remedy}"


@pytest.mark.parametrize("profile", NAMES)
def test_a_card_or_an_arch_names_its_profile(shipped_folder, profile):
    names = NAMES[profile].split(";")
    assert {name: find_profile(name).name for name in names} == dict.fromkeys(names, profile)


def test_this_machines_cpu_decides_between_the_hoppers(shipped_folder):
    assert find_profile("sm_90").cpu == get_host_cpu()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("RTX 6000", ["could mean several", "ada (", "ampere (", "rtx-blackwell ("]),
        ("sm_87", ["orin (", "orin-jp6 ("]),
        ("Blackwell", ["b200 (", "spark ("]),
        ("RTX 2080 Ti", ["compute capability 7.5", "docs/profiles.md"]),
        ("Quadro RTX 6000", ["compute capability 7.5"]),
        ("sm_70", ["compute capability 7.0"]),
        ("GB300", ["compute capability 10.3 with an aarch64 CPU"]),
        ("RTX 9999", ["There is no profile 'RTX 9999'"]),
        ("rtx3090+", ["There is no profile 'rtx3090+'"]),
        ("rtx3090+thro", ["Did you mean 'thor'?"]),
        ("rtx3090+thor", ["CPUs are x86_64 and aarch64", "a wheel for each"]),
        ("orin+orin-jp6", ["for the same GPU"]),
        ("orin+thor", ["different builds of torch"]),
        ("/missing/c++/mine.toml", ["/missing/c++/mine.toml"]),
    ],
)
def test_a_name_that_gives_no_one_profile_says_why(shipped_folder, name, words):
    said = refusal(name)
    assert [word for word in words if word not in said] == []


@pytest.mark.parametrize("profile", read_profiles(), ids=lambda profile: profile.name)
def test_each_shipped_profile_is_found_by_its_names_and_its_card_is_served(profile):
    assert {find_profile(name) for name in (profile.name, *profile.aliases)} == {profile}
    fitting, _ = match_card(find_device(profile).name)
    assert profile.gpu in [found.gpu for found in fitting]


@pytest.mark.parametrize("cards", ["", "cards = ['x[19]00']"])
def test_a_new_gpu_is_one_new_file(shipped_folder, cards):
    assert "There is no profile" in refusal("NVIDIA X900 SXM7")
    text = re.sub(r"(?m)^cards = .*", cards, (shipped_folder / "b300.toml").read_text())
    text = text.replace("b300", "next").replace("B300 SXM6", "X900 SXM7").replace('"10.3', '"10.7')
    write_files(shipped_folder, {"next.toml": text})
    read_profiles.cache_clear()
    assert {find_profile(name).name for name in ("next", "NVIDIA X900 SXM7", "x900 288GB", "sm_107")} == {"next"}
    assert len(match_card("X100")[0]) == bool(cards)
    assert fit_profile(Arch(10, 7), "x86_64", Minor(13, 0)).name == "next"
    assert resolve(find_profile("X900")).wheel_version.endswith("+next.cu130")


def test_the_command_finds_the_b300_by_its_cards_name():
    answer = kiln("resolve", "-p", "NVIDIA B300 SXM6", "--json").json
    assert (answer["profile"], answer["torch_cuda_arch_list"], answer["findings"]) == ("b300", "10.3", [])


def test_two_gpus_make_one_profile_in_any_order():
    both = find_profile("RTX 5090 + rtx3090")
    assert both == find_profile("ampere+rtx-blackwell") == find_profile(both.name)
    assert both.members == (find_profile("ampere"), find_profile("rtx-blackwell"))
    assert Profile.model_validate_json(both.model_dump_json()) == both
    assert {member.platform.driver_cuda for member in replace_driver(both, Minor(13, 2)).members} == {Minor(13, 2)}


def test_one_kind_of_gpu_is_the_plain_profile():
    ampere = find_profile("rtx3090+rtx3060")
    assert ampere.members == (find_profile("ampere"),)
    assert "combines" not in ampere.model_dump()


def test_files_can_be_joined_and_a_path_may_have_a_plus(tmp_path):
    (folder := tmp_path / "a+b").mkdir()
    assert find_profile(str(small_profile(folder, "ada", ["core"]))).families == ("core",)
    assert find_profile("ada.toml+rtx5090", folder).name == "ada+rtx-blackwell"


def test_no_members_secret_reaches_a_lock():
    def private(profile):
        platform = profile.platform.model_copy(update={"torch_index": "https://me:hunter2@example.org/simple"})
        return profile.model_copy(update={"platform": platform})

    both = combine_profiles(private(find_profile(name)) for name in ("ampere", "ada"))
    assert "hunter2" not in redact_profile(both).model_dump_json()


def test_resolve_for_two_gpus():
    answer = kiln("resolve", "--profile", "rtx3090+rtx5090", "--json").json
    assert (answer["torch_cuda_arch_list"], answer["arch_sets"]["cutlass"]) == ("8.6;12.0", ["8.6", "12.0f"])
    assert answer["env"]["VLLM_VERSION_OVERRIDE"] == "0.36.0+ampere.rtx.blackwell.cu130"
    assert {"cutlass_int8_sm80", "nvfp4_sm120"} <= set(answer["families"])
    with pytest.raises(InputError, match="cannot compile for rtx-blackwell"):
        resolve(find_profile("rtx3090+rtx5090"), cuda=Minor(12, 6))


def test_a_partial_build_keeps_each_gpus_kernels_for_a_format():
    left_out = find_unused_families(find_profile("a100+hopper"), ["fp8"], [])
    assert ("marlin" in left_out, "cutlass_sm90" in left_out, "machete" in left_out) == (False, False, True)


def test_resolve_tells_a_profile_what_it_omits(tmp_path):
    assert [profile.name for profile in read_profiles() if profile.check_omissions(profile.vllm)] == []
    said = kiln("resolve", "--profile", small_profile(tmp_path, "ada", ["core", "cutlass_int8_sm80"])).out
    assert "omits cutlass_sm89, which vLLM calls on sm_89" in said
