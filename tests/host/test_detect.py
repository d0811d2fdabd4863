"""Detection, on file trees and a stand-in for NVIDIA's driver."""

import shutil

import pytest
from stub_driver import CRASHES, HANGS, NVML, RTX_3090, RTX_5090, VERSION_MISMATCH, Card, write_driver, write_no_driver
from support import write_files

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.host import environment
from vllm_kiln.host.gpu import choose_driver, detect_hardware, find_target, match_profile, measure_gpu_memory

GB10 = Card("NVIDIA GB10", "12.1")


@pytest.fixture
def root(tmp_path, monkeypatch):
    """A machine that has no driver until a test writes one into its `lib`."""
    monkeypatch.setenv("LD_LIBRARY_PATH", write_no_driver(tmp_path / "lib")["LD_LIBRARY_PATH"])
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


def detected(root, cpu="x86_64"):
    profile = match_profile(detect_hardware(root, cpu))
    return profile.name, str(profile.platform.driver_cuda)


def refusal(root, cpu="x86_64"):
    with pytest.raises(InputError) as caught:
        detected(root, cpu)
    return f"{caught.value.message} {caught.value.remedy}"


def write_jetson(root, chip, major, revision):
    release = f"# R{major} (release), REVISION: {revision}, GCID: 41062509, BOARD: generic, EABI: aarch64\n"
    write_files(
        root, {"etc/nv_tegra_release": release, "proc/device-tree/compatible": f"nvidia,p3737\0nvidia,{chip}\0"}
    )


@pytest.mark.parametrize(
    ("gpu", "cpu", "cuda", "expected"),
    [
        (RTX_5090, "x86_64", "13.1", ("rtx-blackwell", "13.1")),
        (RTX_5090, "x86_64", "13.4", ("rtx-blackwell", "13.4")),
        (Card("NVIDIA L40S", "8.9"), "x86_64", "13.0", ("ada", "13.0")),
        (RTX_3090, "x86_64", "12.4", ("ampere", "12.4")),
        (Card("NVIDIA H100 80GB HBM3", "9.0"), "x86_64", "0.0", ("hopper", "13.0")),
        (GB10, "aarch64", "13.0", ("spark", "13.0")),
        (Card("NVIDIA Thor", "11.0"), "aarch64", "13.2", ("thor", "13.2")),
    ],
)
def test_the_gpu_gives_the_profile_and_the_driver_its_cuda(root, gpu, cpu, cuda, expected):
    write_driver(root / "lib", [gpu], cuda)
    assert detected(root, cpu) == expected
    assert detect_hardware(root, cpu).spark == (expected[0] == "spark")


@pytest.mark.parametrize(
    ("chip", "major", "revision", "jetpack", "expected"),
    [
        ("tegra234", 36, "4.0", "6.1", ("orin-jp6", "12.6")),
        ("tegra234", 36, "4.4", "6.2", ("orin-jp6", "12.6")),
        ("tegra234", 39, "2.0", "7.2", ("orin", "13.2")),
        ("tegra264", 38, "2.1", "7.0", ("thor", "13.0")),
        ("tegra264", 38, "4.0", "7.1", ("thor", "13.0")),
    ],
)
def test_a_jetson_is_known_by_its_files(root, chip, major, revision, jetpack, expected):
    write_jetson(root, chip, major, revision)
    assert detected(root, "aarch64") == expected
    write_driver(root / "lib", [Card("Orin (nvgpu)", "0.0")])
    assert detected(root, "aarch64") == expected
    assert f"JetPack {jetpack}" in detect_hardware(root, "aarch64").describe()


def test_an_old_jetpack_is_told_to_upgrade(root):
    write_jetson(root, "tegra234", 35, "4.1")
    assert "JetPack 5" in refusal(root, "aarch64")
    assert "Upgrade JetPack" in refusal(root, "aarch64")


def test_wsl2_keeps_its_driver_off_the_path(root, monkeypatch):
    monkeypatch.delenv("LD_LIBRARY_PATH")
    write_no_driver(root / "usr/lib/wsl/lib")
    write_files(root, {"proc/sys/kernel/osrelease": "6.6.87.2-microsoft-standard-WSL2\n"})
    assert "driver in Windows" in refusal(root)
    write_driver(root / "usr/lib/wsl/lib", [RTX_3090])
    assert detected(root) == ("ampere", "13.0")
    assert "WSL2" in detect_hardware(root).describe()


