"""Choosing one matched toolchain, down to the hash of every package."""

import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from pydantic import TypeAdapter

from vllm_kiln.base.errors import BuildError, InputError
from vllm_kiln.base.files import hash_text
from vllm_kiln.base.process import get_host_cpu, make_environment
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.base.values import Minor
from vllm_kiln.cache.once import pin_once
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.target import Target
from vllm_kiln.host.compiler import find_newest_gcc
from vllm_kiln.policy.arch import Arch
from vllm_kiln.policy.compilers import (
    NVCC,
    describe_faults,
    find_sound_series,
    find_sound_versions,
    find_upstream_series,
)
from vllm_kiln.policy.families import covers
from vllm_kiln.policy.manylinux import GLIBC
from vllm_kiln.policy.releases import BUILDABLE
from vllm_kiln.records.pins import CondaPackage, ToolchainPins
from vllm_kiln.toolchain import conda, pypi
from vllm_kiln.toolchain.own import NOTHING_OWN, Own

# New enough for vLLM's C++20, and accepted by every nvcc from 12.8 on.
GCC = "14"
# The oldest that every buildable vLLM accepts.
_OLDEST_GCC = 13
_BUILD_TOOLS = ("cmake~=4.2", "ninja~=1.13", "wheel")
# Asked for through cuda-toolkit, since nvidia-cuda-nvcc alone pulls a newer nvvm than it can use.
_CUDA_COMPILER = "nvcc,nvvm,crt,cccl,cudart"
_CUDA_LIBRARIES = "cublas,cudart,cufft,culibos,curand,cusolver,cusparse,nvjitlink,nvrtc,nvtx,profiler"


def require_buildable(target: Target, own: Own = NOTHING_OWN) -> None:
    profile = target.profile
    if get_host_cpu() not in conda.SUBDIRS:
        raise InputError(f"This machine's CPU is {get_host_cpu()}.", "Build on x86-64 or aarch64 Linux.")
    if not covers(BUILDABLE, target.vllm):
        raise InputError(
            f"vllm-kiln's patches are written for vLLM {BUILDABLE}, not {target.vllm}.", "Choose a newer --vllm."
        )
    if target.cuda.major < 13 and not (own.python and own.cuda_home):
        raise InputError(
            f"vLLM {target.vllm} for {profile.name} needs CUDA {target.cuda}, and PyPI has neither its nvcc nor "
            "this release's torch for it.",
            "Build with your own. On JetPack 6: --python VENV --cuda-home /usr/local/cuda --externals source, "
            f"where VENV has a torch for CUDA {target.cuda.major}"
            + (f" from {index}" if (index := profile.platform.torch_index) else "."),
        )
    if own.torch and own.torch.cpu != profile.cpu:
        raise InputError(
            f"{own.torch} is for the {own.torch.cpu} CPU, and {profile.name} is {profile.cpu}.",
            "Build on the device, or give --python a copy of the device's environment.",
        )
    if own.toolkit:
        own.toolkit.require_fit(target)


def _find_torch_runtime(target: Target, versions: Mapping[str, str]) -> Minor:
    """Find the CUDA of the torch that setup.py imports, since it takes the wheel's requirements from that."""
    runtimes = (Minor.parse(versions[name]) for name in versions if name.startswith("nvidia-cuda-runtime"))
    if runtime := next((cuda for cuda in runtimes if cuda.major == target.cuda.major), None):
        return runtime
    torch = versions["torch"]
    raise InputError(
        f"The build runs PyPI's torch {torch} on this machine, and that is not for CUDA {target.cuda.major}.",
        "Build on the target's CPU with --python, choose another release with --vllm, or leave --cuda out.",
    )


def list_nvcc_requirements(series: Minor, gpus: Collection[Arch]) -> list[str]:
    """Give the requirements for nvcc and its headers: from this series on, with no known fault on these GPUs."""
    return [
        f"cuda-toolkit[{_CUDA_COMPILER}]=={find_sound_series(series, gpus)}.*",
        NVCC + find_sound_versions(series, gpus),
    ]


def warn_of_faults(pins: ToolchainPins, target: Target) -> None:
    gpus = target.profile.gpus
    if faults := describe_faults("nvcc", pins.versions()["nvcc"], gpus):
        remedy = "Without --cuda, --cuda-home or --locked, the build takes one that has no known fault."
        get_reporter().warn(f"{faults} {remedy}" if target.cuda.major >= 13 else faults)


def list_gcc_versions(newest: int) -> list[int]:
    """List GCC's versions, best first. After ours comes the oldest, since a newer asks more of libstdc++."""
    return list(dict.fromkeys([min(int(GCC), newest), *range(_OLDEST_GCC, newest + 1)]))


def list_gcc_specs(cpu: str, versions: Sequence[int]) -> list[list[str]]:
    """Give the specs, for `conda.solve_preferring`, of a GCC that compiles for this CPU and of its sysroot."""
    subdir = conda.SUBDIRS[cpu]
    return [[f"gxx_impl_{subdir} {version}.*" for version in versions], [f"sysroot_{subdir} {GLIBC}.*"]]


def pin_compilers(cache: Cache, target: Target, gcc: Sequence[int]) -> tuple[CondaPackage, ...]:
    """Pin the tools that run on this machine. conda-forge does not build every version of each for every CPU."""
    tools = [
        *list_gcc_specs(target.profile.cpu, gcc),
        [f"python {target.python}.*"],
        ["ccache"],
        # vLLM's CMake runs it for some versions of torch, and the machine's own will do.
        ["patch", conda.WITHOUT],
    ]
    return conda.solve_preferring(cache, tools, get_host_cpu())


