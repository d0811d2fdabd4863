"""Reading a user's TOML file or version into a frozen value, or saying what is wrong with it."""

import io
import tomllib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import ValidationError, create_model
from pydantic_core import ErrorDetails

from vllm_kiln.base.errors import InputError, refusing
from vllm_kiln.base.files import MIB
from vllm_kiln.base.values import Frozen, Minor

Document = TypeVar("Document", bound=Frozen)


def decode_text(content: bytes, path: Path) -> str:
    """Decode UTF-8, dropping a BOM and making every line ending LF."""
    with refusing(UnicodeDecodeError, f"{path} is not UTF-8 text.", "Save it as UTF-8, and not as UTF-16 or ANSI."):
        return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()


def read_text(path: Path) -> str:
    return decode_text(path.read_bytes(), path)


def parse_toml(content: bytes, path: Path) -> dict[str, Any]:
    if len(content) > MIB:
        raise InputError(f"{path} is over the 1 MiB limit for a TOML file.", "Check that it is the right file.")
    try:
        return tomllib.loads(decode_text(content, path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.", "Correct that line.") from None
    except ValueError:
        raise InputError(f"{path} holds a number with thousands of digits.", "Correct that number.") from None


def read_toml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path} is not a file.", "Check the path.")
    with path.open("rb") as stream:
        return parse_toml(stream.read(MIB + 1), path)


def read_versioned_toml(path: Path, newest_format: int) -> dict[str, Any]:
    data = read_toml(path)
    if isinstance(version := data.get("format"), int) and newest_format < version < 1 << 63:
        raise InputError(f"{path} has format {version}; this release reads {newest_format}.", "Upgrade vllm-kiln.")
    return data


def describe_problems(error: ValidationError, rename: Callable[[str], str] = str) -> str:
    def describe(problem: ErrorDetails) -> str:
        place = rename(".".join(map(str, problem["loc"])))
        is_unknown = problem["type"] in ("extra_forbidden", "unexpected_keyword_argument")
        fault = "unknown key" if is_unknown else problem["msg"].removeprefix("Value error, ")
        return f"{place}: {fault}" if place else fault

    return "; ".join(map(describe, error.errors()))


def validate(model: type[Document], data: object, origin: object, remedy: str) -> Document:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise InputError(f"{origin}: {describe_problems(error)}.", remedy) from None


def read_builtin(model: type[Document], path: Path) -> Document:
    return validate(model, read_toml(path), path, "Reinstall vllm-kiln.")


@cache
def read_builtin_list(model: type[Document], path: Path, key: str) -> tuple[Document, ...]:
    """Read a file of ours that holds only its format and the tables `[[key]]`."""
    fields: dict[str, Any] = {"format": (Literal[1], ...), key: (tuple[model, ...], ...)}  # type: ignore[valid-type]
    return tuple(getattr(read_builtin(create_model(path.stem, __base__=Frozen, **fields), path), key))


def parse_minor(option: str, text: str | None) -> Minor | None:
    example = "3.12" if option == "--python" else "13.0"
    with refusing(ValueError, f"{option} is '{text}', which is not a version.", f"Write it like {example}."):
        return None if text is None else Minor.parse(text)
