"""What a model's config.json, and the files beside it, say about the quantisation kernels that it will call."""

import json
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm_kiln.base.errors import InputError, refusing
from vllm_kiln.base.files import expand_user
from vllm_kiln.base.values import ensure_list
from vllm_kiln.models.scheme import DamagedError, Scheme, normalise
from vllm_kiln.models.scheme_methods import Settings, read_schemes
from vllm_kiln.models.selection import Needs

# By file name.
ModelFiles = dict[str, dict[str, Any]]

MAX_CONFIG_BYTES = 64 << 20
CONFIG = "config.json"
MODELOPT_SIDECAR = "hf_quant_config.json"
# vLLM reads these only if it is told the method.
_SIDECAR_METHODS = {"quantize_config.json": "gptq", "quant_config.json": "awq", "quantization_config.json": "inc"}
SIDECARS = (MODELOPT_SIDECAR, *_SIDECAR_METHODS)
# Stands among a model's files for the sidecars that could not be asked for.
UNSEEN = "*.json"
_WEIGHTS = ("*.safetensors", "*.bin", "*.pt")
_REMEDY = "Give a model's name on Hugging Face, such as Qwen/Qwen3-8B, its folder or its config.json."
_QUANTISATION_KEYS = ("quantization_config", "compression_config", "quantization")
_EXPERT_KEY = re.compile(r"expert|moe")
# A config may leave the number of experts to its class's default.
_EXPERT_TYPE = re.compile(r"moe|mixtral|gpt_?oss|deepseek|dbrx|llama4")


def _read_json(path: Path) -> dict[str, Any]:
    if not path.exists() and path.with_name("params.json").exists():
        message = f"{path.parent} is in Mistral's own format, which vLLM can serve and vllm-kiln cannot read."
        raise InputError(
            message, "Leave the model out: a whole wheel serves it. Or give a copy that has a config.json."
        )
    if not path.exists():
        raise InputError(f"{path} does not exist.", _REMEDY)
    if not path.is_file() or path.stat().st_size > MAX_CONFIG_BYTES:
        raise InputError(f"{path} is not a file of at most 64 MiB.", _REMEDY)
    with refusing((ValueError, RecursionError), f"{path} is not JSON:", _REMEDY):
        config = json.loads(path.read_bytes())
    if not isinstance(config, dict):
        raise InputError(f"{path} is not a JSON object.", _REMEDY)
    return config


def read_model_files(path: Path) -> ModelFiles:
    """Read a model's config and the quantisation settings beside it. `path` is the config or its folder."""
    path = path / CONFIG if path.is_dir() else path
    config = _read_json(path)
    if not config.keys() & {"model_type", "architectures", "hidden_size", *_QUANTISATION_KEYS}:
        raise InputError(f"{path} is not a model's config: it has no model_type or architectures.", _REMEDY)
    return {CONFIG: config} | {
        name: _read_json(path.with_name(name)) for name in SIDECARS if path.with_name(name).exists()
    }


