"""The files of a source folder: listing, copying and hashing them."""

import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from vllm_kiln.base.errors import InputError
from vllm_kiln.host.git import run_git

_NOT_SOURCE = {".git", ".venv", ".deps", "build", "dist", "__pycache__"}


def copy_tree(tree: Path, destination: Path, only: Iterable[str | Path] | None = None) -> None:
    for relative in list_tree_files(tree) if only is None else only:
        (destination / relative).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(tree / relative, destination / relative)


def _walk(tree: Path, prefix: str, above: frozenset[str]) -> Iterator[str]:
    """List the files. A link to a folder counts as that folder, unless it leads back to one that it lies in."""
    real = os.path.realpath(f"{tree}/{prefix}").rstrip("/") + "/"
    if any(outer.startswith(real) for outer in above):
        return
    skipped = {"__pycache__"} if prefix else _NOT_SOURCE
    for entry in sorted(os.scandir(f"{tree}/{prefix}"), key=lambda entry: entry.name):
        if os.path.isfile(entry):  # noqa: PTH113
            yield prefix + entry.name
        elif os.path.isdir(entry) and entry.name not in skipped:  # noqa: PTH112
            yield from _walk(tree, f"{prefix}{entry.name}/", above | {real})


def _split(name: str) -> list[str]:
    return name.split("/")


def list_tree_files(tree: Path) -> Iterator[str]:
    """List what git would commit in a checkout, and elsewhere all but the usual build products.

    The names are text, since making a Path of each takes longer than hashing the file.
    """
    if not (tree / ".git").exists():
        yield from _walk(tree, "", frozenset())
        return
    listed = run_git("ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=tree)
    for name in sorted({name.rstrip("/") for name in listed.split("\0") if name}, key=_split):
        if os.path.isfile(f"{tree}/{name}"):  # noqa: PTH113
            yield name
        elif (tree / name / ".git").exists():
            yield from (f"{name}/{inner}" for inner in list_tree_files(tree / name))  # A submodule.
        elif (tree / name).is_symlink() and (tree / name).is_dir():
            yield from _walk(tree, f"{name}/", frozenset([f"{(tree / name).parent.resolve()}/"]))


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


def hash_member(tree: Path, name: str) -> str:
    with open(f"{tree}/{name}", "rb", buffering=0) as stream:  # noqa: PTH123
        return hashlib.sha256(stream.read()).hexdigest()


def hash_tree(tree: Path) -> str:
    listing = "".join(f"{hash_member(tree, name)} {name}\n" for name in sorted(list_tree_files(tree), key=_split))
    return hashlib.sha256(os.fsencode(listing)).hexdigest()


def require_digest(tree: Path, digest: str) -> None:
    """Check a folder that was hashed for the lock, and copied only after the toolchain was installed."""
    if hash_tree(tree) != digest:
        raise InputError(f"{tree} changed as the build started.", "Run the same command again.")
