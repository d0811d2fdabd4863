"""From what the simulated GPU saw and how the engine ended, to a result and its findings."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from vllm_kiln.base.findings import Finding, has_errors, sample
from vllm_kiln.base.process import read_tail
from vllm_kiln.base.redaction import redact
from vllm_kiln.base.values import Minor
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.kernels.coverage import Kernel
from vllm_kiln.kernels.subject import Subject
from vllm_kiln.kernels.verify import suggest_build
from vllm_kiln.policy.arch import Status
from vllm_kiln.records.rehearsal import Launch, ModelResult, Verdict
from vllm_kiln.simulator import blame
from vllm_kiln.simulator.engine import Start
from vllm_kiln.simulator.gpu import COMPILED_AT_RUN_TIME, DriverError, find_refusal
from vllm_kiln.simulator.inside.stand_ins import StubModule

# What a function that was left out says when it is called.
_BUILT_WITHOUT = "wheel was built without"
_NO_SHARED_MEMORY = re.compile(r"(?i)invalid argument|shared memory|out of resource|cutlass|error internal")
_NOT_SHOWN = "not-shown"
_VLLMS_CHOICE = "This is vLLM's choice of kernel for this GPU. Try other options or another release, or report it."
_TRY_THE_GPU = "That may be the simulation's doing, so try the real GPU."
_NEEDS_PACKAGE = "If it needs another package, add that with `vllm-kiln install --with`, and rehearse that environment."
_NEEDS_FLASHINFER = (
    "It needs an answer from a module of FlashInfer that is not compiled yet. `vllm-kiln install --model MODEL` "
    "compiles that, and a rehearsal in that environment then goes further."
)


@dataclass(frozen=True)
class Circumstances:
    subject: Subject
    profile: Profile
    driver: Minor


@dataclass(frozen=True)
class Trial:
    """This is the start of the engine by which one model is judged."""

    model: str
    circumstances: Circumstances
    start: Start
    layers: int | None
    # The families that the model needs, and that the wheel was built without.
    left_out: tuple[str, ...]
    # vLLM turned down the whole model, with the options as they were given.
    is_refused: bool
    # An earlier start that stopped before its towers had run. This one is without them.
    with_towers: Start | None = None

    @property
    def overdrawn(self) -> dict[Kernel, int]:
        """An autotuner asks for too much shared memory on purpose, and goes on with another configuration."""
        observed = self.start.observed
        gave_up = _NO_SHARED_MEMORY.search(self.start.answer.get("error", ""))
        return {kernel: asked for kernel, asked in observed.overdrawn.items() if gave_up or kernel in observed.launched}

    @property
    def kernels(self) -> list[Kernel]:
        """An engine that stopped may have given up on a kernel between loading and launching it."""
        observed = self.start.observed
        unlaunched = [] if self.start.finished else [*observed.refused_loads, *self.overdrawn]
        return list(dict.fromkeys([*observed.launched, *unlaunched]))


def _name_family(kernel: Kernel) -> str:
    if kernel.library == COMPILED_AT_RUN_TIME:
        return "run-time"
    return kernel.family if kernel.library.startswith("vllm/") else kernel.library.partition("/")[0]


def _sample_kernels(kernels: Sequence[Kernel]) -> tuple[str, ...]:
    return sample((f"{kernel.library}: {kernel.name}" for kernel in kernels), 2)


def _judge_launches(trial: Trial) -> Iterator[Finding]:
    profile = trial.circumstances.profile
    gpu = profile.gpu.sm
    driver = f"CUDA {trial.circumstances.driver} driver"
    build = f"Build it: {suggest_build(profile, trial.circumstances.subject.vllm)}"
    retarget = f"Make it native: vllm-kiln retarget WHEEL --profile {profile.name}"
    causes = {
        DriverError.INVALID_IMAGE: ("image-invalid", "the driver cannot read the device code", build),
        DriverError.NO_IMAGE: ("kernels-absent", f"there is no code for {gpu}", build),
        DriverError.NO_SYMBOL: ("kernels-absent", f"the code for {gpu} lacks the kernel", build),
        DriverError.PTX_TOO_NEW: ("ptx-too-new", f"there is only PTX that is too new for a {driver}", retarget),
        DriverError.TRAPS: ("kernels-hollow", f"the code for {gpu} has no body", build),
    }
    groups: dict[tuple[str, DriverError], list[Kernel]] = {}
    for kernel in trial.kernels:
        groups.setdefault((_name_family(kernel), find_refusal(kernel, trial.circumstances.driver)), []).append(kernel)
    for (name, refused), kernels in groups.items():
        ours = kernels[0].library.startswith("vllm/")
        label = f"{trial.model} launches " + (
            f"{profile.catalogue[name].title} ({name})" if ours else f"{name} kernels"
        )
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
    for kernel, asked in trial.overdrawn.items():
        message = f"{trial.model} needs a kernel with {asked} bytes of shared memory, which it is not allowed."
        yield Finding.error("shared-memory", message, _VLLMS_CHOICE, _sample_kernels([kernel]))


def _quote(start: Start) -> tuple[str, ...]:
    said = start.answer["error"] if start.answer else read_tail(start.log, 3)
    return sample(filter(None, said.splitlines()), 3)


def _describe_stop(start: Start) -> str:
    when = "while it served" if start.answer.get("stage") == "serving" else "as it started"
    return f"the engine stopped {when}" if start.answer else f"the engine {start.ending}"


def _list_proofs(trial: Trial) -> list[Finding] | None:
    """List the causes of a stop that the real GPU would meet too, or give None if that is not certain."""
    start = trial.start
    subject = trial.circumstances.subject
    profile = trial.circumstances.profile
    said = start.answer.get("error", "")
    is_late = start.answer.get("stage") in ("building", "starting", "serving")
    is_ours = StubModule.__name__ in said or (is_late and blame.may_be_our_doing(start))
    if _BUILT_WITHOUT in said or (trial.left_out and is_late and not is_ours):
        message = f"{trial.model} needs {' or '.join(trial.left_out) or 'kernels'}, which this wheel was built without."
        remedy = f"Build it: {suggest_build(profile, subject.vllm)} --for-model MODEL"
        return [Finding.error("left-out", message, remedy)]
    if blame.is_too_large_for_gpu(start):
        message = f"{trial.model} needs a Triton kernel with more shared memory than this GPU has."
        return [Finding.error("shared-memory", message, _VLLMS_CHOICE, _quote(start))]
    causes = blame.list_causes(start, profile)
    is_users = bool(subject.site_packages)
    is_certain = blame.has_certain_cause(causes, has_own_compilers=is_users) or blame.is_broken_import(start, is_users)
    return causes if is_certain or trial.is_refused else None


def _advise_on_stop(start: Start) -> str:
    if StubModule.__name__ in start.answer.get("error", ""):
        return _NEEDS_FLASHINFER
    return _NEEDS_PACKAGE if "ImportError" in start.answer.get("kinds", ()) else _TRY_THE_GPU


def _judge_ending(trial: Trial, is_explained: bool) -> Iterator[Finding]:
    start = trial.start
    log = f"Its log is {start.log}"
    if start.answer.get("stage") == "parsing":
        message = f"`vllm serve` does not accept the options for {trial.model}."
        yield Finding.error("options-refused", message, "`vllm serve --help=all` lists its options.", _quote(start))
    elif not start.finished and (proofs := [] if is_explained else _list_proofs(trial)) is not None:
        yield from proofs
        yield Finding.error("engine-stopped", f"With {trial.model}, {_describe_stop(start)}.", log, _quote(start))
    elif not start.finished:
        message = f"It is not shown whether {trial.model} starts: {_describe_stop(start)}."
        remedy = f"{_advise_on_stop(start)} {log}"
        yield Finding.warning(_NOT_SHOWN, message, remedy, _quote(start))
    elif start.lacks_towers and not is_explained:
        stopped = trial.with_towers
        message = f"It is not shown whether {trial.model} starts. Its language part does, but its towers were not run."
        remedy = f"Try the real GPU. The log is {(stopped or start).log}"
        yield Finding.warning(_NOT_SHOWN, message, remedy, _quote(stopped) if stopped else ())


def _list_unchecked(trial: Trial) -> Iterator[str]:
    answer = trial.start.answer
    for topic, options in answer.get("put_back", {}).items():
        yield f"{topic} ({', '.join(options)})"
    if answer.get("lacks_headers"):
        yield "which of its layers are quantised (its weights' headers are not at hand, so vLLM took all to be)"
    if trial.start.lacks_towers:
        yield "its vision and audio towers"
    elif answer.get("made_up_processor"):
        yield "its own tokenizer and processor (made-up ones fed its towers, with no video)"


def judge(trial: Trial) -> tuple[ModelResult, list[Finding]]:
    start = trial.start
    findings = list(_judge_launches(trial))
    findings += _judge_ending(trial, is_explained=has_errors(findings))
    is_open = any(finding.id == _NOT_SHOWN for finding in findings)
    verdict: Verdict = "fails" if has_errors(findings) else "not-shown" if is_open else "starts"
    if unmodelled := sorted(start.observed.unmodelled):
        message = f"With {trial.model}, the simulated GPU was asked for what it does not model, and declined."
        remedy = "vLLM went on without it." if start.finished else "If that stopped the engine, the wheel may be sound."
        findings.append(Finding.warning("not-modelled", message, remedy, sample(unmodelled, 10)))
    if unchecked := tuple(_list_unchecked(trial)):
        message = f"To start {trial.model} here, some things were set aside, and so were not checked."
        findings.append(Finding.note("not-checked", message, evidence=unchecked))
    launches = (
        Launch(library=kernel.library, name=kernel.name, family=_name_family(kernel), status=kernel.status)
        for kernel in trial.kernels
    )
    stopped = trial.with_towers if start.finished and trial.with_towers else start
    result = ModelResult(
        started=verdict == "starts",
        verdict=verdict,
        layers=trial.layers,
        kernels=tuple(dict.fromkeys(launches)),
        flashinfer=start.answer.get("flashinfer", {}),
        error=redact(stopped.answer.get("error", stopped.ending)),
        unchecked=unchecked,
    )
    return result, findings
