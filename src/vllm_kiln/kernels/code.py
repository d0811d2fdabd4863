"""What makes two kernels the same: a name that does not depend on the unit, and all that the GPU gets of each."""

import re
import struct
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from vllm_kiln.kernels.cubin import INSTRUCTION_BYTES, Cubin, read_cubin_arch

_UNIT_NAMESPACE = re.compile(r"(\d\d+)_(GLOBAL__N__|INTERNAL_)")
# CUB and Thrust put the archs of the whole build in their namespaces.
_ARCH_NAMESPACE = re.compile(r"(\d\d+)(?=(_V|CUB|THRUST)_\d+_SM_)")
_RELOCATION = struct.Struct("<Q4xIq")
# A unit's addresses of variables and functions stand in this bank of constants.
_ADDRESS_BANK = 4
_BANK_BIT = 54
# Where LDCU, LDC and ULDC have their offset into a bank, and where MOV has its number.
_OFFSET_BITS = {0x7AC: 37, 0xB82: 38, 0xAB9: 38}
_NUMBER_BIT = 32
_MOV_NUMBER = 0x802
# By the low nine bits: MOV, CS2R, IADD3, LEA, SHF, IMAD and IMAD.WIDE, the uniform ones of those, and the loads of
# parameters and thread numbers. They make up addresses and fill registers.
_INDEXING = {0x002, 0x005, 0x010, 0x011, 0x019, 0x024, 0x025, 0x082, 0x090, 0x091, 0x099, 0x0A4, 0x0A5}
_INDEXING |= {0x119, 0x182, 0x1AC, 0x1C3}
# HFMA2 of the zero register, which ptxas uses as one more MOV.
_HALF_MOV = 0xFF000431
_HALF_MOV_MASK = 0xFF000FFF
_JUMPS = range(0x141, 0x151)
_NOP = 0x118
_WITH_NUMBER = (0x400, 0x800)
_NUMBER_AND_MODIFIERS = 0xFFFFFF << 40 | 0x1FF << 72
# If any kernel of a unit has dynamic shared memory, ptxas pads that of every other. From Hopper on, it then also
# counts the part that the GPU reserves in each block.
_SHARED_ALIGNMENT = 16
_RESERVED_SHARED_BYTES = 1024
_RESERVED_SINCE = 9
# The compiler numbers these in the order in which the unit has them.
_NUMBERED = ("$str", "__unnamed_")


def make_comparable_name(name: str) -> str:
    """Take out of a mangled name the namespaces that differ from build to build."""
    for pattern in (_UNIT_NAMESPACE, _ARCH_NAMESPACE):
        while namespace := pattern.search(name):
            # Its length has two digits, and any before them end the name in front.
            name = name[: namespace.end(1) - 2] + name[namespace.end(1) + int(namespace[1][-2:]) :]
    return name


@dataclass(frozen=True)
class Code:
    instructions: bytes
    # The kernel's own constants, and the sizes of its parameters and its shared memory.
    resources: tuple[bytes, int, int]
    # These two are the unit's: the initial bytes of its variables, and what each slot of its address table names.
    variables: Mapping[str, bytes]
    addresses: Mapping[int, tuple[bytes | str, int]]

    def _has_data_of(self, other: "Code") -> bool:
        # A variable that only one of the units has does not count.
        agree = (other.variables.get(name, value) == value for name, value in self.variables.items())
        return self.resources == other.resources and all(agree)

    def is_same(self, other: "Code") -> bool:
        return self.instructions == other.instructions and self._has_data_of(other) and not self._swaps_variables(other)

    def _swaps_variables(self, other: "Code") -> bool:
        """Say whether an instruction that both have loads a slot which names another variable or function in each."""
        named = {slot: address for slot, address in self.addresses.items() if isinstance(address[0], str)}
        slots = {slot for slot, address in named.items() if other.addresses.get(slot, address) != address}
        loads = (word for word in _split_words(self.instructions) if word >> _BANK_BIT & 0x1F == _ADDRESS_BANK)
        return bool(slots) and any(_find_loaded_slot(word) in slots for word in loads)

    def differs_only_in_slots(self, other: "Code") -> bool:
        """Say whether each instruction that differs loads the same address, from another slot of its unit's table."""
        if len(self.instructions) != len(other.instructions) or not self._has_data_of(other):
            return False
        pairs = zip(_split_words(self.instructions), _split_words(other.instructions), strict=True)
        return all(ours == theirs or self._loads_the_same(ours, other, theirs) for ours, theirs in pairs)

    def differs_only_in_indexing(self, other: "Code") -> bool:
        """Say whether they have other integer instructions, and as many of every other kind with each number in it.

        That is how the code of NVIDIA's compiler for one source differs from CPU to CPU. It does not prove them equal.
        """
        indexing, work = _count_instructions(self.instructions)
        other_indexing, other_work = _count_instructions(other.instructions)
        # With the very same instructions, it is a number in one of them that differs.
        return self._has_data_of(other) and work == other_work and indexing != other_indexing

    def _loads_the_same(self, ours: int, other: "Code", theirs: int) -> bool:
        bits = {*_OFFSET_BITS.values()} if ours >> _BANK_BIT & 0x1F == _ADDRESS_BANK else ()
        for bit in (_NUMBER_BIT,) if ours & 0xFFF == _MOV_NUMBER else bits:
            address = self.addresses.get(ours >> bit & 0xFFFF)
            only_there = not (ours ^ theirs) & ~(0xFFFF << bit)
            if only_there and address is not None and address == other.addresses.get(theirs >> bit & 0xFFFF):
                return True
        return False


