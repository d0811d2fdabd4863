"""The hunks of a diff, read for the faults that git passes over in silence."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_HEADER = re.compile(rb"@@ -(\d{1,9})(?:,(\d{1,9}))? \+(\d{1,9})(?:,(\d{1,9}))? @@ ?(.*)")


@dataclass(frozen=True)
class Hunk:
    # The number of its header among the lines of the diff.
    line: int
    # The function or class that git found above it.
    heading: bytes
    before: tuple[bytes, ...]
    after: tuple[bytes, ...]
    has_context: bool
    # More of its lines follow than its header counts.
    overflows: bool


def _is_stray_line(rest: list[bytes]) -> bool:
    """Tell a stray line of a hunk from the next file's header, a mail's signature and other text."""
    lines = (line for line in rest if line.strip())
    first = next(lines, b"")
    if (first.startswith(b"--- ") and next(lines, b"").startswith(b"+++ ")) or first.rstrip() in (b"--", b"---"):
        return False
    return first.startswith((b"+", b"-")) or (first.startswith(b" ") and first == rest[0])


def read_hunks(diff: bytes) -> Iterator[Hunk]:
    """Read a diff that git has accepted."""
    lines = diff.split(b"\n")
    # Each line of a hunk starts with a mark, so none is taken for a header.
    for start, header in enumerate(map(_HEADER.fullmatch, lines), 1):
        if not header:
            continue
        place = start
        before: list[bytes] = []
        after: list[bytes] = []
        has_context = False
        while place < len(lines):
            mark = lines[place][:1]
            if mark != b"\\" and len(before) >= int(header[2] or 1) and len(after) >= int(header[4] or 1):
                break
            before += [lines[place][1:]] if mark in (b"", b" ", b"-") else []
            after += [lines[place][1:]] if mark in (b"", b" ", b"+") else []
            has_context |= mark in (b"", b" ")
            place += 1
        overflows = _is_stray_line(lines[place : place + 100])
        yield Hunk(start, header[5].strip(), tuple(before), tuple(after), has_context, overflows)
