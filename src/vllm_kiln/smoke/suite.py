"""Runs a profile's cases one after another, and judges what each process left behind."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from vllm_kiln.base.errors import InputError, suggest_choices
from vllm_kiln.base.findings import Finding, has_errors, sample
from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.base.progress import Reporter
from vllm_kiln.base.values import Frozen
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.kernels.coverage import choose_image
from vllm_kiln.kernels.subject import Subject
from vllm_kiln.policy.families import covers
from vllm_kiln.policy.parts import LeftOut, read_parts
from vllm_kiln.smoke.child import Reply, ask
from vllm_kiln.smoke.host import Host, TorchGpu

LOAD = "load"
# Their cases need nothing that a wheel for one model lacks.
_IN_EVERY_WHEEL = ("core", "fa2")
Status = Literal["passed", "failed", "crashed", "timed-out", "not-run"]


class ErrorCheck(Frozen):
    name: str
    # None where the output has the wrong shape or is not finite.
    error: float | None
    tolerance: float

    def describe_fault(self) -> str | None:
        if self.error is None:
            return f"{self.name}: the output is unwritten, not finite or of the wrong shape"
        return f"{self.name}: off by {self.error:.3g}, over {self.tolerance:g}" if self.error > self.tolerance else None


class CaseOutcome(Frozen):
    status: Status
    reason: str = ""
    evidence: tuple[str, ...] = ()
    checks: tuple[ErrorCheck, ...] = ()
    # vLLM itself would not use the family here, so nothing is missed.
    unused: bool = False
    seconds: float = 0


class SmokeReport(Frozen):
    ok: bool
    subject: str
    profile: str
    gpu: TorchGpu
    families: dict[str, CaseOutcome]
    findings: tuple[Finding, ...]


def judge(reply: Reply) -> CaseOutcome:
    if reply.answer is None:
        status: Status = "timed-out" if reply.timed_out else "crashed"
        return CaseOutcome(status=status, reason=f"its process {reply.ending}", evidence=reply.last_lines)
    checks = tuple(ErrorCheck(**check) for check in reply.answer.get("checks", ()))
    wrong = [fault for check in checks if (fault := check.describe_fault())]
    if failure := reply.answer.get("failure") or ("its result differs from torch's" if wrong else ""):
        reason, *details = failure.splitlines()
        evidence = sample([*wrong, *filter(None, details)])
        return CaseOutcome(status="failed", reason=reason, evidence=evidence, checks=checks)
    reason = reply.answer.get("not_run", "" if checks else "no kernel was launched")
    return CaseOutcome(status="not-run" if reason else "passed", reason=reason, checks=checks)


def choose_cases(profile: Profile, vllm: str | None, wanted: Sequence[str]) -> list[str]:
    names = [part.strip().lower().replace("-", "_") for name in wanted for part in name.split(",")]
    known = [LOAD, *profile.reachable]
    for name in names:
        if name not in known:
            raise InputError(f"The profile {profile.name} has no family '{name}'.", suggest_choices(name, known))
    return list(dict.fromkeys(names)) or [LOAD, *(family.name for family in profile.list_needed(vllm))]


def _list_findings(outcomes: dict[str, CaseOutcome], profile: Profile) -> Iterator[Finding]:
    verify = f"`vllm-kiln verify --profile {profile.name}` says whether the kernels are there and fit this torch."
    for name, outcome in outcomes.items():
        if outcome.status == "not-run":
            message = f"{name} was not run: {outcome.reason}."
            yield Finding.of("note" if outcome.unused else "warning", "smoke-not-run", message)
        elif outcome.status != "passed":
            slow = "If the driver is compiling PTX, retarget the wheel or raise --timeout."
            message = f"{name}: {outcome.reason.rstrip('.')}."
            remedy = slow if outcome.status == "timed-out" else verify
            yield Finding.error(f"smoke-{outcome.status}", message, remedy, outcome.evidence)
    if all(outcome.status == "not-run" for outcome in outcomes.values()):
        yield Finding.error("smoke-empty", "No case ran.", "Choose other families.")


def _choose_attention(left_out: LeftOut) -> dict[str, object]:
    """Choose the commonest head size and data type for which the wheel has FlashAttention."""
    kept = [part for part in read_parts() if "fa2" in part.families and part not in left_out.parts]
    head = min((part.head_size for part in kept if part.head_size), key=lambda size: abs(size - 128), default=128)
    return {"head_size": head, "dtype": min((part.dtype for part in kept if part.dtype), default="bfloat16")}


@dataclass(frozen=True)
class Suite:
    subject: Subject
    host: Host
    profile: Profile
    eager: bool
    limit_seconds: float

    def run(self, wanted: Sequence[str], reporter: Reporter) -> SmokeReport:
        if foreign := {library.cpu for library in self.subject.libraries if library.containers} - {get_host_cpu()}:
            raise InputError(
                f"{self.subject.name} is for {min(foreign)}, and this machine is {get_host_cpu()}.",
                f"Give the {get_host_cpu()} wheel, or run smoke on the target.",
            )
        outcomes = {}
        for name in choose_cases(self.profile, self.subject.vllm, wanted):
            reporter.step(f"Running {name}")
            outcomes[name] = self._run_case(name)
        findings = tuple(_list_findings(outcomes, self.profile))
        return SmokeReport(
            ok=not has_errors(findings),
            subject=self.subject.name,
            profile=self.profile.name,
            gpu=self.host.gpu,
            families=outcomes,
            findings=findings,
        )

    def _run_case(self, name: str) -> CaseOutcome:
        vllm = self.subject.vllm
        gpu = self.host.gpu.capability
        family = None if name == LOAD else self.profile.catalogue[name]
        if family and vllm and not covers(family.releases, vllm):
            return CaseOutcome(status="not-run", reason=f"vLLM {vllm} does not have it", unused=True)
        if name in self.subject.left_out.families:
            return CaseOutcome(status="not-run", reason="the build left it out on purpose", unused=True)
        if name in self.subject.left_out.thinned_families and name not in _IN_EVERY_WHEEL:
            return CaseOutcome(status="not-run", reason="the build left all or part of it out on purpose")
        if family and (refusal := family.find_refusal(gpu, vllm, self.subject.patches)):
            return CaseOutcome(status="not-run", reason=f"vLLM {vllm} does not use it here, as {refusal}", unused=True)
        libraries = [
            {
                "name": library.name,
                "file": str(library.file.absolute()),
                "containers": [
                    (box.offset, box.size, choose_image(box, gpu) is not None) for box in library.containers
                ],
            }
            for library in self.subject.libraries
        ]
        request = {
            "case": name,
            "libraries": libraries,
            "required_ops": family.ops if family else (),
            "whole": vllm is not None,
            **_choose_attention(self.subject.left_out),
        }
        started = time.monotonic()
        reply = ask(self.host.python, request, self.limit_seconds, eager=self.eager or name == LOAD)
        return judge(reply).model_copy(update={"seconds": round(time.monotonic() - started, 1)})
