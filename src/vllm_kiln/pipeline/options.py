"""How an option of `build` is declared, and the types that take its value as people write it."""

import os
import re
from dataclasses import dataclass
from enum import Flag, auto
from pathlib import Path
from typing import Annotated

from packaging.version import Version
from pydantic import BeforeValidator, PlainValidator

from vllm_kiln.base.files import expand_user
from vllm_kiln.base.values import Minor, ensure_list
from vllm_kiln.gpus.profile import Profile, Word
from vllm_kiln.host.gpu import find_target
from vllm_kiln.records.lock import Lock
from vllm_kiln.records.stored import read_lock
from vllm_kiln.sources.urls import split_pull_request


class Trait(Flag):
    NONE = 0
    # It cannot be given beside a lock.
    DECIDED_BY_LOCK = auto()
    # It has no use where nothing is compiled.
    SHAPES_COMPILE = auto()
    # Who else takes it.
    REPRODUCE = auto()
    MATRIX = auto()
    BENCH = auto()


@dataclass(frozen=True)
class Option:
    # Its spellings and the name of its value, such as "--jobs -j N". A switch has no value.
    usage: str
    help: str
    traits: Trait = Trait.NONE

    @property
    def flags(self) -> list[str]:
        return [word for word in self.usage.split() if word.startswith("-")]

    @property
    def metavar(self) -> str | None:
        return next((word for word in self.usage.split() if not word.startswith("-")), None)


def _parse_text(value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("it must be text or a path")
    return str(value)


def _parse_python(value: object) -> Minor | Path:
    is_path = isinstance(value, str | os.PathLike) and not re.fullmatch(r"[\d.\s]*", str(value))
    return expand_user(str(value)) if is_path else Minor.parse(value)


def _parse_version(value: object) -> str:
    try:
        return Version(_parse_text(value)).public
    except ValueError:
        raise ValueError("it must be a version, written as text with all its parts, such as 2.14.0") from None


def _parse_pull_request(value: object) -> int | str:
    """Keep a URL as it is, since it also names the repository."""
    repository, number = split_pull_request(str(value), "")
    return str(value).strip() if repository else number


def _parse_lock(lock: object) -> Lock:
    return lock if isinstance(lock, Lock) else read_lock(expand_user(_parse_text(lock)))


ONE_OR_MANY = BeforeValidator(ensure_list)
Text = Annotated[str, PlainValidator(_parse_text)]
VersionText = Annotated[str, PlainValidator(_parse_version)]
PullRequests = Annotated[tuple[Annotated[int | str, PlainValidator(_parse_pull_request)], ...], ONE_OR_MANY]
UserPath = Annotated[Path, PlainValidator(lambda value: expand_user(_parse_text(value)))]
UserPaths = Annotated[tuple[UserPath, ...], ONE_OR_MANY]
Words = Annotated[tuple[Word, ...], ONE_OR_MANY]
PythonChoice = Annotated[Minor | Path, PlainValidator(_parse_python)]
ProfileChoice = Annotated[Profile, PlainValidator(find_target)]
LockChoice = Annotated[Lock, PlainValidator(_parse_lock)]
