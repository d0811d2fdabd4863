"""What a shared library says about itself: its CPU, what it links to, and where its device code is."""

import errno
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from elftools.common.exceptions import ELFError
from elftools.construct import ConstructError
from elftools.elf.elffile import ELFFile
from elftools.elf.enums import ENUM_D_TAG, ENUM_SH_TYPE_BASE

from vllm_kiln.base.errors import refusing
from vllm_kiln.kernels.fatbin import Container, CorruptError, UnreadError, read_containers

_CPUS = {"EM_X86_64": "x86_64", "EM_AARCH64": "aarch64"}
_SECTION = struct.Struct("<II16xQQ24x")
_WITHOUT_BYTES = (ENUM_SH_TYPE_BASE["SHT_NULL"], ENUM_SH_TYPE_BASE["SHT_NOBITS"])
_SYMBOL = struct.Struct("<IBxH16x")
_GLOBAL = 1
_WRAPPER_BYTES = 24
# Written so that the search can skip from one `_Z` to the next. Inside a longer name, one does not count.
_MANGLED = re.compile(rb"(_Z(?<!\w_Z)[\w$]+)\0")
_MAX_TABLE_BYTES = 256 << 20
# pyelftools lets these through on damaged files.
_DAMAGE = (ELFError, ConstructError, CorruptError, struct.error, ArithmeticError, LookupError, AssertionError)


@dataclass(frozen=True)
class UndefinedSymbol:
    name: str
    version: str | None


