"""The files of a source folder: listing, copying and hashing them."""

import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.files import hash_file
from vllm_kiln.host.git import run_git

_NOT_SOURCE = {".git", ".venv", ".deps", "build", "dist", "__pycache__"}


def copy_tree(tree: Path, destination: Path, only: Iterable[str | Path] | None = None) -> None:
    for relative in list_tree_files(tree) if only is None else only:
        (destination / relative).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(tree / relative, destination / relative)


def _walk(tree: Path, folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """List the files. A link to a folder counts as that folder, unless it leads back to one that it lies in."""
    real = (tree / folder).resolve()
    if any(outer.is_relative_to(real) for outer in above):
        return
    skipped = {"__pycache__"} if folder.parts else _NOT_SOURCE
    for entry in sorted(os.scandir(tree / folder), key=lambda entry: entry.name):
        if os.path.isfile(entry):  # noqa: PTH113
            yield folder / entry.name
        elif os.path.isdir(entry) and entry.name not in skipped:  # noqa: PTH112
            yield from _walk(tree, folder / entry.name, above | {real})


def list_tree_files(tree: Path) -> Iterator[Path]:
    """List what git would commit in a checkout, and elsewhere all but the usual build products."""
    if not (tree / ".git").exists():
        yield from _walk(tree, Path(), frozenset())
        return
    listed = run_git("ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=tree)
    for path in sorted({Path(name) for name in listed.split("\0") if name}):
        if (tree / path).is_file():
            yield path
        elif (tree / path / ".git").exists():
            yield from (path / inner for inner in list_tree_files(tree / path))  # A submodule.
        elif (tree / path).is_symlink() and (tree / path).is_dir():
            yield from _walk(tree, path, frozenset([(tree / path).parent.resolve()]))


def require_inner_links(tree: Path, name: str) -> None:
    """Check a source from elsewhere, whose links must not bring this machine's files into a wheel."""
    top = tree.resolve()
    for folder, subfolders, files in os.walk(top):
        for link in (path for entry in (*subfolders, *files) if os.path.islink(path := f"{folder}/{entry}")):  # noqa: PTH114
            if os.path.exists(link) and not Path(link).resolve().is_relative_to(top):  # noqa: PTH110
                raise InputError(
                    f"{name} has the link {Path(link).relative_to(top)}, which leads out of it.",
                    "Put the files themselves in its place.",
                )


def hash_tree(tree: Path) -> str:
    listing = "".join(f"{hash_file(tree / path)} {path}\n" for path in sorted(list_tree_files(tree)))
    return hashlib.sha256(os.fsencode(listing)).hexdigest()


def require_digest(tree: Path, digest: str) -> None:
    """Check a folder that was hashed for the lock, and copied only after the toolchain was installed."""
    if hash_tree(tree) != digest:
        raise InputError(f"{tree} changed as the build started.", "Run the same command again.")
