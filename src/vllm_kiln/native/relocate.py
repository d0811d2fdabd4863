"""Giving a library's device code more room, without linking it again.

The containers go into a new read-only segment at the end of the file, and the pointers by which the host code
registers them follow. Nothing else moves.
"""

import struct
from collections.abc import Mapping
from typing import BinaryIO

from elftools.construct import Container as Header
from elftools.elf.constants import P_FLAGS
from elftools.elf.elffile import ELFFile

from vllm_kiln.base.errors import BuildError
from vllm_kiln.kernels.elf import Library, refusing_damage

# The largest page of either CPU's Linux.
_PAGE = 1 << 16
_ALIGNMENT = 8
_RELOCATION = struct.Struct("<QQq")
# R_X86_64_RELATIVE and R_AARCH64_RELATIVE.
_RELATIVE = (8, 1027)
_POINTER = struct.Struct("<Q")
_WRAPPER_BYTES = 24
_POINTER_IN_WRAPPER = 8


def _align(number: int, step: int) -> int:
    return number + -number % step


def _make_segment(kind: str, start: int, end: int, alignment: int) -> Header:
    """Make the header of a read-only segment, in which one number serves as both offset and address."""
    place = {"p_offset": start, "p_vaddr": start, "p_paddr": start, "p_filesz": end - start, "p_memsz": end - start}
    return Header(p_type=kind, p_flags=P_FLAGS.PF_R, p_align=alignment, **place)


def _find_pointers(elf: ELFFile) -> dict[int, int]:
    """Map each place where the file holds the address of a container to that address."""
    wrappers = elf.get_section_by_name(".nvFatBinSegment")
    table = elf.get_section_by_name(".rela.dyn")
    if wrappers is None or table is None:
        return {}
    addends = {
        target: (table["sh_offset"] + number * _RELOCATION.size + 16, addend)
        for number, (target, kind, addend) in enumerate(_RELOCATION.iter_unpack(table.data()))
        if kind in _RELATIVE
    }
    data = wrappers.data()
    found: dict[int, int] = {}
    for offset in range(_POINTER_IN_WRAPPER, len(data), _WRAPPER_BYTES):
        # A packed relocation has no addend, and leaves the address in the wrapper itself.
        own = (wrappers["sh_offset"] + offset, _POINTER.unpack_from(data, offset)[0])
        place, address = addends.get(wrappers["sh_addr"] + offset, own)
        found |= {place: address, own[0]: address}
    return found


def _write(stream: BinaryIO, offset: int, data: bytes) -> None:
    stream.seek(offset)
    stream.write(data)


def relocate(library: Library, containers: Mapping[int, bytes]) -> None:
    """Replace the containers at these offsets with ones of any size. The file must be a private copy."""
    with refusing_damage(library.name), library.file.open("r+b") as stream:
        elf = ELFFile(stream)
        index = [section.name for section in elf.iter_sections()].index(".nv_fatbin")
        section = elf.get_section(index).header
        pointers = _find_pointers(elf)
        shift = section["sh_addr"] - section["sh_offset"]
        if set(pointers.values()) != {container.offset + shift for container in library.containers}:
            raise BuildError(
                f"The code for several GPUs does not fit in {library.name}, and cannot be moved: "
                "its host code does not register each container in the usual way.",
                "Compile it instead, with `vllm-kiln build --externals source`, or make a wheel for each GPU.",
            )
        segments = [segment.header for segment in elf.iter_segments()]
        start = _align(max(elf.stream_len, *(segment["p_vaddr"] + segment["p_memsz"] for segment in segments)), _PAGE)
        # The table of segments has no room to grow where it is, so it opens the new one.
        first = end = start + (len(segments) + 1) * elf["e_phentsize"]
        moved = {}
        for container in library.containers:
            stream.seek(container.offset)
            data = containers.get(container.offset) or stream.read(container.size)
            _write(stream, end, data.ljust(_align(len(data), _ALIGNMENT), b"\0"))
            moved[container.offset + shift] = end
            end = stream.tell()
        for place, address in pointers.items():
            _write(stream, place, _POINTER.pack(moved[address]))
        table = _make_segment("PT_PHDR", start, first, _ALIGNMENT)
        segments = [table if segment["p_type"] == "PT_PHDR" else segment for segment in segments]
        segments.append(_make_segment("PT_LOAD", start, end, _PAGE))
        _write(stream, start, b"".join(map(elf.structs.Elf_Phdr.build, segments)))
        _write(stream, section["sh_offset"], bytes(section["sh_size"]))
        section.update({"sh_addr": first, "sh_offset": first, "sh_size": end - first})
        _write(stream, elf["e_shoff"] + index * elf["e_shentsize"], elf.structs.Elf_Shdr.build(section))
        elf.header.update({"e_phoff": start, "e_phnum": len(segments)})
        _write(stream, 0, elf.structs.Elf_Ehdr.build(elf.header))
