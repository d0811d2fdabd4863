"""Cards and archs as people name them, and profiles joined for several GPUs."""

import pytest
from support import kiln, small_profile
from vllm_kiln.gpus.cards import every_series

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.process import host_cpu
from vllm_kiln.base.values import Minor
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.gpus.profile import Profile, builtin_profiles, combined
from vllm_kiln.gpus.target import resolve
from vllm_kiln.host.gpu import with_driver
from vllm_kiln.models.selection import left_out_families
from vllm_kiln.records.lock import without_secrets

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
    "thor": "sm_110;sm_101;NVIDIA Jetson AGX Thor",
    "spark": "12.1;NVIDIA GB10;NVIDIA DGX Spark",
    "orin": "Jetson Orin Nano Super;Orin NX 16GB",
}


def refusal(name):
    with pytest.raises(InputError) as caught:
        find_profile(name)
    return f"{caught.value.message} {caught.value.remedy}"


@pytest.mark.parametrize("profile", NAMES)
def test_a_card_or_an_arch_names_its_profile(profile):
    names = NAMES[profile].split(";")
    assert {name: find_profile(name).name for name in names} == dict.fromkeys(names, profile)


def test_this_machines_cpu_decides_between_the_hoppers():
    assert find_profile("sm_90").cpu == host_cpu()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("RTX 6000", ["could mean several", "ada (", "ampere (", "rtx-blackwell ("]),
        ("sm_87", ["orin (", "orin-jp6 ("]),
        ("Blackwell", ["b200 (", "spark ("]),
        ("RTX 2080 Ti", ["compute capability 7.5", "docs/profiles.md"]),
        ("Quadro RTX 6000", ["compute capability 7.5"]),
        ("sm_103", ["compute capability 10.3"]),
        ("RTX 9999", ["There is no profile 'RTX 9999'"]),
        ("rtx3090+", ["There is no profile 'rtx3090+'"]),
        ("rtx3090+thro", ["Did you mean 'thor'?"]),
        ("rtx3090+thor", ["CPUs are x86_64 and aarch64", "a wheel for each"]),
        ("orin+orin-jp6", ["for the same GPU"]),
        ("orin+thor", ["different builds of torch"]),
        ("/missing/c++/mine.toml", ["/missing/c++/mine.toml"]),
    ],
)
def test_a_name_that_gives_no_one_profile_says_why(name, words):
    said = refusal(name)
    assert [word for word in words if word not in said] == []


def test_each_series_names_shipped_profiles_or_its_gpu():
    shipped = {profile.name for profile in builtin_profiles()}
    assert all(bool(it.profiles) != bool(it.gpu) and shipped.issuperset(it.profiles) for it in every_series())


def test_two_gpus_make_one_profile_in_any_order():
    both = find_profile("RTX 5090 + rtx3090")
    assert both == find_profile("ampere+rtx-blackwell") == find_profile(both.name)
    assert both.members == (find_profile("ampere"), find_profile("rtx-blackwell"))
    assert Profile.model_validate_json(both.model_dump_json()) == both
    assert {it.platform.driver_cuda for it in with_driver(both, Minor(13, 2)).members} == {Minor(13, 2)}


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

    both = combined(private(find_profile(name)) for name in ("ampere", "ada"))
    assert "hunter2" not in without_secrets(both).model_dump_json()


def test_resolve_for_two_gpus():
    answer = kiln("resolve", "--profile", "rtx3090+rtx5090", "--json").json
    assert (answer["torch_cuda_arch_list"], answer["arch_sets"]["cutlass"]) == ("8.6;12.0", ["8.6", "12.0f"])
    assert answer["env"]["VLLM_VERSION_OVERRIDE"] == "0.36.0+ampere.rtx.blackwell.cu130"
    assert {"cutlass_int8_sm80", "nvfp4_sm120"} <= set(answer["families"])
    with pytest.raises(InputError, match="cannot compile for rtx-blackwell"):
        resolve(find_profile("rtx3090+rtx5090"), cuda=Minor(12, 6))


def test_a_partial_build_keeps_each_gpus_kernels_for_a_format():
    left_out = left_out_families(find_profile("a100+hopper"), ["fp8"], [])
    assert ("marlin" in left_out, "cutlass_sm90" in left_out, "machete" in left_out) == (False, False, True)


def test_resolve_tells_a_profile_what_it_omits(tmp_path):
    assert [it.name for it in builtin_profiles() if it.omission_findings(it.vllm)] == []
    said = kiln("resolve", "--profile", small_profile(tmp_path, "ada", ["core", "cutlass_int8_sm80"])).out
    assert "omits cutlass_sm89, which vLLM calls on sm_89" in said
