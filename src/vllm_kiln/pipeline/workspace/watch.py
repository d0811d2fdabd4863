"""Which files a tool opens, as Linux's inotify tells. setup.py, CMake and its generators may read any of them."""

import ctypes
import os
import select
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event, Thread

_OPEN = 0x20
# Equal events in a row are joined into one, and a close between two opens prevents that.
_CLOSE = 0x18
_OVERFLOW = 0x4000
_HEADER = struct.Struct("iIII")
_POLL_SECONDS = 0.05


@dataclass
class Opened:
    # Files and folders, in order and once for each time.
    names: list[str] = field(default_factory=list)
    # If false, the kernel has refused a watch or dropped events, and anything may have been read.
    is_complete: bool = True


def _record_events(queue: int, folders: Mapping[int, str], opened: Opened, ended: Event) -> None:
    while True:
        is_last = ended.is_set()
        while select.select([queue], [], [], 0)[0]:
            events = os.read(queue, 1 << 20)
            offset = 0
            while offset < len(events):
                watch, kind, _, size = _HEADER.unpack_from(events, offset)
                offset += _HEADER.size + size
                if kind & _OVERFLOW:
                    opened.is_complete = False
                elif kind & _OPEN and size:
                    opened.names.append(folders[watch] + os.fsdecode(events[offset - size : offset].rstrip(b"\0")))
        if is_last:
            return
        ended.wait(_POLL_SECONDS)


@contextmanager
def watching(root: Path, files: Iterable[str]) -> Iterator[Opened]:
    """Record what is opened in the folders of these files. The result is whole once the block has ended."""
    libc = ctypes.CDLL(None)
    if (queue := libc.inotify_init1(os.O_CLOEXEC)) < 0:
        yield Opened(is_complete=False)
        return
    parents = {name.rpartition("/")[0] for name in files}
    prefixes = {"", *(f"{folder}/" for parent in parents if parent for folder in (parent, *Path(parent).parents[:-1]))}
    folders = {libc.inotify_add_watch(queue, os.fsencode(root / name), _OPEN | _CLOSE): name for name in prefixes}
    opened = Opened(is_complete=-1 not in folders)
    ended = Event()
    reader = Thread(target=_record_events, args=(queue, folders, opened, ended))
    reader.start()
    try:
        yield opened
    finally:
        ended.set()
        reader.join()
        os.close(queue)
    # Every stage starts there, so a file system that does not report this reports nothing.
    opened.is_complete &= "setup.py" in opened.names
