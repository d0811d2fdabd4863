"""Gate 2: the finished wheel is read back and held against the profile, the plan and the source."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from vllm_kiln.base.errors import GateError
from vllm_kiln.base.findings import Finding, sample
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.kernels.elf import Library
from vllm_kiln.kernels.portability import REBUILD_REMEDY, check_portability
from vllm_kiln.kernels.subject import read_wheel
from vllm_kiln.kernels.verify import Check, verify
from vllm_kiln.records.plan import Plan
from vllm_kiln.records.report import Report
from vllm_kiln.wheels.archive import open_wheel
from vllm_kiln.wheels.contents import Files, read_blocks
from vllm_kiln.wheels.record import hash_for_record, read_hashes


@dataclass(frozen=True)
class SourceFiles:
    # Each file of the patched source's package, by its name in the wheel.
    present: Mapping[str, Path]
    # Those that the official wheel's source has, and this one has not.
    deleted: frozenset[str] = frozenset()


def check_source_files(wheel: Path, files: SourceFiles) -> Iterator[Finding]:
    """Go by the hashes in the RECORD, which `verify` holds the members to."""
    with open_wheel(wheel) as archive:
        packed = read_hashes(Files.packed(archive))
    shared = packed.keys() & files.present.keys()
    faults = {
        "lacks files of the source": files.present.keys() - packed.keys(),
        "has files that the source has deleted": packed.keys() & files.deleted,
        "has files with other content than the source's": {
            name for name in shared if packed[name] != hash_for_record(read_blocks(files.present[name]))
        },
    }
    for fault, names in faults.items():
        if names:
            remedy = "If a patch or the source's setup.py does that, correct it. Otherwise, please report it."
            yield Finding.error("differs-from-source", f"The wheel {fault}.", remedy, sample(sorted(names)))


def _check_against_plan(libraries: Sequence[Library], plan: Plan, profile: Profile) -> Iterator[Finding]:
    scripted = {unit.family: unit.library for unit in plan.units if unit.scripted}
    # A script names its own library, perhaps like one of vLLM's, so that one is known by its family.
    by_name = {
        scripted.get(profile.catalogue.classify_library(library.name).name, Path(library.name).name): library
        for library in libraries
    }
    planned = {unit.library for unit in plan.units}
    if missing := sample(sorted(planned - by_name.keys())):
        yield Finding.error("library-missing", "A planned library is not in the wheel.", REBUILD_REMEDY, missing)
    faults: dict[str, list[str]] = defaultdict(list)
    for name in sorted(planned & by_name.keys() - {*scripted.values()}):
        units = [unit for unit in plan.units if unit.library == name and unit.cuda]
        containers = by_name[name].containers
        if len(units) != len(containers):
            counts = f"{name}: {len(units)} CUDA units, {len(containers)} containers"
            faults["A library does not hold one container a unit."].append(counts)
            continue
        for unit, container in zip(units, containers, strict=True):
            found = sorted(f"{image.arch.sm} {image.kind}" for image in container.images)
            if found != sorted(f"{arch.sm} cubin" for arch in unit.sass):
                family = f"{profile.catalogue[unit.family].title} ({unit.family})"
                evidence = f"{unit.source}: {', '.join(found) or 'no image'}"
                faults[f"{family}: units do not hold the images that were planned."].append(evidence)
    for message, lines in faults.items():
        yield Finding.error("differs-from-plan", message, REBUILD_REMEDY, sample(lines))


def check_wheel(wheel: Path, check: Check, plan: Plan | None, files: SourceFiles | None = None) -> Report:
    """Give the wheel's report, or raise GateError. A retargeted wheel has no plan, and keeps upstream's host code."""
    with tempfile.TemporaryDirectory(dir=wheel.parent) as folder:
        subject = read_wheel(wheel, Path(folder))
        report = verify(subject, check)
    findings = list(report.findings)
    if plan:
        findings += check_portability(subject.libraries)
        findings += _check_against_plan(subject.libraries, plan, check.profile)
    findings += check_source_files(wheel, files) if files else ()
    if errors := [finding for finding in findings if finding.severity == "error"]:
        message = f"Gate 2: the wheel does not meet the {check.profile.name} profile, so it was not published."
        raise GateError(message, f"It is kept for inspection at {wheel}", errors)
    return report
