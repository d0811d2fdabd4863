"""Detection, on file trees and a stand-in for NVIDIA's driver."""

import shutil

import psutil
import pytest
from stub_driver import CRASHES, HANGS, NVML, RTX_3090, RTX_5090, VERSION_MISMATCH, Card, write_driver, write_no_driver
from support import write_files

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.host import driver
from vllm_kiln.host.gpu import choose_driver, detect_hardware, find_target, list_visible_gpus, match_profile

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


def test_no_gpu_names_the_cause(root):
    assert "driver is not installed" in refusal(root)
    write_driver(root / "lib")
    assert "driver lists none" in refusal(root)
    write_driver(root / "lib", status=CRASHES)
    assert "crashed" in refusal(root)
    write_driver(root / "lib", status=VERSION_MISMATCH)
    assert "version mismatch" in refusal(root) and "Reboot" in refusal(root)
    write_files(root, {"sys/class/dmi/id/product_name": "NVIDIA_DGX_Spark\n"})
    assert "dist-upgrade" in refusal(root, "aarch64")


def test_a_slow_driver_is_never_taken_for_another_version(root, monkeypatch):
    ampere = find_profile("ampere")
    write_driver(root / "lib", [RTX_3090], "12.8", CRASHES)
    silent = detect_hardware(root, "x86_64")
    with pytest.raises(InputError, match="version is not known"):
        choose_driver(ampere, None, silent)
    assert str(choose_driver(ampere, "12.4", silent)) == "12.4"
    assert str(choose_driver(find_profile("thor"), None, silent)) == "13.0"

    monkeypatch.setattr(driver, "DRIVER_SECONDS", 3)
    write_driver(root / "lib", [RTX_3090], "12.8", HANGS)
    shutil.copy(root / "lib" / NVML, root / "lib/libcuda.so.1")
    slow = detect_hardware(root, "x86_64")
    assert "no answer" in slow.trouble
    assert str(choose_driver(ampere, None, slow)) == "12.8"


def test_a_gpu_that_does_not_answer_does_not_hide_the_others(root):
    write_driver(root / "lib", [Card("Lost", "0.0"), RTX_3090])
    assert detected(root)[0] == "ampere"


def test_auto_in_any_case(root):
    gpu, name = {"x86_64": (RTX_5090, "rtx-blackwell"), "aarch64": (GB10, "spark")}[get_host_cpu()]
    write_driver(root / "lib", [gpu])
    assert [find_target(word).name for word in ("auto", " AUTO ", "RTX 3090")] == [name, name, "ampere"]


def list_memory(root, name, cpu="x86_64"):
    return [gpu.memory_gib for gpu in list_visible_gpus(find_profile(name), detect_hardware(root, cpu))]


@pytest.mark.parametrize(
    ("visible", "expected"),
    [(None, [24, 12]), ("2,1", [12, 24]), ("GPU-0a", [12]), ("1,1", [24]), ("0", []), ("", []), ("GPU-", [])],
)
def test_each_visible_gpu_of_the_profile_has_its_memory(root, monkeypatch, visible, expected):
    write_driver(root / "lib", [Card("NVIDIA GeForce RTX 3060", "8.6", 12288), RTX_3090, RTX_5090])
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert list_memory(root, "ampere") == expected


def test_cuda_also_orders_cards_of_one_arch(root):
    write_driver(root / "lib", [Card("NVIDIA GeForce RTX 3080", "8.6", 10240), Card("RTX 3060", "8.6", 12288)])
    shutil.copy(root / "lib" / NVML, root / "lib/libcuda.so.1")
    assert list_memory(root, "ampere") == [10, 12]


def test_shared_memory_is_the_machines_except_in_wsl2(root):
    write_driver(root / "lib", [GB10])
    assert list_memory(root, "spark", "aarch64") == [psutil.virtual_memory().total / (1 << 30)]
    write_files(root, {"proc/sys/kernel/osrelease": "6.6.114.1-microsoft-standard-WSL2\n"})
    write_driver(root / "lib", [Card("NVIDIA RTX Spark N1X", "12.1", 49152)])
    assert list_memory(root, "spark", "aarch64") == [48]
    assert detected(root, "aarch64") == ("spark", "13.0")


def test_the_driver_is_the_users_then_the_machines_then_the_platforms(root):
    write_driver(root / "lib", [RTX_3090], "12.8")
    hardware = detect_hardware(root, "x86_64")
    ampere = find_profile("ampere")
    assert str(choose_driver(ampere, "12.4", hardware)) == "12.4"
    assert str(choose_driver(ampere, None, hardware)) == "12.8"
    assert str(choose_driver(ampere)) == "13.0"
    assert str(choose_driver(find_profile("hopper"), None, hardware)) == "13.0"
