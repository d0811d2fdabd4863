"""What a file or a tree in the cache was when it was made, so that damage to it is noticed."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from isal import isal_zlib

from vllm_kiln.base.files import MIB, hash_file, write_atomically


def locate_checksum(path: Path) -> Path:
    return path.with_name(f".{path.name}.sha256")


def is_checksum_file(path: Path) -> bool:
    return re.fullmatch(r"\..+\.(json|fatbin)\.sha256", path.name) is not None


def _make_checksum_line(path: Path) -> str:
    return f"{hash_file(path)}  {path.name}\n"


def record_checksum(path: Path) -> None:
    write_atomically(locate_checksum(path), _make_checksum_line(path))


def is_sound(path: Path) -> bool:
    record = locate_checksum(path)
    return path.is_file() and record.is_file() and record.read_bytes() == _make_checksum_line(path).encode()


def _read_fingerprint(entry: os.DirEntry[str]) -> str:
    # A CRC is enough against accidents, and several times faster than a hash on a source's 10,000 files.
    if entry.is_symlink():
        return f"-> {os.readlink(entry)}"  # noqa: PTH115
    crc = 0
    with open(entry, "rb", buffering=0) as stream:  # noqa: PTH123
        status = os.fstat(stream.fileno())
        while block := stream.read(min(MIB, status.st_size + 1)):
            crc = isal_zlib.crc32(block, crc)
    return f"{status.st_size} {crc:x}{' x' if status.st_mode & 0o100 else ''}"


def _read_size_and_time(entry: os.DirEntry[str]) -> str:
    status = entry.stat(follow_symlinks=False)
    return f"{status.st_size} {int(status.st_mtime)}"


def fingerprint_tree(root: Path, wanted: Callable[[str], object] = bool, read: bool = True) -> dict[str, str]:
    """Fingerprint each file and link below `root`, by its relative path. A folder that is not `wanted` is not entered.

    Files that are not `read` are known by their size and time.
    """
    found = {}
    prefixes = [""] if root.is_dir() else []
    while prefixes:
        prefix = prefixes.pop()
        for entry in list(os.scandir(f"{root}/{prefix}")):
            # Python leaves bytecode beside the scripts that a build runs.
            if entry.name == "__pycache__" or not wanted(name := prefix + entry.name):
                continue
            if entry.is_dir(follow_symlinks=False):
                prefixes.append(f"{name}/")
            elif entry.is_symlink() or entry.is_file():
                found[name] = _read_fingerprint(entry) if read else _read_size_and_time(entry)
    return dict(sorted(found.items()))
