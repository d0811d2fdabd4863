"""Hashes, atomic writes, and the data folders that ship with the package."""

import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from typing import cast

from vllm_kiln.base.errors import BuildError

MIB = 1 << 20
GIB = 1 << 30
PACKAGE = Path(__file__).parents[1]
PARTIAL = re.compile(r"\.[0-9a-f]{32}\.partial")


class Subpath:
    """This property gives a fixed place below another path of its object: `log = Subpath("root", "build.log")`."""

    def __init__(self, parent: str, relative: str) -> None:
        self._parent = attrgetter(parent)
        self._relative = relative

    def __get__(self, owner: object, _kind: type | None = None) -> Path:
        # Asked of the class, it gives itself, as a property does.
        return cast(Path, self if owner is None else self._parent(owner) / self._relative)


def find_shipped(folder: str) -> Path:
    """Find `profiles` or `patches`, which lie in the package once it is installed, and at the top of a checkout."""
    installed = PACKAGE / folder
    return installed if installed.is_dir() else PACKAGE.parents[1] / folder


def expand_user(text: str | Path) -> Path:
    """Expand `~`, without raising as Path.expanduser does for a user who does not exist."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def hash_file(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def has_pattern(path: Path, pattern: str) -> bool:
    """Say whether this is a file with the pattern in its first MiB, which is how we know a file of ours again."""
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return re.search(pattern.encode(), stream.read(MIB)) is not None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a scratch path that becomes `path` only if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def find_existing(folder: Path) -> Path:
    """Find the folder itself, or else the one in which it would be made."""
    return next(parent for parent in (folder, *folder.parents) if parent.exists())


def require_disk(folder: Path, needed_gib: float) -> None:
    free_gib = shutil.disk_usage(find_existing(folder)).free / GIB
    if free_gib < needed_gib:
        raise BuildError(
            f"Too little disk: {folder} needs {needed_gib:.1f} GiB and has {free_gib:.1f} GiB free.",
            "Free some space, or choose a larger disk with --cache-dir (or --out, for the results).",
        )
