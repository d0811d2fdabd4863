"""The matrix file, as it is written."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, create_model, model_validator

from vllm_kiln.base.documents import read_versioned_toml, validate
from vllm_kiln.base.errors import suggest_choices
from vllm_kiln.base.files import expand_user
from vllm_kiln.base.values import Frozen, MinorField, ensure_list
from vllm_kiln.gpus.profile import ANY_CASE
from vllm_kiln.models.hub import is_model_name
from vllm_kiln.pipeline.options import ONE_OR_MANY, Trait
from vllm_kiln.pipeline.request import OPTIONS, TYPES
from vllm_kiln.sources.urls import split_url

FORMAT = 1
REMEDY = "Correct the file; docs/matrix.md lists the keys."


def _parse_text(value: object) -> str:
    # As a TOML number, 0.30 would be read as 0.3.
    if not isinstance(value, str):
        raise ValueError("write it in quotes")
    if not value.strip() or not value.strip().isprintable():
        raise ValueError("it is empty, or holds a control character")
    return value.strip()


def _parse_location(value: object) -> str:
    if "://" in (text := _parse_text(value)):
        raise ValueError("give a path, not a URL")
    return text


def _parse_externals(value: object) -> list[object]:
    """Take a table of names as well as the option's NAME=WHERE."""
    if isinstance(value, dict):
        return [f"{name}={_parse_text(where)}" for name, where in value.items()]
    return ensure_list(value)


def _parse_external(value: object) -> str:
    name, _, where = (part.strip() for part in _parse_text(value).partition("="))
    if not where or not re.fullmatch(r"[\w-]+", name):
        raise ValueError("write NAME=URL or NAME=FOLDER")
    return f"{name}={where}"


Text = Annotated[str, BeforeValidator(_parse_text)]
Location = Annotated[str, BeforeValidator(_parse_location)]
Locations = Annotated[tuple[Location, ...], ONE_OR_MANY]
Texts = Annotated[tuple[Text, ...], ONE_OR_MANY]
# A key takes what its option does, but for these. A cell is always a whole build with our toolchain, and a path stays
# text until the file's folder is known: as a Path, ./gpt2 would read as a model's name.
_NARROWED = {
    "python": MinorField,
    "externals": Annotated[Literal["release", "source"], ANY_CASE],
    "external": Annotated[
        tuple[Annotated[str, BeforeValidator(_parse_external)], ...], BeforeValidator(_parse_externals)
    ],
    "cutlass_url": Text,
    "pr_repo": Text,
    "commit_wheels": Text,
    "release_wheel": Location,
    "patches": Locations,
    "for_model": Locations,
}
_KEYS: dict[str, Any] = {
    name: (_NARROWED.get(name, TYPES[name]), None) for name, option in OPTIONS.items() if Trait.MATRIX in option.traits
}


class Table(Frozen):
    @model_validator(mode="before")
    @classmethod
    def _require_known_keys(cls, data: object) -> object:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                hint = suggest_choices(key.lower(), cls.model_fields).removesuffix(".")
                raise ValueError(f"the key '{key}' is unknown. {hint}")
        return data


class Options(create_model("Keys", __base__=Table, **_KEYS)):  # type: ignore[misc]
    """These are the options of `build` that a cell takes. One that is left out keeps its default."""

    retarget: bool = False

    def get_given(self, folder: Path) -> dict[str, Any]:
        def locate(key: str, text: str) -> Path:
            path = folder / expand_user(text)
            return Path(text) if key == "for_model" and is_model_name(text) and not path.exists() else path

        def locate_external(setting: str) -> str:
            name, _, where = setting.partition("=")
            return setting if "://" in where or split_url(where) else f"{name}={locate(name, where)}"

        given = {key: getattr(self, key) for key in self.model_fields_set & {*_KEYS, "retarget"}}
        if "external" in given:
            given["external"] = tuple(map(locate_external, self.external))
        for key in given.keys() & {"patches", "for_model"}:
            given[key] = tuple(locate(key, text) for text in given[key])
        if self.release_wheel:
            given["release_wheel"] = locate("release_wheel", self.release_wheel)
        return given


class Selection(Table):
    """This selects the cells with one of these profiles and one of these versions. A missing side matches all."""

    profiles: Locations = ()
    vllm: Texts = ()

    @model_validator(mode="after")
    def _require_a_side(self) -> Self:
        if not (self.profiles or self.vllm):
            raise ValueError("name the cells with profiles, vllm or both")
        return self


class Override(Options, Selection):
    """This gives other options to some of the cells."""


class MatrixFile(Options):
    format: Literal[1] = 1
    profiles: Locations = Field(min_length=1)
    vllm: Texts = Field(min_length=1)
    exclude: tuple[Selection, ...] = ()
    override: tuple[Override, ...] = ()


def read_matrix_file(path: Path) -> MatrixFile:
    return validate(MatrixFile, read_versioned_toml(path, FORMAT), path, REMEDY)
