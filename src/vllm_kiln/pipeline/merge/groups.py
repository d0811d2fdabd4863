"""Choosing the groups from the plan and the sources, and keeping them as files that CMake reads."""

import re
import shutil
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path

from vllm_kiln.pipeline.compile.costs import Cost, name_unit
from vllm_kiln.pipeline.merge.names import IncludeTree, ScannedFile, find_leaks
from vllm_kiln.pipeline.workspace.launcher import DERIVED, MERGED
from vllm_kiln.records.lock import MERGEABLE
from vllm_kiln.records.plan import Plan

Group = tuple[str, ...]

# As the sources cost apart. A group takes about half of that, and so stays far below the longest units.
_SMALL = Cost(50, 1024)
_GROUP_SECONDS = 200
_LARGE_HEADER = re.compile(r"torch/(?!headeronly)|ATen/")


def is_grouping_due(source: Path) -> bool:
    """Say whether the patch is in place, and neither an earlier run nor the source itself has chosen them."""
    return any(source.glob("cmake/kiln/*-merge-small-units.cmake")) and not (source / MERGED).exists()


def choose_groups(source: Path, plan: Plan, flags: Mapping[str, Hashable], costs: Mapping[str, Cost]) -> list[Group]:
    """Put each source in the first group that it fits. An edit moves none, unless it changes names or includes."""
    tree = IncludeTree(source / "csrc")
    uses = Counter(unit.source for unit in plan.units)
    closures: dict[str, dict[Path, ScannedFile]] = {}
    groups: dict[Hashable, list[list[str]]] = {}

    def is_open_to(name: str, group: list[str]) -> bool:
        own = closures[name]
        others = (closures[member] for member in group)
        has_room = sum(costs[member].cpu_seconds for member in (name, *group)) <= _GROUP_SECONDS
        return has_room and not any(find_leaks(own, other) or find_leaks(other, own) for other in others)

    for unit in sorted(plan.units, key=lambda unit: unit.source):
        name = unit.source
        small = costs[name].cpu_seconds <= _SMALL.cpu_seconds and costs[name].peak_mib <= _SMALL.peak_mib
        # A unit that the policy does not know keeps its own name, under which it is reported.
        if not small or unit.unknown or uses[name] > 1 or not re.fullmatch(MERGEABLE, name):
            continue
        closures[name] = tree.find_closure(source / name)
        if any(_LARGE_HEADER.match(header) for file in closures[name].values() for header in file.includes):
            alike = groups.setdefault((unit.library, unit.family, flags[name]), [])
            if home := next((group for group in alike if is_open_to(name, group)), None):
                home.append(name)
            else:
                alike.append([name])
    return sorted(tuple(group) for alike in groups.values() for group in alike if len(group) > 1)


def write_groups(source: Path, groups: Iterable[Group]) -> None:
    # Whole or not at all, since the folder is the sign that the choice is made.
    shutil.rmtree(partial := source / f"{MERGED}.partial", ignore_errors=True)
    partial.mkdir()
    for first, *rest in groups:
        stem = name_unit(first).removeprefix("csrc/").removesuffix(".cu").replace("/", "_")
        includes = "".join(f'#include "{name.removeprefix("csrc/")}"\n' for name in (first, *rest))
        (partial / f"{stem}_and_{len(rest)}_more.cu").write_text(DERIVED + includes)
    partial.rename(source / MERGED)
