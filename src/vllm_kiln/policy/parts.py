"""Parts of kernel families that only some models launch, and what a wheel for certain models leaves out."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

from pydantic import PlainSerializer, PlainValidator

from vllm_kiln.base.documents import read_builtin_list
from vllm_kiln.base.files import hash_text
from vllm_kiln.base.values import Frozen


class Part(Frozen):
    name: str
    families: tuple[str, ...]
    source: re.Pattern[str]
    kernel: re.Pattern[str] | None = None
    # Each part has one of these, which says what a model must have in order to launch it.
    head_size: int | None = None
    dtype: str | None = None
    weights: str | None = None
    experts: bool = False
    mentions: re.Pattern[str] | None = None
    latent_attention: bool = False


def read_parts() -> tuple[Part, ...]:
    return read_builtin_list(Part, Path(__file__).with_name("parts.toml"), "part")


@dataclass(frozen=True)
class LeftOut:
    """This is what a wheel lacks on purpose: whole families, and parts of others. It is false for a whole wheel."""

    families: tuple[str, ...] = ()
    parts: tuple[Part, ...] = ()

    @classmethod
    def parse(cls, names: object) -> Self:
        """Read the form that a lock stores, which is one list with the names of both."""
        if isinstance(names, cls):
            return names
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            raise ValueError("it is not a list of names")
        parts = {part.name: part for part in read_parts() if part.name in names}
        return cls(tuple(dict.fromkeys(name for name in names if name not in parts)), tuple(parts.values()))

    @property
    def names(self) -> list[str]:
        return [*self.families, *(part.name for part in self.parts)]

    def __bool__(self) -> bool:
        return bool(self.families or self.parts)

    def __or__(self, other: Self) -> Self:
        return self.parse(sorted([*self.names, *other.names]))

    @property
    def label(self) -> str:
        """This follows `.partial` in a wheel's version, and differs for wheels that lack different kernels."""
        return f".k{hash_text(' '.join(sorted(self.names)))[:7]}" if self else ""

    @property
    def thinned_families(self) -> set[str]:
        return {family for part in self.parts for family in part.families}

    def narrow_to_kernel(self, family: str, kernel: str) -> "LeftOut":
        """Keep only what this kernel belongs to, which is nothing if the kernel is wanted."""
        if family in self.families:
            return LeftOut((family,))
        parts = (part for part in self.parts if family in part.families)
        return LeftOut(parts=tuple(part for part in parts if part.kernel and part.kernel.search(kernel)))

    def has_source(self, family: str, source: str) -> bool:
        parts = (part for part in self.parts if family in part.families and source.endswith(".cu"))
        return family in self.families or any(part.source.search(source) for part in parts)

    def __str__(self) -> str:
        # The parts are many, and their names tell a user little.
        others = "the kernels of other models" if self.parts else ""
        return " and ".join(filter(None, (", ".join(self.families), others)))


NOTHING_LEFT_OUT = LeftOut()
LeftOutField = Annotated[LeftOut, PlainValidator(LeftOut.parse), PlainSerializer(lambda left_out: left_out.names)]
