"""From what the simulated GPU saw and how the engine ended, to a result and its findings."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_kiln.base.findings import Finding, sample
from vllm_kiln.base.process import read_tail
from vllm_kiln.base.values import Minor
from vllm_kiln.diagnose.explain import explain_file
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.kernels.coverage import Kernel
from vllm_kiln.kernels.verify import suggest_build
from vllm_kiln.policy.arch import Status
from vllm_kiln.records.rehearsal import Launch, ModelResult
from vllm_kiln.simulator.gpu import COMPILED_AT_RUN_TIME, DriverError, SimulatedGpu, find_refusal

# What a function that was left out says when it is called.
_BUILT_WITHOUT = "wheel was built without"


@dataclass(frozen=True)
class EngineRun:
    """This is one start of the engine, for one model."""

    model: str
    profile: Profile
    driver: Minor
    vllm: str | None
    gpu: SimulatedGpu
    layers: int | None
    log: Path
    # What engine.py wrote. If it wrote nothing, `ending` says why.
    answer: Mapping[str, Any]
    ending: str
    # The families that the model may need, and that the wheel was built without.
    left_out: tuple[str, ...]

    @property
    def finished(self) -> bool:
        return self.answer.get("stage") == "done"

    @property
    def kernels(self) -> list[Kernel]:
        """An engine that stopped may have given up on a kernel between loading and launching it."""
        unlaunched = [] if self.finished else [*self.gpu.refused_loads, *self.gpu.overdrawn]
        return list(dict.fromkeys([*self.gpu.launched, *unlaunched]))


def _name_family(kernel: Kernel) -> str:
    if kernel.library == COMPILED_AT_RUN_TIME:
        return "run-time"
    return kernel.family if kernel.library.startswith("vllm/") else kernel.library.partition("/")[0]


def _sample_kernels(kernels: Sequence[Kernel]) -> tuple[str, ...]:
    return sample((f"{kernel.library}: {kernel.name}" for kernel in kernels), 2)


def _judge_launches(run: EngineRun) -> Iterator[Finding]:
    profile = run.profile
    gpu = profile.gpu.sm
    driver = f"CUDA {run.driver} driver"
    build = f"Build it: {suggest_build(profile, run.vllm)}"
    retarget = f"Make it native: vllm-kiln retarget WHEEL --profile {profile.name}"
    causes = {
        DriverError.INVALID_IMAGE: ("image-invalid", "the driver cannot read the device code", build),
        DriverError.NO_IMAGE: ("kernels-absent", f"there is no code for {gpu}", build),
        DriverError.NO_SYMBOL: ("kernels-absent", f"the code for {gpu} lacks the kernel", build),
        DriverError.PTX_TOO_NEW: ("ptx-too-new", f"there is only PTX that is too new for a {driver}", retarget),
        DriverError.TRAPS: ("kernels-hollow", f"the code for {gpu} has no body", build),
    }
    groups: dict[tuple[str, DriverError], list[Kernel]] = {}
    for kernel in run.kernels:
        groups.setdefault((_name_family(kernel), find_refusal(kernel, run.driver)), []).append(kernel)
    for (name, refused), kernels in groups.items():
        ours = kernels[0].library.startswith("vllm/")
        label = f"{run.model} launches " + (f"{profile.catalogue[name].title} ({name})" if ours else f"{name} kernels")
        other = f"That code is not vLLM's. Examine the environment: vllm-kiln doctor --profile {profile.name}"
        if stubs := [kernel for kernel in kernels if kernel.is_stub]:
            message = f"{label}, and this wheel was made without the kernels that it needs."
            remedy = "Retarget or build it again, with --for-model for this model too."
            yield Finding.error("left-out", message, remedy, _sample_kernels(stubs))
        elif refused:
            id_, problem, remedy = causes[refused]
            yield Finding.error(id_, f"{label}, and {problem}.", remedy if ours else other, _sample_kernels(kernels))
        elif slow := [kernel for kernel in kernels if kernel.status == Status.JIT]:
            message = f"{label}, which the driver must first compile from PTX."
            yield Finding.warning("ptx-jit", message, retarget if ours else other, _sample_kernels(slow))
    # An autotuner asks for too much on purpose, and goes on with another configuration.
    for kernel, asked in run.gpu.overdrawn.items():
        if kernel in run.gpu.launched or not run.finished:
            message = f"{run.model} needs a kernel with {asked} bytes of shared memory, which it is not allowed."
            remedy = "This is vLLM's choice of kernel for this GPU. Try another release, or report it."
            yield Finding.error("shared-memory", message, remedy, _sample_kernels([kernel]))


def _judge_ending(run: EngineRun, explained: bool) -> Iterator[Finding]:
    if run.finished:
        return
    said = run.answer["error"] if run.answer else read_tail(run.log, 3)
    if (run.left_out or _BUILT_WITHOUT in said) and not explained:
        message = f"{run.model} needs {' or '.join(run.left_out) or 'kernels'}, which this wheel was built without."
        remedy = f"Build it: {suggest_build(run.profile, run.vllm)} --for-model MODEL"
        yield Finding.error("left-out", message, remedy)
    elif not explained:
        yield from (finding for finding in explain_file(run.log, profile=run.profile) if finding.severity == "error")
    when = "while it served" if run.answer.get("stage") == "serving" else "as it started"
    how = f"stopped {when}" if run.answer else run.ending
    message = f"With {run.model}, the engine {how}."
    yield Finding.error("engine-stopped", message, f"Its log is {run.log}", sample(filter(None, said.splitlines()), 3))


def judge(run: EngineRun) -> tuple[ModelResult, list[Finding]]:
    findings = list(_judge_launches(run))
    refused = any(finding.severity == "error" for finding in findings)
    findings += _judge_ending(run, explained=refused)
    if unmodelled := sorted(run.gpu.unmodelled):
        message = f"With {run.model}, the simulated GPU was asked for what it does not model, and declined."
        remedy = "vLLM went on without it." if run.finished else "If that stopped the engine, the wheel may be sound."
        findings.append(Finding.warning("not-modelled", message, remedy, sample(unmodelled, 10)))
    launches = (
        Launch(library=kernel.library, name=kernel.name, family=_name_family(kernel), status=kernel.status)
        for kernel in run.kernels
    )
    result = ModelResult(
        started=run.finished and not refused,
        layers=run.layers,
        kernels=tuple(dict.fromkeys(launches)),
        flashinfer=run.answer.get("flashinfer", {}),
        error=run.answer.get("error", run.ending),
    )
    return result, findings
