"""A log of any size as overlapping blocks. Never as lines: one line may be the whole log."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import BinaryIO, NamedTuple

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.redaction import redact

# Small enough that most blocks lack a word of most phrases.
BLOCK_BYTES = 1 << 18
# What a block shares with each neighbour: room for a match and the text that counts as near it.
MARGIN = 1 << 13
_QUOTE_BYTES = 400
# Far more than a quote is redacted, so that its edge never parts a secret from the name that reveals it.
_REDACTED_BYTES = 4000

_ESCAPE = re.compile(rb"\x1b(?:\[[0-?]*+[ -/]*+[@-~]|\][^\x07\x1b\n]{0,500}+(?:\x07|\x1b\\)|\(B)?")
# JSON, syslog, `cat -v` and web pages each spell the escape character in their own way, or lose it.
_SPELLED_ESCAPES = (rb"\u001b[", rb"\x1b[", b"#033[", b"^[[", "\u241b[".encode(), "\ufffd[".encode())
_BARE_COLOUR = re.compile(rb"\[(?:\d[\d;]{0,20}+m(?:\[K)?|m\[K)")
_CONTROL = re.compile(rb"[\x01-\x06\x0e-\x1a\x1c-\x1f]")
# CMake prints a header, and then the message as an indented paragraph.
_CMAKE_ERROR = re.compile(
    rb"CMake Error (?:at|in) [^\r\n]*: *+((?:(?:\r\n?|\n)(?![^\r\n]*Call Stack) *+\S[^\r\n]*){1,3})"
)
_UTF16 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_LETTERS_ONLY = bytes(byte if 0x61 <= byte <= 0x7A else 0x20 for byte in range(256))


class Quote(NamedTuple):
    offset: int
    line: int
    text: str

    def __str__(self) -> str:
        return f"line {self.line}: {self.text}"


def _present(raw: bytes) -> str:
    return redact(" ".join(line.strip() for line in raw.decode(errors="replace").splitlines())).lstrip("\ufeff\ufffd")


@dataclass
class Block:
    """Matches that begin in `text[start:end]` belong to this block; the rest is context."""

    text: bytes
    start: int
    end: int
    offset: int
    lines_before: int
    newline: bytes

    @cached_property
    def searchable(self) -> bytes:
        # In JSON and in Python's repr, a line ends in a backslash and an n.
        return self.text.replace(rb"\n", b"  ")

    @cached_property
    def folded(self) -> bytes:
        return self.searchable.lower()

    @cached_property
    def vocabulary(self) -> bytes:
        """This has each run of text between white space, once. Logs repeat themselves, so this is short."""
        return b" ".join(set(self.folded.split()))

    @cached_property
    def words(self) -> frozenset[bytes]:
        return frozenset(self.vocabulary.translate(_LETTERS_ONLY).split())

    def find_line_start(self, position: int, reach: int = _QUOTE_BYTES) -> int:
        """Find where the line of `position` begins, looking back no further than `reach`."""
        floor = max(0, position - reach)
        return max(floor, self.text.rfind(b"\n", floor, position) + 1, self.text.rfind(b"\r", floor, position) + 1)

    def quote(self, start: int, end: int) -> Quote:
        """Quote the lines of a match, or its surroundings where they are too long to read."""
        first = self.find_line_start(start, _REDACTED_BYTES)
        last = end + len(re.split(rb"[\r\n]", self.text[end : end + _REDACTED_BYTES])[0])
        if cmake := _CMAKE_ERROR.match(self.text, start, start + 2 * _QUOTE_BYTES):
            last = max(last, cmake.end())
        text = _present(self.text[first:last])
        if len(text) > _QUOTE_BYTES:
            cut = max(0, min(len(_present(self.text[first:start])) - _QUOTE_BYTES // 4, len(text) - _QUOTE_BYTES))
            text = "..." * (cut > 0) + text[cut : cut + _QUOTE_BYTES] + "..." * (cut + _QUOTE_BYTES < len(text))
        return Quote(self.offset + start, self.lines_before + self.text.count(self.newline, 0, start) + 1, text)


def _strip_escapes(raw: bytes) -> bytes:
    raw = raw.replace(b"\0", b"")
    for spelling in _SPELLED_ESCAPES:
        if spelling[:1] in raw:
            raw = raw.replace(spelling, b"\x1b[")
    raw = _BARE_COLOUR.sub(b"", _ESCAPE.sub(b"", raw))
    # Web pages and Chinese input methods put in spaces and colons of their own.
    return raw.replace("\u00a0".encode(), b" ").replace("\uff1a".encode(), b": ")


def _read_as_utf8(stream: BinaryIO) -> Iterator[bytes]:
    """Read the bytes as they are, or recode them if PowerShell saved them as UTF-16."""
    first = stream.read(BLOCK_BYTES)
    pieces = chain([first], iter(partial(stream.read, BLOCK_BYTES), b""))
    if first.startswith(_UTF16):
        return map(str.encode, codecs.iterdecode(pieces, "utf-16", "replace"))
    return pieces


def _read_pieces(stream: BinaryIO) -> Iterator[bytes]:
    """Read the text without colour codes, cut at white space so that no code is cut in two."""
    held = b""
    for piece in _read_as_utf8(stream):
        raw = held + piece
        cut = max(raw.rfind(b" ", -1024), raw.rfind(b"\n", -1024)) + 1 or len(raw)
        held = raw[cut:]
        yield _strip_escapes(raw[:cut])
    yield _strip_escapes(held)


def require_text(head: bytes) -> None:
    if not head.startswith(_UTF16) and len(_CONTROL.findall(head)) > 2 + len(head) // 50:
        raise InputError("The log is not text.", "If it is compressed: zcat LOG.gz | vllm-kiln explain -")


def read_blocks(stream: BinaryIO, lines_before: int = 0) -> Iterator[Block]:
    text = b""
    offset = 0
    returns = 0
    newline = b"\r"

    def make_block(end: int) -> Block:
        # A bare CR redraws a progress bar, and is no new line to grep or an editor, unless the log has no LF.
        lines = lines_before + (returns if newline == b"\r" else 0)
        return Block(text, MARGIN if offset else 0, end, offset, lines, newline)

    for piece in _read_pieces(stream):
        text += piece
        if b"\n" in piece:
            newline = b"\n"
        if (done := len(text) - 2 * MARGIN) > 0:
            yield make_block(len(text) - MARGIN)
            lines_before += text.count(b"\n", 0, done)
            returns += text.count(b"\r", 0, done) if newline == b"\r" else 0
            text = text[done:]
            offset += done
    yield make_block(len(text))
