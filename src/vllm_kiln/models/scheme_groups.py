"""compressed-tensors and Quark, which describe the weights and activations of each group of layers."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vllm_kiln.models import limits
from vllm_kiln.models.limits import Limit
from vllm_kiln.models.scheme import MXFP8, WEIGHTS_ONLY, Scheme, normalise, read_bits

_MX_GROUP = 32
_EXPERTS = re.compile(r"(?<!shared_)experts|moe|mlp", re.IGNORECASE)
_ATTENTION = re.compile(r"attn|attention|mixer", re.IGNORECASE)
_ENCODER = re.compile(r"vis(ual|ion)|audio", re.IGNORECASE)


def _limit_linear_layers(limit: Limit, targets: list[Any], ignored: list[Any], experts: bool) -> tuple[Limit, ...]:
    """Say how sure a limit is. Experts have their own kernels, so a model that quantises nothing else escapes it."""
    spared = any(_ATTENTION.search(name) and not _ENCODER.search(name) for name in map(str, ignored))
    only_experts = bool(targets) and all(_EXPERTS.search(str(name)) for name in targets)
    return (replace(limit, certain=not (experts and (spared or only_experts))),)


def _read_integer_group(group: dict[str, Any], settings: dict[str, Any], bits: int, experts: bool) -> Scheme:
    """Read a group that has integer weights and quantised activations."""
    targets = group.get("targets") or []
    ignored = list(map(str, settings.get("ignore") or []))
    if normalise(group["input_activations"].get("type")) == "float":
        found = _limit_linear_layers(limits.W4A8_FP8_LINEAR, targets, ignored, experts) if bits == 4 else ()
        return Scheme.of(bits, "w4a8", "fp8", WEIGHTS_ONLY, limits=found)
    if bits != 8:
        plain = targets == ["Linear"] and not any(_EXPERTS.search(name) and "gate" not in name for name in ignored)
        found = (replace(limits.W4A8_INT8_EXPERTS, certain=plain),) if experts and bits == 4 else ()
        return Scheme.of(bits, "w4a8", WEIGHTS_ONLY, limits=found)
    # These run on Humming's kernels, or on those for weights alone.
    if group.get("output_activations") or normalise(group.get("format") or settings.get("format")) == "pack_quantized":
        return Scheme.of(bits, "int8", WEIGHTS_ONLY)
    return Scheme.of(bits, "int8", limits=_limit_linear_layers(limits.INT8_LINEAR, targets, ignored, experts))


def _read_group(group: dict[str, Any], settings: dict[str, Any], experts: bool) -> Scheme:
    weights = group["weights"]
    bits = read_bits(weights, "num_bits", default=8)
    is_float = normalise(weights.get("type")) == "float"
    is_mx = is_float and str(weights.get("group_size")) == str(_MX_GROUP)
    # vLLM may quantise the activations of MX weights although the config does not ask for it.
    if is_mx and bits in (4, 8):
        return Scheme.of(bits, "mxfp4") if bits == 4 else MXFP8
    if not group.get("input_activations") or is_mx:
        reordered = normalise(weights.get("actorder")) in ("group", "dynamic", "true")
        return Scheme.of(bits, WEIGHTS_ONLY, limits=(limits.GROUP_ACT_ORDER,) if reordered else ())
    if not is_float:
        return _read_integer_group(group, settings, bits, experts)
    if bits == 8:
        return Scheme.fp8(weights.get("block_structure") or normalise(weights.get("strategy")) == "block")
    return Scheme.of(bits, "nvfp4") if bits == 4 else Scheme.unknown(f"it has floating-point weights of {bits} bits")


def read_compressed_tensors(settings: dict[str, Any], experts: bool) -> Iterator[Scheme]:
    # Older configs nest the groups.
    groups = (settings.get("quantization_config") or settings).get("config_groups") or {}
    yield from (_read_group(group, settings, experts) for group in groups.values() if group["weights"])
    if settings.get("transform_config"):
        yield Scheme.of(16, "hadamard")
    if (settings.get("sparsity_config") or {}).get("targets"):
        yield Scheme.of(8, limits=(limits.SPARSITY,))


def _read_quark_group(group: dict[str, Any], ignored: list[Any], experts: bool, everywhere: bool) -> Scheme:
    # NVFP4 is a list: the weights, and then their scales.
    weights = group["weight"][0] if isinstance(group["weight"], list) else group["weight"]
    kind = normalise(weights.get("dtype"))
    inputs = group.get("input_tensors")
    layers = ([] if everywhere else ["experts"], ignored, experts)
    if kind == "fp8_e4m3" and inputs and normalise(weights.get("qscheme")) != "per_group":
        return Scheme.fp8(weights.get("block_size"), _limit_linear_layers(limits.QUARK_FP8_LINEAR, *layers))
    if kind == "int8" and inputs:
        return Scheme.of(8, "int8", limits=_limit_linear_layers(limits.INT8_LINEAR, *layers))
    if kind in ("int4", "uint4") and not inputs:
        return Scheme.of(4, WEIGHTS_ONLY)
    if kind == "fp4":
        return Scheme.of(4, "mxfp4" if weights.get("group_size") == _MX_GROUP else "nvfp4", WEIGHTS_ONLY)
    return Scheme.unknown(f"it has Quark weights of the type '{kind:.40}'")


def read_quark(settings: dict[str, Any], experts: bool) -> Iterator[Scheme]:
    tables = (settings.get(key) or {} for key in ("layer_quant_config", "layer_type_quant_config"))
    others = [group for table in tables for group in table.values()]
    for group in (settings["global_quant_config"], *others):
        if group.get("weight"):
            yield _read_quark_group(group, settings.get("exclude") or [], experts, everywhere=not others)
