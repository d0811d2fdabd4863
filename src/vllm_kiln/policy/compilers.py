"""Which version of NVIDIA's compiler to take for a GPU, and what is known to be wrong with the others."""

import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from packaging.version import Version

from vllm_kiln.base.documents import read_builtin_list
from vllm_kiln.base.values import Frozen, Minor
from vllm_kiln.policy.arch import Arch, ArchField

NVCC = "nvidia-cuda-nvcc"
# Where vLLM states the CUDA of its own builds. An installed vLLM has only the second file.
_UPSTREAM_CUDA = {
    "docker/versions.json": r'"CUDA_VERSION":\s*\{\s*"default":\s*"(\d{1,3}\.\d{1,3})',
    "vllm/envs.py": r'VLLM_MAIN_CUDA_VERSION: str = "(\d{1,3}\.\d{1,3})',
}


class CompilerFault(Frozen):
    name: str
    since: str
    fixed: str
    gpus: tuple[ArchField, ...] = ()
    effect: str
    source: str

    def __str__(self) -> str:
        return f"{self.effect} (fixed in {self.fixed}; {self.source})"


def _find_faults_on(gpus: Iterable[Arch]) -> list[CompilerFault]:
    faults = read_builtin_list(CompilerFault, Path(__file__).with_name("compilers.toml"), "fault")
    present = {gpu.capability for gpu in gpus}
    return [fault for fault in faults if not fault.gpus or present & {gpu.capability for gpu in fault.gpus}]


def find_compiler_faults(version: str, gpus: Iterable[Arch]) -> list[CompilerFault]:
    """Find the faults that this version of nvcc or ptxas has on any of these GPUs."""
    return [fault for fault in _find_faults_on(gpus) if Version(fault.since) <= Version(version) < Version(fault.fixed)]


def describe_faults(tool: str, version: str, gpus: Collection[Arch]) -> str:
    """Say what is wrong with a compiler in one sentence, or nothing if no fault is known."""
    faults = find_compiler_faults(version, gpus)
    archs = " or ".join(gpu.sm for gpu in gpus) or "any GPU"
    return f"{tool} {version} is known to make wrong code for {archs}: {'; '.join(map(str, faults))}." if faults else ""


def _find_first_sound(series: Minor, gpus: Collection[Arch]) -> Version:
    """Find the oldest version, from this series on, that has no known fault on these GPUs."""
    version = Version(str(series))
    while faults := find_compiler_faults(str(version), gpus):
        version = max(Version(fault.fixed) for fault in faults)
    return version


def find_sound_series(series: Minor, gpus: Collection[Arch]) -> Minor:
    return Minor.parse(str(_find_first_sound(series, gpus)))


def find_sound_versions(series: Minor, gpus: Collection[Arch]) -> str:
    """Give the specifier of the versions without a fault, in the first series from this one on that has any."""
    first = _find_first_sound(series, gpus)
    later = (f",<{fault.since}" for fault in _find_faults_on(gpus) if Version(fault.since) > first)
    return f"=={first.major}.{first.minor}.*,>={first}" + "".join(later)


def find_upstream_series(read: Callable[[str], str], runtime: Minor) -> Minor:
    """Find the CUDA that vLLM is built with, by reading its files. Code of another major than torch's does not load."""
    stated = (re.search(pattern, read(name)) for name, pattern in _UPSTREAM_CUDA.items())
    series = next((Minor.parse(match[1]) for match in stated if match), runtime)
    return series if series.major == runtime.major else runtime
