"""`install`: an environment, its checks, and the kernels that its first start would have to compile."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_kiln.base.documents import parse_minor
from vllm_kiln.base.errors import BuildError, InputError, KilnError
from vllm_kiln.base.findings import Finding, has_errors, sort_by_severity
from vllm_kiln.base.process import make_environment
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.cache.store import Cache
from vllm_kiln.diagnose.doctor import examine
from vllm_kiln.diagnose.system import System
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.host.environment import Environment, open_environment
from vllm_kiln.host.gpu import choose_driver, detect_hardware, replace_driver
from vllm_kiln.host.toolkits import choose_toolkit
from vllm_kiln.host.variables import make_serving_variables
from vllm_kiln.models.hub import name_for_serving
from vllm_kiln.records.rehearsal import Recipe, Rehearsal
from vllm_kiln.serve import flashinfer
from vllm_kiln.serve.generations import Generations
from vllm_kiln.serve.install import InstallOptions, Staged, staging
from vllm_kiln.serve.packages import read_packages
from vllm_kiln.serve.record import RECORD, ServedModel, read_record
from vllm_kiln.simulator.models import SAMPLE, Model, open_models, read_samples, read_shell_variables
from vllm_kiln.simulator.run import Setting, rehearse
from vllm_kiln.toolchain.pypi import is_disk_full
from vllm_kiln.workflows.first_start import compile_ahead

# These warnings say that a check was not made, or not for this machine, or that the machine is likely to fail.
_UNDECIDED = (
    *("not-rehearsed", "earlier-model", "other-gpu", "model-size-unknown"),
    *("no-gpu", "gpus-hidden", "wsl-too-old", "packages-overlap"),
)


@dataclass(frozen=True)
class KernelOptions:
    """These options say how to get FlashInfer's kernels."""

    index: str = flashinfer.INDEX
    jobs: int | None = None


@dataclass(frozen=True)
class Outcome:
    # The folder as it is now.
    system: System
    # Those of `doctor` and of FlashInfer's compile. The rehearsal has its own.
    findings: list[Finding]
    rehearsal: Rehearsal | None = None
    # False for an update that failed a check, and so changed nothing. A first install is kept.
    in_place: bool = True
    # What `setup` found before it began.
    planned: tuple[Finding, ...] = ()

    @property
    def ok(self) -> bool:
        return not has_errors(self.findings) and (self.rehearsal is None or self.rehearsal.ok)

    @property
    def is_ready(self) -> bool:
        """Every check passed, and none was left undecided."""
        is_shown = self.rehearsal is None or self.rehearsal.all_start
        warnings = (found.id for found in (*self.findings, *self.planned) if found.severity == "warning")
        return self.ok and is_shown and not any(warning in _UNDECIDED for warning in warnings)


def _open_system(environment: Environment, profile: Profile | None) -> System:
    variables = dict(os.environ)
    if profile:
        serving = make_serving_variables(environment, choose_toolkit(environment, os.environ), profile)
        variables |= serving.prepend_to(os.environ)
    return System(environment, detect_hardware(), variables, profile)


def _examine(system: System) -> list[Finding]:
    get_reporter().step("Examining it, with the variables that `env` prints")
    return examine(system)


def open_served(served: ServedModel) -> Model:
    [model] = open_models([served.name], served.line or served.options, read_shell_variables() | served.variables)
    return model


def _open_earlier(staged: Staged, order: InstallOptions, findings: list[Finding]) -> list[Model]:
    """Open the models of earlier installs, so that an update for one model cannot break another."""
    named = {name_for_serving(model.name) for model in order.models}
    models = []
    for model in (model for model in staged.record.models if model.name not in named):
        try:
            models.append(open_served(model))
        except KilnError as error:
            message = f"{model.name}, which an earlier install was for, is not checked: {error.message}"
            remedy = f"{error.remedy} If you no longer serve it, delete it from `models` in {order.venv / RECORD}."
            findings.append(Finding.warning("earlier-model", message, remedy))
    return models


