"""compressed-tensors and Quark, which describe the weights and activations of each group of layers."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vllm_kiln.models import limits
from vllm_kiln.models.limits import Limit
from vllm_kiln.models.scheme import MXFP8, WEIGHTS_ONLY, Scheme, bits_of, word

_MX_GROUP = 32
_EXPERTS = re.compile(r"(?<!shared_)experts|moe|mlp", re.IGNORECASE)
_ATTENTION = re.compile(r"attn|attention|mixer", re.IGNORECASE)
_ENCODER = re.compile(r"vis(ual|ion)|audio", re.IGNORECASE)


def _on_linear_layers(limit: Limit, targets: list[Any], ignored: list[Any], experts: bool) -> tuple[Limit, ...]:
    """Experts have kernels of their own, so a model that quantises nothing else escapes the limit."""
    spared = any(_ATTENTION.search(name) and not _ENCODER.search(name) for name in map(str, ignored))
    only_experts = bool(targets) and all(_EXPERTS.search(str(name)) for name in targets)
    return (replace(limit, certain=not (experts and (spared or only_experts))),)


def _integer_scheme(group: dict[str, Any], settings: dict[str, Any], bits: int, experts: bool) -> Scheme:
    """Integer weights with quantised activations."""
    inputs, targets, ignored = group["input_activations"], group.get("targets") or [], settings.get("ignore") or []
    if word(inputs.get("type")) == "float":
        found = _on_linear_layers(limits.W4A8_FP8_LINEAR, targets, ignored, experts) if bits == 4 else ()
        return Scheme.of(bits, "w4a8", "fp8", WEIGHTS_ONLY, limits=found)
    if bits != 8:
        plain = targets == ["Linear"] and not any(_EXPERTS.search(str(it)) and "gate" not in str(it) for it in ignored)
        found = (replace(limits.W4A8_INT8_EXPERTS, certain=plain),) if experts and bits == 4 else ()
        return Scheme.of(bits, "w4a8", WEIGHTS_ONLY, limits=found)
    # These run on Humming's kernels, or on those for weights alone.
    if group.get("output_activations") or word(group.get("format") or settings.get("format")) == "pack_quantized":
        return Scheme.of(bits, "int8", WEIGHTS_ONLY)
    return Scheme.of(bits, "int8", limits=_on_linear_layers(limits.INT8_LINEAR, targets, ignored, experts))


def _group_scheme(group: dict[str, Any], settings: dict[str, Any], experts: bool) -> Scheme:
    weights, inputs = group["weights"], group.get("input_activations")
    bits, is_float = bits_of(weights, "num_bits", default=8), word(weights.get("type")) == "float"
    is_mx = is_float and str(weights.get("group_size")) == str(_MX_GROUP)
    # vLLM may quantise the activations of MX weights although the config does not ask for it.
    if is_mx and bits in (4, 8):
        return Scheme.of(bits, "mxfp4") if bits == 4 else MXFP8
    if not inputs or is_mx:
        reordered = word(weights.get("actorder")) in ("group", "dynamic", "true")
        return Scheme.of(bits, WEIGHTS_ONLY, limits=(limits.GROUP_ACT_ORDER,) if reordered else ())
    if not is_float:
        return _integer_scheme(group, settings, bits, experts)
    if bits == 8:
        return Scheme.fp8(weights.get("block_structure") or word(weights.get("strategy")) == "block")
    return Scheme.of(bits, "nvfp4") if bits == 4 else Scheme.unknown(f"it has floating-point weights of {bits} bits")


def compressed_tensors(settings: dict[str, Any], experts: bool) -> Iterator[Scheme]:
    # Older configs nest the groups.
    groups = (settings.get("quantization_config") or settings).get("config_groups") or {}
    yield from (_group_scheme(group, settings, experts) for group in groups.values() if group["weights"])
    if settings.get("transform_config"):
        yield Scheme.of(16, "hadamard")
    if (settings.get("sparsity_config") or {}).get("targets"):
        yield Scheme.of(8, limits=(limits.SPARSITY,))


def _quark_scheme(group: dict[str, Any], ignored: list[Any], experts: bool, everywhere: bool) -> Scheme:
    # NVFP4 is a list: the weights, and then their scales.
    weights = group["weight"][0] if isinstance(group["weight"], list) else group["weight"]
    kind, inputs = word(weights.get("dtype")), group.get("input_tensors")

    def limited(limit: Limit) -> tuple[Limit, ...]:
        return _on_linear_layers(limit, [] if everywhere else ["experts"], ignored, experts)

    if kind == "fp8_e4m3" and inputs and word(weights.get("qscheme")) != "per_group":
        return Scheme.fp8(weights.get("block_size"), limited(limits.QUARK_FP8_LINEAR))
    if kind == "int8" and inputs:
        return Scheme.of(8, "int8", limits=limited(limits.INT8_LINEAR))
    if kind in ("int4", "uint4") and not inputs:
        return Scheme.of(4, WEIGHTS_ONLY)
    if kind == "fp4":
        return Scheme.of(4, "mxfp4" if weights.get("group_size") == _MX_GROUP else "nvfp4", WEIGHTS_ONLY)
    return Scheme.unknown(f"it has Quark weights of the type '{kind:.40}'")


def quark(settings: dict[str, Any], experts: bool) -> Iterator[Scheme]:
    ignored, default = settings.get("exclude") or [], settings["global_quant_config"]
    others = [
        it for key in ("layer_quant_config", "layer_type_quant_config") for it in (settings.get(key) or {}).values()
    ]
    for group in (default, *others):
        if group.get("weight"):
            yield _quark_scheme(group, ignored, experts, everywhere=not others)
