"""The line that serves one model on one machine."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import yaml

from vllm_kiln.base.documents import read_text
from vllm_kiln.base.errors import InputError, refusing
from vllm_kiln.base.files import expand_user
from vllm_kiln.base.findings import Finding
from vllm_kiln.base.values import Minor
from vllm_kiln.models.config import (
    CONFIG,
    ModelFiles,
    asks_for_fp8_kv_cache,
    find_schemes,
    find_undetected_method,
    find_value,
)
from vllm_kiln.models.hub import list_file_sizes, name_for_serving, read_models
from vllm_kiln.models.options import ServeOptions
from vllm_kiln.models.recipes import Recipe, Serving, find_recipe
from vllm_kiln.models.size import can_split_heads, estimate_kv_cache_gib, estimate_state_gib, get_expert_width
from vllm_kiln.models.weights import Weights, add_up_files, measure_weights
from vllm_kiln.simulator.models import SAMPLE
from vllm_kiln.workflows.setup.machine import Machine
from vllm_kiln.workflows.setup.origin import Origin
from vllm_kiln.workflows.setup.placement import OVERHEAD_GIB, Placement, read_share
from vllm_kiln.workflows.setup.screening import screen

# Triton's attention, which some models must use, cannot read an FP8 KV cache before this.
_FP8_SINCE = Minor(8, 9)
_FP8_BLOCK = 128
# vLLM's default for --max-num-seqs, which is higher on a large GPU.
_USUAL_REQUESTS = 256
_MANY_REQUESTS = 1024
_LARGE_GPU_GIB = 70
_DEFAULT_SHARE = re.compile(r"gpu_memory_utilization: float = Field\(default=(0\.\d+)")


@dataclass(frozen=True)
class Wanted:
    """This is a model as the user asks for it."""

    # As `vllm serve` takes it: a name on Hugging Face, or a folder's absolute path.
    name: str
    files: ModelFiles
    options: tuple[str, ...] = ()


@dataclass(frozen=True)
class ServeLine:
    model: Wanted
    options: ServeOptions
    variables: dict[str, str] = field(default_factory=dict)
    gpus: int = 1
    weights: Weights | None = None
    recipe: Recipe | None = None

    def __str__(self) -> str:
        name = "MODEL" if self.model.name.startswith(SAMPLE) else self.model.name
        return self.options.format_command(name, self.variables)


def open_wanted(name: str, options: Sequence[str]) -> Wanted:
    [files] = read_models([name]).values()
    if (path := expand_user(name)).is_file() and path.name != CONFIG:
        raise InputError(f"vLLM serves a folder, and reads its {CONFIG}, not {path.name}.", "Give the model's folder.")
    return Wanted(name_for_serving(name), files, tuple(options))


def _read_config_file(options: ServeOptions) -> ServeOptions:
    """Read the user's --config, whose values ours would otherwise override."""
    if not (name := options.get("config")):
        return ServeOptions()
    with refusing((yaml.YAMLError, AttributeError, RecursionError), f"{name} is not a YAML table.", "Check --config."):
        settings = (yaml.safe_load(read_text(Path(name))) or {}).items()
    plain = {key: value if isinstance(value, str | int | float) else "" for key, value in settings}
    return ServeOptions.parse(f"--{key}={value}" for key, value in plain.items())


def _measure(wanted: Wanted, recipe: Recipe | None, machine: Machine, given: ServeOptions) -> Placement:
    weights = measure_weights(wanted.files, wanted.name, list_file_sizes(wanted.name), recipe, machine.shares_memory)
    method = given.get("quantization")
    if weights and method and not find_schemes(wanted.files, wanted.name):
        # vLLM quantises them as it loads them, so the recipe's figure does not hold either.
        evidence = f"{weights.evidence}, once they are quantised"
        return Placement(
            wanted.name, machine, Weights(weights.gib / (2 if "8" in method else 4), evidence), None, given
        )
    if weights and given.get("dtype") in ("float", "float32") and not find_schemes(wanted.files, wanted.name):
        weights = replace(weights, gib=2 * weights.gib, evidence=f"{weights.evidence}, in float32")
    return Placement(wanted.name, machine, weights, recipe, given)


def _spread(wanted: Wanted, count: int) -> list[str]:
    config = wanted.files[CONFIG]
    if count == 1:
        return []
    if not can_split_heads(config, count):
        return ["--pipeline-parallel-size", str(count)]
    # An expert's part on each GPU must be whole blocks. If it would not be, each GPU gets whole experts.
    is_blockwise = any(scheme.blockwise for scheme in find_schemes(wanted.files, wanted.name))
    is_uneven = is_blockwise and get_expert_width(config) % (count * _FP8_BLOCK)
    return ["--tensor-parallel-size", str(count), *(["--enable-expert-parallel"] if is_uneven else [])]


