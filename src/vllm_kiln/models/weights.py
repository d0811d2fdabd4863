"""How much memory a model's weights take, by the best evidence at hand."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from vllm_kiln.models.config import CONFIG, UNSEEN, ModelFiles, find_schemes, find_value, may_lack_sidecar
from vllm_kiln.models.recipes import Recipe
from vllm_kiln.models.scheme import normalise
from vllm_kiln.models.size import PLAIN_BITS, count_parameters

_GIB = 1 << 30
# vLLM loads the first of these kinds that is there. Some repositories hold the same weights in several.
_KINDS = (r"(?!consolidated|adapter_).*\.safetensors", r"consolidated.*\.safetensors", r"pytorch_model.*\.bin")
_SHARD = re.compile(r"-of-(\d{1,9})\.")
# A clone without Git LFS has a short text in place of each file.
_LARGEST_POINTER = 1024
# A recipe's least memory is the weights' gigabytes and a fifth more.
_GIB_PER_RECIPE_GB = 1e9 / 1.2 / _GIB
# The count from a config is never this much too low, so a larger figure in a recipe is for more than the weights.
_MOST_UNDERCOUNT = 1.5


@dataclass(frozen=True)
class Weights:
    gib: float
    # It completes "They take 5 GiB, ...".
    evidence: str
    # False if they may be far smaller.
    certain: bool = True


def add_up_files(sizes: Mapping[str, int]) -> float | None:
    """Add up the GiB of the files that vLLM would load, unless they are not all there."""
    for kind in _KINDS:
        if found := {name: size for name, size in sizes.items() if re.fullmatch(kind, name)}:
            shards = max((int(match[1]) for name in found if (match := _SHARD.search(name))), default=1)
            is_whole = len(found) >= shards and min(found.values()) > _LARGEST_POINTER
            return sum(found.values()) / _GIB if is_whole else None
    return None


def measure_weights(
    files: ModelFiles, name: str, sizes: Mapping[str, int], recipe: Recipe | None, shared_memory: bool
) -> Weights | None:
    """Measure what the GPU must hold. Tables of n-grams count only if it shares the CPU's memory, where they lie."""
    config = files[CONFIG]
    schemes = find_schemes(files, name)
    is_all_on_gpu = shared_memory or not find_value(config, "ple_layer_ids", "engram_layer_ids")
    if is_all_on_gpu and (gib := add_up_files(sizes)):
        # vLLM runs float32 in 16 bits. An older config that states no type is float32 as a rule.
        is_float32 = not schemes and normalise(find_value(config, "dtype", "torch_dtype")) in ("", "float32")
        return Weights(gib / 2 if is_float32 else gib, "by the size of its files")
    found = []
    if parameters := count_parameters(config):
        bits = min((scheme.bits + scheme.scale_bits for scheme in schemes), default=PLAIN_BITS)
        certain = not (UNSEEN in files and may_lack_sidecar(files, name))
        found.append(Weights(parameters.estimate_gib(bits, shared_memory), "by an estimate from its config", certain))
    if is_all_on_gpu and recipe and recipe.least_gb:
        gib = recipe.least_gb * _GIB_PER_RECIPE_GB
        is_plausible = all(gib <= _MOST_UNDERCOUNT * counted.gib for counted in found)
        found.append(Weights(gib, "by an estimate from vLLM's recipe", is_plausible))
    return max(found, key=lambda weights: weights.gib, default=None)
