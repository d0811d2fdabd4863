"""The user's cache: every entry is made under a lock, and counts only once it is whole."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.files import expand_user, hash_text
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.cache.checksums import fingerprint_tree
from vllm_kiln.cache.kinds import COMPLETE, NOTES, SIGNATURE, locate_lock, may_write
from vllm_kiln.cache.ownership import claim, find_default_root, find_root


def _make_checksum(folder: Path, read: bool) -> bytes:
    files = fingerprint_tree(folder, lambda name: name not in (COMPLETE, NOTES), read)
    return SIGNATURE + f" {hash_text(ascii(files))}\n".encode()


def _fill_anew(folder: Path, fill: Callable[[Path], None]) -> None:
    if folder.is_file():
        folder.unlink()
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    fill(folder)


@dataclass(frozen=True)
class Cache:
    root: Path

    @classmethod
    def at(cls, root: str | Path | None) -> Self:
        """Open the cache in this folder, or in a subfolder of it if it holds the user's own things."""
        return cls(find_root(expand_user(root or os.environ.get("VLLM_KILN_CACHE") or find_default_root()).resolve()))

    def place(self, name: str) -> Path:
        """Give the path of `name` to whoever is about to write there."""
        claim(self.root)
        return self.root / name

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Give the path for a folder that goes with the block. /tmp is often in memory, and libraries are large."""
        folder = self.place(f"scratch/kiln-{uuid.uuid4().hex}")
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    @property
    def compiled(self) -> Path:
        return self.root

    @property
    def is_cold(self) -> bool:
        return self.compiled != self.root

    @contextmanager
    def locked(self, name: str) -> Iterator[Path]:
        """Hold the entry `name` against other processes, and give its path."""
        path = self.place(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        # A folder of the cache may be a link to a shared one, and environments remember the path that made them.
        path = path.parent.resolve() / path.name
        if not may_write(path):
            raise InputError(
                f"The cache needs {path}, and vllm-kiln did not make what is there.",
                "Move it away, or choose another --cache-dir.",
            )
        lock = FileLock(locate_lock(path))
        try:
            held = lock.acquire(timeout=1)
        except Timeout:
            get_reporter().step(f"Waiting for another vllm-kiln that is using {path}")
            held = lock.acquire()
        with held:
            yield path

    def has(self, name: str) -> bool:
        return (self.root / name / COMPLETE).exists()

    def folder(self, name: str, fill: Callable[[Path], None]) -> Path:
        """Give the folder `name`, filled on first use. It is filled in place, since environments cannot be moved."""
        with self.locked(name) as path:
            if not self.has(name):
                _fill_anew(path, fill)
                (path / COMPLETE).write_bytes(SIGNATURE)
            return path

    def ensure_checked(self, name: str, fill: Callable[[Path], None], read: bool = True) -> Path:
        """Do as `folder`, for files that never change: each use checks them, and fills it again if they have.

        Files that are too many to `read` are checked by their sizes and times.
        """
        with self.locked(name) as path:
            if self.has(name):
                if (path / COMPLETE).read_bytes() == _make_checksum(path, read):
                    return path
                get_reporter().warn(f"{path} is damaged, so it is made again.")
            _fill_anew(path, fill)
            (path / COMPLETE).write_bytes(_make_checksum(path, read))
            return path


@dataclass(frozen=True)
class ColdCache(Cache):
    """This serves a build that must reuse nothing: what is compiled goes into an empty folder."""

    empty: Path

    @property
    def compiled(self) -> Path:
        return self.empty
