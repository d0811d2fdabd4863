"""The models to rehearse: the user's, or the samples that ship for each kernel family."""

import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal

from vllm_kiln.base.documents import read_builtin
from vllm_kiln.base.errors import InputError, suggest_choices
from vllm_kiln.base.values import Frozen
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.kernels.subject import Subject
from vllm_kiln.models.config import find_undetected_method, read_model_files
from vllm_kiln.models.fit import find_needed_families
from vllm_kiln.models.hub import locate_config
from vllm_kiln.simulator.headers import Headers, read_headers
from vllm_kiln.simulator.other_files import SETTINGS, list_files
from vllm_kiln.simulator.shrink import shrink

SAMPLE = "sample:"
# Ours, secrets, and those that would have a rehearsal reach out or write elsewhere.
_NOT_OF_THE_ENGINE = re.compile(
    r"_(KILN|KEY|TOKEN|SECRET|DIR|PATH|ROOT|FILE|FOLDER|HOST|PORT|IP|URL|SERVER|LOGGING|MODELSCOPE|DP)(_|$)"
)


@dataclass(frozen=True)
class Model:
    name: str
    # config.json and what goes with it, by file name.
    files: dict[str, dict[str, Any]]
    # What follows `vllm serve MODEL`, and the environment variables that go before it.
    serve_options: tuple[str, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    # Where its config.json lies.
    folder: Path | None = None

    @property
    def quantization(self) -> str | None:
        """Name its method, if vLLM would not see by itself that it is quantised."""
        return undetected[1] if (undetected := find_undetected_method(self.files)) else None

    def write(self, folder: Path, fewest_layers: int | None, count: int | None = None) -> int | None:
        """Write its files, cut down unless `fewest_layers` is None, and say how many layers are left.

        `count` is the number of its layers, for a config that leaves that to its class.
        """
        config = self.files["config.json"]
        shrunk, layers = shrink(config, {**self.files, "config.json": None}, fewest_layers or 0, count)
        folder.mkdir()
        for name, content in (self.files | {"config.json": config if fewest_layers is None else shrunk}).items():
            (folder / name).write_text(json.dumps(content))
        self.copy_files(folder, SETTINGS)
        return None if fewest_layers is None else layers

    def copy_files(self, folder: Path, patterns: Sequence[str]) -> None:
        """Add those that the folder lacks."""
        if source := self.folder:
            for file in list_files(self.name, source, patterns):
                if not (copy := folder / file.relative_to(source)).exists():
                    copy.parent.mkdir(exist_ok=True)
                    shutil.copyfile(file, copy)

    @cached_property
    def headers(self) -> Headers | None:
        """This is None if they are not at hand. A sample has no tensors to tell of."""
        return (read_headers(self.name, self.folder) or None) if self.folder else {}

    def has_its_code_in(self, folder: Path) -> bool:
        """Say whether each module that its config names is there. One in another repository is not."""
        named = re.findall(r'"([^"]+)\.\w+"', json.dumps(self.files["config.json"].get("auto_map")))
        return {*named} <= {file.stem for file in folder.glob("*.py")}

    def list_lacking_families(self, profile: Profile, subject: Subject) -> tuple[str, ...]:
        """List the families that this model is known to need, and that this wheel leaves out."""
        needed = find_needed_families(self.files, self.name, profile, in_doubt=False)
        return tuple(name for name in subject.left_out.families if name in needed)


class _Sample(Frozen):
    # It is rehearsed unasked if the wheel has one of these for the GPU.
    families: tuple[str, ...]
    parts: tuple[str, ...]
    options: tuple[str, ...] = ()


class _Samples(Frozen):
    format: Literal[1]
    part: dict[str, dict[str, Any]]
    sample: dict[str, _Sample]

    def model(self, name: str) -> Model:
        if name not in self.sample:
            raise InputError(f"There is no sample '{name}'.", suggest_choices(name, self.sample))
        config = {key: value for part in self.sample[name].parts for key, value in self.part[part].items()}
        return Model(SAMPLE + name, {"config.json": config}, self.sample[name].options)


@cache
def read_samples() -> _Samples:
    return read_builtin(_Samples, Path(__file__).with_name("samples.toml"))


def _open_model(name: str) -> Model:
    if name.lower().startswith(SAMPLE):
        return read_samples().model(name.lower().removeprefix(SAMPLE))
    config = locate_config(name)
    return Model(name, read_model_files(config), folder=config if config.is_dir() else config.parent)


def read_shell_variables() -> dict[str, str]:
    """Read the user's settings of vLLM, which a server started from the same shell would have too."""
    given = {name: value for name, value in os.environ.items() if name.startswith("VLLM_")}
    return {name: value for name, value in given.items() if not _NOT_OF_THE_ENGINE.search(name) and "/" not in value}


def open_models(
    wanted: Sequence[str | Path], serve_options: Sequence[str] = (), variables: Mapping[str, str] | None = None
) -> list[Model]:
    """Open each model. The options come after a sample's own, and so win."""
    return [
        replace(model, serve_options=(*model.serve_options, *serve_options), variables=variables or {})
        for model in map(_open_model, dict.fromkeys(map(str, wanted)))
    ]


def find_draft(speculation: Mapping[str, Any]) -> Model | None:
    """Open the draft model of vLLM's `--speculative-config`, whose `model` may also name a method or a class."""
    name = speculation.get("model")
    if not isinstance(name, str) or speculation.get("method") == "custom_class":
        return None
    is_method = "/" not in name and (name.strip("[]") in ("ngram", speculation.get("method")))
    return None if is_method else _open_model(name)


def list_called_families(profile: Profile, subject: Subject) -> list[str]:
    """List the families that this wheel should have, and that vLLM calls on the GPU."""
    kept = (family for family in profile.list_needed(subject.vllm) if family.name not in subject.left_out.families)
    return [family.name for family in kept if not family.find_refusal(profile.gpu, subject.vllm, subject.patches)]


def choose_samples(profile: Profile, subject: Subject) -> list[Model]:
    families = set(list_called_families(profile, subject))
    return [
        read_samples().model(name) for name, sample in read_samples().sample.items() if families & {*sample.families}
    ]
