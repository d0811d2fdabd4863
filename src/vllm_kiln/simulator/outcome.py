"""From what the simulated GPU saw and how the engine ended, to a result and its findings."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_kiln.base.findings import Finding, sample
from vllm_kiln.base.process import tail
from vllm_kiln.base.values import Minor
from vllm_kiln.diagnose.explain import explain_file
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.kernels.coverage import Kernel
from vllm_kiln.kernels.verify import build_command
from vllm_kiln.policy.arch import Status
from vllm_kiln.records.rehearsal import Launch, ModelResult
from vllm_kiln.simulator.gpu import COMPILED_AT_RUN_TIME, DriverError, SimulatedGpu, refusal

# What a function that was left out says when it is called.
_BUILT_WITHOUT = "wheel was built without"


@dataclass(frozen=True)
class Take:
    """One start of the engine, for one model."""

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


def _family(kernel: Kernel) -> str:
    if kernel.library == COMPILED_AT_RUN_TIME:
        return "run-time"
    return kernel.family if kernel.library.startswith("vllm/") else kernel.library.partition("/")[0]


def _lines(kernels: Sequence[Kernel]) -> tuple[str, ...]:
    return sample((f"{kernel.library}: {kernel.name}" for kernel in kernels), 2)


def _launch_findings(take: Take) -> Iterator[Finding]:
    profile, gpu = take.profile, take.profile.gpu.sm
    build = f"Build it: {build_command(profile, take.vllm)}"
    retarget = f"Make it native: vllm-kiln retarget WHEEL --profile {profile.name}"
    causes = {
        DriverError.INVALID_IMAGE: ("image-invalid", "the driver cannot read the device code", build),
        DriverError.NO_IMAGE: ("kernels-absent", f"there is no code for {gpu}", build),
        DriverError.NO_SYMBOL: ("kernels-absent", f"the code for {gpu} lacks the kernel", build),
        DriverError.PTX_TOO_NEW: (
            "ptx-too-new",
            f"there is only PTX that is too new for a CUDA {take.driver} driver",
            retarget,
        ),
        DriverError.TRAPS: ("kernels-hollow", f"the code for {gpu} has no body", build),
    }
    groups: dict[tuple[str, DriverError], list[Kernel]] = {}
    for kernel in take.kernels:
        groups.setdefault((_family(kernel), refusal(kernel, take.driver)), []).append(kernel)
    for (name, refused), kernels in groups.items():
        ours = kernels[0].library.startswith("vllm/")
        label = f"{take.model} launches " + (f"{profile.catalogue[name].title} ({name})" if ours else f"{name} kernels")
        other = f"That code is not vLLM's. Examine the environment: vllm-kiln doctor --profile {profile.name}"
        if stand_ins := [kernel for kernel in kernels if kernel.stand_in]:
            message = f"{label}, and this wheel was made without the kernels that it needs."
            remedy = "Retarget or build it again, with --for-model for this model too."
            yield Finding.error("left-out", message, remedy, _lines(stand_ins))
        elif refused:
            id_, problem, remedy = causes[refused]
            yield Finding.error(id_, f"{label}, and {problem}.", remedy if ours else other, _lines(kernels))
        elif slow := [kernel for kernel in kernels if kernel.status == Status.JIT]:
            message = f"{label}, which the driver must first compile from PTX."
            yield Finding.warning("ptx-jit", message, retarget if ours else other, _lines(slow))
    # An autotuner asks for too much on purpose, and goes on with another configuration.
    for kernel, asked in take.gpu.overdrawn.items():
        if kernel in take.gpu.launched or not take.finished:
            message = f"{take.model} needs a kernel with {asked} bytes of shared memory, which it is not allowed."
            remedy = "This is vLLM's choice of kernel for this GPU. Try another release, or report it."
            yield Finding.error("shared-memory", message, remedy, _lines([kernel]))


def _stop_findings(take: Take, explained: bool) -> Iterator[Finding]:
    if take.finished:
        return
    said = take.answer["error"] if take.answer else tail(take.log, 3)
    if (take.left_out or _BUILT_WITHOUT in said) and not explained:
        message = f"{take.model} needs {' or '.join(take.left_out) or 'kernels'}, which this wheel was built without."
        yield Finding.error(
            "left-out", message, f"Build it: {build_command(take.profile, take.vllm)} --for-model MODEL"
        )
    elif not explained:
        yield from (finding for finding in explain_file(take.log, profile=take.profile) if finding.severity == "error")
    when = "while it served" if take.answer.get("stage") == "serving" else "as it started"
    how = f"stopped {when}" if take.answer else take.ending
    message = f"With {take.model}, the engine {how}."
    yield Finding.error("engine-stopped", message, f"Its log is {take.log}", sample(filter(None, said.splitlines()), 3))


def judge(take: Take) -> tuple[ModelResult, list[Finding]]:
    findings = list(_launch_findings(take))
    refused = any(finding.severity == "error" for finding in findings)
    findings += _stop_findings(take, explained=refused)
    if unmodelled := sorted(take.gpu.unmodelled):
        message = f"With {take.model}, the simulated GPU was asked for what it does not model, and declined."
        remedy = "vLLM went on without it." if take.finished else "If that stopped the engine, the wheel may be sound."
        findings.append(Finding.warning("not-modelled", message, remedy, sample(unmodelled, 10)))
    launches = (Launch(library=it.library, name=it.name, family=_family(it), status=it.status) for it in take.kernels)
    result = ModelResult(
        started=take.finished and not refused,
        layers=take.layers,
        kernels=tuple(dict.fromkeys(launches)),
        flashinfer=take.answer.get("flashinfer", {}),
        error=take.answer.get("error", take.ending),
    )
    return result, findings