def _find_loaded_slot(word: int) -> int | None:
    """Find the slot that it loads. There is none if it is no load, or if a register gives the slot."""
    bit = _OFFSET_BITS.get(word & 0xFFF)
    return word >> bit & 0xFFFF if bit and (word & 0xFFF == 0xAB9 or word >> 24 & 0xFF == 0xFF) else None


def _split_words(instructions: bytes) -> Iterator[int]:
    for start in range(0, len(instructions), INSTRUCTION_BYTES):
        yield int.from_bytes(instructions[start : start + INSTRUCTION_BYTES], "little")


def _count_instructions(instructions: bytes) -> tuple[Counter[int], Counter[tuple[int, int]]]:
    """Count the instructions for indexing by opcode, and the others by opcode and number, whatever their registers."""
    indexing: Counter[int] = Counter()
    work: Counter[tuple[int, int]] = Counter()
    for word in _split_words(instructions):
        if word & 0x1FF in _INDEXING or word & _HALF_MOV_MASK == _HALF_MOV:
            indexing[word & 0xFFF] += 1
            # Such a number is a float or a mask, which ptxas may load once or many times.
            if word & 0xE00 in _WITH_NUMBER and (number := word >> _NUMBER_BIT & 0xFFFFFFFF) >> 16 not in (0, 0xFFFF):
                work[0, number] = 1
        elif word & 0x1FF != _NOP:
            work[word & 0xFFF, 0 if word & 0x1FF in _JUMPS else word & _NUMBER_AND_MODIFIERS] += 1
    return indexing, work


def read_codes(data: bytes) -> dict[str, Code]:
    """Read each kernel of a cubin, under its mangled name."""
    cubin = Cubin(data)
    symbols = list(cubin.read_symbols())
    initial = {symbol.name: cubin.read_initial_bytes(symbol) for symbol in symbols if symbol.is_variable}
    variables = {make_comparable_name(name): value for name, value in initial.items() if not name.startswith(_NUMBERED)}
    addresses: dict[int, tuple[bytes | str, int]] = {}
    for offset, number, addend in _RELOCATION.iter_unpack(cubin.read_section(f".rela.nv.constant{_ADDRESS_BANK}")):
        name = symbols[number].name
        addresses[offset] = (initial[name] if name.startswith(_NUMBERED) else make_comparable_name(name), addend)
    reserved = _RESERVED_SHARED_BYTES if read_cubin_arch(data).major >= _RESERVED_SINCE else 0

    def read_resources(name: str) -> tuple[bytes, int, int]:
        constants = bytes(cubin.read_section(f".nv.constant2.{name}"))
        shared = max(0, cubin.measure_section(f".nv.shared.{name}") - reserved)
        return constants, cubin.measure_section(f".nv.constant0.{name}"), shared + -shared % _SHARED_ALIGNMENT

    return {name: Code(bytes(text), read_resources(name), variables, addresses) for name, text in cubin.read_kernels()}
