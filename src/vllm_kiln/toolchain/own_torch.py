"""The torch in the user's environment: read, checked, and linked into a toolchain. Nothing is written to it."""

import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

from vllm_kiln.base.errors import InputError, refusing
from vllm_kiln.base.files import hash_file
from vllm_kiln.base.process import capture, get_host_cpu
from vllm_kiln.base.values import Minor
from vllm_kiln.cache.kinds import NOTES
from vllm_kiln.gpus.target import Target
from vllm_kiln.host.environment import Environment, open_environment, read_or_empty
from vllm_kiln.host.torch import LACKS, judge_torch_codes, read_torch_codes
from vllm_kiln.host.trees import hash_tree
from vllm_kiln.kernels.elf import read_exports, read_library
from vllm_kiln.records.pins import OwnPin
from vllm_kiln.toolchain.layout import Toolchain

_LINKED = ("libc10.so", "libc10_cuda.so", "libtorch.so", "libtorch_cpu.so", "libtorch_cuda.so")
_NEEDED = ("include/torch/library.h", "share/cmake/Torch/TorchConfig.cmake", *(f"lib/{name}" for name in _LINKED))
_GET_TORCH = "Install a CUDA build of torch in it (on a Jetson, from its JetPack's index), or leave --python out."


@dataclass(frozen=True)
class OwnTorch:
    environment: Environment
    folder: Path
    version: Version
    cuda: Minor
    cpu: str

    def __str__(self) -> str:
        return f"torch {self.version} in {self.folder.parent}"

    @property
    def runs_here(self) -> bool:
        return self.cpu == get_host_cpu()

    @property
    def headers(self) -> Path | None:
        """Give Python's headers. A copy of a virtual environment has none, and conda-forge's then stand in."""
        return next((folder for folder in self.environment.includes if (folder / "Python.h").is_file()), None)

    def _find_pyconfig(self, headers: Path) -> Path:
        """Find the real pyconfig.h. Debian's only includes it, from a folder that our GCC does not search."""
        real = headers.parent / f"{self.cpu}-linux-gnu" / headers.name / "pyconfig.h"
        return real if real.is_file() else headers / "pyconfig.h"

    @cached_property
    def pins(self) -> tuple[OwnPin, ...]:
        facts = [hash_file(self.folder / "version.py")]
        facts += [hash_tree(self.folder / name) for name in ("include", "share")]
        # Of the libraries' gigabytes, only the names that they define reach the wheel.
        facts += [" ".join(sorted(read_exports(self.folder / "lib" / name)[0])) for name in _LINKED]
        torch = OwnPin.of("torch", str(self.version), facts)
        if not (headers := self.headers):
            return (torch,)
        stated = re.search(r'#define PY_VERSION\s+"(.+)"', read_or_empty(headers / "patchlevel.h"))
        version = stated[1] if stated else str(self.environment.version)
        return torch, OwnPin.of("python", version, [hash_tree(headers), hash_file(self._find_pyconfig(headers))])

    def list_warnings(self, target: Target, requires: Sequence[Requirement]) -> Iterator[str]:
        for wanted in requires:
            if wanted.name.lower() == "torch" and not wanted.specifier.contains(self.version, prereleases=True):
                yield (
                    f"vLLM {target.vllm} pins torch{wanted.specifier}, and this is torch {self.version}. It may not "
                    "compile. If it does, the wheel will require your torch in place of the pinned one."
                )
        codes = read_torch_codes(self.environment)
        for gpu in (member.gpu for member in target.profile.members):
            if codes and (
                lack := LACKS.get(judge_torch_codes(codes, gpu, self.cuda, target.profile.platform.driver_cuda))
            ):
                yield (
                    f"torch {self.version} has {lack} for {gpu.sm}. "
                    "The wheel will have code for it, and needs a torch that does to serve."
                )

    def lay_out(self, toolchain: Toolchain) -> None:
        toolchain.target_packages.mkdir(exist_ok=True)
        toolchain.torch.symlink_to(self.folder)
        if headers := self.headers:
            # A copy: GCC may follow a link back to the folder with Debian's pyconfig.h.
            shutil.rmtree(toolchain.python_include)
            shutil.copytree(headers, toolchain.python_include, ignore=shutil.ignore_patterns("pyconfig.h"))
            shutil.copyfile(self._find_pyconfig(headers), toolchain.python_include / "pyconfig.h")
        if self.runs_here:
            self._lend_packages(toolchain)

    def _lend_packages(self, toolchain: Toolchain) -> None:
        """Let our Python find the user's packages after its own, and keep their bytecode in our folder."""
        own = self.folder.parent
        sites = [str(site) for site in self.environment.sites if site == own or any(site.glob("*.*-info"))]
        # In a .pth file and not in variables, which `python -I` would ignore.
        bytecode = str(toolchain.root / NOTES / "bytecode")
        code = f"import sys; sys.pycache_prefix = {bytecode!a}; sys.path += {sites!a}\n"
        (toolchain.venv / f"lib/python{toolchain.pins.python}/site-packages/own-torch.pth").write_text(code)
        result = capture([toolchain.python, "-I", "-c", "import torch"])
        if result.returncode:
            said = result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
            raise InputError(
                f"{self} cannot be imported: {said}",
                "Install what it lacks. LD_LIBRARY_PATH does not reach a build: name such folders to ldconfig.",
            )


def _find_foreign_environment(path: Path) -> Environment | None:
    """Find an environment that was copied from a machine with the other CPU. Its Python cannot be asked."""
    prefix = path.parent.parent if path.parent.name == "bin" else path
    for library in sorted(prefix.glob("lib/python3.*/*-packages/torch/lib/libc10.so"), reverse=True):
        site = library.parents[2]
        version = re.fullmatch(r"python(3\.\d\d)", site.parent.name)
        if version and read_library(str(library), library).cpu != get_host_cpu():
            includes = (prefix / "include" / site.parent.name,)
            return Environment(prefix / "bin/python", prefix, prefix, Minor.parse(version[1]), site, includes, (site,))
    return None


def open_torch(path: Path) -> OwnTorch:
    environment = _find_foreign_environment(path.absolute()) or open_environment(path)
    if not (module := environment.find("torch/version.py")):
        raise InputError(f"{environment.python} has no torch.", _GET_TORCH)
    folder = module.parent
    with refusing(InvalidVersion, f"{module} states no version.", _GET_TORCH):
        version = Version(environment.read_torch_fact("__version__") or "")
    if (cuda := environment.torch_cuda) is None:
        build = "is built for ROCm" if environment.read_torch_fact("hip") else "is CPU-only"
        raise InputError(f"torch {version} in {folder.parent} {build}.", _GET_TORCH)
    if missing := [name for name in _NEEDED if not (folder / name).is_file()]:
        raise InputError(f"torch {version} in {folder.parent} has no {missing[0]} to build against.", _GET_TORCH)
    library = folder / "lib/libc10.so"
    torch = OwnTorch(environment, folder, version, cuda, read_library(str(library), library).cpu)
    if torch.runs_here and not environment.has_headers:
        raise InputError(
            f"{environment.python} has no Python.h.",
            f"Install its headers. On Ubuntu and JetPack: sudo apt install python{environment.version}-dev",
        )
    return torch
