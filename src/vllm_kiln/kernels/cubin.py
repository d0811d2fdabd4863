"""Kernels inside one image: their names, and whether they hold a matrix instruction."""

import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from vllm_kiln.base.values import Minor
from vllm_kiln.kernels.fatbin import Container, CorruptError, Image, UnreadError
from vllm_kiln.policy.arch import Arch

# pyelftools takes seconds over the thousands of sections in a wheel's cubins.
_SECTION = struct.Struct("<II16xQQI20x")
_SYMBOL = struct.Struct("<IBBHQQ")
_SYMTAB = 2
_NOBITS = 8
_OBJECT = 1
_FUNCTION = 2
_ENTRY_POINT = 0x10
INSTRUCTION_BYTES = 16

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
_MMA_LOW_BYTE = re.compile(b"[%b]" % re.escape(bytes(opcode & 0xFF for opcode in _MMA_OPCODES)))
_PTX_MMA = re.compile(rb"mma(\.|_async)")
_PTX_HEADER = re.compile(
    rb"\.(?:entry\s+(?P<kernel>[\w$]+)"
    rb"|func\b\s*(?:\.attribute\s*\([^()]{0,999}(?:\([^()]{0,999}\))?\)\s*)?(?:\([^()]{0,999}\)\s*)?(?P<function>[\w$]*))"
)
_PTX_CALL = re.compile(rb"call(?:\.uni)?\s+(?:\([^()]*\)\s*,\s*)?([\w$]+)")
# The least that one search covers, so that text full of parentheses costs no more than one pass.
_PTX_STRIDE = 256


def _slice(data: memoryview, offset: int, size: int) -> memoryview:
    if offset + size > len(data):
        raise CorruptError("a cubin's section lies outside it")
    return data[offset : offset + size]


class Symbol(NamedTuple):
    name: str
    is_variable: bool
    section: int
    value: int
    size: int


class Cubin:
    """This reads the sections and symbols of a cubin."""

    def __init__(self, cubin: bytes) -> None:
        if cubin[:5] == b"\x7fELF\x01":
            raise UnreadError("a 32-bit cubin")
        if cubin[:6] != b"\x7fELF\x02\x01" or len(cubin) < 64:
            raise CorruptError("an image is not a cubin")
        self._data = data = memoryview(cubin)
        table, count, self._titles = struct.unpack_from("<40xQ12xHH", data)
        if not count and table:
            # Past 65,279 sections, the first section holds the count.
            count = _SECTION.unpack(_slice(data, table, _SECTION.size))[3]
        self._sections = list(_SECTION.iter_unpack(_slice(data, table, count * _SECTION.size)))

    def _read_numbered(self, section: int) -> memoryview:
        if section >= len(self._sections):
            raise CorruptError("a cubin's symbol table is damaged")
        return _slice(self._data, *self._sections[section][2:4])

    def read_symbols(self, only_kernels: bool = False) -> Iterator[Symbol]:
        symtab = next((section for section in self._sections if section[1] == _SYMTAB), None)
        if symtab is None:
            return
        _, _, offset, size, link = symtab
        if size % _SYMBOL.size:
            raise CorruptError("a cubin's symbol table is damaged")
        names = bytes(self._read_numbered(link))
        for name, info, other, section, *place in _SYMBOL.iter_unpack(_slice(self._data, offset, size)):
            kind = info & 0xF
            if not only_kernels or (section and kind == _FUNCTION and other & _ENTRY_POINT):
                yield Symbol(_read_string(names, name), kind == _OBJECT and section != 0, section, *place)

    def read_kernels(self) -> Iterator[tuple[str, memoryview]]:
        return ((symbol.name, self._read_numbered(symbol.section)) for symbol in self.read_symbols(only_kernels=True))

    @cached_property
    def _numbers(self) -> dict[str, int]:
        titles = bytes(self._read_numbered(self._titles))
        return {_read_string(titles, section[0]): number for number, section in enumerate(self._sections)}

    def measure_section(self, section: str) -> int:
        """Give the section's size, or zero if there is no such section."""
        return int(self._sections[self._numbers[section]][3]) if section in self._numbers else 0

    def read_section(self, section: str) -> memoryview:
        return self._read_numbered(self._numbers[section]) if section in self._numbers else memoryview(b"")

    def read_initial_bytes(self, variable: Symbol) -> bytes:
        """Read a variable's initial value, which is empty if it has none."""
        if variable.section >= len(self._sections) or self._sections[variable.section][1] == _NOBITS:
            return b""
        return bytes(self._read_numbered(variable.section)[variable.value : variable.value + variable.size])


def _read_string(table: bytes, start: int) -> str:
    if (end := table.find(b"\0", start, start + (1 << 16))) < 0:
        raise CorruptError("a cubin's symbol table is damaged")
    return table[start:end].decode(errors="replace")


def read_cubin_kernels(cubin: bytes) -> Iterator[tuple[str, memoryview]]:
    """Read each kernel's mangled name and machine code."""
    yield from Cubin(cubin).read_kernels()


