"""The cheapest way to a wheel that is right for the GPU."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

from pydantic import TypeAdapter

from vllm_kiln.base.errors import GateError, InputError
from vllm_kiln.base.files import hash_file, hash_text
from vllm_kiln.base.findings import Finding
from vllm_kiln.base.values import Frozen
from vllm_kiln.cache.once import pin_once
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.target import resolve
from vllm_kiln.kernels.subject import read_wheel
from vllm_kiln.kernels.verify import Check
from vllm_kiln.native.survey import survey_wheel
from vllm_kiln.pipeline.planning import planning
from vllm_kiln.policy.parts import NOTHING_LEFT_OUT, LeftOut, LeftOutField
from vllm_kiln.policy.reports import find_ptx_reports
from vllm_kiln.records.code import hash_code
from vllm_kiln.toolchain.pins import require_buildable
from vllm_kiln.workflows.setup.machine import Machine
from vllm_kiln.workflows.setup.origin import Origin

# A release's whole build, as measured for three GPUs. One for some models took a sixth to a half of it.
_BUILD_CPU_SECONDS = 3200
_NARROW_SHARE = 0.5
# Fetching, planning and packing, which more cores do not shorten.
_BUILD_SERIAL_SECONDS = 120


class Route(StrEnum):
    OFFICIAL = "official"
    RETARGET = "retarget"
    BUILD = "build"


@dataclass(frozen=True)
class Narrowing:
    """This says what a wheel for some models must have, and what it leaves out. With no model, it is whole."""

    models: Sequence[str] = ()
    needed: Collection[str] = ()
    left_out: LeftOut = NOTHING_LEFT_OUT

    def needs(self, family: str) -> bool:
        return not self.models or family in self.needed


@dataclass(frozen=True)
class Advice:
    route: Route
    reason: str
    # For making the wheel.
    seconds: float = 0
    # The one to install, or to retarget.
    wheel: Path | None = None
    # Where the cache keeps the retargeted wheel.
    entry: str = ""
    left_out: LeftOut = NOTHING_LEFT_OUT
    findings: tuple[Finding, ...] = ()


class _Offer(Frozen):
    """This is what a wheel has for the GPU, of the families that are needed."""

    failing: tuple[str, ...]
    slow: tuple[str, ...]
    # What assembling its PTX would not mend.
    faults: tuple[Finding, ...]
    left_out: LeftOutField
    retarget_cpu_seconds: float

    @property
    def works(self) -> bool:
        # A fault that is no family's own stops every model. Code that could not be read is no sign of one.
        return not self.failing and all(fault.id.startswith(("kernels-", "unread")) for fault in self.faults)


@dataclass(frozen=True)
class Adviser:
    cache: Cache
    origin: Origin
    machine: Machine
    narrowing: Narrowing
    cores: int

    def _survey(self, wheel: Path) -> _Offer:
        with self.cache.scratch() as scratch:
            subject = read_wheel(wheel, scratch)
            survey = survey_wheel(subject, Check(self.machine.profile, self.machine.driver))
            families = survey.report.families.items()
            used = {name: found.verdict for name, found in families if self.narrowing.needs(name) and not found.refused}
            failing = tuple(name for name, verdict in used.items() if verdict == "fails")
            slow = tuple(name for name, verdict in used.items() if verdict == "slow to start")
            seconds = 0 if survey.faults else survey.plan_rewrite(self.cache, self.narrowing.left_out).cpu_seconds
        faults = tuple(survey.faults)
        return _Offer(
            failing=failing, slow=slow, faults=faults, left_out=subject.left_out, retarget_cpu_seconds=seconds
        )

    def _advise_build(self, reason: str, findings: Sequence[Finding] = ()) -> Advice:
        if not (request := self.origin.request):
            remedy = "Give --vllm a release or a git URL, which can be built, or choose another --route."
            raise GateError(f"{reason} Only a wheel was named, so there is no source to build.", remedy, findings)
        if not self.origin.fetch_wheel:
            # Only a plan tells what another source must compile. It also shows that the wait is not for a failure.
            with planning(replace(request, for_model=tuple(map(Path, self.narrowing.models))), self.cache) as ready:
                return Advice(Route.BUILD, reason, ready.estimate_seconds(), left_out=ready.lock.left_out)
        require_buildable(resolve(request.profile, self.origin.version))
        work = _BUILD_CPU_SECONDS * len(request.profile.members) * (_NARROW_SHARE if self.narrowing.models else 1)
        return Advice(Route.BUILD, reason, _BUILD_SERIAL_SECONDS + work / self.cores, left_out=self.narrowing.left_out)

    def _advise_on_wheel(self, wheel: Path, asked: Route | None) -> Advice:
        machine = self.machine
        narrowing = (sorted(self.narrowing.needed), self.narrowing.left_out.names)
        key = hash_text(repr((hash_code(), hash_file(wheel), machine.profile.digest(), machine.driver, narrowing)))[:16]
        offer = pin_once(self.cache, key, TypeAdapter(_Offer), lambda: self._survey(wheel))
        name = "The official wheel" if self.origin.request else wheel.name
        from_ptx = machine.profile.families if ".retargeted" in wheel.name else (*offer.failing, *offer.slow)
        reports = find_ptx_reports(machine.profile.gpus)
        reports = [report for report in reports if report.family in from_ptx and self.narrowing.needs(report.family)]
        unfit = f"{name} does not fit, and cannot be mended. {offer.faults[0].message}" if offer.faults else ""
        if asked is None and unfit and not offer.works:
            return self._advise_build(unfit, offer.faults)
        if asked is None and reports:
            return self._advise_build(f"{name} gives some kernels only through PTX, and {reports[0]}.")
        if asked is Route.RETARGET and unfit:
            raise GateError(unfit, "Leave --route out.", offer.faults)
        findings = [Finding.warning("reported-wrong", f"{report}.", "Leave --route out.") for report in reports]
        too_new = f"{name} has {', '.join(offer.failing)} only as PTX that a CUDA {machine.driver} driver cannot use."
        if asked is Route.RETARGET or not (asked or offer.works):
            entry = f"retargeted/{key}"
            seconds = 0 if self.cache.has(entry) else offer.retarget_cpu_seconds / self.cores
            reason = "--route asks for it." if asked else too_new
            left_out = offer.left_out | self.narrowing.left_out
            return Advice(Route.RETARGET, reason, seconds, wheel, entry, left_out, tuple(findings))
        if not offer.works:
            findings.append(Finding.warning("route-unfit", unfit or too_new, "Leave --route out."))
        scope = "that the models need" if self.narrowing.models else "for this GPU"
        scope += ", but for those that it leaves out" if offer.left_out else ""
        jit = f" The driver will compile {', '.join(offer.slow)} from PTX at their first use." if offer.slow else ""
        reason = f"{name} has every kernel {scope}.{jit}" if offer.works else "--route asks for it."
        return Advice(Route.OFFICIAL, reason, wheel=wheel, left_out=offer.left_out, findings=tuple(findings))

    def advise(self, asked: Route | None) -> Advice:
        if asked is Route.BUILD:
            return self._advise_build("--route asks for a build.")
        if not self.origin.fetch_wheel:
            if asked:
                raise InputError(
                    f"--route {asked} starts from an official wheel, which would not be the source that was asked for.",
                    "Leave --route out, or give --vllm a release or vllm@COMMIT, with no option that changes it.",
                )
            return self._advise_build("The official wheels are of releases as they are, and this is another source.")
        try:
            wheel = self.origin.fetch_wheel()
        except InputError as error:
            if asked:
                raise
            return self._advise_build(error.message)
        return self._advise_on_wheel(wheel, asked)
