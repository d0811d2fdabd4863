"""A model's config, cut down to its first layers: as few as still include one of each kind."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
# Keys whose number is the first layer of another kind, and keys whose number is the period of a pattern.
_THRESHOLD = re.compile(r"first_k_dense_replace|num_(dense|hash)_layers|moe_(layer_)?start_(index|layer)")
_PERIOD = re.compile(r"\w+_(interval|period|freq|step|pattern)|layer_group_size")
_LAYER_IN_NAME = re.compile(r"\b(layers|h)\.(\d{1,4})\b")
_LAYER_IN_JSON = re.compile(r'("[^"]{0,200}?\blayers\\{0,2}\.)(\d{1,4})\b')
_OF_A_TOWER = re.compile(r"vis|audio|tower|encoder|mtp")
_MOST_LAYERS = 1000
_FEWEST = 2
# Where a model with towers keeps the config of its language part.
_TEXT_PARTS = ("text_config", "llm_config", "language_config", "thinker_config")
# A list may go on, by a few entries, over the layers that predict further tokens.
_MOST_EXTRA_LAYERS = 4
# Unless told otherwise, EAGLE-3 reads layers 2, n/2 and n-3 of its target, which must differ.
_EAGLE3_LAYERS = 7
Config = dict[str, Any]


def _walk(value: object) -> Iterator[tuple[str, Any]]:
    """Give every key and value at any depth. A text in a list counts as a key."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield key, inner
            yield from _walk(inner)
    elif isinstance(value, list):
        for inner in value:
            yield from [(inner, None)] if isinstance(inner, str) else _walk(inner)


def _is_per_layer(key: str, value: Any, count: int) -> bool:
    if isinstance(value, str):
        return "pattern" in key and len(value) == count
    if not isinstance(value, list):
        return False
    # With many layers, a list of just that length is no accident, whatever it is called.
    is_long = count > 2 * _MOST_EXTRA_LAYERS
    if re.search("layer|pattern|block|ratios", key):
        return count <= len(value) <= count + is_long * _MOST_EXTRA_LAYERS
    return is_long and len(value) == count and not re.search("token|factor|ignore|modules|targets", key)


def _list_named_layers(key: str, value: Any) -> list[int]:
    """List the layers that a key singles out by number, in a list or in a text such as "3,4,5"."""
    if isinstance(value, str) and re.fullmatch(r"\d{1,4}(, ?\d{1,4})+", value):
        value = list(map(int, value.split(",")))
    is_named = "layer" in key and isinstance(value, list) and all(isinstance(item, int) for item in value)
    return value if is_named else []


def _classify_layers(config: Config, count: int, quantisation: object, first: int) -> list[list[object]]:
    kinds: list[list[object]] = [[] for _ in range(count)]
    for key, value in _walk(config):
        named = _list_named_layers(key, value)
        for layer, kind in enumerate(kinds):
            if _is_per_layer(key, value, count):
                kind.append(value[layer])
            elif named:
                kind.append(layer + first in named)
            elif isinstance(value, int) and _THRESHOLD.fullmatch(key):
                kind.append(layer < value)
            elif isinstance(value, int) and _PERIOD.fullmatch(key) and 0 < value <= count:
                kind.append(layer % value)
    if config.get("use_sliding_window") and type(first_sliding := config.get("max_window_layers")) is int:
        for layer, kind in enumerate(kinds):
            kind.append(layer < first_sliding)
    # A layer may be quantised in a way of its own, or not at all.
    for name, scheme in sorted(_walk(quantisation), key=repr):
        if (layer_name := _LAYER_IN_NAME.search(name)) and int(layer_name[2]) < count:
            kinds[int(layer_name[2])].append((_LAYER_IN_NAME.sub("", name), scheme))
    return kinds


def _count_to_last_new_kind(kinds: Sequence[object]) -> int:
    names = list(map(repr, kinds))
    return max((names.index(name) + 1 for name in names), default=0)


def count_fewest_layers(layer_types: Sequence[object] | None, speculation: str | None, draft: Config) -> int:
    """Count what the config does not show: the kinds that its class fills in, and the layers that a draft reads."""
    read = (number for key, value in _walk(draft) if key.endswith("_ids") for number in _list_named_layers(key, value))
    is_eagle3 = "eagle3" in f"{speculation} {draft.get('architectures')}".lower() or "draft_vocab_size" in draft
    fewest = _EAGLE3_LAYERS if is_eagle3 else _FEWEST
    return max(fewest, _count_to_last_new_kind(layer_types or ()), *(number + 2 for number in read))


def renumber(settings: Config, count: int, kept: int) -> Config:
    """Have names follow the layers that predict further tokens, which vLLM numbers on from the last that is kept."""

    def rename(name: re.Match[str]) -> str:
        layer = int(name[2])
        if layer < kept or _OF_A_TOWER.search(name[1]):
            return name[0]
        return f"{name[1]}{layer - count + kept if layer >= count else layer + _MOST_LAYERS}"

    return dict(json.loads(_LAYER_IN_JSON.sub(rename, json.dumps(settings))))


def _cut_lists(config: Config, count: int, kept: int) -> Config:
    cut = dict(config)
    for key, value in config.items():
        if _is_per_layer(key, value, count):
            cut[key] = value[:kept] + value[count:]
        elif isinstance(value, dict) and not (key == "quantization_config" or value.keys() & {*_COUNTS, "depth"}):
            cut[key] = _cut_lists(value, count, kept)
    return cut


def shrink(
    config: Config, quantisation: object = None, fewest: int = _FEWEST, text_layers: int | None = None
) -> tuple[Config, int | None]:
    """Cut it down, and say how many layers are left. No layer changes its number, so what names one stays true.

    `text_layers` is for a language part that does not state its own count.
    """
    quantisation = [config.get("quantization_config"), quantisation]
    if part := next((part for part in _TEXT_PARTS if isinstance(config.get(part), dict)), None):
        text = config[part]
        if text_layers and not text.keys() & {*_COUNTS, *_TEXT_PARTS}:
            text = text | {"num_hidden_layers": text_layers}
        shrunk, kept = shrink(text, quantisation, fewest, text_layers)
        return config | {part: shrunk}, kept
    key = next((key for key in _COUNTS if type(config.get(key)) is int and 0 < config[key] <= _MOST_LAYERS), None)
    if key is None:
        return config, None
    count = config[key]
    # Layers that borrow another's KV cache are counted from the end.
    if config.get("num_kv_shared_layers"):
        return config, count
    # Some models count their layers from 1.
    needed = (_count_to_last_new_kind(_classify_layers(config, count, quantisation, first)) for first in (0, 1))
    kept = min(count, max(_FEWEST, fewest, *needed))
    return _cut_lists(config, count, kept) | {key: kept}, kept
