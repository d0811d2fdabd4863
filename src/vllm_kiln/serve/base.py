"""What an environment stands on: a Python with headers and a GCC that nvcc accepts, the machine's if they fit."""

import os
import shutil
from pathlib import Path

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.base.values import Minor
from vllm_kiln.cache.store import Cache
from vllm_kiln.host.compiler import find_newest_gcc, has_glibc_clash, probe_compiler
from vllm_kiln.host.environment import open_environment
from vllm_kiln.toolchain import conda
from vllm_kiln.toolchain.pins import list_gcc_specs, list_gcc_versions


def _find_machine_python(cache: Cache, version: Minor) -> Path | None:
    name = f"python{version}"
    for folder in ("/usr/bin", *os.environ.get("PATH", "").split(":")):
        if not (found := shutil.which(name, path=folder)):
            continue
        try:
            python = open_environment(Path(found))
        except InputError:  # Such as a pyenv shim for a version that is not selected.
            continue
        real = python.python.resolve()
        # The cache may be deleted, and so may a virtual environment that holds its own Python.
        passing = [cache.root, *([python.prefix.resolve()] if python.prefix != python.base_prefix else [])]
        if python.version == version and python.has_headers and not any(map(real.is_relative_to, passing)):
            return real
    return None


def _has_fitting_gcc(cuda: Minor) -> bool:
    compiler = probe_compiler(os.environ)
    return not (
        compiler.trouble or (compiler.gcc or 0) > find_newest_gcc(cuda) or has_glibc_clash(compiler.glibc, cuda)
    )


def provide_base(cache: Cache, prefix: Path, python: Minor, cuda: Minor, own_gcc: bool) -> Path:
    """Find or install an interpreter, and give its path. What comes from conda-forge goes in `prefix`."""
    own_gcc = own_gcc or not _has_fitting_gcc(cuda)
    # A distribution's Python.h includes files from /usr/include, which conda-forge's GCC does not search.
    if not own_gcc and (found := _find_machine_python(cache, python)):
        return found
    cpu = get_host_cpu()
    compilers = list_gcc_specs(cpu, list_gcc_versions(find_newest_gcc(cuda))) if own_gcc else []
    get_reporter().step(f"Installing Python {python}{' and GCC' if own_gcc else ''} from conda-forge")
    packages = conda.solve_preferring(cache, [[f"python {python}.*"], *compilers], cpu)
    conda.install(cache, packages, prefix, cpu, copied=True)
    return prefix / "bin/python"
