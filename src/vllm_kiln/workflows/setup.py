"""`setup`: from a model's name to an environment in which it starts."""

from dataclasses import dataclass
from pathlib import Path

from vllm_kiln.base.errors import GateError
from vllm_kiln.base.findings import Finding, has_errors
from vllm_kiln.base.values import Minor
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.models.fit import check_model_fit, find_needed_families
from vllm_kiln.pipeline.build import build_wheel
from vllm_kiln.pipeline.request import Request
from vllm_kiln.pipeline.retarget import retarget_wheel
from vllm_kiln.records.rehearsal import Rehearsal
from vllm_kiln.serve.install import InstallOptions
from vllm_kiln.serve.wheel import read_wheel_needs
from vllm_kiln.simulator.models import Model
from vllm_kiln.simulator.run import Setting, rehearse
from vllm_kiln.workflows.advice import Advice, advise
from vllm_kiln.workflows.install import KernelOptions, make_ready


@dataclass(frozen=True)
class Goal:
    model: Model
    profile: Profile
    driver: Minor
    vllm: str | None = None
    jobs: int | None = None

    @property
    def request(self) -> Request:
        return Request(self.profile, self.vllm, jobs=self.jobs, for_model=(Path(self.model.name),))


def choose_route(cache: Cache, goal: Goal, memory_gib: float | None) -> tuple[Advice, list[Finding]]:
    """Refuse a model that cannot run before anything large is fetched, and otherwise advise a route."""
    model = goal.model
    if has_errors(findings := check_model_fit(model.files, model.name, goal.profile, memory_gib, goal.vllm)):
        raise GateError(f"vLLM cannot serve {model.name} on {goal.profile.name}.", "Choose another model.", findings)
    return advise(
        cache, goal.request, goal.driver, find_needed_families(model.files, model.name, goal.profile)
    ), findings


def _make_wheel(cache: Cache, goal: Goal, advice: Advice, out: Path) -> Path:
    request = goal.request
    if not advice.official:
        return build_wheel(request, cache, out).wheel
    if advice.route == "retarget":
        target = (goal.profile, goal.driver, request.measure_capacity())
        return retarget_wheel(advice.official, *target, cache, out, for_model=request.for_model).wheel
    return advice.official


def carry_out(
    cache: Cache, goal: Goal, advice: Advice, venv: Path, update: bool, kernels: KernelOptions | None
) -> tuple[Rehearsal, list[Finding]]:
    """Make the environment. Give the model's rehearsal in it, and what else `doctor` finds wrong there."""
    with cache.scratch() as out:
        order = InstallOptions(
            read_wheel_needs(_make_wheel(cache, goal, advice, out)), goal.profile, venv, update=update
        )
        # The rehearsal judges the kernels that this model needs, and the others do not matter.
        _, findings = make_ready(cache, order, kernels, str(goal.driver), passed_over=("kernels-", "ptx-"))
    faults = [finding for finding in findings if finding.severity != "note"]
    return rehearse(cache, venv, Setting(goal.profile, goal.driver), [goal.model]), faults
