"""From a matrix file to its cells. Nothing is fetched."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from vllm_kiln.base.errors import InputError, did_you_mean
from vllm_kiln.base.files import text_sha256
from vllm_kiln.base.process import host_cpu
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.gpus.target import require_python, resolve
from vllm_kiln.pipeline.request import Request
from vllm_kiln.sources.shipped import require_patch_names
from vllm_kiln.toolchain.conda import SUBDIRS
from vllm_kiln.toolchain.pins import require_buildable
from vllm_kiln.workflows.matrix.file import REMEDY, MatrixFile, Selection, read_matrix_file
from vllm_kiln.workflows.matrix.versions import Wanted, parse_wanted

MAX_CELLS = 1000
Pair = tuple[str, Wanted]


@dataclass(frozen=True)
class Cell:
    name: str
    wanted: Wanted
    # Whole but for `vllm`, which a run resolves.
    request: Request = field(repr=False)

    def impossible(self, version: str, requires_python: str = "") -> str | None:
        """Why this profile and version cannot go together, if so.

        Where only the file's `cuda` or `python` is in the way, that may be a typo, and the build is left to refuse it.
        """
        if host_cpu() not in SUBDIRS:
            return None  # No fault of the pair.
        for cuda, python in ((self.request.cuda, self.request.python_version), (None, None)):
            try:
                target = resolve(self.request.profile, version, cuda, python)
                require_python(target.vllm, requires_python, target.python)
                require_buildable(target)
            except InputError as error:
                reason = error.message
            else:
                return None
        return reason


def _labels(entries: Sequence[Wanted]) -> dict[Wanted, str]:
    """Namesakes get a hash of what the file says, which is the same on every machine."""
    counts = Counter(entry.label for entry in entries)
    labels = {it: it.label if counts[it.label] == 1 else f"{it.label}-{text_sha256(it.shown)[:8]}" for it in entries}
    if len(set(labels.values())) < len(labels):
        raise InputError("Two entries of vllm differ only in their login.", "Keep one of them.")
    return labels


def _expand(matrix: MatrixFile, folder: Path) -> list[Cell]:
    @cache
    def profile_of(text: str) -> Profile:
        return find_profile(text, folder)

    if len(matrix.profiles) * len(matrix.vllm) > MAX_CELLS:
        raise InputError(f"It has more than the limit of {MAX_CELLS} cells.", "Split it into several files.")
    profiles: dict[str, Profile] = {}
    for profile in map(profile_of, matrix.profiles):
        if profiles.setdefault(profile.name, profile) != profile:
            raise InputError(f"Two different profiles are named {profile.name}.", "Change the `name` of one.")
    labels = _labels(list(dict.fromkeys(parse_wanted(text, folder) for text in matrix.vllm)))

    def selected(selection: Selection, table: str) -> list[Pair]:
        names = [profile_of(text).name for text in selection.profiles]
        entries = [parse_wanted(text, folder) for text in selection.vllm]
        strangers = [name for name in names if name not in profiles] + [it.shown for it in entries if it not in labels]
        if strangers:
            hint = did_you_mean(strangers[0], [*profiles, *(entry.shown for entry in labels)])
            raise InputError(f"[[{table}]] names '{strangers[0]}', which the matrix does not list.", hint + REMEDY)
        return [(name, entry) for name in set(names or profiles) for entry in set(entries or labels)]

    # Version by version, so that the cells of one source and toolchain follow each other.
    options: dict[Pair, dict[str, Any]] = {(name, it): matrix.get_given(folder) for it in labels for name in profiles}
    for override in matrix.override:
        for pair in selected(override, "override"):
            options[pair] |= override.get_given(folder)
    for selection in matrix.exclude:
        for pair in selected(selection, "exclude"):
            options.pop(pair, None)
    if not options:
        raise InputError("Every cell is excluded.", REMEDY)
    cells = [
        Cell(f"{name}@{labels[it]}", it, Request(profiles[name], **given)) for (name, it), given in options.items()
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


def choose(cells: Sequence[Cell], only: Sequence[str]) -> list[Cell]:
    names, chosen = [cell.name for cell in cells], [name.strip().lower() for name in only]
    for name in chosen:
        if name not in names:
            raise InputError(
                f"The matrix has no cell '{name}'.", f"{did_you_mean(name, names)}--list shows their names."
            )
    return [cell for cell in cells if not chosen or cell.name in chosen]
