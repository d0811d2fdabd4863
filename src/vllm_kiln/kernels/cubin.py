"""Kernels inside one image: their names, and whether they hold a matrix instruction."""

import re
import struct
from collections.abc import Iterator

from vllm_kiln.kernels.fatbin import CorruptError, UnreadError

# pyelftools takes seconds over the thousands of sections in a wheel's cubins.
_SECTION = struct.Struct("<II16xQQI20x")
_SYMBOL = struct.Struct("<IBBH16x")
_SYMTAB, _FUNCTION, _ENTRY_POINT = 2, 2, 0x10
_INSTRUCTION_BYTES = 16

# The low nine bits of a SASS instruction, from Volta on.
_MMA_OPCODES = {
    0x03C: "HMMA",
    0x037: "IMMA",
    0x07A: "QMMA",
    0x07F: "OMMA",
    0x1F0: "HGMMA",
    0x1F1: "IGMMA",
    0x1F3: "QGMMA",
    0x1EA: "UTCxMMA",
}
_PTX_MMA = re.compile(rb"mma(\.|_async)")
_PTX_NEXT = re.compile(rb"\.(?:func|entry)\b")
_PTX_CALL = re.compile(rb"call(?:\.uni)?\s+(?:\([^()]*\)\s*,\s*)?([\w$]+)")
_PTX_ENTRY = re.compile(rb"\.entry\s+([\w$]+)")


def _slice(data: memoryview, offset: int, size: int) -> memoryview:
    if offset + size > len(data):
        raise CorruptError("a cubin's section lies outside it")
    return data[offset : offset + size]


def cubin_kernels(cubin: bytes) -> Iterator[tuple[str, memoryview]]:
    """Each kernel's mangled name and machine code."""
    if cubin[:5] == b"\x7fELF\x01":
        raise UnreadError("a 32-bit cubin")
    if cubin[:6] != b"\x7fELF\x02\x01" or len(cubin) < 64:
        raise CorruptError("an image is not a cubin")
    data = memoryview(cubin)
    table, count = struct.unpack_from("<40xQ12xH", data)
    if not count and table:
        # Past 65,279 sections, the first section holds the count.
        count = _SECTION.unpack(_slice(data, table, _SECTION.size))[3]
    sections = list(_SECTION.iter_unpack(_slice(data, table, count * _SECTION.size)))
    symtab = next((section for section in sections if section[1] == _SYMTAB), None)
    if symtab is None:
        return
    _, _, offset, size, link = symtab
    if link >= count or size % _SYMBOL.size:
        raise CorruptError("a cubin's symbol table is damaged")
    names = bytes(_slice(data, *sections[link][2:4]))
    for name, info, other, section in _SYMBOL.iter_unpack(_slice(data, offset, size)):
        if info & 0xF == _FUNCTION and other & _ENTRY_POINT and section:
            if section >= count or (end := names.find(b"\0", name, name + (1 << 16))) < 0:
                raise CorruptError("a cubin's symbol table is damaged")
            yield names[name:end].decode(errors="replace"), _slice(data, *sections[section][2:4])


def sass_has_mma(code: memoryview) -> bool:
    words = code[: len(code) - len(code) % _INSTRUCTION_BYTES].cast("H")[:: _INSTRUCTION_BYTES // 2]
    return any(word & 0x1FF in _MMA_OPCODES for word in set(words))


def ptx_kernels(ptx: bytes) -> Iterator[tuple[str, memoryview]]:
    """Each kernel's mangled name, and the text from there to the next kernel."""
    entries = list(_PTX_ENTRY.finditer(ptx))
    for entry, end in zip(entries, [*(entry.start() for entry in entries[1:]), len(ptx)], strict=False):
        yield entry[1].decode(), memoryview(ptx)[entry.end() : end]


def _own_text(text: memoryview) -> memoryview:
    following = _PTX_NEXT.search(text)
    return text[: following.start()] if following else text


def ptx_has_mma(text: memoryview) -> bool:
    """Whether a kernel from `ptx_kernels`, or a function that it calls, has a matrix instruction."""
    if (first := _PTX_MMA.search(text)) and not _PTX_NEXT.search(text, 0, first.start()):
        return True
    module, bodies = memoryview(text.obj), [_own_text(text)]
    seen: set[bytes] = set()
    while bodies:
        if _PTX_MMA.search(body := bodies.pop()):
            return True
        for callee in set(_PTX_CALL.findall(body)) - seen:
            seen.add(callee)
            if definition := re.search(re.escape(callee) + rb"\s*\([^;{]*\{", module):
                bodies.append(_own_text(module[definition.end() :]))
    return False
