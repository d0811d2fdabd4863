"""What `doctor` sees in a machine's files and in small wheels that the real uv installs."""

import base64
import hashlib
import os
import shlex
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
from stub_driver import RTX_3090, RTX_5090, write_driver
from support import write_files
from uv import find_uv_bin

from vllm_kiln.diagnose.doctor import examine
from vllm_kiln.diagnose.package_checks import find_wrong_owners
from vllm_kiln.diagnose.system import System
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.host.environment import open_environment
from vllm_kiln.host.gpu import detect_hardware

BASE = "dsl-libs-base"
CU13 = "dsl-libs-cu13"


@pytest.fixture(scope="module")
def hardware(tmp_path_factory):
    root = tmp_path_factory.mktemp("machine")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LD_LIBRARY_PATH", write_driver(root / "lib")["LD_LIBRARY_PATH"])
        return detect_hardware(root)


class Venv:
    def __init__(self, folder, hardware):
        self.folder = folder
        self.hardware = hardware
        self.uv("venv", "--no-project", "--python", sys.executable, folder / "venv")
        self.environment = open_environment(folder / "venv")

    def uv(self, *arguments):
        settings = {"UV_CACHE_DIR": self.folder / "cache", "UV_FIND_LINKS": self.folder, "UV_LINK_MODE": "copy"}
        command = [find_uv_bin(), "--offline", "--no-config", *arguments]
        subprocess.run(command, env=settings, check=True, capture_output=True)

    def install(self, name, files):
        stem = f"{name.replace('-', '_')}-1.0"
        files = files | {
            f"{stem}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n".encode(),
            f"{stem}.dist-info/WHEEL": b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        }
        record = f"{stem}.dist-info/RECORD,,\n"
        with zipfile.ZipFile(self.folder / f"{stem}-py3-none-any.whl", "w") as wheel:
            for path, content in files.items():
                wheel.writestr(path, content)
                checksum = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
                record += f"{path},sha256={checksum},{len(content)}\n"
            wheel.writestr(f"{stem}.dist-info/RECORD", record)
        self.uv("pip", "install", "--python", self.environment.python, name)

    def install_torch(self, cuda, files=None):
        self.install("torch", {"torch/version.py": f"__version__ = '1.0'\ncuda = '{cuda}'\n".encode()} | (files or {}))

    def find(self, id_, profile="spark", **variables):
        system = System(replace(self.environment), self.hardware, variables, find_profile(profile))
        return [finding for finding in examine(system) if finding.id == id_]


@pytest.fixture
def venv(tmp_path, hardware):
    return Venv(tmp_path, hardware)


def test_packages_that_overwrite_each_other_are_found_until_the_remedy_is_run(venv):
    venv.install_torch("13.0")
    venv.install(CU13, {"dsl/mma.py": b"new", "dsl/ir.so": b"for 13", "dsl/same.py": b""})
    venv.install(BASE, {"dsl/mma.py": b"old", "dsl/ir.so": b"for 12.9", "dsl/same.py": b""})
    [wrong] = venv.find("packages-overlap")
    assert (wrong.severity, wrong.evidence[0]) == ("warning", f"of 2 files that differ, 2 are {BASE}'s, 0 are {CU13}'s")
    assert f"needs those of {CU13}" in wrong.message
    assert find_wrong_owners(replace(venv.environment)) == [f"{CU13}==1.0"]

    (venv.environment.purelib / "dsl/mma.py").write_bytes(b"new")
    [mixed] = venv.find("packages-overlap")
    assert (mixed.severity, "mixture" in mixed.message) == ("warning", True)

    venv.uv(*shlex.split(mixed.remedy)[1:])
    assert venv.find("packages-overlap") == []


def test_harmless_overlaps_are_no_alarm(venv):
    venv.install_torch("12.9")
    for name in (CU13, BASE):
        venv.install(name, {"dsl/mma.py": name.encode()})
    for name in ("one", "other"):
        stray = ("build_backend.py", "tests/conftest.py", "space/__init__.py", "space/README.md")
        venv.install(name, dict.fromkeys(stray, name.encode()) | {"space/same.py": b""})
    assert venv.find("packages-overlap") == []
    for name in ("opencv", "opencv-headless"):
        venv.install(name, {"cv2/cv2.abi3.so": name.encode()})
    assert [finding.severity for finding in venv.find("packages-overlap")] == ["note"]
    assert find_wrong_owners(replace(venv.environment)) == []


