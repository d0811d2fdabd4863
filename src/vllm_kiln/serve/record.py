"""What `install` was asked for, which it keeps in the environment for the next update and in the lock."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from pydantic import Field, ValidationError

from vllm_kiln.base.progress import get_reporter
from vllm_kiln.base.redaction import HIDDEN, redact
from vllm_kiln.base.values import Frozen, MinorField, is_unset
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.models.hub import name_for_serving
from vllm_kiln.models.options import ServeOption, ServeOptions
from vllm_kiln.wheels.package import Pins

RECORD = "kiln/install.json"
_NAMES_FILE = re.compile(r"config|chat-template|tokenizer|spec-model|.*-(plugin|path)")
_DRAFT = re.compile(r'''(?<="model":)\s*"([^"\\]+)"''')


def _anchor(path: str) -> str:
    return str(Path(path).absolute()) if os.path.lexists(path) else path


def _prepare_option(option: ServeOption) -> Iterable[str]:
    if option.secret_variable:
        # The option stays, so that the next update does not print a line that serves with no key.
        return option.flag, HIDDEN
    names_file = _NAMES_FILE.fullmatch(option.name) or (option.name, option.field) == ("speculative-config", "model")
    words = (option.flag, _anchor(option.value)) if names_file and option.value else option.words
    return (redact(_DRAFT.sub(lambda draft: json.dumps(_anchor(draft[1])), word)) for word in words)


def _prepare_options(words: Iterable[str]) -> tuple[str, ...]:
    return tuple(word for option in ServeOptions.parse(words) for word in _prepare_option(option))


class ServedModel(Frozen):
    # A Hugging Face name or a path.
    name: str
    # The user's, of `vllm serve`.
    options: tuple[str, ...] = ()
    # All the options of the line that `setup` printed, and the variables before it.
    line: tuple[str, ...] = Field((), exclude_if=is_unset)
    variables: dict[str, str] = Field({}, exclude_if=is_unset)

    def prepare_for_storing(self) -> Self:
        """Leave out tokens and keys, and make each path one that is right from any folder."""
        words = {"options": _prepare_options(self.options), "line": _prepare_options(self.line)}
        return self.model_copy(update={"name": name_for_serving(self.name), **words})


class InstallRecord(Frozen):
    wheel: str
    profile: Profile
    # Release 0.1.0 wrote none of the rest.
    python: MinorField | None = None
    # The wheel's.
    cuda: MinorField | None = None
    # The driver's, for which `setup` chose the wheel.
    driver_cuda: MinorField | None = Field(None, exclude_if=is_unset)
    # One that the user named.
    torch_index: str | None = None
    extras: tuple[str, ...] = ()
    # From `--with`, with a git ref replaced by its commit.
    requirements: tuple[str, ...] = ()
    models: tuple[ServedModel, ...] = ()
    # The packages that this vLLM or an earlier one needed. Any other is the user's own.
    brought: tuple[str, ...] = ()
    # The packages in kiln/cuda.
    nvcc: Pins = ()


def merge_models(models: Iterable[ServedModel]) -> tuple[ServedModel, ...]:
    """Keep each model once, with the last options that it was given."""
    return tuple({model.name: model for model in models}.values())


def read_record(venv: Path) -> InstallRecord | None:
    """Read the environment's record, if it has one. A damaged one must not stand in the way of an update."""
    if not (path := venv / RECORD).is_file():
        return None
    try:
        return InstallRecord.model_validate_json(path.read_bytes())
    except ValidationError:
        get_reporter().warn(f"{path} cannot be read, so the models, extras and --with of earlier installs are lost.")
        return None