def _limit_requests(wanted: Wanted, placement: Placement, options: ServeOptions, room: float) -> list[str]:
    """vLLM refuses to start a hybrid model with room for the states of fewer requests than it may be sent at once."""
    state = estimate_state_gib(wanted.files[CONFIG])
    if not (state and placement.weights and placement.weights.gib < room):
        return []
    fitting = 2 ** int(math.log2(max(1, (room - placement.weights.gib) / state)))
    usual = _MANY_REQUESTS if placement.machine.cards[0].memory_gib >= _LARGE_GPU_GIB else _USUAL_REQUESTS
    stated = options.get("max-num-seqs")
    return ["--max-num-seqs", str(fitting)] if fitting < (int(stated) if stated.isdecimal() else usual) else []


def _adapt(
    wanted: Wanted, placement: Placement, options: ServeOptions, knows_gpu: bool, origin: Origin
) -> ServeOptions:
    """Give the options that this machine calls for, beside the recipe's."""
    machine = placement.machine
    files = wanted.files
    words = [] if placement.given_count else _spread(wanted, placement.count)
    if undetected := find_undetected_method(files):
        words += ["--quantization", undetected[1]]
    share = read_share(options) if knows_gpu else None
    if (machine.shares_memory or placement.share > machine.default_share) and not share:
        words += ["--gpu-memory-utilization", f"{(share := placement.share):g}"]
    share = read_share(placement.options) or share or machine.default_share
    room = placement.count * (machine.cards[: placement.count][-1].memory_gib * share - OVERHEAD_GIB)
    cache = estimate_kv_cache_gib(files[CONFIG])
    may_overflow = not (cache and placement.weights) or placement.weights.gib + cache > room * 0.9
    can_shorten = "human_readable_int_or_auto" in origin.read("vllm/engine/arg_utils.py")
    if may_overflow and can_shorten and not (knows_gpu and "max-model-len" in options):
        words += ["--max-model-len", "auto"]
    if not (knows_gpu and "max-num-seqs" in options):
        words += _limit_requests(wanted, placement, options, room)
    if machine.profile.gpu.capability < _FP8_SINCE and asks_for_fp8_kv_cache(files) and "kv-cache-dtype" not in options:
        stated = placement.options.get("dtype") or find_value(files[CONFIG], "dtype", "torch_dtype")
        words += ["--kv-cache-dtype", "float16" if stated in ("float16", "half") else "bfloat16"]
    return ServeOptions.parse(words)


def write_line(
    wanted: Wanted, machine: Machine, origin: Origin, requirements: Sequence[str] = ()
) -> tuple[ServeLine, list[Finding]]:
    """Write the recipe's options, then those for this machine, and then the user's, of which the later win."""
    if default := _DEFAULT_SHARE.search(origin.read("vllm/config/cache.py")):
        machine = replace(machine, default_share=float(default[1]))
    given = ServeOptions.parse(wanted.options)
    from_file = _read_config_file(given)
    recipe = find_recipe(origin.tree, wanted.name) if origin.tree else None
    placement = _measure(wanted, recipe, machine, from_file | given)
    findings = list(placement.check())
    serving = Serving(ServeOptions(), {}, knows_gpu=False, needs_image=False)
    if recipe:
        card = machine.cards[: placement.count][-1]
        names = [f"{card.in_recipes}_{placement.count}x", card.in_recipes] if card.in_recipes else []
        serving = recipe.choose_serving(card.arch, names)
        serving, notes = screen(serving, recipe, wanted.name, wanted.files, from_file | given, requirements)
        findings += notes
    names_code = isinstance(code := wanted.files[CONFIG].get("auto_map"), dict) and "AutoConfig" in code
    if names_code and not recipe and "trust-remote-code" not in from_file | given:
        message = f"{wanted.name} brings its own Python code, without which vLLM may be unable to read it."
        remedy = "If the rehearsal fails for that, and you trust the code, end the command with -- --trust-remote-code."
        findings.append(Finding.warning("model-has-own-code", message, remedy))
    if wanted.name.startswith("/") and add_up_files(list_file_sizes(wanted.name)) is None:
        message = f"{wanted.name} does not hold all of the model's weights."
        findings.append(Finding.warning("model-without-weights", message, "Download them there before you serve."))
    options = serving.options | _adapt(wanted, placement, serving.options, serving.knows_gpu, origin)
    options = options.without(option for option in options if option.name in from_file) | given
    variables = machine.choose_devices(placement.local_count) | serving.variables
    return ServeLine(wanted, options, variables, placement.count, placement.weights, recipe), findings


def write_open_line(sample: Wanted, machine: Machine) -> ServeLine:
    """Write the line for any model, which is rehearsed with a sample."""
    options = machine.leave_room() | ServeOptions.parse(sample.options)
    count = Placement(sample.name, machine, None, None, options).local_count
    return ServeLine(sample, options, machine.choose_devices(count))
