"""A toolkit beside torch's packages: another nvcc with its own headers, and torch's libraries."""

import os
import shutil
from pathlib import Path

from pydantic import TypeAdapter

from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.base.values import Minor
from vllm_kiln.cache.store import Cache
from vllm_kiln.host.cuda_packages import MendPlan
from vllm_kiln.host.environment import Environment
from vllm_kiln.toolchain import conda, pypi
from vllm_kiln.toolchain.pins import list_nvcc_requirements
from vllm_kiln.toolchain.provision import link_unversioned
from vllm_kiln.wheels.package import Pins

# torch brings these, and they are too large to fetch twice.
_FROM_TORCH = ("cublas", "cuda_nvrtc", "curand", "cusolver", "cusparse", "nvtx")
_PINS = TypeAdapter(Pins)
_PINS_FILE = "packages.json"


def _link(link: Path, target: Path) -> None:
    """Link by the way between the real folders, so that the link stays within its generation of the environment."""
    link.symlink_to(os.path.relpath(target.parent.resolve() / target.name, link.parent.resolve()))


def _link_into(folder: Path, source: Path) -> None:
    for file in source.glob("*"):
        link = folder / file.name
        if not file.name.startswith("__") and not link.is_symlink() and not link.exists():
            _link(link, file)


def provide_cuda12(cache: Cache, environment: Environment, cuda: Minor) -> None:
    """Take nvcc from conda-forge, since PyPI has none for CUDA 12."""
    get_reporter().step(f"Installing CUDA {cuda}'s compiler from conda-forge")
    home = (environment.extras / "cuda").resolve()
    specs = [f"cuda-version {cuda}.*", "cuda-nvcc-impl", "cuda-cudart-dev", "cuda-driver-dev"]
    conda.install(cache, conda.solve(cache, specs, get_host_cpu()), home, get_host_cpu(), copied=True)
    target = next(home.glob("targets/*/include")).parent
    for package in filter(None, (environment.find(f"nvidia/{name}") for name in _FROM_TORCH)):
        _link_into(target / "include", package / "include")
        _link_into(target / "lib", package / "lib")
    link_unversioned(target / "lib")
    (home / "include").mkdir(exist_ok=True)
    _link_into(home / "include", target / "include")
    if not (home / "lib64").exists():
        (home / "lib64").symlink_to((target / "lib").relative_to(home))


def read_nvcc_pins(environment: Environment) -> Pins:
    """Read which packages the toolkit beside torch's was made of."""
    file = environment.extras / "cuda" / _PINS_FILE
    return _PINS.validate_json(file.read_bytes()) if file.is_file() else ()


def provide_cuda13(cache: Cache, mend: MendPlan, series: Minor, pins: Pins = ()) -> None:
    """Make the toolkit anew, in a folder of its own, since torch pins the packages that it shares with nvcc."""
    python = mend.environment.version
    pins = pins or pypi.pin(cache, list_nvcc_requirements(series, mend.gpus), python, get_host_cpu())
    nvcc = next(package.version for package in pins if package.name.endswith("-nvcc"))
    get_reporter().step(f"Installing nvcc {nvcc} and its headers")
    home = (mend.environment.extras / "cuda").resolve()
    packages = home.with_suffix(".partial")
    shutil.rmtree(packages, ignore_errors=True)
    try:
        pypi.install_in_folder(cache, pins, python, get_host_cpu(), packages, copied=True)
        made = packages / "nvidia" / mend.home.name
        shutil.rmtree(made / "lib")
        (made / _PINS_FILE).write_bytes(_PINS.dump_json(pins))
        shutil.rmtree(home, ignore_errors=True)
        made.rename(home)
        _link_into(home / "include", mend.home / "include")
        (home / "lib64").symlink_to("lib")
        # This comes last, since a toolkit that has it counts as whole. What FlashInfer links must load on the runtime
        # that torch has already loaded.
        _link(home / "lib", mend.home / "lib")
    finally:
        shutil.rmtree(packages, ignore_errors=True)
