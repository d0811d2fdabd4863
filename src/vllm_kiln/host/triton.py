"""The ptxas that Triton will run for a GPU, and whether it will do."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from vllm_kiln.base.values import Minor
from vllm_kiln.host.environment import Environment, ask, read_or_empty, summarise_output
from vllm_kiln.policy.arch import Arch


@dataclass(frozen=True)
class Ptxas:
    path: Path
    # The variable that would replace it.
    variable: str


def find_triton_ptxas(environment: Environment, gpu: Arch, variables: Mapping[str, str]) -> Ptxas | None:
    if not (backend := environment.find("triton/backends/nvidia")):
        return None
    # From Triton 3.6, Blackwell has a ptxas and a variable of its own, and ignores TRITON_PTXAS_PATH.
    blackwell = gpu.major >= 10 and "ptxas_blackwell" in read_or_empty(backend / "compiler.py")
    name, variable = ("ptxas-blackwell", "TRITON_PTXAS_BLACKWELL_PATH") if blackwell else ("ptxas", "TRITON_PTXAS_PATH")
    named = Path(variables.get(variable, ""))
    return Ptxas(named if named.is_file() and os.access(named, os.X_OK) else backend / "bin" / name, variable)


def find_ptxas_fault(ptxas: Path, gpu: Arch, driver: Minor | None) -> str | None:
    """Say why this ptxas will not do, in its own words where it has any."""
    arch = Arch(*gpu.capability, "a" if gpu.major >= 9 else "")
    result = ask([ptxas, f"--gpu-name={arch.sm}", "--version"])
    if result.returncode:
        return summarise_output(result)
    release = re.search(r"release (\d+)\.\d+", result.stdout)
    if release and driver and int(release[1]) > driver.major:
        return f"it is of CUDA {release[0]}, whose code a CUDA {driver} driver does not load"
    return None
