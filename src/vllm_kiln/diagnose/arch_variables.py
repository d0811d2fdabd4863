"""Variables that choose the arch of run-time compiles, as container images leave them behind."""

import re
from collections.abc import Iterator, Sequence

from vllm_kiln.base.findings import Finding, Severity, sample
from vllm_kiln.diagnose.system import System
from vllm_kiln.policy.arch import Arch, Status

_TORCH = "TORCH_CUDA_ARCH_LIST"
_FLASHINFER = "FLASHINFER_CUDA_ARCH_LIST"
_VARIABLES = (_TORCH, _FLASHINFER, "CUTE_DSL_ARCH", "TRITON_OVERRIDE_ARCH", "CUDAARCHS")
_ARCH = re.compile(r"(?:sm_?|compute_)?(\d{1,2})\.?(\d)([af]?)(\+ptx|-real|-virtual)?")
_FLASHINFER_LIST = re.compile(r"\d+\.\d[af]?( \d+\.\d[af]?)*")


def find_arch_fault(
    name: str, value: str, gpu: Arch | None, beside: Sequence[Arch] = ()
) -> tuple[Severity, str] | None:
    """Judge a variable for one GPU. `beside` are the machine's other GPUs, whose archs are not in vain."""
    if name == _FLASHINFER and not _FLASHINFER_LIST.fullmatch(value):
        return "error", "is not versions with one space between them, which is all that FlashInfer reads"
    words = re.findall(r"[^\s;,]+", value.lower())
    matches = filter(None, map(_ARCH.fullmatch, words))
    archs = [(Arch(int(match[1]), int(match[2]), match[3]), match[4]) for match in matches]
    if name == _TORCH and any(arch.suffix == "f" for arch, _ in archs):
        return "error", "has the suffix f, which torch's extension builder rejects"
    if not words or words == ["native"]:
        return None
    if gpu is None or len(archs) < len(words):
        return "note", "is set, and was not checked against a GPU"
    foreign = [arch for arch, _ in archs if arch.rate_sass_on(gpu) == Status.ABSENT]
    if len(foreign) < len(archs):
        unused = any(all(arch.rate_sass_on(other) == Status.ABSENT for other in beside) for arch in foreign)
        return ("warning", f"also names archs that {gpu.sm} cannot use, which slows every compile") if unused else None
    if any(kind in ("+ptx", "-virtual") and arch.rate_ptx_on(gpu) == Status.JIT for arch, kind in archs):
        return "warning", f"gives {gpu.sm} only PTX"
    return "error", f"names no arch that runs on {gpu.sm}, so what is compiled at run time fails"


def check_arch_variables(system: System) -> Iterator[Finding]:
    gpus: Sequence[Arch | None] = system.gpus or [None]
    for name in filter(system.variables.__contains__, _VARIABLES):
        faults = (find_arch_fault(name, system.variables[name], gpu, system.gpus) for gpu in gpus)
        for severity, problem in dict.fromkeys(filter(None, faults)):
            evidence = sample([f"{name}={system.variables[name]}"])
            yield Finding.of(severity, "stray-arch-variable", f"{name} {problem}.", f"unset {name}", evidence)
