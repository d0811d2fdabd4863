"""Frozen values, and the TOML files that they are read from."""

import hashlib
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self, TypeVar

from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator, ValidationError

from vllm_kiln.errors import InputError

MAX_TOML_BYTES = 1 << 20


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()


def unset(value: object) -> bool:
    """For `exclude_if`: a key that is younger than its format is written only when it is used."""
    return not value


class Minor(NamedTuple):
    """A major.minor version: of CUDA, Python, glibc or the PTX ISA."""

    major: int
    minor: int

    @classmethod
    def parse(cls, text: object) -> Self:
        if isinstance(text, cls):
            return text
        if not isinstance(text, str):
            # As a TOML number, 3.10 would be read as 3.1.
            raise ValueError('write the version in quotes, such as "13.0"')
        match = re.fullmatch(r"(\d{1,3})\.(\d{1,3})(\.\d+)*", text.strip())
        if not match:
            raise ValueError(f"'{text}' is not a version such as 13.0")
        return cls(int(match[1]), int(match[2]))

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


MinorField = Annotated[Minor, PlainValidator(Minor.parse), PlainSerializer(str)]
Model = TypeVar("Model", bound=Frozen)


def read_toml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path} is not a file.", "Check the path.")
    if path.stat().st_size > MAX_TOML_BYTES:
        raise InputError(f"{path} is over the 1 MiB limit for a TOML file.", "Check that it is the right file.")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.", "Correct that line.") from None


def validate(model: type[Model], data: object, origin: object, remedy: str) -> Model:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problems = "; ".join(
            ".".join(map(str, item["loc"]))
            + (": " if item["loc"] else "")
            + ("unknown key" if item["type"] == "extra_forbidden" else item["msg"].removeprefix("Value error, "))
            for item in error.errors()
        )
        raise InputError(f"{origin}: {problems}.", remedy) from None
