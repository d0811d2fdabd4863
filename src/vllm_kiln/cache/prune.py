"""What the cache holds, which of it is in use, and removing the rest."""

import fcntl
import os
import shutil
import stat
import time
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vllm_kiln.cache.checksums import is_checksum_file, locate_checksum
from vllm_kiln.cache.kinds import BORROWED, COMPLETE, KINDS, TRASH, TRASHED, is_lock, is_ours, locate_lock
from vllm_kiln.cache.ownership import TAG, is_all_ours

# An entry of these serves one run. Any run may be reading those of the other kinds, with no lock.
_PRIVATE = ("work", "reproduce", "bench")
# `verify` and `smoke` take no lock on what they unpack.
_SCRATCH_SECONDS = 3600


@dataclass(frozen=True)
class Entry:
    kind: str
    path: Path
    used: float
    # A device and inode, the bytes on disk, and how many names the file has anywhere: once for each name here.
    files: tuple[tuple[tuple[int, int], int, int], ...]


def count_disk_bytes(entries: Iterable[Entry]) -> int:
    return sum({inode: size for entry in entries for inode, size, _ in entry.files}.values())


def count_freed_bytes(entries: Iterable[Entry]) -> int:
    """Count the bytes that removing these would free. A file is freed only with the last of its hard links."""
    names = Counter(file for entry in entries for file in entry.files)
    return sum(size for (_, size, links), count in names.items() if count >= links)


def _walk_statuses(path: str) -> Iterator[tuple[str, os.stat_result]]:
    with suppress(FileNotFoundError, PermissionError):  # A build may be writing here.
        yield path, (status := os.lstat(path))
        if stat.S_ISDIR(status.st_mode):
            for child in list(os.scandir(path)):
                yield from _walk_statuses(child.path)


def _measure(kind: str, path: Path) -> Entry:
    used = 0.0
    files = []
    for name, status in _walk_statuses(str(path)):
        # Listing a folder, or reading a link or the entry's mark, as we do here, is not using it.
        content = stat.S_ISREG(status.st_mode) and not name.endswith(COMPLETE)
        used = max(used, status.st_mtime, status.st_atime if content else 0)
        links = 1 if stat.S_ISDIR(status.st_mode) else status.st_nlink
        files.append(((status.st_dev, status.st_ino), status.st_blocks * 512, links))
    return Entry(kind, path, used, tuple(files))


def measure_disk_bytes(folders: Iterable[Path]) -> int:
    return count_disk_bytes(_measure("", folder) for folder in folders)


def _is_held(lock: Path, probe: int = fcntl.LOCK_SH) -> bool:
    try:
        with suppress(FileNotFoundError, NotADirectoryError), lock.open("rb") as stream:
            fcntl.flock(stream, probe | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def survey(root: Path) -> tuple[list[Entry], list[Path]]:
    """Find our entries, and apart from them the links and strangers, which are neither measured nor removed."""
    entries = []
    others = []
    for top in sorted(root.iterdir()) if root.exists() else ():
        kind = trashed[1] if (trashed := TRASHED.fullmatch(top.name)) else top.name
        if kind not in KINDS or top.is_symlink() or not top.is_dir():
            others += [] if top.name == TAG else [top]
            continue
        for path in [top] if kind in BORROWED else sorted(top.iterdir()):
            borrowed = path.relative_to(root).as_posix() in BORROWED and is_all_ours(root)
            if not path.is_symlink() and (borrowed or is_ours(kind, path)):
                entries.append(_measure(kind, path))
            # Locks stay, since a build may be waiting on that very file. A checksum goes with its file.
            elif not is_lock(path) and not is_checksum_file(path):
                others.append(path)
    return entries, others


def find_in_use(root: Path, entries: Sequence[Entry]) -> dict[Path, str]:
    """Find the entries that must stay, each with the reason."""
    locks = (path for kind in KINDS if kind not in BORROWED for path in root.glob(f"{kind}/*.lock"))
    held = [lock for lock in locks if is_lock(lock) and _is_held(lock)]
    # uv shares this lock among its runs, such as those of `install`.
    installing = _is_held(root / "uv/.lock", fcntl.LOCK_EX)
    reasons = {}
    for entry in entries:
        if entry.path.name.startswith(TRASH):
            continue
        if locate_lock(entry.path) in held:
            reasons[entry.path] = "a running command holds it"
        elif held and (entry.kind not in _PRIVATE or not locate_lock(entry.path).exists()):
            reasons[entry.path] = f"the command that holds {held[0].relative_to(root).with_suffix('')} may use it"
        elif installing and entry.kind == "uv":
            reasons[entry.path] = "uv is running"
        elif entry.kind == "scratch" and time.time() - entry.used < _SCRATCH_SECONDS:
            reasons[entry.path] = "it was used in the last hour"
    return reasons


def _make_writable(path: Path) -> None:
    """Make the folders writable, since some packages unpack read-only ones."""
    if not path.is_symlink() and path.is_dir():
        path.chmod(0o700)
        for child in path.iterdir():
            _make_writable(child)


def remove(entries: Sequence[Entry]) -> None:
    """Rename them all and then delete them, so that neither a build that starts now nor a kill meets half an entry."""
    trash = []
    for entry in entries:
        with suppress(FileNotFoundError):
            trash.append(entry.path.rename(entry.path.with_name(f"{TRASH}{entry.kind}-{uuid.uuid4().hex}")))
            locate_checksum(entry.path).unlink()
    for path in trash:
        shutil.rmtree(path, ignore_errors=True)
        if path.is_dir():
            _make_writable(path)
            shutil.rmtree(path)
        path.unlink(missing_ok=True)  # It may be a file.
