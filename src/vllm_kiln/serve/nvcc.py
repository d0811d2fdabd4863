"""A toolkit beside torch's packages: another nvcc with its own headers, and torch's libraries."""

import shutil
from pathlib import Path

from vllm_kiln.base.process import host_cpu
from vllm_kiln.base.progress import reporter
from vllm_kiln.base.values import Minor
from vllm_kiln.cache.store import Cache
from vllm_kiln.host.cuda_packages import Mend
from vllm_kiln.host.environment import Environment
from vllm_kiln.toolchain import conda, pypi
from vllm_kiln.toolchain.pins import sound_compiler
from vllm_kiln.toolchain.provision import link_unversioned

# torch brings these, and they are too large to fetch twice.
_FROM_TORCH = ("cublas", "cuda_nvrtc", "curand", "cusolver", "cusparse", "nvtx")


def _link_into(folder: Path, source: Path) -> None:
    for file in source.glob("*"):
        link = folder / file.name
        if not file.name.startswith("__") and not link.is_symlink() and not link.exists():
            link.symlink_to(file)


def provide_cuda12(cache: Cache, environment: Environment, cuda: Minor) -> None:
    """Take nvcc from conda-forge, since PyPI has none for CUDA 12."""
    reporter().step(f"Installing CUDA {cuda}'s compiler from conda-forge")
    home = environment.extras / "cuda"
    specs = [f"cuda-version {cuda}.*", "cuda-nvcc-impl", "cuda-cudart-dev", "cuda-driver-dev"]
    conda.install(cache, conda.solve(cache, specs, host_cpu()), home, host_cpu(), copied=True)
    target = next(home.glob("targets/*/include")).parent
    for package in filter(None, (environment.find(f"nvidia/{name}") for name in _FROM_TORCH)):
        _link_into(target / "include", package / "include")
        _link_into(target / "lib", package / "lib")
    link_unversioned(target / "lib")
    (home / "include").mkdir(exist_ok=True)
    _link_into(home / "include", target / "include")
    if not (home / "lib64").exists():
        (home / "lib64").symlink_to((target / "lib").relative_to(home))


def provide_cuda13(cache: Cache, mend: Mend, series: Minor) -> None:
    """Make the toolkit anew, in a folder of its own, since torch pins the packages that it shares with nvcc."""
    python = mend.environment.version
    pins = pypi.pin(cache, sound_compiler(series, mend.gpus), python, host_cpu())
    nvcc = next(package.version for package in pins if package.name.endswith("-nvcc"))
    reporter().step(f"Installing nvcc {nvcc} and its headers")
    home = mend.environment.extras / "cuda"
    packages = home.with_suffix(".partial")
    shutil.rmtree(packages, ignore_errors=True)
    try:
        pypi.install_in_folder(cache, pins, python, host_cpu(), packages, copied=True)
        made = packages / "nvidia" / mend.home.name
        # What FlashInfer links must load on the runtime that torch has already loaded.
        shutil.rmtree(made / "lib")
        (made / "lib").symlink_to(mend.home / "lib")
        (made / "lib64").symlink_to("lib")
        _link_into(made / "include", mend.home / "include")
        shutil.rmtree(home, ignore_errors=True)
        made.rename(home)
    finally:
        shutil.rmtree(packages, ignore_errors=True)
