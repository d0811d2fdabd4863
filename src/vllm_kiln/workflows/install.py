"""`install`: an environment, its examination, and the kernels that its first start would have to compile."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.findings import Finding, has_errors
from vllm_kiln.base.process import make_environment
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.cache.store import Cache
from vllm_kiln.diagnose.doctor import examine
from vllm_kiln.diagnose.system import System
from vllm_kiln.host.environment import Environment
from vllm_kiln.host.gpu import choose_driver, detect_hardware
from vllm_kiln.host.machine import measure_capacity
from vllm_kiln.host.toolkits import choose_toolkit
from vllm_kiln.host.variables import Variables, make_serving_variables
from vllm_kiln.serve import flashinfer
from vllm_kiln.serve.install import InstallOptions, install
from vllm_kiln.simulator.models import Model, read_samples
from vllm_kiln.simulator.run import Setting, find_flashinfer_recipes


@dataclass(frozen=True)
class KernelOptions:
    """These options say how to get FlashInfer's kernels."""

    models: Sequence[Model] = ()
    index: str = flashinfer.INDEX
    jobs: int | None = None


def _prepare_first_start(
    cache: Cache, environment: Environment, serving: Variables, setting: Setting, kernels: KernelOptions
) -> None:
    if flashinfer.PACKAGE not in environment.packages or not environment.torch_cuda:
        return
    flashinfer.install_prebuilt(cache, environment, environment.torch_cuda, setting.profile.gpus, kernels.index)
    try:
        recipes = find_flashinfer_recipes(
            cache, environment.python, setting, kernels.models or [read_samples().model("dense")]
        )
    except InputError as error:
        get_reporter().warn(f"FlashInfer's kernels are left to the first start. {error.message}")
        return
    variables = make_environment() | serving.prepend_to(make_environment())
    flashinfer.compile_ahead(cache, environment, recipes, variables, measure_capacity(kernels.jobs))


def make_ready(
    cache: Cache,
    order: InstallOptions,
    kernels: KernelOptions | None,
    driver: str | None = None,
    passed_over: tuple[str, ...] = (),
) -> tuple[System, list[Finding]]:
    """Install the wheel, examine the environment and, if nothing is wrong with it, get FlashInfer's kernels.

    Findings whose id starts with one of `passed_over` do not count.
    """
    environment = install(cache, order)
    get_reporter().step("Examining it, with the variables that `env` prints")
    serving = make_serving_variables(environment, choose_toolkit(environment, os.environ), order.profile)
    system = System(environment, detect_hardware(), os.environ | serving.prepend_to(os.environ), order.profile)
    findings = [finding for finding in examine(system) if not finding.id.startswith(passed_over)]
    if kernels and not has_errors(findings):
        setting = Setting(order.profile, choose_driver(order.profile, driver, system.hardware))
        _prepare_first_start(cache, environment, serving, setting, kernels)
    return system, findings
