"""The verdict on a subject for one GPU: families, features and findings."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_kiln.base.findings import Finding, Severity, has_errors, sample, sort_by_severity
from vllm_kiln.base.values import Minor
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.kernels.compilers import check_compilers, count_by_compiler
from vllm_kiln.kernels.coverage import NAMELESS, Kernel, list_kernels
from vllm_kiln.kernels.elf import Library
from vllm_kiln.kernels.features import FamilyVerdicts
from vllm_kiln.kernels.linkage import Providers, check_linkage
from vllm_kiln.kernels.ops import check_ops
from vllm_kiln.kernels.several import join_reports
from vllm_kiln.kernels.subject import Subject
from vllm_kiln.kernels.wholeness import check_containers, check_wholeness
from vllm_kiln.policy.arch import Status
from vllm_kiln.policy.families import CORE, MOE, UNKNOWN, Family, covers
from vllm_kiln.policy.known import unmangle
from vllm_kiln.policy.releases import BUILDABLE
from vllm_kiln.records.report import FamilyResult, Report, Verdict

_KNOWN_RELEASES = ">=0.11.0.dev0"
# Every model launches some of their kernels.
_ALWAYS_THERE = {CORE, "fa2"}


@dataclass(frozen=True)
class Check:
    """This is what a subject is held against."""

    profile: Profile
    driver: Minor
    strict: bool = False
    providers: Providers | None = None
    # Given only when the subject's code may be run.
    python: Path | None = None
    # It holds upstream's libraries, which are for many GPUs. An unknown kernel for others is then only a warning.
    inherited: bool = False


def suggest_build(profile: Profile, vllm: str | None) -> str:
    buildable = vllm and covers(BUILDABLE, vllm)
    return f"vllm-kiln build --profile {profile.name}" + (f" --vllm {vllm}" if buildable else "")


def count_images(library: Library) -> dict[str, dict[str, int]]:
    images = sorted((image.arch, image.kind) for container in library.containers for image in container.images)
    return {wanted: dict(Counter(arch.sm for arch, kind in images if kind == wanted)) for wanted in ("cubin", "ptx")}


def _list_evidence(kernels: Iterable[Kernel], most: int = 2) -> tuple[str, ...]:
    def describe(kernel: Kernel) -> str:
        images = kernel.container.images if kernel.container else ()
        offered = ", ".join(image.arch.sm + (" PTX" if image.kind == "ptx" else "") for image in images)
        return f"{kernel.library} [{offered or 'no image'}]: {kernel.name}"

    return sample(map(describe, kernels), most)


def _find_needed_cuda(kernels: Iterable[Kernel]) -> Minor:
    return max((kernel.image.needs_driver for kernel in kernels if kernel.image), default=Minor(0, 0))


def _check_family(family: Family, kernels: Sequence[Kernel], check: Check, subject: Subject) -> Iterator[Finding]:
    label = f"{family.title} ({family.name})"
    build = f"Build it: {suggest_build(check.profile, subject.vllm)}"
    retarget = f"Make it native: vllm-kiln retarget WHEEL --profile {check.profile.name}"
    refusal = family.find_refusal(check.profile.gpu, subject.vllm, subject.patches)
    # A family that vLLM will not call cannot hurt a user, but our own wheels must still have it.
    error: Severity = "note" if refusal and not check.strict else "error"
    warning: Severity = "error" if check.strict else "warning"

    def report(id_: str, severity: Severity, status: Status, problem: str, remedy: str) -> Iterator[Finding]:
        if affected := [kernel for kernel in kernels if kernel.status == status]:
            message = f"{label}: {len(affected)} of {len(kernels)} kernels {problem}."
            yield Finding.of(severity, id_, message, remedy, _list_evidence(affected))

    if not kernels:
        yield Finding.of(error, "kernels-absent", f"{label}: there are no kernels.", build)
    gpu = check.profile.gpu.sm
    yield from report("kernels-absent", error, Status.ABSENT, f"have neither SASS nor PTX that runs on {gpu}", build)
    yield from report("kernels-hollow", error, Status.HOLLOW, f"are compiled for {gpu} with no body", build)
    yield from report("unread", warning, Status.UNREAD, "are in a form that could not be read", "Upgrade vllm-kiln.")
    for status in (Status.NATIVE, Status.COMPATIBLE):
        if (needed := _find_needed_cuda(kernel for kernel in kernels if kernel.status == status)) > check.driver:
            problem = f"lie in code that is compressed with zstd, which needs a CUDA {needed} driver"
            yield from report("compression-too-new", error, status, problem, "Upgrade the driver.")
    if (needed := _find_needed_cuda(kernel for kernel in kernels if kernel.status == Status.JIT)) > check.driver:
        problem = f"are only PTX from CUDA {needed}, which a CUDA {check.driver} driver cannot compile"
        yield from report("ptx-too-new", error, Status.JIT, problem, retarget)
    else:
        problem = "are only PTX, which the driver compiles at first use"
        yield from report("ptx-jit", warning, Status.JIT, problem, retarget)
    if refusal:
        message = f"{label}: vLLM {subject.vllm} does not use it on this GPU, since {refusal}."
        yield Finding.note("host-refuses", message, "Nothing to do: vLLM picks another kernel.")


def _check_unknown(family: Family, kernels: Sequence[Kernel], check: Check, subject: Subject) -> Iterator[Finding]:
    """Report unknown kernels. Nothing says whether vLLM calls one on this GPU, so it fails no feature."""
    gpu = check.profile.gpu.sm
    # A lone library is asked about as a whole.
    fatal = (check.strict or subject.vllm is None) and not check.inherited

    def report(group: list[Kernel], severity: Severity, what: str) -> Finding:
        message = f"{len(group)} kernels are unknown to the policy, and have {what}."
        remedy = "Upgrade vllm-kiln, or give them a family: see docs/families.md."
        evidence = _list_evidence({unmangle(kernel.name): kernel for kernel in group}.values(), 20)
        return Finding.of(severity, "unknown-kernel", message, remedy, evidence)

    if absent := [kernel for kernel in kernels if kernel.status == Status.ABSENT]:
        problem = f"no code for {gpu}. vLLM fails if it calls one on this GPU"
        yield report(absent, "error" if fatal else "warning", problem)
    if present := [kernel for kernel in kernels if kernel.status != Status.ABSENT]:
        yield report(present, "note", f"code that runs on {gpu}")
        yield from _check_family(family, present, check, subject)


def _check_old_arch_name(kernels: Sequence[Kernel], check: Check) -> Iterator[Finding]:
    old = [kernel for kernel in kernels if kernel.image and kernel.image.arch.sm.rstrip("af") == "sm_101"]
    if old and check.driver.major >= 13:
        message = (
            "Kernels are for sm_101, Thor's name before CUDA 13. They count as Thor's here, "
            "but whether a CUDA 13 driver loads them is untested."
        )
        remedy = f"Build with CUDA 13: {suggest_build(check.profile, None)}"
        yield Finding.warning("old-arch-name", message, remedy, _list_evidence(old))


def _check_omissions(omitted: Sequence[str], lacking: Sequence[str], profile: Profile) -> Iterator[Finding]:
    if omitted:
        message = f"The profile omits {', '.join(omitted)}, which vLLM calls on {profile.gpu.sm}. " + (
            f"The wheel has no {', '.join(lacking)}." if lacking else "They were judged all the same."
        )
        yield Finding.warning("profile-incomplete", message, "Add them to the profile's `families`.")


def _judge_family(family: Family, kernels: Sequence[Kernel], check: Check, subject: Subject) -> FamilyResult:
    status = max((kernel.status for kernel in kernels), key=lambda status: status.rank, default=Status.ABSENT)
    verdict: Verdict = "works"
    if family.name == UNKNOWN:
        verdict = "unknown"
    elif status in (Status.ABSENT, Status.HOLLOW) or _find_needed_cuda(kernels) > check.driver:
        verdict = "fails"
    elif status in (Status.JIT, Status.UNREAD):
        verdict = "slow to start" if status == Status.JIT else "unknown"
    refused = family.find_refusal(check.profile.gpu, subject.vllm, subject.patches)
    return FamilyResult(status=status, kernels=len(kernels), verdict=verdict, refused=refused)


def _group_kernels(subject: Subject, check: Check) -> dict[str, list[Kernel]]:
    """Give the kernels of each family that counts, in the profile's order."""
    found: dict[str, list[Kernel]] = {name: [] for name in check.profile.reachable}
    unknown: list[Kernel] = []
    for library in subject.libraries:
        for kernel in list_kernels(library, check.profile, check.driver):
            # A stub that the lock does not account for is a hollow kernel.
            if kernel.is_stub and subject.left_out.narrow_to_kernel(kernel.family, kernel.name):
                continue
            if kernel.family in found:
                (unknown if kernel.unknown else found[kernel.family]).append(kernel)
    # Kernels whose names could not be read may be of any family that has no others.
    nameless = [kernel for name in (CORE, MOE) for kernel in found.get(name, ()) if kernel.name == NAMELESS]
    for name in found.keys() & check.profile.families:
        if not found[name] and subject.vllm and not check.profile.catalogue[name].external:
            # If none of a library's kernels is known, it is judged on those that it has.
            found[name] = nameless + [kernel for kernel in unknown if kernel.family == name]
    needed = {family.name for family in check.profile.list_needed(subject.vllm)}
    # What the host code can launch is judged, even if the profile does not ask for it.
    needed |= {
        family.name for family in check.profile.list_omitted(subject.vllm or check.profile.vllm) if found[family.name]
    }

    def is_counted(name: str, kernels: list[Kernel]) -> bool:
        if name in needed:
            return bool(kernels) or subject.vllm is not None
        # This release does not rely on the family here, so it is shown only where it would run.
        return bool(kernels) and all(kernel.status != Status.ABSENT for kernel in kernels)

    counted = {name: kernels for name, kernels in found.items() if is_counted(name, kernels)}
    return counted | ({UNKNOWN: unknown} if unknown else {})


