"""What Triton and FlashInfer need besides a toolkit: a compiler, Python.h, ninja, a ptxas and memory."""

import os
import re
import shutil
from collections.abc import Iterator

from vllm_kiln.base.findings import Finding
from vllm_kiln.diagnose.system import System
from vllm_kiln.host.compiler import find_own_compilers
from vllm_kiln.host.environment import quote
from vllm_kiln.host.triton import find_ptxas_fault, find_triton_ptxas
from vllm_kiln.host.variables import LIGHT_JOB_MIB, count_jit_jobs, measure_compile_room

_FLASHINFER = "flashinfer-python"


def check_tools(system: System) -> Iterator[Finding]:
    environment = system.environment
    if trouble := system.compiler.trouble:
        usual = f"sudo apt install g++ && unset CC, or with no root: {system.install_command} --own-gcc"
        message = "There is no working C++ compiler, which nvcc and Triton both need."
        remedy = system.env_command if find_own_compilers(environment) else usual
        yield Finding.error("no-compiler", message, remedy, (f"{system.compiler}: {trouble}",))
    if not environment.has_headers:
        message = f"Python {environment.version} has no Python.h, so Triton cannot compile its launchers."
        remedy = f"sudo apt install python{environment.version}-dev, or with no root: {system.install_command}"
        evidence = tuple(f"{folder}/Python.h does not exist" for folder in environment.includes)
        yield Finding.error("no-python-h", message, remedy, evidence)
    if _FLASHINFER not in environment.packages:
        return
    path = system.variables.get("PATH", "")
    if not shutil.which("ninja", path=path):
        message = "ninja is not on PATH, so FlashInfer cannot compile."
        remedy = system.env_command if "ninja" in environment.packages else system.format_uv_install("ninja")
        yield Finding.warning("no-ninja", message, remedy, (f"PATH={path}",))
    folders = (environment.prefix, *([system.toolkit.home] if system.toolkit else []))
    if spaced := [str(folder) for folder in folders if re.search(r"[\s$]", str(folder))]:
        message = "FlashInfer does not quote the paths in its build files, so it cannot compile from here."
        remedy = f"Use a folder with no space or $ in its path: {system.install_command}"
        yield Finding.warning("path-has-space", message, remedy, spaced)


def check_ptxas(system: System) -> Iterator[Finding]:
    for gpu in system.gpus:
        ptxas = find_triton_ptxas(system.environment, gpu, system.variables)
        if not ptxas or not (fault := find_ptxas_fault(ptxas.path, gpu, system.driver)):
            continue
        remedy = f"Make an environment whose toolkit has one: {system.install_command}"
        if system.best and not find_ptxas_fault(system.best.ptxas, gpu, system.driver):
            remedy = f"export {ptxas.variable}={quote(system.best.ptxas)}"
        evidence = [f"{ptxas.path}: {fault}"]
        if ptxas.variable != "TRITON_PTXAS_PATH" and "TRITON_PTXAS_PATH" in system.variables:
            evidence.append("this Triton ignores TRITON_PTXAS_PATH on this GPU")
        message = f"Triton's ptxas cannot assemble for {gpu.sm} here, so every Triton kernel fails."
        yield Finding.error("triton-ptxas", message, remedy, evidence)


def check_memory(system: System) -> Iterator[Finding]:
    stated = system.variables.get("MAX_JOBS", "")
    if not stated and _FLASHINFER not in system.environment.packages:
        return
    shared = system.profile.platform.shared_memory if system.profile else bool(system.hardware.jetpack)
    room = measure_compile_room(shared)
    # FlashInfer ignores what is not a number; ninja then runs two jobs more than there are cores, and for 0, all.
    number = int(stated) if re.fullmatch(r"[0-9]{1,9}", stated) else 0
    jobs = number or len(os.sched_getaffinity(0)) + 2
    if jobs * LIGHT_JOB_MIB <= room.memory_mib:
        return
    remedy = f"export MAX_JOBS={count_jit_jobs(room)}"
    if jobs == 1:
        remedy = "Start once with `vllm serve --gpu-memory-utilization 0.5`, or add swap: compiled kernels are kept."
    message = f"FlashInfer would compile with {jobs} job{'s' * (jobs > 1)} of 3 to 8 GiB, and may run out of memory."
    sharing = ", whose GPU shares this memory" if shared else ""
    left = f"about {room.memory_mib / 1024:.1f} GiB is left beside the server{sharing}"
    yield Finding.warning("jit-memory", message, remedy, (f"MAX_JOBS is {stated or 'unset'}", left))
