"""A made-up tokenizer and processor, for a model with a tower of which only the config is at hand."""

import importlib
import inspect
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

_TOKEN = re.compile(r"<[^<>]+>|\[[A-Z_]+\]|\]<\][\w ]+\[>\[")
_TOKEN_KEY = re.compile(r"(\w+)_token_(id|index)")
_VOCABULARY = re.compile(r"^(tokenizer|vocab|tekken)\.|tiktoken")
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


def _read_default_tokens(model_type: str) -> dict[str, str]:
    """Read the tokens that Transformers' processor for this type looks for, by their roles."""
    name = importlib.import_module("transformers.models.auto.processing_auto").PROCESSOR_MAPPING_NAMES.get(model_type)
    processor = getattr(importlib.import_module("transformers"), name or "", None)
    parameters = inspect.signature(processor).parameters.values() if processor else ()
    return {
        each.name: each.default for each in parameters if each.name.endswith("_token") and type(each.default) is str
    }


def _name_tokens(
    config: Any, placeholders: dict[str, list[str]], defaults: dict[str, str], more_roles: list[str]
) -> tuple[dict[str, str], dict[int, str]]:
    """Give a text to each token that the config numbers and to `more_roles`, by role and by number."""
    known = [token for tokens in placeholders.values() for token in tokens]
    numbers = {
        key[1]: number
        for part in (config.get_text_config(), config)
        for name, number in part.to_dict().items()
        if (key := _TOKEN_KEY.fullmatch(name)) and type(number) is int and number >= 0
    }
    by_number: dict[int, str] = {}

    def name(role: str) -> str:
        fitting = [token for token in known if role in token.lower() and token not in by_number.values()]
        return fitting[-1] if fitting else defaults.get(f"{role}_token", f"<{role}>")

    roles = {f"{role}_token": by_number.setdefault(number, name(role)) for role, number in numbers.items()}
    return {role: name(role.removesuffix("_token")) for role in more_roles} | roles, by_number


def _write_tokenizer(folder: Path, model_config: Any, missed: list[str]) -> None:
    tokenizers = importlib.import_module("tokenizers")
    placeholders = _list_placeholders(model_config)
    defaults = _read_default_tokens(model_config.hf_config.model_type)
    more_roles = [each for each in missed if each.isidentifier()]
    roles, by_number = _name_tokens(model_config.hf_config, placeholders, defaults, more_roles)
    wanted = {*defaults.values(), *roles.values(), *missed}.union(*placeholders.values())
    unnumbered = wanted - {*by_number.values(), *more_roles}
    special = [*by_number.values(), *sorted(unnumbered)]
    others = [*tokenizers.pre_tokenizers.ByteLevel.alphabet(), *sorted(unnumbered)]
    count = max(len(others) + len(by_number), max(by_number, default=0) + 1)
    texts = (by_number.get(number) or (others.pop() if others else f"t{number}") for number in range(count))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({text: number for number, text in enumerate(texts)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    usual: dict[str, str] = {role: roles.pop(role) for role in ("bos_token", "eos_token", "pad_token") if role in roles}
    settings: dict[str, object] = {"tokenizer_class": "PreTrainedTokenizerFast", "extra_special_tokens": roles, **usual}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _borrow_image_processor(model_type: str) -> dict[str, str]:
    """Name the image processor of a kindred model, where Transformers has none for this one's type."""
    processors = importlib.import_module("transformers.models.auto.processing_auto").PROCESSOR_MAPPING_NAMES
    for_images = importlib.import_module("transformers.models.auto.image_processing_auto").IMAGE_PROCESSOR_MAPPING_NAMES
    kin = [other for other, name in processors.items() if name == processors.get(model_type) and other in for_images]
    if model_type in for_images or not kin:
        return {}
    names = for_images[kin[0]]
    return {"image_processor_type": next(filter(None, names.values() if isinstance(names, dict) else names))}


def _write_processor(folder: Path, config: Any) -> None:
    towers = (getattr(config, name, None) for name in ("vision_config", "audio_config"))
    stated = {key: value for part in (config, *filter(None, towers)) for key, value in part.to_dict().items()}
    settings = {setting: stated[key] for key, setting in _SETTINGS.items() if type(stated.get(key)) is int}
    if type(side := stated.get("image_size")) is int:
        settings |= dict.fromkeys(("size", "crop_size"), {"height": side, "width": side})  # noqa: RUF024
    (folder / "video_preprocessor_config.json").write_text(json.dumps(settings))
    (folder / "preprocessor_config.json").write_text(json.dumps(settings | _borrow_image_processor(config.model_type)))


def make_up_missing_files(folder: Path, model_config: Any, tokens: list[str]) -> bool:
    """Say whether any were missing. `tokens` are the texts and roles that earlier starts looked for in vain."""
    has_tokenizer = any(_VOCABULARY.search(file.name) for file in folder.iterdir())
    has_processor = any(folder.glob("*processor_config.json"))
    if not has_tokenizer:
        _write_tokenizer(folder, model_config, tokens)
    if not has_processor:
        _write_processor(folder, model_config.hf_config)
    return not (has_tokenizer and has_processor)