@pytest.mark.parametrize(("cuda", "count"), [("12.9", 1), ("13.0", 0)])
def test_a_torchcodec_for_another_cuda(venv, tmp_path, cuda, count):
    link = ("cc", "-shared", "-Wl,--no-as-needed", "-xc", os.devnull, "-xnone")
    subprocess.run([*link, "-Wl,-soname,libnvrtc.so.13", "-o", "nvrtc.so"], cwd=tmp_path, check=True)
    subprocess.run([*link, "nvrtc.so", "-o", "codec.so"], cwd=tmp_path, check=True)
    library = (tmp_path / "codec.so").read_bytes()
    venv.install_torch(cuda)
    venv.install("torchcodec", {"torchcodec/libtorchcodec_core6.so": library, "torchcodec/cut.so": library[:99]})
    findings = venv.find("package-for-other-cuda")
    assert len(findings) == count
    for finding in findings:
        assert finding.message == "torchcodec 1.0 is built for CUDA 13, and torch for CUDA 12.9."
        assert finding.evidence == ("torchcodec/libtorchcodec_core6.so: libnvrtc.so.13",)
        assert finding.remedy.endswith("/whl/cpu torchcodec==1.0")


def test_the_real_torch_would_misdetect_a_spark(x86, hardware):
    def warns(profile, **variables):
        system = System(open_environment(Path(x86.toolchain.python)), hardware, variables, find_profile(profile))
        return "torch-misdetects-arch" in [finding.id for finding in examine(system)]

    assert (warns("spark"), warns("spark", TORCH_CUDA_ARCH_LIST="12.1a"), warns("rtx5090")) == (True, False, False)


def examine_machine(venv, root, monkeypatch, gpu):
    monkeypatch.setenv("LD_LIBRARY_PATH", write_driver(root / "lib", [gpu])["LD_LIBRARY_PATH"])
    system = System(venv.environment, detect_hardware(root), os.environ, None)
    return [finding.id for finding in examine(system)]


@pytest.mark.parametrize(
    ("gpu", "kernel", "wsl", "is_old"),
    [
        (RTX_5090, "6.6.87.2-microsoft-standard-WSL2", None, True),
        (RTX_5090, "6.6.114.1-microsoft-standard-WSL2", None, False),
        (RTX_5090, "6.18.1-microsoft-standard-WSL2+", "2.6.3.0", True),
        (RTX_5090, "5.15.1-microsoft-standard-WSL2+", "2.7.10.0", False),
        (RTX_5090, "5.15.146.1-microsoft-standard-WSL2", "Invalid command line argument", True),
        (RTX_3090, "6.6.87.2-microsoft-standard-WSL2", "2.6.3.0", False),
        (RTX_5090, "5.15.0-91-generic", None, False),
    ],
)
def test_an_old_wsl_under_blackwell(venv, tmp_path, monkeypatch, gpu, kernel, wsl, is_old):
    write_files(tmp_path, {"proc/sys/kernel/osrelease": f"{kernel}\n"})
    if wsl:
        write_files(tmp_path, {"usr/bin/wslinfo": f'#!/bin/sh\n[ "$1" = --wsl-version ] && echo {wsl}\n'})
        (tmp_path / "usr/bin/wslinfo").chmod(0o755)
    assert ("wsl-too-old" in examine_machine(venv, tmp_path, monkeypatch, gpu)) == is_old


@pytest.mark.parametrize(("setting", "is_hidden"), [("", True), ("1", True), ("0", False), ("MIG-0abc", False)])
def test_a_variable_that_hides_every_gpu(venv, tmp_path, monkeypatch, setting, is_hidden):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert ("gpus-hidden" in examine_machine(venv, tmp_path, monkeypatch, RTX_3090)) == is_hidden
