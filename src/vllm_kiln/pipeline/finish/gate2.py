"""Gate 2: the finished wheel is read back and held against the profile, the plan and the source."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from vllm_kiln.base.errors import GateError
from vllm_kiln.base.findings import Finding, has_errors, sample
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.kernels.elf import Library
from vllm_kiln.kernels.portability import REBUILD_REMEDY, check_portability
from vllm_kiln.kernels.subject import read_wheel
from vllm_kiln.kernels.verify import Check, verify
from vllm_kiln.pipeline.finish.source_files import SourceFiles, source_findings
from vllm_kiln.records.plan import Plan
from vllm_kiln.records.report import Report


def _error(id_: str, message: str, evidence: Sequence[str]) -> Iterator[Finding]:
    if evidence:
        yield Finding.error(id_, message, REBUILD_REMEDY, sample(evidence))


def _plan_findings(libraries: Sequence[Library], plan: Plan, profile: Profile) -> Iterator[Finding]:
    scripted = {unit.family: unit.library for unit in plan.units if unit.scripted}
    # A script names its own library, perhaps like one of vLLM's, so that one is known by its family.
    by_name = {scripted.get(profile.catalogue.of_library(it.name).name, Path(it.name).name): it for it in libraries}
    planned = dict.fromkeys(unit.library for unit in plan.units)
    yield from _error("library-missing", "A planned library is not in the wheel.", [*planned.keys() - by_name.keys()])
    wrong: dict[str, list[str]] = {}
    for name in planned.keys() & by_name.keys() - {*scripted.values()}:
        units = [unit for unit in plan.units if unit.library == name and unit.cuda]
        containers = by_name[name].containers
        if len(units) != len(containers):
            counts = f"{name}: {len(units)} CUDA units, {len(containers)} containers"
            yield from _error("differs-from-plan", "A library does not hold one container a unit.", [counts])
            continue
        for unit, container in zip(units, containers, strict=True):
            found = sorted(f"{image.arch.sm} {image.kind}" for image in container.images)
            if found != sorted(f"{arch.sm} cubin" for arch in unit.sass):
                wrong.setdefault(unit.family, []).append(f"{unit.source}: {', '.join(found) or 'no image'}")
    for name, evidence in wrong.items():
        message = f"{profile.catalogue[name].title} ({name}): units do not hold the images that were planned."
        yield from _error("differs-from-plan", message, evidence)


def check_wheel(wheel: Path, check: Check, plan: Plan | None, files: SourceFiles | None = None) -> Report:
    """The wheel's report, or a GateError. A retargeted wheel has no plan, and keeps upstream's host code."""
    with tempfile.TemporaryDirectory(dir=wheel.parent) as folder:
        subject = read_wheel(wheel, Path(folder))
        report = verify(subject, check)
    findings = list(report.findings)
    if plan:
        findings += [*check_portability(subject.libraries), *_plan_findings(subject.libraries, plan, check.profile)]
    findings += source_findings(wheel, files) if files else ()
    if has_errors(findings):
        raise GateError(
            f"Gate 2: the wheel does not meet the {check.profile.name} profile, so it was not published.",
            f"It is kept for inspection at {wheel}",
            (finding for finding in findings if finding.severity == "error"),
        )
    return report
