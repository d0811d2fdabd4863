"""Carrying out a plan: the wheel, and an environment that is checked with the very lines that are printed."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from vllm_kiln.cache.store import Cache
from vllm_kiln.pipeline.build import build_wheel
from vllm_kiln.pipeline.retarget import retarget_wheel
from vllm_kiln.policy.parts import LeftOut
from vllm_kiln.serve.install import InstallOptions
from vllm_kiln.serve.record import ServedModel
from vllm_kiln.serve.wheel import read_wheel_needs
from vllm_kiln.simulator.models import SAMPLE
from vllm_kiln.workflows.install import KernelOptions, Outcome, make_ready, open_served
from vllm_kiln.workflows.setup.advice import Route
from vllm_kiln.workflows.setup.line import ServeLine
from vllm_kiln.workflows.setup.planning import Goal, Plan


def _make_wheel(cache: Cache, goal: Goal, plan: Plan, out: Path) -> Path:
    advice = plan.advice
    models = tuple(map(Path, plan.narrowing.models))
    if not (wheel := advice.wheel):
        return build_wheel(replace(plan.origin.request or goal.request, for_model=models), cache, out).wheel
    if advice.route is not Route.RETARGET:
        return wheel

    def retarget(folder: Path) -> None:
        target = (goal.machine.profile, goal.machine.driver, goal.request.measure_capacity())
        retarget_wheel(wheel, *target, cache, folder, for_model=models)

    return next(cache.ensure_checked(advice.entry, retarget).rglob("*.whl"))


def _describe_served(line: ServeLine) -> ServedModel:
    # The simulated GPU is none of this machine's, and neither are those of the next one to read the lock.
    variables = {name: value for name, value in line.variables.items() if name != "CUDA_VISIBLE_DEVICES"}
    return ServedModel(name=line.model.name, options=line.model.options, line=line.options.words, variables=variables)


def carry_out(
    cache: Cache, goal: Goal, plan: Plan, order: Callable[..., InstallOptions], kernels: KernelOptions | None
) -> tuple[Outcome, LeftOut]:
    """Make the environment that `order` describes, given a wheel, and say what that wheel lacks."""
    served = [_describe_served(line) for line in plan.lines]
    models = [open_served(model) for model in served]
    recorded = tuple(model for model in served if not model.name.startswith(SAMPLE))
    # An official wheel may then fail for other models, and the rehearsal judges it for these.
    passed_over = ("kernels-", "ptx-") if plan.narrowing.models and plan.advice.route is Route.OFFICIAL else ()
    with cache.scratch() as out:
        wheel = read_wheel_needs(_make_wheel(cache, goal, plan, out))
        driver = str(goal.machine.driver)
        outcome = make_ready(cache, order(wheel, models=recorded), kernels, driver, passed_over, models)
    return replace(outcome, planned=tuple(plan.findings)), wheel.lock.left_out if wheel.lock else LeftOut()
