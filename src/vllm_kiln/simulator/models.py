"""The models to rehearse: the user's, or the samples that ship for each kernel family."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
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
from vllm_kiln.simulator.shrink import shrink

SAMPLE = "sample:"
_CONTEXT_TOKENS = 2048


@dataclass(frozen=True)
class Model:
    name: str
    # config.json and what goes with it, by file name.
    files: dict[str, dict[str, Any]]
    # For vLLM's LLM class.
    options: dict[str, Any] = field(default_factory=dict)

    def write_shrunk(self, folder: Path) -> int | None:
        """Write its files with fewer layers, and say how many are left."""
        config, layers = shrink(self.files["config.json"], {**self.files, "config.json": None})
        folder.mkdir()
        for name, content in (self.files | {"config.json": config}).items():
            (folder / name).write_text(json.dumps(content))
        return layers

    def list_lacking_families(self, profile: Profile, subject: Subject) -> tuple[str, ...]:
        """List the families that a build for this model would keep, and that this wheel leaves out."""
        needed = find_needed_families(self.files, self.name, profile)
        return tuple(name for name in subject.left_out.families if name in needed)

    def make_engine_options(self) -> dict[str, Any]:
        config = self.files["config.json"]
        text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
        limits = (text[key] for key in ("max_position_embeddings", "n_positions") if type(text.get(key)) is int)
        options: dict[str, Any] = {"max_model_len": min([_CONTEXT_TOKENS, *limits])}
        if config.keys() & {"vision_config", "audio_config"}:
            # Its encoders would need the processor's files.
            options["limit_mm_per_prompt"] = dict.fromkeys(("image", "video", "audio"), 0)
        if undetected := find_undetected_method(self.files):
            options["quantization"] = undetected[1]
        return options | self.options


class _Sample(Frozen):
    # It is rehearsed unasked if the wheel has one of these for the GPU.
    families: tuple[str, ...]
    parts: tuple[str, ...]
    options: dict[str, Any] = {}  # noqa: RUF012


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
    return Model(name, read_model_files(locate_config(name)))


def open_models(wanted: Sequence[str | Path]) -> list[Model]:
    return [_open_model(name) for name in dict.fromkeys(map(str, wanted))]


def list_called_families(profile: Profile, subject: Subject) -> list[str]:
    """List the families that this wheel should have, and that vLLM calls on the GPU."""
    kept = (family for family in profile.list_needed(subject.vllm) if family.name not in subject.left_out.families)
    return [family.name for family in kept if not family.find_refusal(profile.gpu, subject.vllm, subject.patches)]


def choose_samples(profile: Profile, subject: Subject) -> list[Model]:
    families = set(list_called_families(profile, subject))
    return [
        read_samples().model(name) for name, sample in read_samples().sample.items() if families & {*sample.families}
    ]
