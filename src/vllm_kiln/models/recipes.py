"""vLLM's own recipe for a model, from the folder `recipes` of its source.

The keys, and the order in which their options apply, are those of SCHEMA.md in github.com/vllm-project/recipes.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, TypeVar

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from vllm_kiln.base.files import MIB
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.models.options import ServeOptions
from vllm_kiln.policy.arch import Arch

FOLDER = "recipes/models"
_GENERATIONS = {9: "hopper", 10: "blackwell", 12: "blackwell"}
# A recipe is taken to work on these unless it says otherwise. Any other GPU counts only where it is named.
_DATA_CENTRE = (9, 10)
# What a recipe says of these has been tried on its own GPUs only.
_FOR_ITS_GPUS = r"backend|kv-cache-dtype|attention-config|compilation-config|quantization-config"
_DRAFTING = "spec_decoding"
_Value = TypeVar("_Value")
_Word = Annotated[str, BeforeValidator(lambda value: str(value).lower() if isinstance(value, bool) else str(value))]


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_keys(cls, table: Any) -> Any:
        return {key: value for key, value in table.items() if value is not None} if isinstance(table, dict) else table


class _Layer(_Table):
    """This adds options and variables, and may have others for some GPUs. Each kind of table has its own keys."""

    args: list[_Word] = []
    base_args: list[_Word] = []
    extra_args: list[_Word] = []
    env: dict[str, _Word] = {}
    base_env: dict[str, _Word] = {}
    extra_env: dict[str, _Word] = {}
    model_id: str = ""
    hardware: dict[str, str] = {}
    hardware_overrides: dict[str, "_Layer"] = {}
    install: dict[str, Any] = {}


class _Variant(_Layer):
    vram_minimum_gb: float = 0
    supported_hardware: list[str] = []
    default_modes: dict[str, str] = {}


class _Feature(_Layer):
    modes: dict[str, "_Feature"] = {}
    default_mode: str = ""
    variants: list[str] = []
    strategies: list[str] = []


class _Dependency(_Table):
    command: str
    optional: bool = False
    brand: str | list[str] = "NVIDIA"


class _File(_Layer):
    meta: _Layer = _Layer()
    model: _Layer
    variants: dict[str, _Variant]
    features: dict[str, _Feature] = {}
    opt_in_features: list[str] = []
    hardware_opt_in_features: dict[str, list[str]] = {}
    strategy_overrides: dict[str, _Layer] = {}
    dependencies: list[_Dependency] = []


def _pick(table: Mapping[str, _Value], keys: Sequence[str]) -> _Value | None:
    return next((table[key] for key in keys if key in table), None)


@dataclass(frozen=True)
class Serving:
    """This is what a recipe says for one kind of GPU."""

    options: ServeOptions
    variables: dict[str, str]
    # The recipe is written for this GPU, and not only for the model.
    knows_gpu: bool
    # Its options for this GPU work only in a container image with other kernels, and are left out.
    needs_image: bool


@dataclass(frozen=True)
class Recipe:
    # Of its file, in the source.
    path: str
    file: _File
    variant_name: str

    @property
    def variant(self) -> _Variant:
        return self.file.variants[self.variant_name]

    @property
    def least_gb(self) -> float:
        return self.variant.vram_minimum_gb

    def list_copies(self) -> dict[str, float]:
        """List the least memory of each copy of the model, by its name."""
        variants = self.file.variants.values()
        return {variant.model_id or self.file.model.model_id: variant.vram_minimum_gb for variant in variants}

    def list_install_commands(self) -> list[str]:
        return [need.command for need in self.file.dependencies if not need.optional and "NVIDIA" in need.brand]

    def _choose_mode(self, name: str, feature: _Feature, keys: Sequence[str]) -> _Feature | None:
        def is_offered(mode: _Feature) -> bool:
            is_supported = _pick(mode.hardware, [*keys, "default"]) != "unsupported"
            return is_supported and self.variant_name in (mode.variants or [self.variant_name])

        if not is_offered(feature) or (feature.strategies and "single_node_tp" not in feature.strategies):
            return None
        offered = {key: mode for key, mode in feature.modes.items() if is_offered(mode)}
        preferred = [self.variant.default_modes.get(name, ""), feature.default_mode, *offered]
        return _pick(offered, preferred) if feature.modes else feature

    def _list_features(self, keys: Sequence[str]) -> Iterator[_Layer]:
        # Speculative decoding takes memory, and kernels that not every GPU has.
        off = {*self.file.opt_in_features} - {*self.variant.default_modes}
        off |= {*(_pick(self.file.hardware_opt_in_features, keys) or ())} if keys else {_DRAFTING}
        for name, feature in self.file.features.items():
            if name not in off and (mode := self._choose_mode(name, feature, keys)):
                own = _pick(mode.hardware_overrides, keys) or _Layer()
                yield _Layer(args=own.args if "args" in own.model_fields_set else mode.args, env=own.env or mode.env)

    def choose_serving(self, gpu: Arch, names: Sequence[str]) -> Serving:
        """Choose the options for a GPU that recipes call by these `names`, the most exact first."""
        variant = self.variant
        exact = _pick(variant.hardware_overrides, names)
        status = _pick(self.file.meta.hardware, names)
        is_listed = status != "unsupported" and (bool(status) or gpu.major in _DATA_CENTRE)
        spellings = {*names, f"arch:sm{gpu.major}{gpu.minor}"}
        is_eligible = not variant.supported_hardware or not spellings.isdisjoint(variant.supported_hardware)
        needs_image = bool(exact and exact.install.get("pip") is False)
        is_known = bool(exact or _pick(self.file.hardware_overrides, names) or (is_listed and is_eligible))
        keys = [*names, _GENERATIONS.get(gpu.major, ""), "nvidia"] if is_known and not needs_image else []
        strategy = self.file.strategy_overrides.get("single_node_tp", _Layer())
        by_generation = [_pick(self.file.hardware_overrides, keys), _pick(variant.hardware_overrides, keys[-2:])]
        replacement = _pick(strategy.hardware_overrides, keys)
        # A table for the very GPU adds to that of its generation, which the strategy's own one replaces.
        if replacement and _pick(strategy.hardware_overrides, keys[-2:]):
            by_generation = []
        for_gpu = [strategy, *by_generation, replacement, exact] if keys else []
        options = ServeOptions.parse(variant.base_args or self.file.model.base_args)
        variables = dict(self.file.model.base_env)
        for layer in filter(None, [variant, *for_gpu, *self._list_features(keys)]):
            added = ServeOptions.parse([*layer.extra_args, *layer.args])
            options |= added if keys else added.without(added.matching(_FOR_ITS_GPUS))
            variables |= layer.extra_env | layer.env
        # One that refers to another variable is for a cluster's network.
        plain = {name: text for name, text in variables.items() if name.isidentifier() and "$" not in text}
        return Serving(options, plain, bool(keys), needs_image)


def _read_file(path: Path, text: bytes) -> _File | None:
    try:
        return _File.model_validate(yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    except (yaml.YAMLError, ValidationError, RecursionError):
        get_reporter().warn(f"The recipe {path} has a form that vllm-kiln does not know, and is passed over.")
        return None


def _guess_hub_name(model: str) -> str:
    """Take a folder as the model that it is named for: ORG/NAME, ORG--NAME or a snapshot in Hugging Face's cache."""
    path = re.sub(r"/snapshots/[^/]+$", "", model.lower().rstrip("/")).replace("--", "/")
    return "/".join(PurePosixPath(path).parts[-2:])


def find_recipe(tree: Path, model: str) -> Recipe | None:
    """Find the recipe of a model's name or, for an absolute path, of the model that the folder is named for."""
    name = _guess_hub_name(model)
    repository = name.rpartition("/")[2]
    found: dict[str, Recipe] = {}
    for path in sorted((tree / FOLDER).glob("*/*.yaml"), key=lambda path: (path.stem.lower() != repository, path)):
        text = path.read_bytes() if path.stat().st_size <= MIB else b""
        if f"/{repository}".encode(errors="replace") in text.lower() and (file := _read_file(path, text)):
            for key, variant in file.variants.items():
                recipe = Recipe(path.relative_to(tree).as_posix(), file, key)
                found.setdefault((variant.model_id or file.model.model_id).lower(), recipe)
    # `hf download --local-dir` leaves the publisher out.
    namesakes = [recipe for known, recipe in found.items() if known.endswith(f"/{repository}")]
    return found.get(name) or (namesakes[0] if model.startswith("/") and len(namesakes) == 1 else None)
