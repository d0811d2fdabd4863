"""What CMake has made of a source, what it read in order to do so, and which changes would alter the outcome."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Self

from vllm_kiln.base.files import hash_text
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.base.values import Frozen
from vllm_kiln.pipeline.compile import costs
from vllm_kiln.pipeline.merge.groups import Group, choose_groups, is_grouping_ours, locate_group, write_groups
from vllm_kiln.pipeline.merge.names import IncludeTree
from vllm_kiln.pipeline.plan.arch_sets import write_arch_sets
from vllm_kiln.pipeline.plan.cmake import configure, read_flag_sets
from vllm_kiln.pipeline.workspace.folder import Workspace
from vllm_kiln.pipeline.workspace.tree import Changes, Tree
from vllm_kiln.pipeline.workspace.watch import watching
from vllm_kiln.records.plan import Plan
from vllm_kiln.sources.compiled import is_compiled_input

_NATIVE = (".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh", ".h", ".hh", ".hpp", ".inc", ".inl")
# The patch `cmake-hooks` writes a line here each time that one of our rules searches a file.
_SEARCHES = "kiln-searches.txt"


def _find_words(file: Path, pattern: str) -> tuple[str, ...]:
    return tuple(sorted({found[0] for found in re.finditer(pattern, file.read_text(errors="replace"))}))


class Reading(Frozen):
    """This is what CMake and its generators have read of the source."""

    # Files and folders, or None if that could not be observed.
    opened: frozenset[str] | None = frozenset()
    # Where our rules only searched a file: what each pattern found in it.
    words: dict[str, dict[str, tuple[str, ...]]] = {}  # noqa: RUF012

    def join(self, other: Self) -> "Reading":
        opened = None if self.opened is None or other.opened is None else self.opened | other.opened
        words = {name: self.words.get(name, {}) | other.words.get(name, {}) for name in self.words | other.words}
        return Reading(opened=opened, words=words)

    def find_upsetting(self, source: Path, changes: Changes) -> list[str]:
        """Find the changes that need CMake again. ninja itself follows an edit of any other C++ or CUDA file."""
        if (opened := self.opened) is None:
            return sorted(changes.names)
        upsetting = {name for name in changes.names if name in opened}
        listed = (name for name in changes.added_or_removed if name.rpartition("/")[0] in opened)
        upsetting |= {*listed, *filter(is_compiled_input, changes.added_or_removed)}
        for name in changes.edited:
            is_script = is_compiled_input(name) and not name.endswith(_NATIVE)
            searches = self.words.get(name, {}).items()
            if is_script or any(_find_words(source / name, pattern) != words for pattern, words in searches):
                upsetting.add(name)
        return sorted(upsetting)


def _configure_watched(space: Workspace, tree: Tree) -> tuple[Plan, Reading]:
    with space.explaining(), watching(space.source, tree.fingerprints) as opened:
        plan = configure(space)
    if not opened.is_complete or "CMakeLists.txt" not in opened.names:
        return plan, Reading(opened=None)
    # What setup.py reads before that counts by the command that it gives CMake.
    counts = Counter(opened.names[opened.names.index("CMakeLists.txt") :])
    words: dict[str, dict[str, tuple[str, ...]]] = {}
    for line in os.fsdecode(log.read_bytes()).splitlines() if (log := space.build / _SEARCHES).exists() else ():
        pattern, _, name = line.partition(" ")
        counts[name] -= 1
        if name in tree.fingerprints:
            words.setdefault(name, {})[pattern] = _find_words(space.source / name, pattern)
    return plan, Reading(opened=frozenset(+counts), words=words)


class Configuration(Frozen):
    plan: Plan
    reading: Reading
    # The plan with no source merged, and a hash of each source's flags. The groups are chosen from these.
    apart: Plan
    flags: dict[str, str]
    # Those that the source gives, if they have been worked out, and those that CMake has.
    chosen: tuple[Group, ...] | None = None
    groups: tuple[Group, ...] = ()
    # Groups that did not compile, for as long as nothing that they might read has changed.
    failed: tuple[Group, ...] = ()


def configure_apart(space: Workspace, tree: Tree) -> Configuration:
    """Run CMake in a new work folder, until it has the profile's archs."""
    get_reporter().step(f"Configuring; the log is {space.log}")
    plan, reading = _configure_watched(space, tree)
    if write_arch_sets(space.source, plan, space.target):
        plan, later = _configure_watched(space, tree)
        reading = reading.join(later)
    flags = {name: hash_text(repr(words))[:16] for name, words in read_flag_sets(space).items()}
    return Configuration(plan=plan, reading=reading, apart=plan, flags=flags)


def _may_read(source: Path, group: Group, names: Iterable[str]) -> bool:
    """Any header counts, since other include folders may lead to it. A source counts if the group includes it."""
    tree = IncludeTree(source / "csrc")
    included = {file for member in group for file in tree.find_closure(source / member)}
    return any(not name.endswith(".cu") or (source / name).resolve() in included for name in names)


def regroup(
    space: Workspace, tree: Tree, earlier: Configuration, edited: Collection[str], pinned: tuple[Group, ...] | None
) -> Configuration:
    """Choose the groups, unless a lock has `pinned` them, and run CMake again if they are not those that it has."""
    if not is_grouping_ours(tree.fingerprints):
        return earlier
    # A build removes the file of a group that fails.
    removed = [group for group in earlier.groups if not locate_group(space.source, group).exists()]
    failed = tuple(
        group for group in (*earlier.failed, *removed) if not (edited and _may_read(space.source, group, edited))
    )
    chosen = None if edited else earlier.chosen
    if chosen is None and pinned is None:
        alone = costs.estimate_by_reference(earlier.apart.units, space.target.profile, space.target.vllm)
        chosen = tuple(choose_groups(space.source, earlier.apart, earlier.flags, alone))
    groups = tuple(group for group in chosen or () if group not in failed) if pinned is None else pinned
    configuration = earlier.model_copy(update={"chosen": chosen, "groups": groups, "failed": failed})
    if groups == earlier.groups and not removed:
        return configuration
    write_groups(space.source, groups)
    plan, later = _configure_watched(space, tree)
    return configuration.model_copy(update={"plan": plan, "reading": earlier.reading.join(later)})
