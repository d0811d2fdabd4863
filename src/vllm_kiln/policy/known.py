"""The kernels, sources and modules that belong to every GPU. What neither these nor a family names is unknown."""

import re
from functools import cache
from pathlib import Path
from typing import Literal

from vllm_kiln.base.documents import read_builtin
from vllm_kiln.base.values import Frozen

KNOWN_FILE = Path(__file__).with_name("known.toml")
# One part of a mangled name: a length, after `L` if it is static.
_LENGTH = re.compile(r"L?(\d{1,4})")


def _split(mangled: str) -> tuple[str, str]:
    """Split a C++ symbol into its own name, and all that follows it."""
    nested = mangled.startswith("_ZN")
    name = mangled
    place = 3 if nested else 2
    while length := _LENGTH.match(mangled, place):
        place = length.end() + int(length[1])
        name = mangled[length.end() : place]
        if not nested:
            break
    return name, mangled[place:]


def unmangle(mangled: str) -> str:
    """Find a function's own name, without namespaces, template arguments or parameters."""
    return _split(mangled)[0] if mangled.startswith("_Z") else mangled


def may_be_kernel(mangled: str) -> bool:
    """Say no for a variable, which has no parameters, and for a template that returns something."""
    name, rest = _split(mangled)
    return name != mangled and ("Ev" in rest if rest.startswith("I") else rest not in ("", "E"))


class Known(Frozen):
    format: Literal[1]
    kernels: frozenset[str]
    # File names alone, since releases move them about.
    sources: frozenset[str]


@cache
def read_known() -> Known:
    return read_builtin(Known, KNOWN_FILE)


class ModulePolicy(Frozen):
    format: Literal[1]
    roots: tuple[str, ...]
    required: tuple[str, ...]
    stale: frozenset[str]


@cache
def read_module_policy() -> ModulePolicy:
    return read_builtin(ModulePolicy, Path(__file__).with_name("modules.toml"))
