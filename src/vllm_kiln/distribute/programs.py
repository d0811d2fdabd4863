"""sccache, sccache-dist and bubblewrap, in the cache."""

import sys
from pathlib import Path

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.base.values import Minor
from vllm_kiln.cache.store import Cache
from vllm_kiln.toolchain import conda, pypi
from vllm_kiln.wheels.package import PythonPackage

CPU = "x86_64"
# The one wheel on PyPI that includes sccache-dist.
SCCACHE = PythonPackage(
    name="sccache", version="0.16.0", sha256=("0bc1d09991eec9f266f495920e669715906cf610a759d2685156e69f9fcde995",)
)
# sccache takes apart the commands that `nvcc --dryrun` prints, and this release changed them.
_FIRST_UNREADABLE_NVCC = Minor(13, 3)


def require_x86() -> None:
    if get_host_cpu() != CPU:
        raise InputError(
            f"sccache-dist runs only on x86-64, and this machine is {get_host_cpu()}.",
            "Use x86-64 machines, which cross-compile for the Arm profiles, or build without --distribute.",
        )


def require_readable_nvcc(cuda: Minor) -> None:
    if cuda >= _FIRST_UNREADABLE_NVCC:
        raise InputError(
            f"sccache {SCCACHE.version} cannot distribute nvcc {cuda}.",
            f"Choose a CUDA before {_FIRST_UNREADABLE_NVCC} with --cuda, or build without --distribute.",
        )


def provision_sccache(cache: Cache) -> Path:
    """Give the folder that has `sccache` and `sccache-dist`."""
    require_x86()

    def install(folder: Path) -> None:
        pypi.install_in_folder(cache, [SCCACHE], Minor(*sys.version_info[:2]), CPU, folder)

    return cache.folder(f"tools/sccache-{SCCACHE.version}", install) / "bin"


def provision_bubblewrap(cache: Cache) -> Path:
    def install(folder: Path) -> None:
        conda.install(cache, conda.solve(cache, ["bubblewrap>=0.11"], CPU), folder, CPU)

    return cache.folder("tools/bubblewrap", install) / "bin/bwrap"
