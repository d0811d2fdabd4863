"""The folder of an index: whose it is, who may write it now, and the files in it."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from filelock import FileLock

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.files import PARTIAL, has_pattern, hash_file, replacing, write_atomically
from vllm_kiln.records.lock import LOCK
from vllm_kiln.records.manifest import MANIFEST
from vllm_kiln.workflows.index.catalogue import CATALOGUE, FILES, Build, IndexCatalogue, WheelFacts, read_catalogue
from vllm_kiln.workflows.index.pages import render_pages
from vllm_kiln.workflows.index.results import Result

_LOCK = ".kiln-index.lock"
_PAGE_MARKS = r'Made by vllm-kiln|"pypi:repository-version"|"api-version"'
# What a new branch for GitHub Pages holds.
_HARMLESS = (_LOCK, ".git", ".nojekyll", "CNAME")


def _require_ours(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is not a folder.", "Choose another --out.")
    names = sorted(path.name for path in out.iterdir()) if out.exists() else []
    others = [name for name in names if name not in _HARMLESS and not PARTIAL.fullmatch(name)]
    if others and CATALOGUE not in names:
        message = f"{out} holds {others[0]}, and is not an index that vllm-kiln made."
        raise InputError(message, "Give --out a new or empty folder.")


def write_page(path: Path, text: str) -> None:
    """Leave an unchanged page alone, so that it keeps its date and its place in every cache."""
    if not path.is_file() or path.read_bytes() != text.encode():
        write_atomically(path, text)


def write_catalogue(out: Path, catalogue: IndexCatalogue) -> None:
    write_page(out / CATALOGUE, catalogue.model_dump_json(indent=1) + "\n")


@contextmanager
def holding(out: Path) -> Iterator[IndexCatalogue]:
    """Hold the index in `out` against other writers, and make it if there is none."""
    _require_ours(out)
    out.mkdir(parents=True, exist_ok=True)
    with FileLock(out / _LOCK):
        if not (out / CATALOGUE).exists():
            write_catalogue(out, IndexCatalogue())  # First, so that whatever a kill leaves is known to be ours.
        if not (out / ".nojekyll").exists():
            (out / ".nojekyll").touch()
        yield read_catalogue(out)


def require_index_folder(out: Path) -> None:
    """Refuse a folder that cannot be written as an index."""
    with holding(out) as catalogue:
        require_our_pages(out, dict(render_pages(catalogue)))


def examine(out: Path, build: Build, facts: WheelFacts) -> Literal["sound", "absent", "damaged"]:
    """Hold the two files that an installer fetches against the hashes on the pages."""
    wheel = out / build.folder / build.name
    if not wheel.is_file():
        return "absent"
    stated = {wheel.with_name(f"{wheel.name}.metadata"): facts.metadata_sha256, wheel: build.sha256}
    return "sound" if all(path.is_file() and hash_file(path) == stated[path] for path in stated) else "damaged"


def has_records(out: Path, build: Build) -> bool:
    with suppress(OSError, ValueError):
        return all(json.loads((out / build.folder / name).read_bytes()) for name in (MANIFEST, LOCK))
    return False


def store(out: Path, build: Build, result: Result) -> None:
    for name, data in {f"{build.name}.metadata": result.metadata, **result.records}.items():
        with replacing(out / build.folder / name) as partial:
            partial.write_bytes(data)
    with replacing(out / build.folder / build.name) as partial:
        shutil.copyfile(result.wheel, partial)
        if hash_file(partial) != build.sha256:
            raise InputError(f"{result.wheel} changed while it was copied.", "Run this again when its build has ended.")


def require_our_pages(out: Path, paths: Iterable[str]) -> None:
    for page in (out / path for path in paths):
        if os.path.lexists(page) and not has_pattern(page, _PAGE_MARKS):
            raise InputError(f"{page} is not vllm-kiln's, and would be replaced.", "Move it away.")


def sweep(out: Path, catalogue: IndexCatalogue) -> list[Path]:
    """Delete the wheels that the catalogue has let go, and what a killed run left, and list them. Other files stay."""
    gone = [build for build in catalogue.history if build.sha256 not in catalogue.listed | catalogue.leaving]
    folders = [(out / build.folder, build.name) for build in gone if not (out / build.folder).is_symlink()]
    stored = (folder / file for folder, name in folders for file in (name, f"{name}.metadata", MANIFEST, LOCK))
    places = ("", f"{FILES}/*/", "simple/**/")
    partial = (path for place in places for path in out.glob(f"{place}.*.partial") if PARTIAL.fullmatch(path.name))
    removed = [path for path in (*stored, *partial) if path.is_file()]
    for path in removed:
        path.unlink()
    for folder, _ in folders:
        with suppress(OSError):  # It is gone already, or holds a file of the user's.
            folder.rmdir()
    return removed
