"""A CUDA 13 toolkit beside torch's packages: another nvcc with its own headers, and torch's libraries."""

import shutil

from vllm_kiln.base.process import host_cpu
from vllm_kiln.base.progress import reporter
from vllm_kiln.cache.store import Cache
from vllm_kiln.host.cuda_packages import Mend
from vllm_kiln.serve.cuda12 import link_into
from vllm_kiln.toolchain import pypi
from vllm_kiln.toolchain.pins import sound_compiler


def provide_compiler(cache: Cache, mend: Mend) -> None:
    """Make it anew in the environment. torch pins the packages that it shares with nvcc, so they cannot be upgraded."""
    assert mend.compiler_series
    environment = mend.environment
    python = environment.version
    pins = pypi.pin(cache, sound_compiler(mend.compiler_series, mend.gpus), python, host_cpu())
    nvcc = next(package.version for package in pins if package.name.endswith("-nvcc"))
    reporter().step(f"Installing nvcc {nvcc} and its headers")
    home = environment.extras / "cuda"
    packages = environment.extras / "cuda.partial"
    shutil.rmtree(packages, ignore_errors=True)
    try:
        pypi.install_in_folder(cache, pins, python, host_cpu(), packages, copied=True)
        made = packages / "nvidia" / mend.home.name
        # What FlashInfer links must load on the runtime that torch has already loaded.
        shutil.rmtree(made / "lib")
        (made / "lib").symlink_to(mend.home / "lib")
        (made / "lib64").symlink_to("lib")
        link_into(made / "include", mend.home / "include")
        shutil.rmtree(home, ignore_errors=True)
        made.rename(home)
    finally:
        shutil.rmtree(packages, ignore_errors=True)
