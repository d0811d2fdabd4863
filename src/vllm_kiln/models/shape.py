"""What a model's config says about the instances of a kernel that it will launch."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from vllm_kiln.models.config import CONFIG, ModelFiles, find_needs, find_schemes
from vllm_kiln.models.scheme import Scheme, normalise

_HEAD_SIZE = re.compile(r"head_?(dim|size)|kv_channels")
# Any other table in a config may describe a further network, such as a vision tower.
_PLAIN_TABLE = re.compile(r"rope|quantization|compression|label|auto_map|task_specific|transformers\.js|generation")
# A config need not show all that vLLM runs: a tower, the experts or the head size may be fixed in code. These
# architectures are known to be one network for text. The first kind divides its width where it states no head size.
_DIVIDING = "Llama Mistral Mixtral Qwen2 Qwen2Moe Phi3 Granite Olmo2 Starcoder2 InternLM2 Cohere"
_STATING = "Qwen3 Qwen3Moe Glm4Moe GptOss"
# These state it too, and vLLM runs them in bfloat16 where their config says float16.
_NEVER_FLOAT16 = "Gemma2 Gemma3 Glm4"
TEXT_ONLY = f"{_DIVIDING} {_STATING} {_NEVER_FLOAT16}"
_WEIGHTS_BY_FORMAT = {"awq": "u4", "fp8": "e4m3", "nvfp4": "e2m1", "mxfp4": "e2m1"}
_WEIGHTS_BY_BITS = {4: {"u4", "u4b8", "e2m1"}, 8: {"u8b128", "e4m3"}}


@dataclass(frozen=True)
class Shape:
    """A value that is None or empty is not known."""

    dtype: str | None
    head_sizes: frozenset[int]
    # Marlin's weight types. An unquantised model has an empty set.
    weights: frozenset[str] | None
    experts: bool
    architectures: tuple[str, ...]


def _list_tables(config: dict[str, Any]) -> list[dict[str, Any]]:
    return [value for key, value in config.items() if isinstance(value, dict) and not _PLAIN_TABLE.search(key)]


def _is_one_of(kinds: str, config: dict[str, Any]) -> bool:
    named = config.get("architectures")
    return any(named == [f"{kind}ForCausalLM"] for kind in kinds.split()) and not _list_tables(config)


def _find_dtype(config: dict[str, Any]) -> str | None:
    """Find the data type, unless it is in doubt: what vLLM makes of float32 depends on the GPU and the task."""
    tables = (config, *_list_tables(config))
    stated = {normalise(table.get(key)) for table in tables for key in ("dtype", "torch_dtype")} - {""}
    if stated == {"float16"} and _is_one_of(f"{_DIVIDING} {_STATING}", config):
        return "float16"
    return "bfloat16" if stated == {"bfloat16"} else None


def _find_head_sizes(config: dict[str, Any]) -> frozenset[int]:
    # MLA attends with sums of its sizes.
    if not _is_one_of(TEXT_ONLY if config.get("head_dim") else _DIVIDING, config) or config.get("kv_lora_rank"):
        return frozenset()
    sizes = [value for key, value in config.items() if _HEAD_SIZE.search(key) and value is not None]
    width = config.get("hidden_size")
    heads = config.get("num_attention_heads")
    if config.get("head_dim") is None:
        sizes.append(width // heads if type(width) is int and type(heads) is int and heads else None)
    return frozenset(sizes if all(type(size) is int and size > 0 for size in sizes) else ())


def _find_weights(schemes: Iterable[Scheme]) -> frozenset[str] | None:
    found: set[str] = set()
    for scheme in schemes:
        if scheme.doubt or scheme.bits not in _WEIGHTS_BY_BITS or "w4a8" in scheme.formats:
            return None
        for name in scheme.formats:
            found |= {_WEIGHTS_BY_FORMAT[name]} if name in _WEIGHTS_BY_FORMAT else _WEIGHTS_BY_BITS[scheme.bits]
    return frozenset(found)


def _list_architectures(config: dict[str, Any]) -> tuple[str, ...]:
    """List the architectures, unless there are several networks: each may be loaded by a name that is not given."""
    names = config.get("architectures")
    return tuple(map(str, names)) if isinstance(names, list) and not _list_tables(config) else ()


def find_shape(files: ModelFiles, name: str) -> Shape:
    config = files[CONFIG]
    needs = find_needs(files, name)
    weights = None if needs.unsure else _find_weights(find_schemes(files, name))
    experts = needs.experts or not _is_one_of(TEXT_ONLY, config)
    return Shape(_find_dtype(config), _find_head_sizes(config), weights, experts, _list_architectures(config))
