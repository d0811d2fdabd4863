"""Choosing one matched toolchain, down to the hash of every package."""

import hashlib
from collections.abc import Sequence

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from vllm_kiln.cache import Cache
from vllm_kiln.errors import InputError
from vllm_kiln.files import write_atomically
from vllm_kiln.machine import host_cpu
from vllm_kiln.model import Frozen, Minor, MinorField
from vllm_kiln.targets.resolve import GLIBC, Target
from vllm_kiln.toolchain import conda, pypi
from vllm_kiln.toolchain.conda import CondaPackage
from vllm_kiln.toolchain.own import Own
from vllm_kiln.toolchain.pypi import PythonPackage

# New enough for vLLM's C++20, and accepted by every nvcc from 12.8 on.
GCC = "14"
_BUILD_TOOLS = ("cmake~=4.2", "ninja~=1.13", "wheel")
# Asked for through cuda-toolkit, since nvidia-cuda-nvcc alone pulls a newer nvvm than it can use.
_CUDA_COMPILER = "nvcc,nvvm,crt"
_CUDA_LIBRARIES = "cccl,crt,cublas,cudart,cufft,culibos,curand,cusolver,cusparse,nvjitlink,nvrtc,nvtx,profiler"


class ToolchainPins(Frozen):
    host_cpu: str
    target_cpu: str
    python: MinorField
    cuda: MinorField
    compilers: tuple[CondaPackage, ...]
    build_packages: tuple[PythonPackage, ...]
    cuda_compiler: tuple[PythonPackage, ...]
    target_packages: tuple[PythonPackage, ...]
    target_python: tuple[CondaPackage, ...]

    @property
    def cross(self) -> bool:
        return self.host_cpu != self.target_cpu

    def compiler_digest(self) -> str:
        """Of the programs that make an object. ccache hashes the headers itself."""
        gnu = [it.sha256 for it in self.compilers if it.name.startswith(("gcc_impl", "gxx_impl", "binutils_impl"))]
        return hashlib.sha256(repr((gnu, [it.requirement() for it in self.cuda_compiler])).encode()).hexdigest()

    def versions(self) -> dict[str, str]:
        found = {package.name.partition("_impl_")[0]: package.version for package in self.compilers}
        found |= {package.name: package.version for package in (*self.build_packages, *self.cuda_compiler)}
        names = ("python", "torch", "nvidia-cuda-nvcc", "gxx", "cmake", "ninja", "ccache")
        return {name.removeprefix("nvidia-cuda-"): found[name] for name in names}


def require_buildable(target: Target, own: Own | None = None) -> None:
    if host_cpu() not in conda.SUBDIRS:
        raise InputError(f"This machine's CPU is {host_cpu()}.", "Build on x86-64 or aarch64 Linux.")
    if target.cuda.major < 13:
        raise InputError(
            f"vLLM {target.vllm} for {target.profile.name} needs CUDA {target.cuda}, whose compiler is not on PyPI. "
            "vllm-kiln builds with CUDA 13 only.",
            "Choose vLLM 0.20 or newer, and a profile whose platform has CUDA 13.",
        )


def _toolkit_version(target: Target, torch_packages: Sequence[PythonPackage]) -> str:
    """The very version that torch pins, unless the user asked for another CUDA."""
    pinned = next((package.version for package in torch_packages if package.name == "cuda-toolkit"), None)
    if pinned is None or Minor.parse(pinned).major != target.cuda.major:
        raise InputError(
            f"PyPI's build of the torch that vLLM {target.vllm} pins is not for CUDA {target.cuda.major}.",
            "Choose another release with --vllm, or leave --cuda out.",
        )
    return pinned if Minor.parse(pinned) == target.cuda else f"{target.cuda}.*"


def _choose(cache: Cache, target: Target, requires: Sequence[Requirement]) -> ToolchainPins:
    host, cpu, python = host_cpu(), target.profile.cpu, target.python
    build_packages = pypi.pin(cache, [*map(str, requires), *_BUILD_TOOLS], python, host)
    toolkit = _toolkit_version(target, build_packages)
    torch = [f"torch=={package.version}" for package in build_packages if package.name == "torch"]
    subdir, interpreter = conda.SUBDIRS[cpu], f"python {python}.*"
    specs = [f"gxx_impl_{subdir} {GCC}.*", f"sysroot_{subdir} {GLIBC}.*", interpreter, "ccache", "patch"]
    return ToolchainPins(
        host_cpu=host,
        target_cpu=cpu,
        python=python,
        cuda=target.cuda,
        compilers=conda.solve(cache, specs, host),
        build_packages=build_packages,
        cuda_compiler=pypi.pin(cache, [f"cuda-toolkit[{_CUDA_COMPILER}]=={toolkit}"], python, host),
        target_packages=(
            *pypi.pin(cache, torch, python, cpu, dependencies=False),
            *pypi.pin(cache, [f"cuda-toolkit[{_CUDA_LIBRARIES}]=={toolkit}"], python, cpu),
        ),
        target_python=tuple(
            package for package in conda.solve(cache, [interpreter], cpu) if package.name in ("python", "libpython")
        ),
    )


def pin_toolchain(
    cache: Cache, target: Target, requires: Sequence[Requirement], own: Own | None = None
) -> ToolchainPins:
    """Chosen once and remembered, so that a resumed build never meets a newer compiler."""
    if "torch" not in {canonicalize_name(requirement.name) for requirement in requires}:
        raise InputError("The source's pyproject.toml does not ask for torch.", "Check the path given to --vllm.")
    wanted = (host_cpu(), target.profile.cpu, target.python, target.cuda, GCC, _BUILD_TOOLS, _CUDA_LIBRARIES)
    key = hashlib.sha256(repr((wanted, sorted(map(str, requires)))).encode()).hexdigest()[:16]
    with cache.locked(f"pins/{key}.json") as path:
        if not path.exists():
            cache.reporter.step("Choosing the toolchain")
            write_atomically(path, _choose(cache, target, requires).model_dump_json())
        return ToolchainPins.model_validate_json(path.read_bytes())
