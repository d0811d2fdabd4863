"""From a model's quantisation settings to its schemes, method by method as vLLM chooses."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from vllm_kiln.models import limits
from vllm_kiln.models.scheme import MXFP8, WEIGHTS_ONLY, Scheme, normalise, read_bits
from vllm_kiln.models.scheme_groups import read_compressed_tensors, read_quark

Settings = dict[str, Any]

_BLOCK_FP8 = Scheme.fp8([128, 128])
_MODELOPT_ALGORITHMS = {
    "fp8": Scheme.fp8(),
    "fp8_per_channel_per_token": Scheme.fp8(),
    **dict.fromkeys(("fp8_pb_wo", "fp8_pb", "fp8_block_scales"), _BLOCK_FP8),
    "mxfp8": MXFP8,
    "nvfp4": Scheme.of(4, "nvfp4"),
    "w4a16_nvfp4": replace(Scheme.of(4, "nvfp4"), formats=frozenset([WEIGHTS_ONLY])),
    **dict.fromkeys(("w8a16_fp8", "int8_pb_wo"), Scheme.of(8, WEIGHTS_ONLY)),
}
# The methods whose settings do not change their kernels.
_PLAIN_METHODS = {
    "fbgemm_fp8": (Scheme.of(8, "fp8", WEIGHTS_ONLY),),
    "fp8_per_tensor": (Scheme.fp8(),),
    "fp8_per_channel": (Scheme.fp8(),),
    "fp8_per_block": (_BLOCK_FP8,),
    "mxfp8": (MXFP8,),
    "mxfp4": (Scheme.of(4, "mxfp4"),),
    "gpt_oss_mxfp4": (Scheme.of(4, "mxfp4"),),
    "w4afp8": (Scheme.of(4, "w4a8"), _BLOCK_FP8),
    "moe_wna16": (Scheme.of(4, WEIGHTS_ONLY),),
    # These bring their own kernels.
    "experts_int8": (Scheme.of(8),),
    "torchao": (Scheme.of(4),),
    "bitsandbytes": (replace(Scheme.of(4), plugin="vllm-bnb-plugin"),),
    "gguf": (replace(Scheme.of(2), plugin="vllm-gguf-plugin"),),
}


def _look_up_algorithm(name: object) -> Scheme:
    doubt = f"vllm-kiln does not know ModelOpt's algorithm '{name!s:.40}', and vLLM may refuse it"
    return _MODELOPT_ALGORITHMS.get(normalise(name)) or Scheme.unknown(doubt)


def _read_modelopt(settings: Settings) -> Iterator[Scheme]:
    algorithm = settings.get("quant_algo")
    groups = settings.get("config_groups") or {}
    if not algorithm:
        yield Scheme.unknown("its ModelOpt settings name no quant_algo")
    elif normalise(algorithm) == "nvfp4" and any(group.get("input_activations") is None for group in groups.values()):
        # vLLM then runs it as W4A16. Older releases do not look, so both kinds of kernel stay.
        yield from (_look_up_algorithm(name) for name in (algorithm, "w4a16_nvfp4"))
    elif normalise(algorithm) != "mixed_precision":
        yield _look_up_algorithm(algorithm)
    elif layers := settings.get("quantized_layers"):
        # Its config_groups only summarise these, and call weight-only layers W4A4.
        yield from (_look_up_algorithm(layer["quant_algo"]) for layer in layers.values())
    else:
        yield Scheme.unknown("it has mixed precision, and the quantized_layers of hf_quant_config.json are missing")


def _read_awq(settings: Settings, _experts: bool) -> Iterator[Scheme]:
    bits = read_bits(settings, "w_bit", "bits", default=4)
    yield Scheme.of(bits, "awq", limits=(limits.AWQ_BITS,) if bits != 4 else ())


def _read_gptq(settings: Settings, _experts: bool) -> Iterator[Scheme]:
    bits = read_bits(settings, "bits", default=4)
    broken = {
        limits.GPTQ_TYPE: bits not in (4, 8) or settings.get("sym") is False,
        limits.GPTQ_ACT_ORDER: settings.get("desc_act") is True and settings.get("group_size", -1) != -1,
    }
    yield Scheme.of(bits, WEIGHTS_ONLY, limits=tuple(limit for limit, holds in broken.items() if holds))
    for layers in (settings.get("dynamic") or {}).values():
        yield Scheme.of(read_bits(layers or {}, "bits", default=bits), WEIGHTS_ONLY)


def _read_fp8(settings: Settings, _experts: bool) -> Iterator[Scheme]:
    yield Scheme.fp8(settings.get("weight_block_size"))
    if "fp4" in normalise(settings.get("store_dtype") or settings.get("expert_dtype")):
        yield Scheme.of(4, "mxfp4")


def _read_auto_round(settings: Settings, _experts: bool) -> Iterator[Scheme]:
    overrides = (settings.get("extra_config") or {}).values()
    for layers in (settings, *(settings | override for override in overrides)):
        bits = read_bits(layers, "bits", default=4)
        kind = normalise(layers.get("data_type") or "int")
        if bits >= 16:
            continue
        if kind == "int":
            yield Scheme.of(bits, WEIGHTS_ONLY)
        elif "mx_fp" in kind:
            yield Scheme.of(bits, "mxfp4") if bits == 4 else MXFP8
        elif (kind, bits) == ("fp", 8):
            yield Scheme.fp8(layers.get("group_size"))
        else:
            yield Scheme.unknown(f"vllm-kiln does not know AutoRound's type '{kind:.40}', and vLLM may refuse it")


def _read_humming(settings: Settings, _experts: bool) -> Iterator[Scheme]:
    scheme = Scheme.unknown("Humming may hand some layers to vLLM's own kernels")
    bits = re.match(r"[a-z]+([1-8])(?!\d)", normalise(settings.get("weight_dtype")))
    yield replace(scheme, bits=int(bits[1])) if bits else scheme


_READERS: dict[str, Callable[[Settings, bool], Iterable[Scheme]]] = {
    r"(auto_)?awq(_marlin)?": _read_awq,
    r"(auto_)?gptq(_marlin)?": _read_gptq,
    r"(deepseek_v4_)?fp8": _read_fp8,
    r"auto_round|inc": _read_auto_round,
    r"compressed_tensors": read_compressed_tensors,
    r"quark": read_quark,
    r"humming": _read_humming,
}


def _read_by_method(settings: Settings, experts: bool) -> Iterator[Scheme]:
    method = normalise(settings.get("quant_method"))
    by_modelopt = method.startswith("modelopt") or (not method and "quant_algo" in settings)
    if by_modelopt or settings.get("quant_algo"):
        yield from _read_modelopt(settings)
    if settings.get("moe_quant_algo"):
        yield _look_up_algorithm(settings["moe_quant_algo"])
    if reader := next((read for pattern, read in _READERS.items() if re.fullmatch(pattern, method)), None):
        yield from reader(settings, experts)
    elif method in _PLAIN_METHODS:
        yield from _PLAIN_METHODS[method]
    elif not method and not by_modelopt:
        yield Scheme.unknown("its quantisation settings name no quant_method, and vLLM may refuse them")
    elif not by_modelopt:
        yield Scheme.unknown(f"vllm-kiln does not know the method '{method:.40}', and vLLM may need a plugin for it")


def read_schemes(settings: Settings, experts: bool) -> list[Scheme]:
    try:
        return list(dict.fromkeys(_read_by_method(settings, experts)))
    except (LookupError, TypeError, AttributeError):
        return [Scheme.unknown("its quantisation settings have a form that vllm-kiln does not know")]
