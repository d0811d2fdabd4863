"""Choosing the groups from the plan and the sources, and keeping them as files that CMake reads."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from functools import cache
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
# Sources that may share a group, one a line, with a blank line between homes. scripts/write_homes.py writes it.
HOMES = Path(__file__).with_name("homes.txt")


@cache
def _read_homes() -> dict[str, int]:
    return {name: number for number, home in enumerate(HOMES.read_text().split("\n\n")) for name in home.split()}


def _find_home(source: str) -> Hashable:
    """Find it by the name alone, so that no source moves another. If that is not listed, its first word counts."""
    name = name_unit(source)
    return _read_homes().get(name, re.sub(r"[_.][^/]*$", "", name))


def is_grouping_ours(files: Collection[str]) -> bool:
    """Say whether the patch is among the source's files, and the source has not chosen the groups itself."""
    is_patched = any(name.startswith("cmake/kiln/") and name.endswith("-merge-small-units.cmake") for name in files)
    return is_patched and not any(name.startswith(f"{MERGED}/") for name in files)


def choose_groups(
    source: Path,
    plan: Plan,
    flags: Mapping[str, Hashable],
    costs: Mapping[str, Cost],
    find_home: Callable[[str], Hashable] = _find_home,
) -> list[Group]:
    """Put each source in the first group of its home that it fits. As a rule, a home has only one."""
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
            alike = groups.setdefault((find_home(name), unit.library, unit.family, flags[name]), [])
            if fitting := next((group for group in alike if is_open_to(name, group)), None):
                fitting.append(name)
            else:
                alike.append([name])
    return sorted(tuple(group) for alike in groups.values() for group in alike if len(group) > 1)


def locate_group(source: Path, group: Group) -> Path:
    stem = name_unit(group[0]).removeprefix("csrc/").removesuffix(".cu").replace("/", "_")
    return source / MERGED / f"{stem}_and_{len(group) - 1}_more.cu"


def write_groups(source: Path, groups: Iterable[Group]) -> None:
    """Write a file for each. One that is as it was stays untouched, and so is not compiled again."""
    (source / MERGED).mkdir(exist_ok=True)
    texts = {
        locate_group(source, group): DERIVED + "".join(f'#include "{name.removeprefix("csrc/")}"\n' for name in group)
        for group in groups
    }
    for file in (source / MERGED).iterdir():
        if texts.get(file) != file.read_text():
            file.unlink()
    for file, text in texts.items():
        if not file.exists():
            file.write_text(text)
