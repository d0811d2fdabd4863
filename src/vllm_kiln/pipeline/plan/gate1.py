"""Gate 1: the plan is held against the profile before any unit compiles."""

from collections.abc import Collection, Iterator, Sequence

from vllm_kiln.base.findings import Finding, sample
from vllm_kiln.gpus.target import Target
from vllm_kiln.policy.arch import Arch, Status
from vllm_kiln.policy.families import Family
from vllm_kiln.records.plan import Plan, Unit

_REMEDY = "Put back any patch that was left out. If none was, this vLLM needs a new one: see docs/patches.md."


def _is_right(unit: Unit, family: Family, target: Target) -> bool:
    allowed = {*target.archs.named(family.arch_set), *target.archs.cutlass}
    # CUTLASS must have the profile's very archs. Other kernels may take any code for this very GPU.
    if family.arch_set != "cutlass":
        allowed |= {arch for arch in unit.sass if arch.rate_sass_on(target.profile.gpu) == Status.NATIVE}
    return bool(unit.sass) and not unit.ptx and allowed.issuperset(unit.sass)


def _is_set_unusable(family: Family, target: Target) -> bool:
    archs = target.archs.named(family.arch_set)
    is_plain = any(arch.major >= 9 and not arch.suffix for arch in archs)
    return not archs or (is_plain and family.arch_set in ("cutlass", "fa3"))


def _describe(unit: Unit) -> str:
    images = [*(arch.sm for arch in unit.sass), *(f"{arch.sm} PTX" for arch in unit.ptx)]
    return f"{unit.source}: {', '.join(images) or 'no arch'}"


def list_plan_notes(plan: Plan, idle_patches: Sequence[str]) -> Iterator[Finding]:
    """Note what does not stop a build, and is the first thing to look at when gate 1 does."""
    for name in idle_patches:
        yield Finding.note("patch-no-effect", f"The patch '{name}' applied and changed nothing.")
    if unknown := [unit for unit in plan.units if unit.unknown]:
        message = f"{len(unknown)} of the units are unknown to the policy. Each is held to the target's archs."
        remedy = "To give them a family, see docs/families.md."
        yield Finding.note("unknown-unit", message, remedy, sample(map(_describe, unknown), 20))


def _is_for(arch: Arch, target: Target) -> bool:
    return arch in target.archs.list_archs() or arch.rate_sass_on(target.profile.gpu) == Status.NATIVE


def _take_share(plan: Plan, member: Target, target: Target) -> Plan:
    """Take out what the plan has for the other GPUs alone. Code that is for none of them stays, to be refused."""
    profile = member.profile
    needed = profile.list_needed(target.vllm)
    archs = {arch for unit in plan.units for arch in unit.sass if not _is_for(arch, member)}
    theirs = {arch for arch in archs if any(_is_for(arch, other) for other in target.members)}
    units = []
    for unit in plan.units:
        family = profile.catalogue.classify_source(unit.library, unit.sources[0], profile.reachable)
        sass = tuple(arch for arch in unit.sass if arch not in theirs)
        if sass or not unit.sass or (family in needed and not unit.unknown):
            units.append(unit.model_copy(update={"sass": sass, "family": family.name}))
    return Plan(targets=plan.targets, units=tuple(units))


def check_plan(
    plan: Plan, target: Target, from_release: Sequence[str], projects: Collection[str] = ()
) -> Iterator[Finding]:
    """Check the plan. The release wheel supplies the families `from_release`, and `projects` are to be compiled."""
    for member in target.members:
        share = _take_share(plan, member, target) if target.profile.combines else plan
        yield from _check_for_one_gpu(share, member, from_release, projects)


def _check_for_one_gpu(
    plan: Plan, target: Target, from_release: Sequence[str], projects: Collection[str]
) -> Iterator[Finding]:
    profile = target.profile
    needed = {family.name for family in profile.list_needed(target.vllm)}
    compiled = (project.name for project in profile.catalogue.project if project.name in projects)
    needed |= {name for name in compiled if profile.uses_project(name, target.vllm)}
    for family in profile.catalogue.family:
        units = [unit for unit in plan.units if (unit.cuda or unit.scripted) and unit.family == family.name]
        label = f"{family.title} ({family.name})"
        if family.name in needed and not units and family.name not in from_release:
            lack = "CMake would compile none of it" if plan.units else "the release wheel has none of it"
            remedy = _REMEDY if plan.units else ""
            yield Finding.error("family-dropped", f"{label}: {lack} for {profile.gpu.sm}.", remedy)
        if units and _is_set_unusable(family, target):
            message = f"{label}: the profile's `{family.arch_set}` archs would leave its kernels with no code."
            yield Finding.error("wrong-arch", message, "Give that set an arch. From 9.0 on, it needs an `a` or an `f`.")
        elif wrong := [unit for unit in units if unit.cuda and not _is_right(unit, family, target)]:
            wanted = " or ".join(arch.sm for arch in target.archs.named(family.arch_set))
            message = f"{label}: {len(wrong)} of {len(units)} units would not be built as {wanted} SASS alone."
            evidence = sample(_describe(unit) + (" (unknown)" if unit.unknown else "") for unit in wrong)
            yield Finding.error("wrong-arch", message, _REMEDY, evidence)
