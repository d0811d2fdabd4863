"""Giving a library's device code more room, without linking it again.

The containers go into a new read-only segment at the end of the file, and the pointers by which the host code
registers them follow. Nothing else moves.
"""

import struct
from collections.abc import Mapping
from typing import BinaryIO, NamedTuple

from elftools.elf.elffile import ELFFile

from vllm_kiln.base.errors import BuildError
from vllm_kiln.kernels.elf import Library, refusing_damage

# The largest page of either CPU's Linux.
_PAGE = 1 << 16
_CONTAINER_ALIGNMENT = 8
_SEGMENT = struct.Struct("<IIQQQQQQ")
_LOAD, _TABLE, _READABLE = 1, 6, 4
# In the file's header: e_phoff and e_phnum.
_TABLE_OFFSET_AT, _TABLE_COUNT_AT = 32, 56
# In a section's header: its address, offset and size.
_PLACE, _PLACE_AT = struct.Struct("<QQQ"), 16
_RELOCATION = struct.Struct("<QQq")
# R_X86_64_RELATIVE and R_AARCH64_RELATIVE.
_RELATIVE = (8, 1027)
_POINTER = struct.Struct("<Q")
_WRAPPER_BYTES, _POINTER_AT = 24, 8


class _Segment(NamedTuple):
    kind: int
    flags: int
    offset: int
    address: int
    physical_address: int
    file_size: int
    memory_size: int
    alignment: int


def _aligned(number: int, step: int) -> int:
    return number + -number % step


def _read_only(kind: int, start: int, end: int, alignment: int) -> _Segment:
    return _Segment(kind, _READABLE, start, start, start, end - start, end - start, alignment)


def _pointers(elf: ELFFile) -> dict[int, int]:
    """Where the file holds the address of a container, and that address."""
    wrappers, table = elf.get_section_by_name(".nvFatBinSegment"), elf.get_section_by_name(".rela.dyn")
    if wrappers is None or table is None:
        return {}
    addends = {
        target: (table["sh_offset"] + number * _RELOCATION.size + 16, addend)
        for number, (target, kind, addend) in enumerate(_RELOCATION.iter_unpack(table.data()))
        if kind in _RELATIVE
    }
    data = wrappers.data()
    found: dict[int, int] = {}
    for at in range(_POINTER_AT, len(data), _WRAPPER_BYTES):
        # A packed relocation has no addend, and leaves the address in the wrapper itself.
        own = (wrappers["sh_offset"] + at, _POINTER.unpack_from(data, at)[0])
        place, address = addends.get(wrappers["sh_addr"] + at, own)
        found |= {place: address, own[0]: address}
    return found


def _write(stream: BinaryIO, offset: int, data: bytes) -> None:
    stream.seek(offset)
    stream.write(data)


def relocate(library: Library, containers: Mapping[int, bytes]) -> None:
    """Replace the containers at these offsets with ones of any size. The file must be a private copy."""
    with refusing_damage(library.name), library.file.open("r+b") as stream:
        elf = ELFFile(stream)
        index = elf.get_section_index(".nv_fatbin")
        assert index, "it has containers"
        old, pointers = elf.get_section(index).header, _pointers(elf)
        shift = old["sh_addr"] - old["sh_offset"]
        if set(pointers.values()) != {container.offset + shift for container in library.containers}:
            raise BuildError(
                f"The code for several GPUs does not fit in {library.name}, and cannot be moved: "
                "its host code does not register each container in the usual way.",
                "Compile it instead, with `vllm-kiln build --externals source`, or make a wheel for each GPU.",
            )
        stream.seek(elf["e_phoff"])
        segments = list(map(_Segment._make, _SEGMENT.iter_unpack(stream.read(elf["e_phnum"] * _SEGMENT.size))))
        # One number serves as both offset and address.
        start = _aligned(max(elf.stream_len, *(it.address + it.memory_size for it in segments)), _PAGE)
        # The table of segments has no room to grow where it is, so it opens the new one.
        first = end = start + (len(segments) + 1) * _SEGMENT.size
        moved = {}
        for container in library.containers:
            stream.seek(container.offset)
            data = containers.get(container.offset) or stream.read(container.size)
            _write(stream, end, data := data.ljust(_aligned(len(data), _CONTAINER_ALIGNMENT), b"\0"))
            moved[container.offset + shift], end = end, end + len(data)
        for place, address in pointers.items():
            _write(stream, place, _POINTER.pack(moved[address]))
        segments = [_read_only(_TABLE, start, first, 8) if it.kind == _TABLE else it for it in segments]
        segments.append(_read_only(_LOAD, start, end, _PAGE))
        _write(stream, start, b"".join(_SEGMENT.pack(*segment) for segment in segments))
        _write(stream, _TABLE_OFFSET_AT, _POINTER.pack(start))
        _write(stream, _TABLE_COUNT_AT, len(segments).to_bytes(2, "little"))
        _write(stream, elf["e_shoff"] + index * elf["e_shentsize"] + _PLACE_AT, _PLACE.pack(first, first, end - first))
        _write(stream, old["sh_offset"], bytes(old["sh_size"]))
