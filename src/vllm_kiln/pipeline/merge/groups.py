"""Choosing the groups from the plan and the sources, and keeping them as files that CMake reads."""

import re
import shutil
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path

from vllm_kiln.pipeline.compile.costs import Cost, unit_key
from vllm_kiln.pipeline.merge.names import File, Tree, reaching
from vllm_kiln.pipeline.workspace.launcher import DERIVED, MERGED
from vllm_kiln.records.lock import MERGEABLE
from vllm_kiln.records.plan import Plan

Group = tuple[str, ...]

# As the sources cost apart. A group takes about half of that, and so stays far below the longest units.
_SMALL = Cost(50, 1024)
_GROUP_SECONDS = 200
_LARGE_HEADER = re.compile(r"torch/(?!headeronly)|ATen/")


def wants_groups(source: Path) -> bool:
    """The patch is in place, and neither an earlier run nor the source itself has chosen them."""
    return any(source.glob("cmake/kiln/*-merge-small-units.cmake")) and not (source / MERGED).exists()


def choose_groups(source: Path, plan: Plan, flags: Mapping[str, Hashable], costs: Mapping[str, Cost]) -> list[Group]:
    """Each source joins the first group that it fits. An edit moves none, unless it changes names or includes."""
    tree, uses = Tree(source / "csrc"), Counter(unit.source for unit in plan.units)
    closures: dict[str, dict[Path, File]] = {}
    groups: dict[Hashable, list[list[str]]] = {}

    def fits(name: str, group: list[str]) -> bool:
        own, others = closures[name], [closures[member] for member in group]
        has_room = sum(costs[it].cpu_seconds for it in (name, *group)) <= _GROUP_SECONDS
        return has_room and not any(reaching(own, other) or reaching(other, own) for other in others)

    for unit in sorted(plan.units, key=lambda unit: unit.source):
        name, cost = unit.source, costs[unit.source]
        small = cost.cpu_seconds <= _SMALL.cpu_seconds and cost.peak_mib <= _SMALL.peak_mib
        # A unit that the policy does not know keeps its own name, under which it is reported.
        if not small or unit.unknown or uses[name] > 1 or not re.fullmatch(MERGEABLE, name):
            continue
        closures[name] = tree.closure(source / name)
        if any(_LARGE_HEADER.match(header) for file in closures[name].values() for header in file.includes):
            alike = groups.setdefault((unit.library, unit.family, flags[name]), [])
            if home := next((group for group in alike if fits(name, group)), None):
                home.append(name)
            else:
                alike.append([name])
    return sorted(tuple(group) for alike in groups.values() for group in alike if len(group) > 1)


def write_groups(source: Path, groups: Iterable[Group]) -> None:
    # Whole or not at all, since the folder is the sign that the choice is made.
    shutil.rmtree(partial := source / f"{MERGED}.partial", ignore_errors=True)
    partial.mkdir()
    for first, *rest in groups:
        stem = unit_key(first).removeprefix("csrc/").removesuffix(".cu").replace("/", "_")
        includes = "".join(f'#include "{name.removeprefix("csrc/")}"\n' for name in (first, *rest))
        (partial / f"{stem}_and_{len(rest)}_more.cu").write_text(DERIVED + includes)
    partial.rename(source / MERGED)