def _walk_items(config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Give a config's keys and values, and then those of its parts, such as the text_config of a multimodal model."""
    parts = deque([config])
    while parts:
        for key, value in parts.popleft().items():
            yield key, value
            if key not in _QUANTISATION_KEYS:
                parts.extend(part for part in ensure_list(value) if isinstance(part, dict))


def _has_experts(config: dict[str, Any]) -> bool:
    return any(
        _EXPERT_TYPE.search(normalise(value)) if key in ("model_type", "architectures") else _EXPERT_KEY.search(key)
        for key, value in _walk_items(config)
        if value and value != "0"
    )


def find_value(config: dict[str, Any], *keys: str) -> Any:
    """Find the first value that one of these keys has, in the config or in a part of it."""
    return next((value for key, value in _walk_items(config) if key in keys and value), None)


def list_stated_settings(config: dict[str, Any]) -> list[Any]:
    """List the quantisation settings in the config itself, outermost first."""
    return [value for key, value in _walk_items(config) if key in _QUANTISATION_KEYS and value]


def _flatten(settings: Settings) -> Settings:
    """Bring up the settings that ModelOpt's own file keeps one level down."""
    inner = settings.get("quantization")
    return settings | inner if isinstance(inner, dict) else settings


def find_undetected_method(files: ModelFiles) -> tuple[str, str] | None:
    """Find the sidecar and its method, if vLLM will see that the model is quantised only with `--quantization`."""
    if list_stated_settings(files[CONFIG]) or files.get(MODELOPT_SIDECAR):
        return None
    for name, method in _SIDECAR_METHODS.items():
        if settings := files.get(name):
            return name, str(settings.get("quant_method") or ("awq" if "w_bit" in settings else method))
    return None


def _collect_settings(files: ModelFiles) -> list[Settings]:
    if undetected := find_undetected_method(files):
        return [files[undetected[0]] | {"quant_method": undetected[1]}]
    config = files[CONFIG]
    modelopt = _flatten(files.get(MODELOPT_SIDECAR, {}))
    found = []
    for stated in list_stated_settings(config) or ([modelopt] if modelopt else []):
        if not isinstance(stated, dict):
            raise DamagedError("its settings are not a JSON object")
        settings = _flatten(stated)
        method = normalise(settings.get("quant_method"))
        if not method or method.startswith("modelopt") or settings.get("quant_algo"):
            settings = modelopt | {key: value for key, value in settings.items() if value}
        if method == "deepseek_v4_fp8" or (
            method == "fp8" and normalise(config.get("model_type")).startswith("deepseek_v4")
        ):
            settings = {"expert_dtype": dict(_walk_items(config)).get("expert_dtype", "fp4")} | settings
        found.append(settings)
    return found


def list_methods(files: ModelFiles) -> list[str]:
    """List the quantisation methods that a model names. Call `find_schemes` first, which refuses damaged settings."""
    return [method for settings in _collect_settings(files) if (method := normalise(settings.get("quant_method")))]


def asks_for_fp8_kv_cache(files: ModelFiles) -> bool:
    return any(
        normalise(settings.get("kv_cache_quant_algo")) == "fp8" or settings.get("kv_cache_scheme")
        for settings in _collect_settings(files)
    )


def find_schemes(files: ModelFiles, name: str) -> list[Scheme]:
    """Find a model's schemes. One that shows no quantisation has none."""
    config = files[CONFIG]
    message = f"{name}: vLLM cannot read this form of quantisation:"
    with refusing(DamagedError, message, "Download the model's config again, or name the kernels with --families."):
        settings = _collect_settings(files)
        if settings and "inkling2" in normalise(config.get("architectures")):
            return [Scheme.unknown("vLLM chooses Inkling2's kernels tensor by tensor")]
        if config.get("text_model_id") and not config.get("text_config"):
            return [Scheme.unknown("the config of its language model is in another repository")]
        return [scheme for each in settings for scheme in read_schemes(each, _has_experts(config))]


def may_lack_sidecar(files: ModelFiles, name: str) -> bool:
    """Say whether a config that shows no quantisation was read without the other files of its model."""
    if files.keys() - {CONFIG, UNSEEN} or list_stated_settings(files[CONFIG]):
        return False
    path = expand_user(name)
    folder = path if path.is_dir() else path.parent
    return UNSEEN in files or (path.exists() and not any(any(folder.glob(pattern)) for pattern in _WEIGHTS))


def find_needs(files: ModelFiles, name: str) -> Needs:
    schemes = find_schemes(files, name)
    return Needs(
        frozenset().union(*(scheme.formats for scheme in schemes)),
        _has_experts(files[CONFIG]),
        blockwise=any(scheme.blockwise for scheme in schemes),
        unsure=may_lack_sidecar(files, name) or any(scheme.doubt for scheme in schemes),
    )