def read_cubin_arch(cubin: bytes) -> Arch:
    """Read the arch in its ELF flags, which version 8 of the format has moved up a byte."""
    return Arch(*divmod(cubin[49 if cubin[8] >= 8 else 48], 10))


def make_bare_container(code: bytes) -> Container:
    """Describe a cubin or PTX text as a container whose one image is the whole file."""
    layout = (0, 0, len(code), 0, len(code), 0, 0)
    if code.startswith(b"\x7fELF"):
        # Whether it is for the family or for this very GPU is in ptxas's note of its options.
        suffix = re.search(rb"-arch sm_\d+([af]?)", code)
        arch = replace(read_cubin_arch(code), suffix=suffix[1].decode() if suffix else "")
        return Container(0, len(code), (Image("cubin", arch, Minor(0, 0), *layout),))
    if header := re.search(rb"(?m)^\.version (\d+\.\d+)\s+\.target (sm_\w+)", code):
        image = Image("ptx", Arch.parse(header[2].decode()), Minor.parse(header[1].decode()), *layout)
        return Container(0, len(code), (image,))
    raise CorruptError("it is neither a cubin nor PTX")


def is_blank(code: memoryview) -> bool:
    """Say whether code was zeroed. No instruction is all zeros, and a run of twice that length covers one."""
    return not code or bytes(2 * INSTRUCTION_BYTES) in bytes(code)


def read_ptxas_version(cubin: bytes) -> str | None:
    """Read the version of the ptxas that made it, which newer ones write in a note."""
    match = re.search(rb"Cuda compilation tools, release [\d.]+, V(\d{1,3}\.\d{1,3}\.\d{1,4})", cubin)
    return match[1].decode() if match else None


def read_cubin_options(cubin: bytes) -> list[str]:
    """Read the options that ptxas was given, from the same note, but for the arch and the word size."""
    note = re.search(rb"\0Build cuda_[^\0]*\0([^\0]*)", cubin)
    options = re.sub(r"-(arch|m) \S+", "", note[1].decode(errors="replace")) if note else ""
    return options.replace("-O ", "-O").split()


def has_sass_mma(code: memoryview) -> bool:
    whole = bytes(code[: len(code) - len(code) % INSTRUCTION_BYTES])
    candidates = (match.start() * INSTRUCTION_BYTES for match in _MMA_LOW_BYTE.finditer(whole[::INSTRUCTION_BYTES]))
    return any(whole[place] | (whole[place + 1] & 1) << 8 in _MMA_OPCODES for place in candidates)


def _find_ptx_headers(ptx: bytes) -> Iterator[re.Match[bytes]]:
    """Find each function's header. A wheel can hold a gigabyte of PTX, so only statements with a "(" are searched.

    Compilers give every function a parameter list, and a single byte is found at the speed of memory.
    """
    end = 0
    while (parenthesis := ptx.find(b"(", end)) >= 0:
        start = max(end, ptx.rfind(b";", end, parenthesis))
        end = ptx.find(b";", parenthesis + _PTX_STRIDE) + 1 or len(ptx)
        yield from _PTX_HEADER.finditer(ptx, start, end)


class PtxModule:
    """This is PTX text, cut at each function's header."""

    def __init__(self, ptx: bytes) -> None:
        self.kernels: dict[str, memoryview] = {}
        self._functions: dict[bytes, list[memoryview]] = {}
        headers = list(_find_ptx_headers(ptx))
        for header, end in zip(headers, [*(header.start() for header in headers[1:]), len(ptx)], strict=False):
            text = memoryview(ptx)[header.end() : end]
            if header["kernel"]:
                self.kernels[header["kernel"].decode()] = text
            else:
                # A function may be declared as well as defined.
                self._functions.setdefault(header["function"], []).append(text)

    def has_mma(self, kernel: memoryview) -> bool:
        """Say whether one of `kernels`, or a function that it calls, has a matrix instruction."""
        bodies = [kernel]
        seen: set[bytes] = set()
        while bodies:
            body = bodies.pop()
            # A GEMM starts with a long prologue, so the first look is past that.
            if _PTX_MMA.search(body, len(body) // 3) or _PTX_MMA.search(body):
                return True
            for callee in set(_PTX_CALL.findall(body)) - seen:
                seen.add(callee)
                bodies += self._functions.get(callee, ())
        return False


def read_ptx_kernels(ptx: bytes) -> Iterator[tuple[str, memoryview]]:
    """Read each kernel's mangled name and text."""
    return iter(PtxModule(ptx).kernels.items())


def read_image_kernels(image: Image, code: bytes) -> tuple[dict[str, memoryview], Callable[[memoryview], bool]]:
    """Give each kernel's code, and the way to tell whether it has a matrix instruction."""
    if image.kind == "ptx":
        module = PtxModule(code)
        return module.kernels, module.has_mma
    kernels = dict(read_cubin_kernels(code))
    if (arch := read_cubin_arch(code)).capability != image.arch.capability:
        raise CorruptError(f"the {image.arch.sm} image at {image.offset:#x} holds {arch.sm} code")
    return kernels, has_sass_mma
