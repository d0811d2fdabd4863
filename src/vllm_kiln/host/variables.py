"""The variables with which the run-time compilers build for one GPU, with one toolkit, within memory."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.values import Minor
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.host.compiler import find_own_compilers
from vllm_kiln.host.environment import Environment
from vllm_kiln.host.machine import MIB, Capacity, measure_capacity
from vllm_kiln.host.toolkits import Toolkit
from vllm_kiln.host.triton import find_ptxas_fault, find_triton_ptxas
from vllm_kiln.policy.arch import Arch

# What one of FlashInfer's compile jobs takes.
LIGHT_JOB_MIB = 3 << 10
HEAVY_JOB_MIB = 8 << 10
_WSL_DRIVER = Path("/usr/lib/wsl/lib")


@dataclass(frozen=True)
class Variables:
    values: dict[str, str]
    # Folders that go in front of what a search path already holds.
    paths: dict[str, list[str]]

    def prepend_to(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """Give only our variables, with each search path continued by the inherited one."""
        joined = {name: ":".join(filter(None, [*ours, inherited.get(name)])) for name, ours in self.paths.items()}
        return self.values | joined


def measure_compile_room(shared_memory: bool) -> Capacity:
    """Measure the room beside the server, which by default takes nine tenths of a GPU's memory."""
    whole = measure_capacity(os.cpu_count() or 1, psutil.virtual_memory().total // MIB)
    return Capacity(whole.cores, whole.memory_mib // (10 if shared_memory else 2))


def count_jit_jobs(room: Capacity, job_mib: int = HEAVY_JOB_MIB) -> int:
    return max(1, min(room.cores, room.memory_mib // job_mib))


def choose_flashinfer_arch(gpu: Arch, cuda: Minor) -> Arch:
    """Choose the arch that FlashInfer would if it saw this GPU alone."""
    if gpu.capability == (12, 0) and cuda >= Minor(12, 9):
        return Arch(12, 0, "f")
    return Arch(*gpu.capability, "a" if gpu.major >= 9 else "")


def _list_search_paths(environment: Environment, toolkit: Toolkit | None) -> dict[str, list[str]]:
    folders = {"PATH": [environment.python.parent]}
    if toolkit:
        # torch's libraries come first, so that a toolkit of the machine never replaces them.
        torch_libraries = [folder for site in environment.sites for folder in sorted(site.glob("nvidia/cu*/lib"))]
        libraries = toolkit.home / "lib64"
        folders["PATH"].append(toolkit.home / "bin")
        folders["LD_LIBRARY_PATH"] = [*torch_libraries, libraries]
        folders["LIBRARY_PATH"] = [libraries, libraries / "stubs", _WSL_DRIVER]
    paths = {}
    for name, listed in folders.items():
        distinct = {folder.resolve(): str(folder) for folder in listed if folder.is_dir()}
        if split := [folder for folder in distinct.values() if ":" in folder]:
            raise InputError(f"{split[0]} has a colon, which {name} cannot hold.", "Use a folder without one.")
        if distinct:
            paths[name] = list(distinct.values())
    return paths


def make_serving_variables(
    environment: Environment, toolkit: Toolkit | None, profile: Profile, jobs: int | None = None
) -> Variables:
    platform = profile.platform
    cuda = (toolkit and toolkit.version) or platform.driver_cuda
    values = {"CUDA_HOME": str(toolkit.home)} if toolkit else {}
    values |= {
        "FLASHINFER_CUDA_ARCH_LIST": " ".join(str(choose_flashinfer_arch(gpu, cuda)) for gpu in profile.gpus),
        # It is set, not unset, since neither an env file nor a unit can undo an image's. torch rejects the suffix f.
        "TORCH_CUDA_ARCH_LIST": ";".join(str(gpu.capability) for gpu in profile.gpus),
        "MAX_JOBS": str(jobs or count_jit_jobs(measure_compile_room(platform.shared_memory))),
        **find_own_compilers(environment),
    }
    for gpu in profile.gpus:
        if toolkit and (bundled := find_triton_ptxas(environment, gpu, {})):
            inherited = find_triton_ptxas(environment, gpu, os.environ) or bundled
            unfit = any(find_ptxas_fault(path, gpu, platform.driver_cuda) for path in {bundled.path, inherited.path})
            if unfit and not find_ptxas_fault(toolkit.ptxas, gpu, platform.driver_cuda):
                values[bundled.variable] = str(toolkit.ptxas)
    return Variables(values, _list_search_paths(environment, toolkit))
