"""From a matrix file to its cells. Nothing is fetched."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from vllm_kiln.base.errors import InputError, suggest_closest
from vllm_kiln.base.files import hash_text
from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.gpus.target import require_python, resolve
from vllm_kiln.pipeline.request import Request
from vllm_kiln.sources.shipped import require_patch_names
from vllm_kiln.toolchain.conda import SUBDIRS
from vllm_kiln.toolchain.pins import require_buildable
from vllm_kiln.workflows.matrix.file import REMEDY, MatrixFile, Selection, read_matrix_file
from vllm_kiln.workflows.matrix.versions import VllmEntry, parse_entry

MAX_CELLS = 1000
# A retarget cannot honour these, and would give another wheel than they ask for. It has no use for the other keys.
_NOT_FOR_RETARGET = (
    "patches",
    "pr",
    "with_patches",
    "external",
    "families",
    "torch",
    "vllm_version",
    "release_wheel",
    "compare",
)


@dataclass(frozen=True)
class Cell:
    name: str
    wanted: VllmEntry
    # Whole but for `vllm`, which a run resolves.
    request: Request = field(repr=False)
    # The entry's official wheel is made native, and nothing is compiled.
    retarget: bool = False

    def find_obstacle(self, version: str, requires_python: str = "") -> str | None:
        """Say why this profile and version cannot go together, if so.

        Where only the file's `cuda` or `python` is in the way, that may be a typo, and the build is left to refuse it.
        """
        if get_host_cpu() not in SUBDIRS:
            return None  # No fault of the pair.
        for cuda, python in ((self.request.cuda, self.request.python_version), (None, None)):
            try:
                target = resolve(self.request.profile, version, cuda, python)
                require_python(target.vllm, requires_python, target.python)
                if not self.retarget:
                    require_buildable(target)
            except InputError as error:
                reason = error.message
            else:
                return None
        return reason


def _make_labels(entries: Sequence[VllmEntry]) -> dict[VllmEntry, str]:
    """Give namesakes a hash of what the file says, which is the same on every machine."""
    counts = Counter(entry.label for entry in entries)
    labels = {entry: entry.label for entry in entries}
    labels |= {entry: f"{entry.label}-{hash_text(entry.shown)[:8]}" for entry in entries if counts[entry.label] > 1}
    if len(set(labels.values())) < len(labels):
        raise InputError("Two entries of vllm differ only in their login.", "Keep one of them.")
    return labels


def _make_cell(name: str, entry: VllmEntry, profile: Profile, given: dict[str, Any]) -> Cell:
    retarget = given.pop("retarget", False) or entry.kind == "wheel"
    if retarget and entry.kind == "path":
        raise InputError(f"{name} is retargeted, and a folder or an archive has no official wheel.", REMEDY)
    if retarget and (key := next(filter(given.get, _NOT_FOR_RETARGET), None)):
        remedy = f"Move {key} into an [[override]] for the cells that are built."
        raise InputError(f"{name} is retargeted, so it cannot take {key}.", remedy)
    return Cell(name, entry, Request(profile, **given), retarget)


def _expand(matrix: MatrixFile, folder: Path) -> list[Cell]:
    find_listed_profile = cache(partial(find_profile, folder=folder))
    if len(matrix.profiles) * len(matrix.vllm) > MAX_CELLS:
        raise InputError(f"It has more than the limit of {MAX_CELLS} cells.", "Split it into several files.")
    profiles: dict[str, Profile] = {}
    for profile in map(find_listed_profile, matrix.profiles):
        if profiles.setdefault(profile.name, profile) != profile:
            raise InputError(f"Two different profiles are named {profile.name}.", "Change the `name` of one.")
    labels = _make_labels(list(dict.fromkeys(parse_entry(text, folder) for text in matrix.vllm)))

    def select(selection: Selection, table: str) -> list[tuple[str, VllmEntry]]:
        names = [find_listed_profile(text).name for text in selection.profiles]
        entries = [parse_entry(text, folder) for text in selection.vllm]
        strangers = [name for name in names if name not in profiles]
        strangers += [entry.shown for entry in entries if entry not in labels]
        if strangers:
            hint = suggest_closest(strangers[0], [*profiles, *(entry.shown for entry in labels)])
            raise InputError(f"[[{table}]] names '{strangers[0]}', which the matrix does not list.", hint + REMEDY)
        return [(name, entry) for name in set(names or profiles) for entry in set(entries or labels)]

    # Version by version, so that the cells of one source and toolchain follow each other.
    options = {(name, entry): matrix.get_given(folder) for entry in labels for name in profiles}
    for override in matrix.override:
        for pair in select(override, "override"):
            options[pair] |= override.get_given(folder)
    for selection in matrix.exclude:
        for pair in select(selection, "exclude"):
            options.pop(pair, None)
    if not options:
        raise InputError("Every cell is excluded.", REMEDY)
    cells = [
        _make_cell(f"{name}@{labels[entry]}", entry, profiles[name], given) for (name, entry), given in options.items()
    ]
    # For its refusal of an unknown name, before hours go into other cells.
    require_patch_names({name for cell in cells for name in (*cell.request.skip_patches, *cell.request.with_patches)})
    return cells


def read_cells(path: Path, jobs: int | None = None, memory_gib: float | None = None) -> list[Cell]:
    matrix = read_matrix_file(path)
    try:
        cells = _expand(matrix, path.absolute().parent)
    except InputError as error:
        raise InputError(f"{path}: {error.message}", error.remedy) from None
    return [replace(cell, request=replace(cell.request, jobs=jobs, memory=memory_gib)) for cell in cells]


def choose_cells(cells: Sequence[Cell], only: Sequence[str]) -> list[Cell]:
    names = [cell.name for cell in cells]
    chosen = [name.strip().lower() for name in only]
    for name in chosen:
        if name not in names:
            remedy = f"{suggest_closest(name, names)}--list shows their names."
            raise InputError(f"The matrix has no cell '{name}'.", remedy)
    return [cell for cell in cells if not chosen or cell.name in chosen]
