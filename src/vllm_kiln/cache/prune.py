"""What the cache holds, which of it is in use, and removing the rest."""

import fcntl
import os
import re
import shutil
import stat
import time
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

KINDS = {
    "work": "build folders and their logs",
    "reproduce": "rebuilds",
    "bench": "benchmark builds",
    "ccache": "compiled units",
    "libraries": "libraries of the last builds",
    "cubins": "assembled PTX",
    "toolchains": "compilers, Python and torch",
    "assemblers": "ptxas and fatbinary",
    "tools": "other programs",
    "uv": "Python packages",
    "conda": "conda-forge's packages",
    "downloads": "release files",
    "sources": "unpacked sources",
    "git": "clones",
    "cutlass": "CUTLASS headers",
    "externals": "flash-attention and the like",
    "pins": "chosen tool versions",
    "costs": "measured times and memory",
    "scratch": "unpacked wheels",
}
# An entry of these serves one run. Any run may be reading those of the other kinds, with no lock.
_PRIVATE = ("work", "reproduce", "bench")
# Each is another tool's cache, and is removed as one.
_WHOLE = ("ccache", "uv")
_TEMPORARY = r"tmp[a-z0-9_]{8}|\.[0-9a-f]{32}\.partial"
_UNLOCKED_NAMES = {"cubins": rf"[0-9a-f]{{64}}\.fatbin|{_TEMPORARY}", "conda": "packages|repodata"} | dict.fromkeys(
    ("scratch", "reproduce", "bench"), _TEMPORARY
)
_TRASH = ".kiln-trash-"
# `verify` and `smoke` take no lock on what they unpack.
_SCRATCH_SECONDS = 3600


@dataclass(frozen=True)
class Entry:
    kind: str
    path: Path
    used: float
    # A device and inode, the bytes on disk, and how many names the file has anywhere: once for each name here.
    files: tuple[tuple[tuple[int, int], int, int], ...]


def disk_bytes(entries: Iterable[Entry]) -> int:
    return sum({inode: size for entry in entries for inode, size, _ in entry.files}.values())


def freed_bytes(entries: Iterable[Entry]) -> int:
    """A file is freed only with the last of its hard links."""
    names = Counter(file for entry in entries for file in entry.files)
    return sum(size for (_, size, links), count in names.items() if count >= links)


def _statuses(path: str | Path) -> Iterator[os.stat_result]:
    with suppress(FileNotFoundError, PermissionError):  # A build may be writing here.
        yield (status := os.lstat(path))
        if stat.S_ISDIR(status.st_mode):
            for child in list(os.scandir(path)):
                yield from _statuses(child.path)


def _measure(kind: str, path: Path) -> Entry:
    used, files = 0.0, []
    for it in _statuses(path):
        # Listing a folder or reading a link, as we do here, is not using it.
        used = max(used, it.st_mtime, it.st_atime if stat.S_ISREG(it.st_mode) else 0)
        files.append(((it.st_dev, it.st_ino), it.st_blocks * 512, 1 if stat.S_ISDIR(it.st_mode) else it.st_nlink))
    return Entry(kind, path, used, tuple(files))


def _is_lock(path: Path) -> bool:
    """Ours are empty, unlike a uv.lock or a Cargo.lock."""
    return path.suffix == ".lock" and path.is_file() and path.stat().st_size == 0


def _lock_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.lock")


def _is_held(lock: Path, probe: int = fcntl.LOCK_SH) -> bool:
    try:
        with lock.open("rb") as stream:
            fcntl.flock(stream, probe | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except (FileNotFoundError, NotADirectoryError):
        pass
    return False


def _locks(root: Path) -> list[Path]:
    """Seen through linked folders too, and in the caches that `reproduce` and `bench` may keep inside this one."""
    patterns = [f"{kind}/*.lock" for kind in KINDS if kind not in _WHOLE]
    patterns += [f"{kind}/*/work/*.lock" for kind in ("reproduce", "bench")]
    return [path for pattern in patterns for path in root.glob(pattern) if _is_lock(path)]


def _is_ours(kind: str, path: Path, in_cache: bool) -> bool:
    """A home folder may well have a `work` or a `git`, so the kind's name alone proves nothing."""
    if path.name.startswith(_TRASH) or _is_lock(_lock_of(path)) or os.path.lexists(path / ".complete"):
        return True
    return in_cache and bool(re.fullmatch(_UNLOCKED_NAMES.get(kind, ""), path.name))


def survey(root: Path) -> tuple[list[Entry], list[Path]]:
    """Our entries; and the links and strangers, which are neither measured nor removed."""
    tops = sorted(root.iterdir()) if root.exists() else []
    in_cache = bool(_locks(root)) or all(top.name in KINDS or top.name.startswith(_TRASH) for top in tops)
    entries, others = [], []
    for top in tops:
        kind = top.name.removeprefix(_TRASH).partition("-")[0] if top.name.startswith(_TRASH) else top.name
        if kind not in KINDS or top.is_symlink() or not top.is_dir():
            others.append(top)
        elif kind not in _WHOLE:
            for path in sorted(top.iterdir()):
                if not path.is_symlink() and _is_ours(kind, path, in_cache):
                    entries.append(_measure(kind, path))
                elif not _is_lock(path):  # Locks stay: a build may be waiting on that very file.
                    others.append(path)
        elif in_cache:
            entries.append(_measure(kind, top))
        else:
            others.append(top)
    return entries, others


def in_use(root: Path, entries: Sequence[Entry]) -> dict[Path, str]:
    """Why each entry that must stay must."""
    held = [lock for lock in _locks(root) if _is_held(lock)]
    # uv shares this lock among its runs, such as those of `install`.
    installing = _is_held(root / "uv/.lock", fcntl.LOCK_EX)
    reasons = {}
    for entry in entries:
        if entry.path.name.startswith(_TRASH):
            continue
        if any(lock == _lock_of(entry.path) or lock.is_relative_to(entry.path) for lock in held):
            reasons[entry.path] = "a running command holds it"
        elif held and (entry.kind not in _PRIVATE or not _lock_of(entry.path).exists()):
            reasons[entry.path] = f"the command that holds {held[0].relative_to(root).with_suffix('')} may use it"
        elif installing and entry.kind == "uv":
            reasons[entry.path] = "uv is running"
        elif entry.kind == "scratch" and time.time() - entry.used < _SCRATCH_SECONDS:
            reasons[entry.path] = "it was used in the last hour"
    return reasons


def _unlock_folders(path: Path) -> None:
    """Some packages unpack read-only folders."""
    if not path.is_symlink() and path.is_dir():
        path.chmod(0o700)
        for child in path.iterdir():
            _unlock_folders(child)


def remove(entries: Sequence[Entry]) -> None:
    """All are renamed first, so that neither a build that starts now nor a kill meets half an entry."""
    trash = []
    for entry in entries:
        with suppress(FileNotFoundError):
            trash.append(entry.path.rename(entry.path.with_name(f"{_TRASH}{entry.kind}-{uuid.uuid4().hex}")))
    for path in trash:
        if not path.is_dir():
            path.unlink(missing_ok=True)
            continue
        shutil.rmtree(path, ignore_errors=True)
        if path.exists():
            _unlock_folders(path)
            shutil.rmtree(path)
