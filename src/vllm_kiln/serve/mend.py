"""Making an environment's CUDA packages one matched toolkit that links."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.files import replacing
from vllm_kiln.base.process import make_environment, run
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.cache.store import Cache
from vllm_kiln.host.compiler import HostCompiler, find_own_compilers, probe_compiler
from vllm_kiln.host.cuda_packages import STUB, MendPlan, is_stale, list_dangling_links
from vllm_kiln.serve.nvcc import provide_cuda13
from vllm_kiln.toolchain import pypi
from vllm_kiln.toolchain.provision import link_unversioned, make_driver_stub_source
from vllm_kiln.wheels.package import Pins


def _make_stub(home: Path, compiler: HostCompiler) -> None:
    """Make only `libcuda.so`, so that the loader, which asks for `libcuda.so.1`, can never take it for the driver."""
    with tempfile.NamedTemporaryFile("w", suffix=".c") as source, replacing(home / STUB) as partial:
        source.write(make_driver_stub_source(home / "include/cuda.h"))
        source.flush()
        run(
            [*compiler.command, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source.name, "-o", partial],
            "Compiling the libcuda stub failed",
            "Install GCC (Ubuntu: `sudo apt install g++`), then run the same command again.",
            make_environment() | dict(compiler.settings),
        )


def apply_mend(cache: Cache, mend: MendPlan, variables: Mapping[str, str], nvcc: Pins = ()) -> None:
    for link in list_dangling_links(mend.home):
        if not is_stale(link):
            raise InputError(
                f"{link} is a link to the missing {link.readlink()}, and vllm-kiln did not make it.",
                "Mend or remove it, then run the same command again.",
            )
    if mend.packages:
        get_reporter().step(f"Installing {', '.join(mend.packages)}")
        # With its dependencies, nvcc would bring the newest nvvm and crt again.
        options = ("--python", mend.environment.python, "--no-deps", "--only-binary=:all:")
        failure = "Installing the CUDA packages failed"
        pypi.pip_install(cache, mend.environment.prefix, *options, *mend.packages, failure=failure)
    for link in filter(is_stale, list_dangling_links(mend.home)):
        get_reporter().step(f"Removing {link}, a link to the missing {link.readlink()}")
        link.unlink()
    link_unversioned(mend.home / "lib")
    if not (mend.home / "lib64").exists():
        (mend.home / "lib64").symlink_to("lib")
    if not (mend.home / STUB).exists():
        _make_stub(mend.home, probe_compiler({**variables, **find_own_compilers(mend.environment)}))
    if mend.compiler_series:
        provide_cuda13(cache, mend, mend.compiler_series, nvcc)
