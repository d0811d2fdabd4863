"""The patched source, file by file, and bringing a copy of it up to date."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vllm_kiln.base.progress import get_reporter
from vllm_kiln.host.trees import copy_tree, list_tree_files, require_digest
from vllm_kiln.sources.patches import Patch, list_touched_paths
from vllm_kiln.sources.patching import apply_patch
from vllm_kiln.sources.shipped import ShippedPatch
from vllm_kiln.sources.vllm import Source

_EXECUTABLE = " x"


@dataclass(frozen=True)
class Changes:
    edited: frozenset[str]
    added_or_removed: frozenset[str]

    @property
    def names(self) -> frozenset[str]:
        return self.edited | self.added_or_removed


def _fingerprint(file: str) -> str:
    with open(file, "rb", buffering=0) as stream:  # noqa: PTH123
        is_executable = os.fstat(stream.fileno()).st_mode & 0o100
        return hashlib.sha256(stream.read()).hexdigest() + (_EXECUTABLE if is_executable else "")


def _remove(folder: Path, name: str) -> None:
    (folder / name).unlink(missing_ok=True)
    with suppress(OSError):  # An empty folder would still count as a package.
        os.removedirs((folder / name).parent)


@dataclass(frozen=True)
class Tree:
    source: Source
    # Each file's hash, and whether it is executable.
    fingerprints: dict[str, str]
    # The files that a patch has touched. The others lie in the source.
    patched: Mapping[str, bytes]

    def find_changes(self, earlier: Mapping[str, str]) -> Changes:
        differing = {name for name, _ in self.fingerprints.items() ^ earlier.items()}
        listed_once = frozenset(self.fingerprints.keys() ^ earlier.keys())
        return Changes(frozenset(differing - listed_once), listed_once)

    def write(self, folder: Path, names: Iterable[str]) -> None:
        """Make these files in `folder` what they are here, which may be gone."""
        # Removals come first, since a folder may take the place of a file.
        for name in sorted(names, key=self.fingerprints.__contains__):
            if name not in self.fingerprints:
                _remove(folder, name)
                continue
            (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
            if file.is_dir():
                shutil.rmtree(file)
            if name in self.patched:
                file.write_bytes(self.patched[name])
            else:
                shutil.copyfile(self.source.tree / name, file)
            file.chmod(0o755 if self.fingerprints[name].endswith(_EXECUTABLE) else 0o644)
        if self.source.is_folder:
            require_digest(self.source.tree, self.source.sha256)


def _list_touched(patch: Patch | ShippedPatch) -> Iterable[str]:
    if isinstance(patch, Patch):
        return list_touched_paths(patch)
    return (*patch.files, *(list_touched_paths(patch.diff) if patch.diff else ()))


def read_tree(source: Source, patches: Sequence[Patch | ShippedPatch]) -> Tree:
    """Apply the patches to a copy of only the files that they touch."""
    names = set(list_tree_files(source.tree))
    touched = {name for patch in patches for name in _list_touched(patch)}
    fingerprints = {name: _fingerprint(f"{source.tree}/{name}") for name in names - touched}
    with tempfile.TemporaryDirectory() as scratch:
        (copy := Path(scratch, "tree")).mkdir()
        copy_tree(source.tree, copy, touched & names)
        for patch in patches:
            if isinstance(patch, Patch):
                outcome: str = apply_patch(patch, copy, source.version)
            else:
                outcome = patch.apply(copy, source.version)
            get_reporter().step(f"Patch {patch.name}: {outcome}")
        files = {name: copy / name for name in touched if (copy / name).is_file() and not (copy / name).is_symlink()}
        fingerprints |= {name: _fingerprint(str(file)) for name, file in files.items()}
        patched = {name: file.read_bytes() for name, file in files.items()}
    return Tree(source, dict(sorted(fingerprints.items())), patched)
