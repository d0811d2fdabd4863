"""Which sources are left out, and what is compiled in their place."""

import re

from vllm_kiln.policy.parts import LeftOut
from vllm_kiln.records.plan import Unit

_MARK = b"// Left out by vllm-kiln.\n"
_BLOCK = re.compile(rb"(?ms)^STABLE_TORCH_LIBRARY_IMPL\(\s*(\w+),\s*(\w+),\s*(\w+)\s*\)\s*\{(.*?)^\}")
# torch's stable C interface, under other names: its headers take seconds to parse, and a neighbour may include them.
# kiln_left_out is defined nowhere, so the stub linker makes it throw.
_DECLARATIONS = b"""\
void kiln_left_out(void*, unsigned long, unsigned long);
int kiln_library(const char*, const char*, const char*, unsigned, void**) asm("aoti_torch_library_init_impl");
int kiln_impl(void*, const char*, void (*)(void*, unsigned long, unsigned long)) asm("aoti_torch_library_impl");
"""
_REGISTRATION = b"""\
static int kiln_%(op)b = [] {
  void* library;
  return kiln_library("%(space)b", "%(key)b", "", 0, &library) || kiln_impl(library, "%(op)b", kiln_left_out);
}();
"""


def find_emptied_sources(unit: Unit, left_out: LeftOut) -> tuple[str, ...]:
    """Find those left out. An unknown unit goes only with its whole family, since any model might launch it."""
    if unit.unknown and unit.family not in left_out.families:
        return ()
    return tuple(source for source in unit.sources if left_out.has_source(unit.family, source))


def is_emptied(unit: Unit, left_out: LeftOut) -> bool:
    return find_emptied_sources(unit, left_out) == unit.sources


def keep_registrations(source: bytes) -> bytes:
    """Keep only the registration of the source's ops, so that a call to it names the rebuild."""
    ops = {
        op: {b"space": space, b"key": key, b"op": op}
        for space, key, library, body in _BLOCK.findall(source)
        for op in re.findall(rb'\b%b\.impl\(\s*"(\w+)"' % library, body)
    }
    return _MARK + _DECLARATIONS + b"".join(_REGISTRATION % fields for fields in ops.values()) if ops else b""