def test_several_gpus(root, monkeypatch):
    write_driver(root / "lib", [Card("NVIDIA GeForce GT 1030", "6.1"), RTX_3090, RTX_3090])
    assert detected(root)[0] == "ampere"
    write_driver(root / "lib", [RTX_3090, RTX_5090])
    assert detected(root) == ("ampere+rtx-blackwell", "13.0")


@pytest.mark.parametrize(
    ("order", "visible", "name"),
    [
        ("", "0", "rtx-blackwell"),
        ("FASTEST_FIRST", "1", "ampere"),
        ("PCI_BUS_ID", "0", "ampere"),
        ("", "GPU-0a", "ampere"),
        ("", "1, 0", "ampere+rtx-blackwell"),
        ("", "1,-1,0", "ampere"),
        ("", "", "ampere+rtx-blackwell"),
    ],
)
def test_gpus_are_numbered_as_cuda_does(root, monkeypatch, order, visible, name):
    write_driver(root / "lib", [RTX_3090, RTX_5090])
    monkeypatch.setenv("CUDA_DEVICE_ORDER", order)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert detected(root)[0] == name


def test_cuda_itself_says_which_gpu_is_the_fastest(root, monkeypatch):
    write_driver(root / "lib", [Card("NVIDIA A100-PCIE-40GB", "8.0"), Card("NVIDIA GeForce RTX 3060", "8.6")])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert detected(root)[0] == "ampere"
    shutil.copy(root / "lib" / NVML, root / "lib/libcuda.so.1")
    assert detected(root)[0] == "a100"


@pytest.mark.parametrize(
    ("gpu", "name"),
    [(Card("GH200", "9.0"), "gh200"), (Card("NVIDIA GB200", "10.0"), "b200"), (Card("NVIDIA GB300", "10.3"), "b300")],
)
def test_a_profile_takes_the_machines_cpu(root, gpu, name):
    write_driver(root / "lib", [gpu])
    profile = match_profile(detect_hardware(root, "aarch64"))
    assert (profile.name, profile.cpu) == (name, "aarch64")


@pytest.mark.parametrize(
    ("gpu", "cpu"), [(Card("Tesla T4", "7.5"), "x86_64"), (Card("NVIDIA Future", "15.0"), "aarch64")]
)
def test_a_machine_without_a_profile_is_named(root, gpu, cpu):
    write_driver(root / "lib", [gpu])
    assert gpu.name in refusal(root, cpu)
    assert "docs/profiles.md" in refusal(root, cpu)


def test_no_gpu_names_the_cause(root, monkeypatch):
    assert "driver is not installed" in refusal(root)
    write_driver(root / "lib")
    assert "driver lists none" in refusal(root)
    write_driver(root / "lib", status=CRASHES)
    assert "crashed" in refusal(root)
    write_driver(root / "lib", status=VERSION_MISMATCH)
    assert "version mismatch" in refusal(root)
    write_files(root, {"sys/class/dmi/id/product_name": "NVIDIA_DGX_Spark\n"})
    assert "dist-upgrade" in refusal(root, "aarch64")
    monkeypatch.setattr(environment, "ANSWER_SECONDS", 0.5)
    write_driver(root / "lib", status=HANGS)
    assert "no answer" in refusal(root)


def test_a_gpu_that_does_not_answer_does_not_hide_the_others(root):
    write_driver(root / "lib", [Card("Lost", "0.0"), RTX_3090])
    assert detected(root)[0] == "ampere"


def test_auto_in_any_case(root):
    gpu, name = {"x86_64": (RTX_5090, "rtx-blackwell"), "aarch64": (GB10, "spark")}[get_host_cpu()]
    write_driver(root / "lib", [gpu])
    assert [find_target(word).name for word in ("auto", " AUTO ", "RTX 3090")] == [name, name, "ampere"]


def test_memory_is_that_of_all_the_cards_and_unknown_for_another_gpu(root):
    write_driver(root / "lib", [RTX_3090, RTX_3090])
    hardware = detect_hardware(root, "x86_64")
    assert measure_gpu_memory(find_target("rtx3090"), hardware) == 48
    assert measure_gpu_memory(find_target("rtx5090"), hardware) is None


def test_the_driver_is_the_users_then_the_machines_then_the_platforms(root):
    write_driver(root / "lib", [RTX_3090], "12.8")
    hardware = detect_hardware(root, "x86_64")
    ampere = find_profile("ampere")
    assert str(choose_driver(ampere, "12.4", hardware)) == "12.4"
    assert str(choose_driver(ampere, None, hardware)) == "12.8"
    assert str(choose_driver(ampere)) == "13.0"
    assert str(choose_driver(find_profile("hopper"), None, hardware)) == "13.0"
