"""Detection, on file trees and a stand-in for nvidia-smi."""

import os
import shlex

import pytest
from support import write_files

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.process import host_cpu
from vllm_kiln.host import gpu as detect
from vllm_kiln.host.gpu import detect_hardware, find_target, match_profile

RTX_5090, RTX_3090 = "NVIDIA GeForce RTX 5090, 12.0", "NVIDIA GeForce RTX 3090, 8.6"


def write_program(path, body):
    write_files(path.parent, {path.name: f"#!/bin/sh\n{body}\n"})
    path.chmod(0o755)


def write_smi(folder, gpus, banner="CUDA Version: 13.0", newline="\n"):
    rows = "".join(
        f"{number}, GPU-{number}abc0000-0000-0000-0000-{0:012}, {gpu}{newline}" for number, gpu in enumerate(gpus)
    )
    write_program(
        folder / "nvidia-smi",
        f'case "$*" in --query-gpu=index,uuid,name,compute_cap*) printf %s {shlex.quote(rows)};; '
        f"'') echo '| NVIDIA-SMI 580.95.05    Driver Version: 580.95.05    {banner}     |';; *) exit 2;; esac",
    )


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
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
    ("gpu", "cpu", "banner", "expected"),
    [
        (RTX_5090, "x86_64", "CUDA Version: 13.1", ("rtx-blackwell", "13.1")),
        (RTX_5090, "x86_64", "CUDA UMD Version: 13.4", ("rtx-blackwell", "13.4")),
        ("NVIDIA L40S, 8.9", "x86_64", "CUDA Version: 13.0", ("ada", "13.0")),
        (RTX_3090, "x86_64", "CUDA Version: 12.4", ("ampere", "12.4")),
        ("NVIDIA H100 80GB HBM3, 9.0", "x86_64", "CUDA Version: N/A", ("hopper", "13.0")),
        ("NVIDIA GB10, 12.1", "aarch64", "CUDA Version: 13.0", ("spark", "13.0")),
        ("NVIDIA Thor, 11.0", "aarch64", "CUDA Version: 13.2", ("thor", "13.2")),
    ],
)
def test_the_gpu_gives_the_profile_and_the_driver_its_cuda(root, gpu, cpu, banner, expected):
    write_smi(root / "bin", [gpu], banner)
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
    write_smi(root / "usr/sbin", ["Orin (nvgpu), [N/A]"])
    assert detected(root, "aarch64") == expected
    assert f"JetPack {jetpack}" in detect_hardware(root, "aarch64").describe()


def test_an_old_jetpack_is_told_to_upgrade(root):
    write_jetson(root, "tegra234", 35, "4.1")
    assert "JetPack 5" in refusal(root, "aarch64")
    assert "Upgrade JetPack" in refusal(root, "aarch64")


def test_wsl2_keeps_its_driver_off_the_path(root):
    write_files(root, {"proc/sys/kernel/osrelease": "6.6.87.2-microsoft-standard-WSL2\n"})
    assert "driver in Windows" in refusal(root)
    write_smi(root / "usr/lib/wsl/lib", [RTX_3090], newline="\r\n")
    assert detected(root) == ("ampere", "13.0")
    assert "WSL2" in detect_hardware(root).describe()


def test_several_gpus(root, monkeypatch):
    write_smi(root / "bin", ["NVIDIA GeForce GT 1030, 6.1", RTX_3090, RTX_3090])
    assert detected(root)[0] == "ampere"
    write_smi(root / "bin", [RTX_3090, RTX_5090])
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
    write_smi(root / "bin", [RTX_3090, RTX_5090])
    monkeypatch.setenv("CUDA_DEVICE_ORDER", order)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert detected(root)[0] == name


# A driver that holds the GPU on the first bus to be the fastest.
DRIVER = """
int cuInit() { return 0; }
int cuDeviceGetCount(int* count) { *count = 2; return 0; }
int cuDeviceGet(int* device, int number) { *device = number; return 0; }
int cuDeviceGetUuid(unsigned char* uuid, int device) { uuid[0] = device << 4 | 0xa; uuid[1] = 0xbc; return 0; }
"""


def test_cuda_itself_says_which_gpu_is_the_fastest(x86, root, monkeypatch):
    write_smi(root / "bin", ["NVIDIA A100-PCIE-40GB, 8.0", "NVIDIA GeForce RTX 3060, 8.6"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert detected(root)[0] == "ampere"
    write_files(root, {"cuda.c": DRIVER})
    x86.run(x86.toolchain.gnu("gcc"), "-shared", "-fPIC", root / "cuda.c", "-o", root / "libcuda.so.1")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(root))
    assert detected(root)[0] == "a100"


@pytest.mark.parametrize(("gpu", "name"), [("GH200, 9.0", "gh200"), ("NVIDIA GB200, 10.0", "b200")])
def test_a_profile_takes_the_machines_cpu(root, gpu, name):
    write_smi(root / "bin", [gpu])
    profile = match_profile(detect_hardware(root, "aarch64"))
    assert (profile.name, profile.cpu) == (name, "aarch64")


@pytest.mark.parametrize(("gpu", "cpu"), [("Tesla T4, 7.5", "x86_64"), ("NVIDIA GB300, 10.3", "aarch64")])
def test_a_machine_without_a_profile_is_named(root, gpu, cpu):
    write_smi(root / "bin", [gpu])
    assert gpu.partition(",")[0] in refusal(root, cpu)
    assert "docs/profiles.md" in refusal(root, cpu)


def test_no_gpu_names_the_cause(root, monkeypatch):
    assert "nvidia-smi is not installed" in refusal(root)
    write_program(root / "bin/nvidia-smi", "echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18")
    assert "version mismatch" in refusal(root)
    write_files(root, {"sys/class/dmi/id/product_name": "NVIDIA_DGX_Spark\n"})
    assert "dist-upgrade" in refusal(root, "aarch64")
    monkeypatch.setattr(detect, "_SMI_SECONDS", "0.2")
    write_program(root / "bin/nvidia-smi", "exec sleep 600")
    assert "no answer" in refusal(root)


def test_auto_in_any_case(tmp_path, monkeypatch):
    gpu, name = {"x86_64": (RTX_5090, "rtx-blackwell"), "aarch64": ("NVIDIA GB10, 12.1", "spark")}[host_cpu()]
    write_smi(tmp_path, [gpu])
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert [find_target(word).name for word in ("auto", " AUTO ", "RTX 3090")] == [name, name, "ampere"]


def test_memory_is_that_of_all_the_cards_and_unknown_for_another_gpu(root):
    write_smi(root / "bin", [RTX_3090, RTX_3090])
    hardware = detect_hardware(root, "x86_64")
    write_program(root / "bin/nvidia-smi", "echo 24576 MiB; echo 24576 MiB")
    assert detect.gpu_memory_gib(find_target("rtx3090"), hardware) == 48
    assert detect.gpu_memory_gib(find_target("rtx5090"), hardware) is None
