"""Giving each unit the profile's arch set for its family, where upstream has chosen other archs for the GPU."""

from collections.abc import Iterator
from pathlib import Path

from vllm_kiln.gpus.target import Target
from vllm_kiln.policy.arch import Status
from vllm_kiln.records.plan import Plan, Unit

# The patch `profile-arch-sets` reads it.
_FILE = "cmake/kiln/arch-sets.txt"


def _name_set(unit: Unit, target: Target) -> str:
    """Name the set that the unit is to have, or "core" if it stays as it is."""
    name = target.profile.catalogue[unit.family].arch_set
    special = [arch for arch in unit.sass if arch.suffix]
    if name in ("cutlass", "fa3") or not special:
        return name
    # Upstream gives a unit an `a` or `f` for the sake of faster instructions, which a plain arch would take away.
    if name != "core" and all(arch.suffix for arch in target.archs.named(name)):
        return name
    others = (arch for arch in special if arch not in target.archs.cutlass)
    is_shared = any(arch.rate_sass_on(gpu) == Status.COMPATIBLE for arch in others for gpu in target.profile.gpus)
    return "cutlass" if is_shared else "core"


def _list_changes(plan: Plan, target: Target) -> Iterator[str]:
    """List the file's lines. A unit with PTX, or with no code that one of the GPUs runs, is left for gate 1."""
    sets = {member.profile.gpu: member.archs for member in target.members}
    for unit in plan.units:
        name = _name_set(unit, target)
        served = (gpu for gpu in sets if any(arch.rate_sass_on(gpu) != Status.ABSENT for arch in unit.sass))
        wanted = {arch for gpu in served for arch in sets[gpu].named(name)}
        if name != "core" and not unit.ptx and wanted and wanted != {*unit.sass}:
            yield from (f"{name.upper()} {source}\n" for source in unit.sources)


def write_arch_sets(source: Path, plan: Plan, target: Target) -> bool:
    """Name the set of each source that lacks it, once. Say whether CMake has to run again."""
    if (source / _FILE).exists() or not (lines := sorted(set(_list_changes(plan, target)))):
        return False
    (source / _FILE).parent.mkdir(parents=True, exist_ok=True)
    (source / _FILE).write_text("".join(lines))
    return True