def list_substitutions(compilers: Sequence[CondaPackage], best: int) -> Iterator[str]:
    gxx = next(package for package in compilers if package.name.startswith("gxx_impl_"))
    if Minor.parse(gxx.version).major != best:
        yield f"Using GCC {gxx.version}, since conda-forge had no usable GCC {best} for {gxx.subdir}."
    if all(tool.name != "patch" for tool in compilers) and not shutil.which("patch", path=make_environment()["PATH"]):
        yield (
            "Neither conda-forge nor this machine has `patch`, which vLLM runs for some versions of torch. "
            "If CMake asks for it, install it (Ubuntu: `sudo apt install patch`)."
        )


def _choose(
    cache: Cache, target: Target, requires: Sequence[str], gcc: Sequence[int], own: Own, nvcc: Sequence[str]
) -> ToolchainPins:
    get_reporter().step("Choosing the toolchain")
    cpu = target.profile.cpu
    python = target.python
    build_packages = pypi.pin(cache, [*requires, *_BUILD_TOOLS], python, get_host_cpu())
    versions = {package.name: package.version for package in build_packages}
    torch = [f"torch=={versions['torch']}"] if "torch" in versions else []
    runtime = _find_torch_runtime(target, versions) if torch else target.cuda
    runtime = own.torch.cuda if own.torch else target.profile.platform.cuda or runtime
    target_packages = () if own.python else pypi.pin(cache, torch, python, cpu, dependencies=False)
    try:
        cuda_compiler = () if own.cuda_home else pypi.pin(cache, nvcc, python, get_host_cpu())
    except BuildError as error:
        remedy = f"Choose a CUDA series that the index has with --cuda. {error.remedy}"
        raise BuildError(error.message, remedy) from None
    if not own.cuda_home:
        # The libraries are the very ones that torch pins, so that whatever links here also loads there,
        # unless the target's torch is another than the one that runs here.
        pinned = versions.get("cuda-toolkit")
        toolkit = pinned if pinned and Minor.parse(pinned) == runtime else f"{runtime}.*"
        target_packages += pypi.pin(cache, [f"cuda-toolkit[{_CUDA_LIBRARIES}]=={toolkit}"], python, cpu)
    compilers = pin_compilers(cache, target, gcc)
    interpreter = conda.solve(cache, [f"python {python}.*"], cpu)
    return ToolchainPins(
        host_cpu=get_host_cpu(),
        target_cpu=cpu,
        python=python,
        cuda=runtime,
        compilers=compilers,
        build_packages=build_packages,
        cuda_compiler=cuda_compiler,
        target_packages=target_packages,
        target_python=tuple(package for package in interpreter if package.name in ("python", "libpython")),
    )


def pin_toolchain(
    cache: Cache,
    target: Target,
    requires: Sequence[Requirement],
    own: Own = NOTHING_OWN,
    cuda: Minor | None = None,
    read_source: Callable[[str], str] = lambda _name: "",
) -> ToolchainPins:
    """Pin a toolchain. Our packages are chosen once, and what the user brought is read anew, since it can change.

    `cuda` is the compiler's series, if the user asks for one. It then names the wheel, in place of torch's CUDA.
    """
    cpu = target.profile.cpu
    others = [str(requirement) for requirement in requires if canonicalize_name(requirement.name) != "torch"]
    if len(others) == len(requires):
        raise InputError("The source's pyproject.toml does not ask for torch.", "Check the path given to --vllm.")
    packages = list(map(str, requires))
    if own.torch:
        for warning in own.torch.list_warnings(target, requires):
            get_reporter().warn(warning)
        # setup.py imports torch. Where the user's cannot run, PyPI's of the same release does that part.
        packages = others if own.torch.runs_here else [*others, f"torch=={own.torch.version.base_version}"]
    if own.toolkit and own.toolkit.cuda > (driver := target.profile.platform.driver_cuda):
        get_reporter().warn(f"nvcc {own.toolkit.cuda} is newer than {target.profile.name}'s CUDA {driver} driver.")
    gcc = list_gcc_versions(find_newest_gcc(target.cuda))
    brought = [name for name, path in (("python", own.python), ("cuda-home", own.cuda_home)) if path]
    cuda = own.toolkit.cuda if own.toolkit else cuda
    if cuda:
        nvcc = [f"cuda-toolkit[{_CUDA_COMPILER}]=={cuda}.*"]
    else:
        nvcc = list_nvcc_requirements(find_upstream_series(read_source, target.cuda), target.profile.gpus)
    runtimes = (target.cuda, target.profile.platform.cuda, own.torch and own.torch.cuda)
    wanted = (get_host_cpu(), cpu, target.python, runtimes, nvcc, str(gcc[0]), _BUILD_TOOLS, _CUDA_LIBRARIES, *brought)
    key = hash_text(repr((wanted, sorted(packages))))[:16]
    pins = pin_once(cache, key, TypeAdapter(ToolchainPins), lambda: _choose(cache, target, packages, gcc, own, nvcc))
    # On every run, since the choice is remembered.
    for warning in list_substitutions(pins.compilers, gcc[0]):
        get_reporter().warn(warning)
    return pins.model_copy(update={"own": own.pins(cpu), "cuda": cuda or pins.cuda})
