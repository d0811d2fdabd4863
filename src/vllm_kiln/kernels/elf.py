"""What a shared library says about itself: its CPU, what it links to, and where its device code is."""

import errno
import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.construct import ConstructError
from elftools.elf.elffile import ELFFile

from vllm_kiln.base.errors import refusing
from vllm_kiln.kernels.fatbin import Container, CorruptError, UnreadError, read_containers
from vllm_kiln.policy.known import may_be_kernel

_CPUS = {"EM_X86_64": "x86_64", "EM_AARCH64": "aarch64"}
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


def _span(elf: ELFFile, name: str) -> tuple[int, int]:
    section = elf.get_section_by_name(name)
    if section is None or section["sh_type"] == "SHT_NOBITS":
        return 0, 0
    if section["sh_offset"] + section["sh_size"] > elf.stream_len:
        raise CorruptError(f"its {name} section runs past the end of the file")
    return section["sh_offset"], section["sh_size"]


def _table(elf: ELFFile, name: str) -> bytes:
    offset, size = _span(elf, name)
    if size > _MAX_TABLE_BYTES:
        raise CorruptError(f"its {name} section is over the limit of 256 MiB")
    elf.stream.seek(offset)
    return elf.stream.read(size)


def _open(stream: object) -> ELFFile:
    elf = ELFFile(stream)  # type: ignore[arg-type]
    if elf["e_shoff"] + elf.num_sections() * max(1, elf["e_shentsize"]) > elf.stream_len:
        raise CorruptError("its section table runs past the end of the file")
    if elf.elfclass != 64 or not elf.little_endian:
        raise CorruptError("it is not for a 64-bit little-endian CPU")
    return elf


def _string(table: bytes, offset: int) -> str:
    return table[offset : table.index(b"\0", offset, offset + (1 << 20))].decode(errors="replace")


def _dynamic_strings(elf: ELFFile, *tags: int) -> list[str]:
    strings = _table(elf, ".dynstr")
    return [_string(strings, value) for tag, value in struct.iter_unpack("<qQ", _table(elf, ".dynamic")) if tag in tags]


def _needed_versions(elf: ELFFile) -> dict[int, str]:
    """Symbol versions that the library asks for, by their index."""
    table, strings, versions, offset = _table(elf, ".gnu.version_r"), _table(elf, ".dynstr"), {}, 0
    budget = len(table) // 16
    while table:
        count, auxiliary, following = struct.unpack_from("<2xH4xII", table, offset)
        if (budget := budget - count - 1) < 0:
            raise CorruptError("its version table overlaps itself")
        for _ in range(count):
            index, name, step = struct.unpack_from("<6xHII", table, offset + auxiliary)
            versions[index] = _string(strings, name)
            auxiliary += step
        if not following:
            break
        offset += following
    return versions


def _imports(elf: ELFFile, versions: dict[int, str]) -> Iterator[UndefinedSymbol]:
    """Undefined symbols that are not weak. The tables are unpacked whole: pyelftools is slow one by one."""
    strings, indices = _table(elf, ".dynstr"), memoryview(_table(elf, ".gnu.version")).cast("H")
    for number, (name, info, section) in enumerate(_SYMBOL.iter_unpack(_table(elf, ".dynsym"))):
        if not section and info >> 4 == _GLOBAL:
            yield UndefinedSymbol(_string(strings, name), versions.get(indices[number] & 0x7FFF) if indices else None)


_NEEDED, _RPATH, _RUNPATH = 1, 15, 29


def read_library(name: str, file: Path) -> Library:
    with refusing_damage(name), file.open("rb") as stream:
        elf = _open(stream)
        offset, size = _span(elf, ".nv_fatbin")
        containers: Iterable[Container] = ()
        unread = None if elf.num_sections() else "it has no section table"
        try:
            containers = read_containers(stream, offset, size)
        except UnreadError as error:
            unread = str(error)
        versions = _needed_versions(elf)
        return Library(
            name=name,
            file=file,
            cpu=_CPUS.get(elf["e_machine"], str(elf["e_machine"])),
            needed=tuple(_dynamic_strings(elf, _NEEDED)),
            rpath=tuple(filter(None, ":".join(_dynamic_strings(elf, _RPATH, _RUNPATH)).split(":"))),
            versions=frozenset(versions.values()),
            imports=tuple(_imports(elf, versions)),
            containers=tuple(containers),
            device_code_end=offset + size,
            unread=unread,
            # Code for a device link is registered too, and lies in a section of its own.
            registered=0 if _span(elf, "__nv_relfatbin")[1] else _span(elf, ".nvFatBinSegment")[1] // _WRAPPER_BYTES,
        )


def read_exports(file: Path) -> tuple[frozenset[str], list[str]]:
    """The symbols that a library defines, and the libraries that it needs."""
    with refusing_damage(str(file)), file.open("rb") as stream:
        elf = _open(stream)
        strings, symbols = _table(elf, ".dynstr"), _SYMBOL.iter_unpack(_table(elf, ".dynsym"))
        defined = frozenset(_string(strings, name) for name, _, section in symbols if section)
        return defined, _dynamic_strings(elf, _NEEDED)


def read_sections(name: str, file: Path) -> list[tuple[str, int, int]]:
    """The name, offset and size of each section that takes room in the file."""
    with refusing_damage(name), file.open("rb") as stream:
        elf = _open(stream)
        stored = (section for section in elf.iter_sections() if section["sh_type"] not in ("SHT_NULL", "SHT_NOBITS"))
        sections = [(section.name, section["sh_offset"], section["sh_size"]) for section in stored]
        if sum(size for _, _, size in sections) > elf.stream_len:
            raise CorruptError("its sections overlap, or run past the end of the file")
        return sections


def registered_kernels(library: Library) -> set[str]:
    """Mangled function names among the host code's strings: it registers each kernel by name."""
    with refusing_damage(library.name), library.file.open("rb") as stream:
        names = map(bytes.decode, _MANGLED.findall(_table(_open(stream), ".rodata")))
    return set(filter(may_be_kernel, names))
