"""The line that serves one model on one machine."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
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
from vllm_kiln.models.size import can_split_heads, estimate_kv_cache_gib, get_expert_width
from vllm_kiln.models.weights import Weights, add_up_files, measure_weights
from vllm_kiln.simulator.models import SAMPLE
from vllm_kiln.workflows.setup.machine import Machine
from vllm_kiln.workflows.setup.origin import Origin
from vllm_kiln.workflows.setup.placement import OVERHEAD_GIB, Placement, read_share

# A recipe's are for a node of eight GPUs, and this machine decides.
_LAYOUT = r"parallel-(size|backend)|expert-parallel|executor-backend|^nnodes$"
# These run a stranger's code, or let a request read this machine's files. Only the user may add them.
_TRUSTING = r"^trust-|^allowed-local-media-path$"
# These name files that an installed vLLM does not have.
_LOCAL_FILES = r"^(chat-template|lora-modules|tool-parser-plugin|reasoning-parser-plugin)$"
# Triton's attention, which some models must use, cannot read an FP8 KV cache before this.
_FP8_SINCE = Minor(8, 9)
_FP8_BLOCK = 128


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
        settings = (f"{name}={shlex.quote(value)}" for name, value in self.variables.items())
        name = "MODEL" if self.model.name.startswith(SAMPLE) else self.model.name
        return " ".join([*settings, self.options.format_command(name)])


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


def _screen(serving: Serving, recipe: Recipe, wanted: Wanted, given: ServeOptions) -> Iterator[Finding]:
    """Say what the line takes from the recipe, and what it leaves to the user."""
    scope = "for this GPU" if serving.knows_gpu else "for the model alone, since it has none for this GPU"
    if serving.needs_image:
        scope = "for the model alone, since those for this GPU need a container image with other kernels"
    yield Finding.note("recipe", f"The line for {wanted.name} has the options of vLLM's {recipe.path}, {scope}.")
    for option in serving.options.matching(f"{_TRUSTING}|{_LOCAL_FILES}"):
        if option.name not in given:
            is_trusting = option in serving.options.matching(_TRUSTING)
            reason = "trusts code or requests from elsewhere" if is_trusting else "names a file that is not installed"
            # With no code in the model's repository, the option does nothing.
            is_idle = option.name == "trust-remote-code" and "auto_map" not in wanted.files[CONFIG]
            message = f"The recipe's {shlex.join(option.words)} is left out, since it {reason}."
            remedy = "If you want it, add it after -- at the end of this command."
            yield Finding.of("note" if is_idle else "warning", "recipe-option-withheld", message, remedy)
    if commands := recipe.list_install_commands():
        message = "The recipe also has these steps, which `setup` does not run."
        yield Finding.warning("recipe-needs-more", message, "Add the packages that you need with --with.", commands)


def _measure(wanted: Wanted, recipe: Recipe | None, machine: Machine, given: ServeOptions) -> Placement:
    weights = measure_weights(wanted.files, wanted.name, list_file_sizes(wanted.name), recipe, machine.shares_memory)
    method = given.get("quantization")
    if weights and method and not find_schemes(wanted.files, wanted.name):
        # vLLM quantises them as it loads them, so the recipe's figure does not hold either.
        evidence = f"{weights.evidence}, once they are quantised"
        return Placement(
            wanted.name, machine, Weights(weights.gib / (2 if "8" in method else 4), evidence), None, given
        )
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
    if machine.shares_memory and not share:
        words += ["--gpu-memory-utilization", f"{(share := placement.share):g}"]
    share = read_share(placement.options) or share or 1
    room = placement.count * (machine.cards[: placement.count][-1].memory_gib * share - OVERHEAD_GIB)
    cache = estimate_kv_cache_gib(files[CONFIG])
    may_overflow = not (cache and placement.weights) or placement.weights.gib + cache > room * 0.9
    can_shorten = "human_readable_int_or_auto" in origin.read("vllm/engine/arg_utils.py")
    if may_overflow and can_shorten and not (knows_gpu and "max-model-len" in options):
        words += ["--max-model-len", "auto"]
    if machine.profile.gpu.capability < _FP8_SINCE and asks_for_fp8_kv_cache(files) and "kv-cache-dtype" not in options:
        stated = placement.options.get("dtype") or find_value(files[CONFIG], "dtype", "torch_dtype")
        words += ["--kv-cache-dtype", "float16" if stated in ("float16", "half") else "bfloat16"]
    return ServeOptions.parse(words)


def write_line(wanted: Wanted, machine: Machine, origin: Origin) -> tuple[ServeLine, list[Finding]]:
    """Write the recipe's options, then those for this machine, and then the user's, of which the later win."""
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
        findings += _screen(serving, recipe, wanted, from_file | given)
    if wanted.name.startswith("/") and add_up_files(list_file_sizes(wanted.name)) is None:
        message = f"{wanted.name} does not hold all of the model's weights."
        findings.append(Finding.warning("model-without-weights", message, "Download them there before you serve."))
    options = serving.options.without(serving.options.matching(f"{_LAYOUT}|{_TRUSTING}|{_LOCAL_FILES}"))
    options |= _adapt(wanted, placement, options, serving.knows_gpu, origin)
    options = options.without(option for option in options if option.name in from_file) | given
    variables = machine.choose_devices(placement.local_count) | serving.variables
    return ServeLine(wanted, options, variables, placement.count, placement.weights, recipe), findings


def write_open_line(sample: Wanted, machine: Machine) -> ServeLine:
    """Write the line for any model, which is rehearsed with a sample."""
    share = ["--gpu-memory-utilization", f"{machine.find_share(is_tight=False):g}"] if machine.shares_memory else []
    options = ServeOptions.parse(share) | ServeOptions.parse(sample.options)
    count = Placement(sample.name, machine, None, None, options).local_count
    return ServeLine(sample, options, machine.choose_devices(count))
