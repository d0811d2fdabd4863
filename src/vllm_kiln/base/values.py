"""Frozen values."""

import hashlib
import re
from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()


def is_unset(value: object) -> bool:
    """Tell `exclude_if` to write a key that is younger than its format only when it is used."""
    return not value


class Minor(NamedTuple):
    """This is a major.minor version of CUDA, Python, glibc or the PTX ISA."""

    major: int
    minor: int

    @classmethod
    def parse(cls, text: object) -> Self:
        if isinstance(text, cls):
            return text
        if not isinstance(text, str):
            # As a TOML number, 3.10 would be read as 3.1.
            raise ValueError('write the version in quotes, such as "13.0"')
        match = re.fullmatch(r"(\d{1,3})\.(\d{1,3})(\.\d+)*(\.post\d+)?", text.strip())
        if not match:
            raise ValueError(f"'{text}' is not a version such as 13.0")
        return cls(int(match[1]), int(match[2]))

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


MinorField = Annotated[Minor, PlainValidator(Minor.parse), PlainSerializer(str)]


def ensure_list(value: object) -> list[Any]:
    """Take one value where several may be given. A string is one value, and not a list of letters."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes | dict) else [value]
