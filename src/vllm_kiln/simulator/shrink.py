"""A model's config, cut down to its first layers: as few as still include one of each kind."""

import re
from collections.abc import Iterator
from typing import Any

_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
# Keys whose number is the first layer of another kind, and keys whose number is the period of a pattern.
_THRESHOLD = re.compile(r"first_k_dense_replace|num_dense_layers|moe_(layer_)?start_(index|layer)")
_PERIOD = re.compile(r"\w+_(interval|period|freq|step|pattern)|layer_group_size")
_LAYER_IN_NAME = re.compile(r"\b(layers|h)\.(\d{1,4})\b")
_FEWEST = 2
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
    names_layers = re.search("layer|pattern|block|ratios", key) and isinstance(value, list | str)
    return bool(names_layers) and len(value) == count and (isinstance(value, list) or "pattern" in key)


def _classify_layers(config: Config, count: int, quantisation: object) -> list[list[object]]:
    kinds: list[list[object]] = [[] for _ in range(count)]
    for key, value in _walk(config):
        for layer, kind in enumerate(kinds):
            if _is_per_layer(key, value, count):
                kind.append(value[layer])
            elif isinstance(value, list) and "layer" in key and all(isinstance(item, int) for item in value):
                # Some models count their layers from 1.
                kind.append((layer in value, layer + 1 in value))
            elif isinstance(value, int) and _THRESHOLD.fullmatch(key):
                kind.append(layer < value)
            elif isinstance(value, int) and _PERIOD.fullmatch(key) and 0 < value <= count:
                kind.append(layer % value)
    # A layer may be quantised in a way of its own, or not at all.
    for name, scheme in sorted(_walk(quantisation), key=repr):
        if (layer_name := _LAYER_IN_NAME.search(name)) and int(layer_name[2]) < count:
            kinds[int(layer_name[2])].append((_LAYER_IN_NAME.sub("", name), scheme))
    return kinds


def shrink(config: Config, quantisation: object = None) -> tuple[Config, int | None]:
    """Cut it down, and say how many layers are left. No layer changes its number, so what names one stays true."""
    quantisation = [config.get("quantization_config"), quantisation]
    if isinstance(text := config.get("text_config"), dict):
        shrunk, kept = shrink(text, quantisation)
        return config | {"text_config": shrunk}, kept
    key = next((key for key in _COUNTS if type(config.get(key)) is int and 0 < config[key] <= 1000), None)
    if key is None:
        return config, None
    count = config[key]
    # Layers that borrow another's KV cache are counted from the end.
    if config.get("num_kv_shared_layers"):
        return config, count
    kinds = list(map(repr, _classify_layers(config, count, quantisation)))
    kept = min(count, max(_FEWEST, *(kinds.index(kind) + 1 for kind in kinds)))
    cut = {name: value[:kept] for name, value in config.items() if _is_per_layer(name, value, count)}
    return config | cut | {key: kept}, kept
