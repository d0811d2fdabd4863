"""What a file or a tree in the cache was when it was made, so that damage to it is noticed."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from isal import isal_zlib

from vllm_kiln.base.files import sha256, write_atomically

_BLOCK = 1 << 20


def checksum_file(path: Path) -> Path:
    return path.with_name(f".{path.name}.sha256")


def described_file(path: Path) -> Path | None:
    """The file whose checksum `path` holds, if it is such a one."""
    match = re.fullmatch(r"\.(.+\.(?:whl|tar\.gz|json|fatbin))\.sha256", path.name)
    return path.with_name(match[1]) if match else None


def _line(path: Path) -> str:
    return f"{sha256(path)}  {path.name}\n"


def record_checksum(path: Path) -> None:
    write_atomically(checksum_file(path), _line(path))


def is_sound(path: Path) -> bool:
    record = checksum_file(path)
    return path.is_file() and record.is_file() and record.read_bytes() == _line(path).encode()


def _fingerprint(path: str) -> str:
    # A CRC is enough against accidents, and several times faster than a hash on a source's 10,000 files.
    if os.path.islink(path):  # noqa: PTH114
        return f"-> {os.readlink(path)}"  # noqa: PTH115
    crc = 0
    with open(path, "rb", buffering=0) as stream:  # noqa: PTH123
        status = os.fstat(stream.fileno())
        while block := stream.read(min(_BLOCK, status.st_size + 1)):
            crc = isal_zlib.crc32(block, crc)
    return f"{status.st_size} {crc:x}{' x' if status.st_mode & 0o100 else ''}"


def _stamp(path: str) -> str:
    status = os.lstat(path)
    return f"{status.st_size} {int(status.st_mtime)}"


def fingerprints(root: Path, wanted: Callable[[str], object] = bool, read: bool = True) -> dict[str, str]:
    """Of each file and link below `root`, by its relative path. A folder that is not `wanted` is not entered.

    Files that are not `read` are known by their size and time.
    """
    fingerprint = _fingerprint if read else _stamp

    def walk(prefix: str) -> Iterator[tuple[str, str]]:
        for entry in list(os.scandir(root / prefix)):
            # Python leaves bytecode beside the scripts that a build runs.
            if entry.name == "__pycache__" or not wanted(name := prefix + entry.name):
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from walk(f"{name}/")
            elif entry.is_symlink() or entry.is_file():
                yield name, fingerprint(entry.path)

    return dict(sorted(walk(""))) if root.is_dir() else {}
