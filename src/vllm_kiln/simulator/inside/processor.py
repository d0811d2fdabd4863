"""A made-up tokenizer and processor, for a model with a tower of which only the config is at hand."""

import importlib
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

_TOKEN = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
_TOKEN_KEY = re.compile(r"(\w+)_token_(id|index)")
_KINDS = ("image", "video", "audio")
# A processor's setting, by the key of the config that must agree with it. The rest keep Transformers' defaults.
_SETTINGS = {
    "patch_size": "patch_size",
    "temporal_patch_size": "temporal_patch_size",
    "spatial_merge_size": "merge_size",
    "num_mel_bins": "feature_size",
}


def _list_placeholders(model_config: Any) -> dict[str, list[str]]:
    """List the tokens with which vLLM marks the place of each kind of media in a prompt."""
    model, _ = importlib.import_module("vllm.model_executor.model_loader").get_model_architecture(model_config)
    placeholders = {}
    for kind in _KINDS:
        with suppress(ValueError):
            placeholders[kind] = _TOKEN.findall(model.get_placeholder_str(kind, 1) or "")
    return placeholders


def _name_tokens(config: Any, placeholders: dict[str, list[str]]) -> tuple[dict[str, str], dict[int, str]]:
    """Give each token that the config numbers a text, by its role and by its number."""
    known = [token for tokens in placeholders.values() for token in tokens]
    numbers = {
        key[1]: number
        for part in (config.get_text_config(), config)
        for name, number in part.to_dict().items()
        if (key := _TOKEN_KEY.fullmatch(name)) and type(number) is int and number >= 0
    }
    by_number: dict[int, str] = {}
    for role, number in numbers.items():
        fitting = [token for token in known if role in token and token not in by_number.values()]
        by_number.setdefault(number, fitting[-1] if fitting else f"<{role}>")
    return {f"{role}_token": by_number[number] for role, number in numbers.items()}, by_number


def _write_tokenizer(folder: Path, model_config: Any) -> None:
    tokenizers = importlib.import_module("tokenizers")
    placeholders = _list_placeholders(model_config)
    roles, by_number = _name_tokens(model_config.hf_config, placeholders)
    unnumbered = {token for tokens in placeholders.values() for token in tokens} - {*by_number.values()}
    special = [*by_number.values(), *sorted(unnumbered)]
    others = [*tokenizers.pre_tokenizers.ByteLevel.alphabet(), *sorted(unnumbered)]
    count = max(len(others) + len(by_number), max(by_number, default=0) + 1)
    texts = (by_number.get(number) or (others.pop() if others else f"t{number}") for number in range(count))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({text: number for number, text in enumerate(texts)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    usual = {role: roles.pop(role) for role in ("bos_token", "eos_token", "pad_token") if role in roles}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "extra_special_tokens": roles, **usual}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _write_processor(folder: Path, config: Any) -> None:
    towers = (getattr(config, name, None) for name in ("vision_config", "audio_config"))
    stated = {key: value for part in (config, *filter(None, towers)) for key, value in part.to_dict().items()}
    settings = {setting: stated[key] for key, setting in _SETTINGS.items() if type(stated.get(key)) is int}
    if type(side := stated.get("image_size")) is int:
        settings |= dict.fromkeys(("size", "crop_size"), {"height": side, "width": side})  # noqa: RUF024
    for name in ("preprocessor_config.json", "video_preprocessor_config.json"):
        (folder / name).write_text(json.dumps(settings))


def make_up_missing_files(folder: Path, model_config: Any) -> bool:
    """Say whether any were missing."""
    has_tokenizer = any(folder.glob("tokenizer*"))
    has_processor = any(folder.glob("*processor_config.json"))
    if not has_tokenizer:
        _write_tokenizer(folder, model_config)
    if not has_processor:
        _write_processor(folder, model_config.hf_config)
    return not (has_tokenizer and has_processor)
