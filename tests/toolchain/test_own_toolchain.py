"""--python and --cuda-home. The x86-64 fixture's torch and toolkit stand for the user's."""

import os
import runpy
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from support import TOY, Compiler, kiln, write_files

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.base.values import Minor
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.gpus.target import resolve
from vllm_kiln.kernels.elf import read_library
from vllm_kiln.kernels.portability import check_portability
from vllm_kiln.records.pins import ToolchainPins
from vllm_kiln.records.stored import read_lock
from vllm_kiln.toolchain.own import Own, choose_versions
from vllm_kiln.toolchain.pins import require_buildable
from vllm_kiln.toolchain.provision import provision
from vllm_kiln.wheels.pack import require_torch

pytestmark = pytest.mark.skipif(get_host_cpu() != "x86_64", reason="runs an x86-64 torch")
SITE = "lib/python3.12/site-packages"


def snapshot(*folders):
    paths = (Path(top, name) for folder in folders for top, inner, files in os.walk(folder) for name in inner + files)
    return {path: path.lstat().st_mtime_ns for path in paths}


def overlay(source, folder, changes):
    """`source` through links, but for the paths in `changes`: each is text, a path to link to, or None."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in {*(os.listdir(source) if source.is_dir() else ()), *(path.partition("/")[0] for path in changes)}:  # noqa: PTH208
        below = {path.partition("/")[2]: new for path, new in changes.items() if path.startswith(f"{name}/")}
        new = changes.get(name, source / name)
        if below:
            overlay(source / name, folder / name, below)
        elif isinstance(new, str):
            (folder / name).write_text(new)
        elif new:
            (folder / name).symlink_to(new)
    return folder


@pytest.fixture(scope="module")
def own(cache, x86):
    """Hard links that no other test touches, with no bytecode. They stay, and so does the toolchain made for them."""

    def fill(folder):
        for source, name in ((x86.toolchain.venv, "my env"), (x86.toolchain.cuda, "my cuda")):
            skipped = shutil.ignore_patterns("__pycache__")
            shutil.copytree(source, folder / name, symlinks=True, ignore=skipped, copy_function=os.link)

    folder = cache.folder(f"tools/own-{x86.toolchain.root.name}", fill)
    return Own(folder / "my env", folder / "my cuda")


@pytest.fixture(scope="module")
def built(own, profiles, x86_wheel, tmp_path_factory):
    out = tmp_path_factory.mktemp("own")
    options = ["--profile", profiles["ampere"], "--vllm", TOY, "--release-wheel", x86_wheel, "--cutlass", "bundled"]
    before = snapshot(own.python, own.cuda_home)
    result = kiln("build", *options, "--python", own.python, "--cuda-home", own.cuda_home, "--out", out, "--json")
    assert result.code == 0, result.err
    result.before = before
    result.wheel = next(out.glob("*.whl"))
    result.pins = read_lock(out / "kiln.lock").compilation.toolchain
    return result


def test_a_build_leaves_the_users_folders_as_they_were(built, own):
    assert [finding["id"] for finding in built.json["findings"]] == ["compiler-fault"]
    assert "nvcc 13.0.88 is known to make wrong code" in built.err
    assert snapshot(own.python, own.cuda_home) == built.before
    assert not [path for path in built.before if path.suffix == ".pyc"]


def test_the_lock_has_versions_and_hashes_and_the_wheel_no_path(built, own, x86):
    pins = built.pins
    assert [pin.name for pin in pins.own] == ["torch", "python", "nvcc"]
    assert pins.versions()["torch"] == "2.14.0+cu130"
    assert pins.versions()["nvcc"] == x86.toolchain.pins.versions()["nvcc"]
    assert not (pins.cuda_compiler or pins.target_packages or "torch" in {pin.name for pin in pins.build_packages})
    edited = (*pins.own[:2], pins.own[2].model_copy(update={"sha256": "0" * 64}))
    assert pins.hash_compilers() != pins.model_copy(update={"own": edited}).hash_compilers()
    wheel = zipfile.ZipFile(built.wheel)
    assert [name for name in wheel.namelist() if bytes(own.python.parent) in wheel.read(name)] == []


def test_pins_without_the_options_have_no_new_key(x86):
    text = x86.toolchain.pins.model_dump_json()
    assert '"own"' not in text
    assert ToolchainPins.model_validate_json(text) == x86.toolchain.pins


def test_locked_pins_need_the_same_files_and_no_others(built, own, cache, x86, tmp_path):
    header = "targets/x86_64-linux/include/cuda_fp16.h"
    edited = overlay(own.cuda_home, tmp_path / "cuda", {header: "// edited\n"})
    for pins, given, reason in [
        (built.pins, Own(), "made with the builder's own torch 2.14.0"),
        (built.pins, Own(own.python), "made with the builder's own nvcc 13.0"),
        (built.pins, replace(own, cuda_home=edited), "and --cuda-home gives nvcc 13.0"),
        (x86.toolchain.pins, own, "pins the torch from PyPI, and --python names another"),
    ]:
        with pytest.raises(InputError, match=reason):
            provision(cache, pins, given)


def test_new_libstdcxx_functions_need_no_help_from_torch(built, own, cache, x86, tmp_path):
    """JetPack's torch does not export them as PyPI's does, so no torch is linked here."""
    code = """
        #include <filesystem>
        #include <iostream>
        #include <sstream>
        extern "C" void say(int count) {
          std::ostringstream text;
          try { std::allocator<long>().allocate(-count); } catch (const std::bad_array_new_length&) { text << 42; }
          std::cout << text.str() << std::filesystem::path("a/b").filename() << std::endl;
        }"""
    write_files(tmp_path, {"say.cpp": code})
    ours = Compiler(provision(cache, built.pins, own), tmp_path)
    ours.run(ours.toolchain.gnu("g++"), "-std=c++20", "-fPIC", "-c", tmp_path / "say.cpp", "-o", tmp_path / "say.o")
    faults = []
    for compiler in (x86, ours):
        link = [tmp_path / "say.o", compiler.toolchain.compat_object, "-o", tmp_path / "say.so"]
        compiler.run(compiler.toolchain.gnu("g++"), "-shared", *link)
        faults.append({fault.id for fault in check_portability([read_library("say", tmp_path / "say.so")])})
    assert faults == [{"libstdcxx-too-new"}, set()]
    call = "import ctypes; ctypes.CDLL('./say.so').say(1)"
    assert subprocess.check_output([sys.executable, "-c", call], cwd=tmp_path) == b'42"b"\n'


def check(own, profile="ampere", cuda=None):
    require_buildable(resolve(find_profile(profile), None, *choose_versions(own, cuda, None)), own)


def version_py(cuda, version="2.14.0"):
    return {f"{SITE}/torch/version.py": f"__version__ = {version!r}\ncuda: Optional[str] = {cuda!r}\n"}


def environment(own, folder, changes):
    return overlay(own.python, folder, {"bin/python": own.python / "bin/python", **changes})


@pytest.mark.parametrize(
    ("changes", "profile", "reason"),
    [
        ({f"{SITE}/torch": None}, "ampere", "has no torch"),
        (version_py(None), "ampere", "is CPU-only"),
        (version_py("12.6"), "ampere", "is for CUDA 12.6, and cannot load code from CUDA 13.0"),
        ({f"{SITE}/torch/include": None}, "ampere", "has no include/torch/library.h"),
        ({}, "thor", "is for the x86_64 CPU, and thor is aarch64"),
        ({}, "orin-jp6", "does not load with orin-jp6's CUDA 12.6 driver"),
    ],
)
def test_an_unfit_environment_is_refused(own, tmp_path, changes, profile, reason):
    with pytest.raises(InputError, match=reason):
        check(replace(own, python=environment(own, tmp_path, changes)), profile)


def test_a_python_without_headers_is_refused(own, x86, tmp_path):
    base = x86.toolchain.compilers
    changes = {"include": None, "bin/python": None, f"{SITE}/torch": own.python / SITE / "torch"}
    overlay(base, tmp_path, changes)
    shutil.copy(base / "bin/python", tmp_path / "bin")
    for data in (tmp_path / "lib/python3.12").glob("_sysconfigdata*.py"):
        # The prefix that Python recorded is not `base` once the cache has been moved.
        text = data.read_text().replace(runpy.run_path(data)["build_time_vars"]["prefix"], str(tmp_path))
        data.unlink()
        data.write_text(text)
    with pytest.raises(InputError, match=r"has no Python\.h"):
        check(Own(tmp_path))


@pytest.mark.parametrize(
    ("changes", "profile", "reason"),
    [
        ({"bin/nvcc": None}, "ampere", "There is no nvcc"),
        ({"bin/nvcc": "not a program"}, "ampere", "does not run here"),
        ({"targets/x86_64-linux/include/cuda_runtime_api.h": "#define CUDART_VERSION 13020"}, "ampere", "CUDA 13.2's"),
        ({"targets/x86_64-linux/include/cusparse.h": None}, "ampere", "lacks cusparse.h"),
        ({}, "thor", "libraries for x86_64, and the profile's CPU is aarch64"),
    ],
)
def test_an_unfit_toolkit_is_refused(own, tmp_path, changes, profile, reason):
    with pytest.raises(InputError, match=reason):
        check(Own(cuda_home=overlay(own.cuda_home, tmp_path, changes)), profile)


def test_an_nvcc_that_does_not_know_the_gpu_is_refused(own, profiles, tmp_path):
    (tmp_path / "volta.toml").write_text(profiles["ampere"].read_text().replace('"8.6"', '"7.0"'))
    result = kiln("plan", "--profile", tmp_path / "volta.toml", "--cuda-home", own.cuda_home)
    assert result.code == 2
    assert "cannot compile for sm_70" in result.err


def test_cuda_by_number_must_agree_with_the_toolkit(own):
    with pytest.raises(InputError, match=r"is for CUDA 13\.2, and .* is CUDA 13\.0"):
        check(own, cuda=Minor(13, 2))


def test_pips_layout_gives_the_same_pin_as_nvidias(own, tmp_path):
    target = own.cuda_home / "targets/x86_64-linux"
    pip = Own(cuda_home=overlay(own.cuda_home, tmp_path, {"targets": None, "lib64": None, "lib": target / "lib"}))
    check(pip)
    assert pip.pins("x86_64") == (own.toolkit.pin("x86_64"),)


def test_a_copy_from_the_device_is_read_and_warned_about(arm, tmp_path):
    """It has no Python to run. PyPI's aarch64 torch has no code for Orin."""
    copy = Own(overlay(tmp_path / "nothing", tmp_path / "copy", {f"{SITE}/torch": arm.toolchain.torch}))
    check(copy, "orin")
    assert choose_versions(copy, None, None) == (Minor(13, 0), Minor(3, 12))
    older, missing = copy.torch.list_warnings(resolve(find_profile("orin")), [Requirement("torch==2.15.0")])
    assert "pins torch==2.15.0, and this is torch 2.14.0+cu130" in older
    assert "no code for sm_87" in missing
    assert [*copy.torch.list_warnings(resolve(find_profile("thor")), [Requirement("torch==2.14.0")])] == []


def test_the_wheel_requires_the_torch_that_it_was_built_against(tmp_path):
    lines = ["torch==2.11.0", "torchvision==0.26.0; python_version > '3'", "torchcodec==1.0"]
    metadata = tmp_path / "vllm-0.22.0.dist-info/METADATA"
    metadata.parent.mkdir()
    metadata.write_text("".join(f"Requires-Dist: {line}\n" for line in lines))
    require_torch(tmp_path, "2.8.0")
    wanted = ["torch==2.8.0", "torchvision; python_version > '3'", "torchcodec==1.0"]
    assert metadata.read_text().splitlines() == [f"Requires-Dist: {line}" for line in wanted]
