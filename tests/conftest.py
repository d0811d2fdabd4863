"""Real toolchains, shared by all tests and kept from run to run. What is compiled belongs to one process."""

import os
import shutil
import tempfile
import tomllib
import uuid
from pathlib import Path

import pytest
from hypothesis import settings
from packaging.requirements import Requirement
from support import (
    CUTLASS_FILES,
    ROOT,
    TOY,
    Compiler,
    Warnings,
    name_upstream,
    official_wheel,
    small_profile,
    write_files,
)

from vllm_kiln.base.network import using_network
from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.base.progress import reporting_to
from vllm_kiln.base.values import Minor
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.gpus.target import resolve
from vllm_kiln.host.machine import measure_capacity
from vllm_kiln.toolchain import pypi
from vllm_kiln.toolchain.pins import pin_toolchain
from vllm_kiln.toolchain.provision import provision

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")
os.environ.pop("MAX_JOBS", None)
# A git source is held against upstream's repository, which no test is to fetch.
os.environ |= name_upstream(Path("/nonexistent"))
KEPT = Path(os.environ.setdefault("VLLM_KILN_TEST_CACHE", f"{Cache.at(None).root}-tests"))
# What the stand-in for the official wheel is compiled with, as that of 0.35.0 was.
UPSTREAM_CUDA = Minor(13, 0)
SHARED_FOLDERS = ("toolchains", "assemblers", "tools", "pins", "uv", "conda", "downloads", "sources", "rehearsals")


def private_cache(root):
    """A cache with nothing compiled in it, which shares the downloads and tools."""
    for name in SHARED_FOLDERS:
        (KEPT / name).mkdir(parents=True, exist_ok=True)
        (root / name).symlink_to(KEPT / name)
    return root


def pytest_configure(config):
    (KEPT / "runs").mkdir(parents=True, exist_ok=True)
    root = private_cache(Path(tempfile.mkdtemp(dir=KEPT / "runs")))
    config.add_cleanup(lambda: shutil.rmtree(root))
    os.environ["VLLM_KILN_CACHE"] = str(root)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores, since a test often waits for a download or a process."""
    return measure_capacity().cores + 1


def pytest_collection_modifyitems(items):
    for item in items:
        if "cache" in item.fixturenames:
            item.add_marker(pytest.mark.toolchain)
    # The quick files come last, so that the processes end together. The longest of them comes first, to use the
    # time in which the others may wait for the compilers' download.
    real = {item.path for item in items if item.get_closest_marker("release")}
    compiling = {item.path for item in items if item.get_closest_marker("toolchain")}
    first = ROOT / "tests/diagnose/test_explain.py"
    items.sort(key=lambda item: (item.path != first, item.path not in real, item.path not in compiling))


@pytest.fixture
def warnings_offline():
    """The warnings of a test that runs offline."""
    with reporting_to(heard := Warnings()), using_network(False):
        yield heard.said


@pytest.fixture(scope="session")
def cache():
    return Cache.at(None)


def make_compiler(cache, profile, folder, cuda=UPSTREAM_CUDA):
    requires = tomllib.loads((TOY / "pyproject.toml").read_text())["build-system"]["requires"]
    pins = pin_toolchain(cache, resolve(find_profile(profile)), list(map(Requirement, requires)), cuda=cuda)
    write_files(folder, {"cutlass/cutlass.h": CUTLASS_FILES["include/cutlass/cutlass.h"]})
    return Compiler(provision(cache, pins), folder)


@pytest.fixture(scope="session")
def arm(cache, tmp_path_factory):
    return make_compiler(cache, "thor", tmp_path_factory.mktemp("arm"))


@pytest.fixture(scope="session")
def x86(cache, tmp_path_factory):
    return make_compiler(cache, "ampere", tmp_path_factory.mktemp("x86"))


def wheel_of_this_run(compiler, name, tmp_path_factory):
    """Made by whichever of pytest-xdist's workers asks first."""
    base = tmp_path_factory.getbasetemp()
    run = Cache(base.parent if "PYTEST_XDIST_WORKER" in os.environ else base)
    return next(run.folder(name, lambda folder: official_wheel(compiler, folder)).glob("*.whl"))


@pytest.fixture(scope="session")
def arm_wheel(arm, tmp_path_factory):
    return wheel_of_this_run(arm, "arm-wheel", tmp_path_factory)


@pytest.fixture(scope="session")
def x86_wheel(x86, tmp_path_factory):
    return wheel_of_this_run(x86, "x86-wheel", tmp_path_factory)


@pytest.fixture(scope="session")
def profiles(tmp_path_factory):
    """The shipped profiles, cut down to the families that the toy has."""
    folder = tmp_path_factory.mktemp("profiles")
    own = {"thor": ["cutlass_fp8_sm100"], "ampere": ["cutlass_int8_sm80"], "spark": [], "orin": [], "hopper": ["fa3"]}
    return {name: small_profile(folder, name, ["core", "moe", "marlin", "fa2", *extra]) for name, extra in own.items()}


@pytest.fixture
def toy(tmp_path):
    """A copy to edit. Its unedited units may be in the compiler cache."""
    return shutil.copytree(TOY, tmp_path / "toy")


@pytest.fixture
def unseen_toy(toy):
    """A copy of the toy that no earlier build has seen."""
    for source in (toy / "csrc").rglob("*.c*"):
        source.write_text(f"// {uuid.uuid4()}\n{source.read_text()}")
    return toy


@pytest.fixture(scope="session")
def cuobjdump(cache):
    def install(folder):
        python = Minor(3, 12)
        wanted = ["nvidia-cuda-cuobjdump==13.2.*", "nvidia-cuda-nvdisasm==13.2.*"]
        pypi.install_in_folder(cache, pypi.pin(cache, wanted, python, get_host_cpu()), python, get_host_cpu(), folder)

    return cache.folder("tools/cuobjdump", install) / "nvidia/cu13/bin/cuobjdump"
