"""Packages that do not fit each other: they overwrite each other's files, or are for another CUDA than torch."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from packaging.utils import canonicalize_name

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.findings import Finding, sample
from vllm_kiln.base.values import Minor
from vllm_kiln.diagnose.system import System
from vllm_kiln.gpus.target import make_pytorch_index_url
from vllm_kiln.host.environment import Environment, read_or_empty
from vllm_kiln.host.overlaps import Overlap, find_overlaps
from vllm_kiln.kernels.elf import read_exports

_FOR_CUDA = re.compile(r"-cu(?:da)?(\d\d)x?$")
_RUNTIME = re.compile(r"lib(?:cudart|nvrtc)\b.*?\.so\.(\d+)")
_COMPANIONS = ("torchcodec", "torchvision", "torchaudio")
# PyTorch does not build torchcodec for every CUDA, and its CPU build goes with any.
_CPU_INDEX = "https://download.pytorch.org/whl/cpu"


def _list_required(environment: Environment) -> set[str]:
    """List what vLLM and torch ask for by name."""
    users = filter(None, map(environment.packages.get, ("vllm", "torch")))
    metadata = "\n".join(read_or_empty(package.info / "METADATA") for package in users)
    return set(map(canonicalize_name, re.findall(r"^Requires-Dist: ([\w.-]+)", metadata, re.MULTILINE)))


def _choose_owner(environment: Environment, names: Sequence[str]) -> str:
    """Choose whose files should be there: the package for torch's CUDA, or else the one that vLLM or torch asks for."""
    cuda = environment.torch_cuda
    required = _list_required(environment)

    def rank(name: str) -> tuple[int, bool]:
        suffix = _FOR_CUDA.search(name)
        return 0 if not (suffix and cuda) else 1 if int(suffix[1]) == cuda.major else -1, name in required

    return max(names, key=rank)


class _Misfit(NamedTuple):
    overlap: Overlap
    # The package whose files should be there, and the one whose files all are, if there is one.
    owner: str
    winner: str | None
    pin: str
    is_harmful: bool


def _find_misfits(environment: Environment) -> Iterator[_Misfit]:
    for overlap in find_overlaps(environment):
        owner = _choose_owner(environment, overlap.packages)
        whole = [name for name in overlap.packages if overlap.winners[name] == len(overlap.files)]
        if owner not in whole:
            is_for_cuda = bool(environment.torch_cuda) and any(map(_FOR_CUDA.search, overlap.packages))
            pin = f"{owner}=={environment.packages[owner].version}"
            yield _Misfit(overlap, owner, next(iter(whole), None), pin, is_for_cuda or not whole)


def find_wrong_owners(environment: Environment) -> list[str]:
    """List the packages to install once more, since others have harmed their files."""
    return [misfit.pin for misfit in _find_misfits(environment) if misfit.is_harmful]


def check_overlaps(system: System) -> Iterator[Finding]:
    for overlap, owner, winner, pin, is_harmful in _find_misfits(system.environment):
        needs = f", and torch's CUDA {system.environment.torch_cuda} needs those of {owner}" if is_harmful else ""
        state = f"Those of {winner} are there{needs}" if winner else "They are a mixture now, which may fail when used"
        message = f"{' and '.join(overlap.packages)} overwrite each other's files. {state}."
        remedy = system.format_uv_install("--no-deps", "--reinstall-package", owner, pin)
        counts = ", ".join(f"{overlap.winners[name]} are {name}'s" for name in overlap.packages)
        evidence = (f"of {len(overlap.files)} files that differ, {counts}", *sample(overlap.files, 2))
        yield Finding.of("warning" if is_harmful else "note", "packages-overlap", message, remedy, evidence)


def _find_other_runtimes(environment: Environment, name: str, cuda: Minor) -> Iterator[tuple[int, str]]:
    """Find the package's libraries that link another CUDA's runtime. The versions on PyPI do not say which."""
    folder = environment.find(name)
    for file in sorted((*folder.glob("*.so"), *folder.glob("lib/*.so"))) if folder else ():
        with suppress(InputError, OSError):
            for soname in read_exports(file)[1]:
                if (runtime := _RUNTIME.match(soname)) and int(runtime[1]) != cuda.major:
                    yield int(runtime[1]), f"{name}/{file.name}: {soname}"


def check_companions(system: System) -> Iterator[Finding]:
    environment = system.environment
    if not (cuda := environment.torch_cuda):
        return
    own_index = system.profile and system.profile.platform.torch_index
    for name in filter(environment.packages.__contains__, _COMPANIONS):
        if found := list(_find_other_runtimes(environment, name, cuda)):
            version = environment.packages[name].version
            message = f"{name} {version} is built for CUDA {found[0][0]}, and torch for CUDA {cuda}."
            index = own_index or (_CPU_INDEX if name == "torchcodec" else make_pytorch_index_url(cuda))
            pin = f"{name}=={version.partition('+')[0]}"
            remedy = system.format_uv_install("--no-deps", "--reinstall-package", name, "--index", index, pin)
            yield Finding.error("package-for-other-cuda", message, remedy, sample(line for _, line in found))