@dataclass(frozen=True)
class Library:
    """This is a library as it was when it was read. Read it again once its file has changed."""

    name: str
    file: Path
    cpu: str
    needed: tuple[str, ...]
    rpath: tuple[str, ...]
    versions: frozenset[str]
    imports: tuple[UndefinedSymbol, ...]
    containers: tuple[Container, ...]
    device_code_end: int
    unread: str | None
    # How many containers the host code hands to the CUDA runtime.
    registered: int = 0
    # What `list_kernels` has learnt of its images, by the catalogue of families that it went by.
    readers: dict[object, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @cached_property
    def python_modules(self) -> frozenset[str]:
        """These are the names under which Python can import it."""
        exports = read_exports(self.file)[0]
        return frozenset(name.removeprefix("PyInit_") for name in exports if name.startswith("PyInit_"))

    @cached_property
    def mangled_strings(self) -> frozenset[str]:
        """These are the mangled names among the host code's strings, since it registers each kernel by name."""
        with _opening(self.name, self.file) as elf:
            return frozenset(map(bytes.decode, _MANGLED.findall(elf.read_table(".rodata")) if self.registered else ()))


@contextmanager
def refusing_damage(name: str) -> Iterator[None]:
    kinds = (*_DAMAGE, ValueError, TypeError, AttributeError, RecursionError)
    with refusing(kinds, f"{name} is truncated, corrupt or not a library:", "Download or build it again."):
        try:
            yield
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            raise CorruptError("it names a place that no file can have") from None


def is_elf(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(4) == b"\x7fELF"


def _read_string(table: bytes, offset: int) -> str:
    return table[offset : table.index(b"\0", offset, offset + (1 << 20))].decode(errors="replace")


class _Elf(ELFFile):
    """This unpacks an ELF file's tables whole. pyelftools is slow one by one, and parses hash tables unasked."""

    def __init__(self, stream: BinaryIO) -> None:
        super().__init__(stream)
        if self["e_shoff"] + self.num_sections() * max(1, self["e_shentsize"]) > self.stream_len:
            raise CorruptError("its section table runs past the end of the file")
        if self.elfclass != 64 or not self.little_endian:
            raise CorruptError("it is not for a 64-bit little-endian CPU")
        headers = list(_SECTION.iter_unpack(self._read("header", self["e_shoff"], self.num_sections() * _SECTION.size)))
        names = self._read(".shstrtab", *headers[self.get_shstrndx()][2:]) if headers else b""
        stored = (header for header in headers if header[1] not in _WITHOUT_BYTES)
        self.sections = [(_read_string(names, name), offset, size) for name, _, offset, size in stored]

    def _read(self, name: str, offset: int, size: int) -> bytes:
        if size > _MAX_TABLE_BYTES:
            raise CorruptError(f"its {name} section is over the limit of 256 MiB")
        self.stream.seek(offset)
        return self.stream.read(size)

    def find_span(self, name: str) -> tuple[int, int]:
        offset, size = next((section[1:] for section in reversed(self.sections) if section[0] == name), (0, 0))
        if offset + size > self.stream_len:
            raise CorruptError(f"its {name} section runs past the end of the file")
        return offset, size

    def read_table(self, name: str) -> bytes:
        return self._read(name, *self.find_span(name))

    def read_dynamic_strings(self, *tags: str) -> list[str]:
        strings = self.read_table(".dynstr")
        entries = struct.iter_unpack("<qQ", self.read_table(".dynamic"))
        return [_read_string(strings, value) for tag, value in entries if tag in map(ENUM_D_TAG.get, tags)]


@contextmanager
def _opening(name: str, file: Path) -> Iterator[_Elf]:
    with refusing_damage(name), file.open("rb") as stream:
        yield _Elf(stream)


def _read_needed_versions(elf: _Elf) -> dict[int, str]:
    """Read the symbol versions that the library asks for, by their index."""
    table = elf.read_table(".gnu.version_r")
    strings = elf.read_table(".dynstr")
    versions = {}
    offset = 0
    budget = len(table) // 16
    while table:
        count, auxiliary, following = struct.unpack_from("<2xH4xII", table, offset)
        if (budget := budget - count - 1) < 0:
            raise CorruptError("its version table overlaps itself")
        for _ in range(count):
            index, name, step = struct.unpack_from("<6xHII", table, offset + auxiliary)
            versions[index] = _read_string(strings, name)
            auxiliary += step
        if not following:
            break
        offset += following
    return versions


def _read_imports(elf: _Elf, versions: dict[int, str]) -> Iterator[UndefinedSymbol]:
    """Read the undefined symbols that are not weak."""
    strings = elf.read_table(".dynstr")
    indices = memoryview(elf.read_table(".gnu.version")).cast("H")
    for number, (name, info, section) in enumerate(_SYMBOL.iter_unpack(elf.read_table(".dynsym"))):
        if not section and info >> 4 == _GLOBAL:
            version = versions.get(indices[number] & 0x7FFF) if indices else None
            yield UndefinedSymbol(_read_string(strings, name), version)


def read_library(name: str, file: Path) -> Library:
    with _opening(name, file) as elf:
        offset, size = elf.find_span(".nv_fatbin")
        containers = []
        unread = None if elf.num_sections() else "it has no section table"
        try:
            containers = read_containers(elf.stream, offset, size)
        except UnreadError as error:
            unread = str(error)
        versions = _read_needed_versions(elf)
        wrappers = elf.find_span(".nvFatBinSegment")[1] // _WRAPPER_BYTES
        return Library(
            name=name,
            file=file,
            cpu=_CPUS.get(elf["e_machine"], str(elf["e_machine"])),
            needed=tuple(elf.read_dynamic_strings("DT_NEEDED")),
            rpath=tuple(filter(None, ":".join(elf.read_dynamic_strings("DT_RPATH", "DT_RUNPATH")).split(":"))),
            versions=frozenset(versions.values()),
            imports=tuple(_read_imports(elf, versions)),
            containers=tuple(containers),
            device_code_end=offset + size,
            unread=unread,
            # Code for a device link is registered too, and lies in a section of its own.
            registered=0 if elf.find_span("__nv_relfatbin")[1] else wrappers,
        )


def read_exports(file: Path) -> tuple[frozenset[str], list[str]]:
    """Read the symbols that a library defines, and the libraries that it needs."""
    with _opening(str(file), file) as elf:
        strings = elf.read_table(".dynstr")
        symbols = _SYMBOL.iter_unpack(elf.read_table(".dynsym"))
        defined = frozenset(_read_string(strings, name) for name, _, section in symbols if section)
        return defined, elf.read_dynamic_strings("DT_NEEDED")


def read_sections(name: str, file: Path) -> list[tuple[str, int, int]]:
    """Read the name, offset and size of each section that takes room in the file."""
    with _opening(name, file) as elf:
        if sum(size for _, _, size in elf.sections) > elf.stream_len:
            raise CorruptError("its sections overlap, or run past the end of the file")
        return elf.sections
