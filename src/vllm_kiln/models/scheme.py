"""One way in which some of a model's layers are quantised, whichever tool made them."""

from dataclasses import dataclass
from typing import Any, Self

from vllm_kiln.models.limits import Limit

# Whatever is quantised in its weights alone runs on GPTQ's kernels.
WEIGHTS_ONLY = "gptq"
_FEWEST_BITS = 2
_SCALE_BITS = {"nvfp4": 0.5, "mxfp4": 0.25}
_CUTLASS_BLOCK = [128, 128]


class DamagedError(ValueError):
    """Settings that no release of vLLM could read."""


@dataclass(frozen=True)
class Scheme:
    # The `formats` of families.toml.
    formats: frozenset[str]
    # Of a weight, without its share of the scales.
    bits: int
    # FP8 with a scale for each block, which fewer GPUs have kernels for.
    blockwise: bool = False
    limits: tuple[Limit, ...] = ()
    # Why its kernels cannot be named.
    doubt: str = ""
    plugin: str = ""
    # A weight's share of the scales.
    scale_bits: float = 0

    @classmethod
    def of(cls, bits: int, *formats: str, limits: tuple[Limit, ...] = ()) -> Self:
        scale_bits = min(_SCALE_BITS.get(name, 0) for name in formats) if formats else 0
        return cls(frozenset(formats), bits, limits=limits, scale_bits=scale_bits)

    @classmethod
    def fp8(cls, block: object = None, limits: tuple[Limit, ...] = ()) -> Self:
        odd = bool(block) and block != _CUTLASS_BLOCK
        return cls(frozenset(["fp8", WEIGHTS_ONLY] if odd else ["fp8"]), 8, bool(block), limits)

    @classmethod
    def unknown(cls, doubt: str) -> Self:
        return cls(frozenset(), _FEWEST_BITS, doubt=doubt)


# Most GPUs run it through Marlin.
MXFP8 = Scheme.of(8, "fp8", WEIGHTS_ONLY)


def normalise(value: object) -> str:
    return str(value or "").strip().lower().replace("-", "_")


def read_bits(settings: dict[str, Any], *keys: str, default: int) -> int:
    value = next((settings[key] for key in keys if key in settings), default)
    if str(value).strip().removesuffix(".0") not in map(str, range(1, 33)):
        raise DamagedError(f"{value!r:.40} is not a number of bits")
    return int(float(value))
