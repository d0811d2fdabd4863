"""`install`: an environment, its examination, and the kernels that its first start would have to compile."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.findings import Finding, has_errors
from vllm_kiln.base.process import base_environment
from vllm_kiln.base.progress import reporter
from vllm_kiln.cache.store import Cache
from vllm_kiln.diagnose.doctor import examine
from vllm_kiln.diagnose.system import System
from vllm_kiln.host.environment import Environment
from vllm_kiln.host.gpu import choose_driver, detect_hardware
from vllm_kiln.host.machine import capacity
from vllm_kiln.host.toolkits import best_toolkit
from vllm_kiln.host.variables import Variables, serving_variables
from vllm_kiln.serve import flashinfer
from vllm_kiln.serve.install import Order, install
from vllm_kiln.simulator.models import Model, samples
from vllm_kiln.simulator.run import Setting, flashinfer_recipes


@dataclass(frozen=True)
class Kernels:
    """These options say how to get FlashInfer's kernels."""

    models: Sequence[Model] = ()
    index: str = flashinfer.INDEX
    jobs: int | None = None


def _prepare_first_start(
    cache: Cache, environment: Environment, serving: Variables, setting: Setting, kernels: Kernels
) -> None:
    if flashinfer.PACKAGE not in environment.packages or not environment.torch_cuda:
        return
    flashinfer.install_prebuilt(cache, environment, environment.torch_cuda, setting.profile.gpus, kernels.index)
    try:
        recipes = flashinfer_recipes(cache, environment.python, setting, kernels.models or [samples().model("dense")])
    except InputError as error:
        reporter().warn(f"FlashInfer's kernels are left to the first start. {error.message}")
        return
    variables = base_environment() | serving.over(base_environment())
    flashinfer.compile_ahead(cache, environment, recipes, variables, capacity(kernels.jobs))


def make_ready(
    cache: Cache, order: Order, kernels: Kernels | None, driver: str | None = None, passed_over: tuple[str, ...] = ()
) -> tuple[System, list[Finding]]:
    """Install the wheel, examine the environment and, if nothing is wrong with it, get FlashInfer's kernels.

    Findings whose id starts with one of `passed_over` do not count.
    """
    environment = install(cache, order)
    reporter().step("Examining it, with the variables that `env` prints")
    serving = serving_variables(environment, best_toolkit(environment, os.environ), order.profile)
    system = System(environment, detect_hardware(), os.environ | serving.over(os.environ), order.profile)
    findings = [finding for finding in examine(system) if not finding.id.startswith(passed_over)]
    if kernels and not has_errors(findings):
        setting = Setting(order.profile, choose_driver(order.profile, driver, system.hardware))
        _prepare_first_start(cache, environment, serving, setting, kernels)
    return system, findings