def _rehearse(
    cache: Cache, system: System, setting: Setting, models: Sequence[Model], kernels: KernelOptions | None
) -> tuple[Rehearsal | None, list[Finding]]:
    """Start each model once, which gives both its verdict and the modules that FlashInfer would compile for it."""
    environment = system.environment
    faults: list[Finding] = []

    def compile_modules(recipes: list[Recipe]) -> None:
        serving = make_serving_variables(environment, system.best, setting.profile)
        variables = make_environment() | serving.prepend_to(make_environment())
        try:
            compile_ahead(cache, environment, setting.profile, recipes, variables, kernels.jobs if kernels else None)
        except BuildError as error:
            if is_disk_full(error.message):
                raise
            faults.append(Finding.error("flashinfer-compile", error.message, error.remedy))

    wanted = models or [read_samples().model("dense")]
    try:
        return rehearse(cache, environment.python, setting, wanted, compile_modules if kernels else None), faults
    except InputError as error:
        message = f"No model was started, and FlashInfer's kernels are left to the first start. {error.message}"
        return None, [Finding.warning("not-rehearsed", message, error.remedy)]


def _name_folder(finding: Finding, generation: Path, venv: Path) -> Finding:
    """Have a finding name the environment's own folder, which is the one to use in a command."""

    def rename(text: str) -> str:
        return text.replace(str(generation), str(venv))

    texts = {"message": rename(finding.message), "remedy": rename(finding.remedy)}
    return finding.model_copy(update={**texts, "evidence": tuple(map(rename, finding.evidence))})


def make_ready(
    cache: Cache,
    order: InstallOptions,
    kernels: KernelOptions | None,
    driver: str | None = None,
    passed_over: tuple[str, ...] = (),
    models: Sequence[Model] = (),
) -> Outcome:
    """Make the environment beside the old one, check it, and put it in that one's place unless a check fails.

    `models` are rehearsed, with those of earlier installs, and FlashInfer's modules for them are compiled. They are
    recorded for the next update, with their options unless `order.models` states what to record.
    Findings of `doctor` whose id starts with one of `passed_over` do not count.
    """
    served = [ServedModel(name=model.name, options=model.serve_options) for model in models]
    served = [model for model in served if not model.name.startswith(SAMPLE)]
    order = replace(order, models=order.models or tuple(served), driver_cuda=parse_minor("--driver-cuda", driver))
    with staging(cache, order, kernels.index if kernels else None) as staged:
        environment = staged.environment
        system = _open_system(environment, order.profile)
        # Without the GPU, the checks would take the platform's driver, and not the one that the wheel was chosen for.
        judged = replace_driver(order.profile, staged.record.driver_cuda)
        findings = _examine(replace(system, profile=judged))
        findings = [finding for finding in findings if not finding.id.startswith(passed_over)]
        rehearsal = None
        if not has_errors(findings):
            models = [*models, *_open_earlier(staged, order, findings)]
            kernels = kernels if flashinfer.PACKAGE in read_packages(environment) else None
            # A wheel for some models need not start the sample.
            if models or (kernels and not (order.wheel.lock and order.wheel.lock.left_out)):
                setting = Setting(order.profile, choose_driver(judged, driver, system.hardware))
                rehearsal, faults = _rehearse(cache, system, setting, models, kernels)
                findings += faults
            elif kernels:
                message = "No model was started, since the wheel is for some models only, and none was named."
                findings.append(Finding.warning("not-rehearsed", message, "Run it again with --update --model MODEL."))
        findings = sort_by_severity(_name_folder(finding, environment.prefix, order.venv) for finding in findings)
        rehearsal = rehearsal and rehearsal.model_copy(update={"subject": str(order.venv)})
        outcome = Outcome(system, findings, rehearsal)
        if in_place := outcome.ok or staged.is_first:
            # A model that does not start would stand in the way of every update.
            staged.put_in_place(order.models if outcome.ok else ())
        return replace(outcome, system=replace(system, environment=open_environment(order.venv)), in_place=in_place)


def roll_back(venv: Path) -> Outcome:
    """Go back to the environment as it was before the last update, and examine it."""
    Generations(venv).roll_back()
    environment = open_environment(venv)
    system = _open_system(environment, environment.read_profile())
    record = read_record(venv)
    judged = replace(system, profile=replace_driver(record.profile, record.driver_cuda)) if record else system
    return Outcome(system, _examine(judged))
