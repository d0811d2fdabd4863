"""All that `setup` decides before it changes anything: whether the models can be served, how, and from which wheel."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from vllm_kiln.base.errors import GateError, InputError
from vllm_kiln.base.findings import Finding, has_errors, sort_by_severity
from vllm_kiln.cache.store import Cache
from vllm_kiln.models.config import CONFIG, find_value
from vllm_kiln.models.fit import check_limits, choose_left_out, find_needed_families
from vllm_kiln.models.options import ServeOptions
from vllm_kiln.models.support import Support
from vllm_kiln.pipeline.request import Request
from vllm_kiln.simulator.models import read_samples
from vllm_kiln.workflows.first_start import estimate_seconds
from vllm_kiln.workflows.setup.advice import Advice, Adviser, Narrowing, Route
from vllm_kiln.workflows.setup.line import ServeLine, Wanted, write_line, write_open_line
from vllm_kiln.workflows.setup.machine import Machine
from vllm_kiln.workflows.setup.modules import expect_modules
from vllm_kiln.workflows.setup.origin import Origin, open_origin

# These make vLLM launch kernels that a model's config does not show.
_BEYOND_THE_CONFIG = (
    r"^(dtype|quantization(-config)?|(moe|linear)-backend|speculative-config|spec-.*|hf-overrides|config)$"
)
# With these, vLLM does not go by the architecture that the config names.
_OTHER_ARCHITECTURE = r"^(model-impl|hf-overrides|hf-config-path|config-format)$"
# What --with names is taken for a possible plugin, unless it is one of these.
_NO_PLUGIN = re.compile(r"^\s*vllm\[|flashinfer", re.IGNORECASE)


@dataclass(frozen=True)
class Goal:
    machine: Machine
    request: Request
    models: Sequence[Wanted] = ()
    # Those that the environment serves already.
    earlier: Sequence[Wanted] = ()
    # The user's options for `vllm serve`, which each of `models` has too.
    options: tuple[str, ...] = ()
    requirements: Sequence[str] = ()
    narrow: bool = False
    route: Route | None = None
    index: str | None = None
    # FlashInfer's are compiled ahead.
    kernels: bool = True


@dataclass(frozen=True)
class Plan:
    origin: Origin
    lines: Sequence[ServeLine]
    narrowing: Narrowing
    advice: Advice
    flashinfer_seconds: float
    findings: Sequence[Finding]


def _check_support(goal: Goal, support: Support, model: Wanted) -> Iterator[Finding]:
    yield from check_limits(model.files, model.name, goal.machine.profile, support.vllm)
    options = ServeOptions.parse(model.options)
    lacking = list(support.check_methods(model.files, model.name, options.get("quantization")))
    if not options.matching(_OTHER_ARCHITECTURE):
        lacking += support.check_architecture(model.files, model.name)
    has_plugin = any(not _NO_PLUGIN.search(wanted) for wanted in goal.requirements)
    remedy = "A package from --with may bring it. The rehearsal will show whether one does."
    yield from (Finding.warning(found.id, found.message, remedy) if has_plugin else found for found in lacking)


def write_lines(goal: Goal, origin: Origin) -> tuple[list[ServeLine], list[Finding]]:
    """Write the line for each model, or refuse those that cannot be served."""
    if not (models := [*goal.models, *goal.earlier]):
        sample = read_samples().model("dense")
        return [write_open_line(Wanted(sample.name, sample.files, goal.options), goal.machine)], []
    support = Support.read(origin.version, origin.read)
    lines = []
    findings: list[Finding] = []
    refused = []
    for model in models:
        found = list(_check_support(goal, support, model))
        # Advice on memory would mislead, if the model cannot run in any amount of it.
        if not has_errors(found):
            line, more = write_line(model, goal.machine, origin, goal.requirements)
            lines.append(line)
            found += more
        refused += [model] if has_errors(found) else []
        findings += found
    if refused:
        is_earlier = all(model in goal.earlier for model in refused)
        raise GateError(
            f"vLLM {origin.version} cannot serve {', '.join(model.name for model in refused)} on this machine.",
            "Nothing was changed." + " This environment serves it now, so choose another --venv." * is_earlier,
            [finding for finding in findings if finding.severity == "error"],
        )
    return lines, list(dict.fromkeys(findings))


def _narrow(goal: Goal, origin: Origin, lines: Sequence[ServeLine]) -> tuple[Narrowing, list[Finding]]:
    for line in lines:
        own = find_value(line.model.files[CONFIG], "dtype", "torch_dtype")
        beyond = line.options.matching(_BEYOND_THE_CONFIG)
        if given := [option for option in beyond if not (option.name == "dtype" and option.value in ("auto", own))]:
            message = f"The wheel is whole after all, since with {given[0].words[0]} any kernel may be launched."
            return Narrowing(), [Finding.warning("narrow-not-possible", message)]
    profile = goal.machine.profile
    files = {line.model.name: line.model.files for line in lines}
    left_out, warnings = choose_left_out(files, profile, origin.version)
    doubts = [found for found in warnings if found.id == "model-unknown-quantisation"]
    needed = {family for name in files for family in find_needed_families(files[name], name, profile)}
    return Narrowing(tuple(files), needed, left_out), doubts


def make_plan(cache: Cache, goal: Goal) -> Plan:
    """Refuse what cannot be served before a wheel or a compiler is fetched, and otherwise choose the route."""
    if goal.narrow and not (goal.models or goal.earlier):
        raise InputError("--narrow makes a wheel for some models, and none is named.", "Add --model, or leave it out.")
    origin = open_origin(cache, goal.request, goal.machine, goal.index)
    lines, findings = write_lines(goal, origin)
    narrowing, doubts = _narrow(goal, origin, lines) if goal.narrow else (Narrowing(), [])
    advice = Adviser(cache, origin, goal.machine, narrowing, goal.request.measure_capacity().cores).advise(goal.route)
    findings += [*doubts, *advice.findings]
    if advice.left_out:
        message = (
            f"The wheel lacks {advice.left_out}. That rules out other models, another --dtype or --quantization, "
            "and a draft model: each would stop with an error."
        )
        remedy = "To add a model, run `setup --update --narrow` with it. For a whole wheel, leave --narrow out."
        findings.append(Finding.warning("narrow-wheel", message, remedy))
    expected = (module for line in lines for module in expect_modules(line, goal.machine.profile).items())
    # In order, so that the largest count of a module stays.
    likely = dict(sorted(expected))
    seconds = estimate_seconds(cache, goal.machine.profile, likely, goal.request.jobs) if goal.kernels else 0
    return Plan(origin, lines, narrowing, advice, seconds, sort_by_severity(findings))