def verify(subject: Subject, check: Check) -> Report:
    if not check.profile.combines:
        return _verify_for_one(subject, check)
    # Each goes by the name of the whole, so that a remedy makes a wheel for all the GPUs.
    members = {member.name: member.model_copy(update={"name": check.profile.name}) for member in check.profile.members}
    return join_reports({name: _verify_for_one(subject, replace(check, profile=members[name])) for name in members})


def _verify_for_one(subject: Subject, check: Check) -> Report:
    profile = check.profile
    vllm = subject.vllm
    build = suggest_build(profile, vllm)
    findings = list(check_linkage(subject, profile, check.driver, check.providers, build))
    if vllm and not covers(_KNOWN_RELEASES, vllm):
        # A build from a clone with no tags calls itself 0.1.dev.
        message = f"Version {vllm} is not of a known release, so the families of {profile.vllm} are expected."
        findings.append(Finding.warning("unknown-release", message))
        subject = replace(subject, vllm=profile.vllm)
    findings += check_wholeness(subject, profile, "error" if check.strict and not check.inherited else "warning")
    loads = not has_errors(findings)
    grouped = _group_kernels(subject, check)
    omitted = [family.name for family in profile.list_omitted(subject.vllm)] if subject.vllm else []
    unjudged = [name for name in omitted if name not in grouped]
    findings += [*check_containers(subject, profile), *_check_omissions(omitted, unjudged, profile)]
    optional = {family.name for family in profile.catalogue.family if family.formats}
    # The lock's word counts only for what a partial build can leave out, and only if it is really gone.
    thinned = subject.left_out.thinned_families
    may_lack = (optional & {*subject.left_out.families}) | (thinned - _ALWAYS_THERE)
    left_out = [name for name in grouped if name in may_lack and not grouped[name]]
    if gone := [*left_out, *(part.name for part in subject.left_out.parts)]:
        message = f"Left out on purpose: {', '.join(gone)}. Models that need them will not run."
        findings.append(Finding.note("left-out", message, f"For all of them: {build}"))
    families = [profile.catalogue[name] for name in grouped if name not in left_out]
    for family in families:
        check_kernels = _check_unknown if family.name == UNKNOWN else _check_family
        findings += check_kernels(family, grouped[family.name], check, subject)
    judged = [kernel for kernels in grouped.values() for kernel in kernels]
    findings += [*_check_old_arch_name(judged, check), *check_compilers(judged, profile, build)]
    if not grouped:
        message = f"It holds no kernel that {profile.name} uses."
        findings.append(Finding.warning("no-kernels", message, "Check the path."))
    if check.python and loads:
        findings += check_ops(subject, families, check.python, build)
        loads = all(finding.id != "load-failed" for finding in findings)
    results = {family.name: _judge_family(family, grouped[family.name], check, subject) for family in families}
    results |= dict.fromkeys(left_out, FamilyResult(status=Status.ABSENT, kernels=0, verdict="left out"))
    verdicts = FamilyVerdicts(results, loads, optional | {*left_out}, unjudged, thinned)
    libraries = (library for library in subject.libraries if library.containers or ".so" in library.name)
    return Report(
        ok=not has_errors(findings),
        subject=subject.name,
        vllm=vllm,
        profile=profile.name,
        driver_cuda=check.driver,
        families=results,
        features={feature.name: verdicts.judge_feature(feature) for feature in profile.catalogue.feature if vllm},
        libraries={library.name: count_images(library) for library in libraries},
        findings=tuple(sort_by_severity(findings)),
        compilers=count_by_compiler(judged),
    )
