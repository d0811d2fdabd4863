"""The kernels and sources that are known to belong to every GPU. What neither these nor a family names is unknown."""

import re
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Literal

from vllm_kiln.documents import read_toml, validate
from vllm_kiln.model import Frozen

KNOWN_FILE = Path(__file__).with_name("known.toml")
# One part of a mangled name: a length, after `L` if it is static.
_LENGTH = re.compile(r"L?(\d{1,4})")


def plain_name(mangled: str) -> str:
    """A function's own name, without namespaces, template arguments or parameters."""
    if not mangled.startswith("_Z"):
        return mangled
    nested = mangled.startswith("_ZN")
    name, place = mangled, 3 if nested else 2
    while length := _LENGTH.match(mangled, place):
        place = length.end() + int(length[1])
        name = mangled[length.end() : place]
        if not nested:
            break
    return name


class Known(Frozen):
    format: Literal[1]
    kernels: frozenset[str]
    # File names alone, since releases move them about.
    sources: frozenset[str]

    def has_kernel(self, mangled: str) -> bool:
        return plain_name(mangled) in self.kernels

    def has_source(self, source: str) -> bool:
        return PurePosixPath(source).name in self.sources


@cache
def known() -> Known:
    return validate(Known, read_toml(KNOWN_FILE), KNOWN_FILE, "Reinstall vllm-kiln.")
