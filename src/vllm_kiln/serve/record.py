"""What `install` was asked for, which it keeps in the environment for the next update and in the lock."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from pydantic import ValidationError

from vllm_kiln.base.progress import get_reporter
from vllm_kiln.base.redaction import redact
from vllm_kiln.base.values import Frozen, MinorField
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.wheels.package import Pins

RECORD = "kiln/install.json"
_SECRET_OPTION = re.compile(r"--(hf[-_]token|api[-_]key)(=|$)")


class ServedModel(Frozen):
    # A Hugging Face name or a path.
    name: str
    # Of `vllm serve`.
    options: tuple[str, ...] = ()

    def prepare_for_storing(self) -> Self:
        """Leave out tokens and keys, and make a path one that is right from any folder."""
        kept = []
        is_secret = False
        for word in self.options:
            if word.startswith("--"):
                is_secret = _SECRET_OPTION.match(word) is not None
            if not is_secret:
                kept.append(redact(word))
        name = str(Path(self.name).absolute()) if Path(self.name).exists() else self.name
        return type(self)(name=name, options=tuple(kept))


class InstallRecord(Frozen):
    wheel: str
    profile: Profile
    # Release 0.1.0 wrote none of the rest.
    python: MinorField | None = None
    # The wheel's.
    cuda: MinorField | None = None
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
    return tuple({model.name: model for model in map(ServedModel.prepare_for_storing, models)}.values())


def read_record(venv: Path) -> InstallRecord | None:
    """Read the environment's record, if it has one. A damaged one must not stand in the way of an update."""
    if not (path := venv / RECORD).is_file():
        return None
    try:
        return InstallRecord.model_validate_json(path.read_bytes())
    except ValidationError:
        get_reporter().warn(f"{path} cannot be read, so the models, extras and --with of earlier installs are lost.")
        return None
