"""The matrix file, as it is written."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, create_model, model_validator

from vllm_kiln.base.documents import read_versioned_toml, validate
from vllm_kiln.base.errors import InputError, did_you_mean
from vllm_kiln.base.values import Frozen, MinorField, as_list
from vllm_kiln.gpus.profile import ANY_CASE
from vllm_kiln.models.hub import is_model_name
from vllm_kiln.pipeline.options import ONE_OR_MANY, Trait
from vllm_kiln.pipeline.request import OPTIONS, TYPES, Request

FORMAT = 1
REMEDY = "Correct the file; docs/matrix.md lists the keys."
_PATH_KEYS = {"release_wheel", "patches", "for_model"}


def _text(value: object) -> str:
    # As a TOML number, 0.30 would be read as 0.3.
    if not isinstance(value, str):
        raise ValueError("write it in quotes")
    if not value.strip() or not value.strip().isprintable():
        raise ValueError("it is empty, or holds a control character")
    return value.strip()


def _as_written(value: object) -> object:
    return list(map(_text, value)) if isinstance(value, list) else _text(value)


def _no_url(value: object) -> object:
    if any("://" in str(text) for text in as_list(value)):
        raise ValueError("give a path, not a URL")
    return value


Texts = Annotated[tuple[Annotated[str, BeforeValidator(_text)], ...], ONE_OR_MANY]
Locations = Annotated[Texts, BeforeValidator(_no_url)]


class Table(Frozen):
    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: object) -> object:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                hint = did_you_mean(key.lower(), cls.model_fields) or f"The keys are {', '.join(cls.model_fields)}"
                raise ValueError(f"the key '{key}' is unknown. {hint}".strip())
        return data


def _declare_key(name: str) -> tuple[Any, object]:
    """A key takes what its option does, but only as text, and a cell is always a whole build with our toolchain."""
    narrowed = {"python": MinorField, "externals": Annotated[Literal["release", "source"], ANY_CASE]}
    checks = [] if isinstance(getattr(Request, name), bool) else [BeforeValidator(_as_written)]
    checks += [BeforeValidator(_no_url)] if name in _PATH_KEYS else []
    return Annotated[narrowed.get(name, TYPES[name]), Field(), *checks], None


_KEYS: dict[str, Any] = {name: _declare_key(name) for name, option in OPTIONS.items() if Trait.MATRIX in option.traits}


class Options(create_model("Keys", __base__=Table, **_KEYS)):  # type: ignore[misc]
    """The options of `build` that a cell takes. One that is left out keeps its default."""

    def get_given(self, folder: Path) -> dict[str, object]:
        def locate(name: str, path: Path) -> Path:
            is_on_hub = name == "for_model" and is_model_name(str(path)) and not (folder / path).exists()
            return path if is_on_hub else folder / path

        given = {name: getattr(self, name) for name in self.model_fields_set & _KEYS.keys()}
        for name in given.keys() & _PATH_KEYS:
            is_one = isinstance(given[name], Path)
            given[name] = locate(name, given[name]) if is_one else tuple(locate(name, path) for path in given[name])
        return given


class Selection(Table):
    """The cells with one of these profiles and one of these versions. A side that is left out matches all."""

    profiles: Locations = ()
    vllm: Texts = ()

    @model_validator(mode="after")
    def _names_something(self) -> Self:
        if not (self.profiles or self.vllm):
            raise ValueError("name the cells with profiles, vllm or both")
        return self


class Override(Options, Selection):
    """Other options for some of the cells."""


class MatrixFile(Options):
    format: Literal[1] = 1
    profiles: Locations = Field(min_length=1)
    vllm: Texts = Field(min_length=1)
    exclude: tuple[Selection, ...] = ()
    override: tuple[Override, ...] = ()


def read_matrix_file(path: Path) -> MatrixFile:
    data = read_versioned_toml(path, FORMAT)
    try:
        return validate(MatrixFile, data, path, REMEDY)
    except InputError as error:
        raise InputError(error.message.replace("?.", "?"), REMEDY) from None
