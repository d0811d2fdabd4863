"""Every check of a machine and an environment, gravest findings first."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.findings import Finding, Severity, gravest_first
from vllm_kiln.base.values import Minor
from vllm_kiln.diagnose.arch_variables import arch_variable_findings
from vllm_kiln.diagnose.case import Case
from vllm_kiln.diagnose.jit_checks import jit_findings
from vllm_kiln.diagnose.pip_cuda_checks import pip_cuda_findings
from vllm_kiln.diagnose.toolkit_checks import toolkit_findings
from vllm_kiln.diagnose.torch_checks import torch_findings
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.host.environment import Environment
from vllm_kiln.host.gpu import detect_hardware, driver_remedy, is_auto, match_profile
from vllm_kiln.kernels.linkage import Providers
from vllm_kiln.kernels.subject import read_environment
from vllm_kiln.kernels.verify import Check, verify


def open_case(environment: Environment, variables: Mapping[str, str], name: str | None) -> Case:
    """The profile is the one named, else the GPU's, else the environment's."""
    hardware = detect_hardware()
    if name is not None:
        profile = match_profile(hardware) if is_auto(name) else find_profile(name)
        return Case(environment, hardware, variables, profile, name)
    with suppress(InputError):
        profile = match_profile(hardware)
        return Case(environment, hardware, variables, profile, profile.name)
    return Case(environment, hardware, variables, environment.recorded_profile())


def _gpu_findings(case: Case) -> Iterator[Finding]:
    hardware, profile = case.hardware, case.profile
    evidence = (hardware.describe(),)
    if not hardware.gpus:
        assumed = f"{profile.name} with a CUDA {case.driver} driver is assumed" if profile else ""
        # A driver that is installed and fails is a fault; a machine without one may only be for building.
        severity: Severity = "note" if "not installed" in hardware.trouble and not hardware.spark else "warning"
        message = f"No NVIDIA GPU was found, so {assumed or 'what depends on the GPU is not checked'}."
        remedy = ("" if profile else "Name the target with --profile. ") + driver_remedy(hardware)
        yield Finding.of(severity, "no-gpu", message, remedy, (*evidence, hardware.trouble))
    elif profile is None:
        try:
            match_profile(hardware)
        except InputError as error:
            message = f"{error.message} vLLM's kernels are not checked."
            yield Finding.warning("no-profile", message, error.remedy, evidence)
    elif not case.present:
        archs = ", ".join(gpu.sm for gpu in case.gpus)
        message = f"The checks are for {profile.name} ({archs}), which is not this machine's GPU."
        yield Finding.warning("other-gpu", message, "To serve here: vllm-kiln doctor --profile auto", evidence)
    else:
        yield Finding.note("gpu", f"The GPU's profile is {profile.name}.", evidence=evidence)


def _on_this_system(profile: Profile, environment: Environment) -> Profile:
    """A profile assumes the oldest system; here the real one is at hand."""
    folders = (environment.base_prefix / "lib", Path("/usr/lib64"), Path("/usr/lib"), *Path("/usr/lib").glob("*-gnu"))
    names = (file.name for folder in folders for file in folder.glob("libstdc++.so.6.0.*"))
    releases = [int(match[1]) for name in names if (match := re.search(r"\.(\d+)$", name))]
    system: dict[str, object] = {"glibc": Minor.parse((os.confstr("CS_GNU_LIBC_VERSION") or "").removeprefix("glibc "))}
    system |= {"glibcxx": f"3.4.{max(releases)}"} if releases else {}
    return profile.model_copy(update={"platform": profile.platform.model_copy(update=system)})


def _kernel_findings(case: Case) -> Iterator[Finding]:
    environment, profile = case.environment, case.profile
    if not (vllm := environment.packages.get("vllm")):
        message = "vLLM is not installed in this environment."
        remedy = f"Name another with --python, or make one: {case.install_command()}"
        yield Finding.note("no-vllm", message, remedy, (str(environment.python),))
    elif profile and case.driver:
        torch = environment.packages.get("torch")
        providers = Providers.installed(torch.info.parent) if torch else None
        check = Check(_on_this_system(profile, environment), case.driver, providers=providers)
        try:
            yield from verify(read_environment(vllm.info.parent), check).findings
        except InputError as error:
            remedy = f"Install it again: {case.install_command()}"
            yield Finding.error("vllm-damaged", error.message, remedy, (str(vllm.info),))


def examine(case: Case) -> list[Finding]:
    checks = (
        *(_gpu_findings, torch_findings, pip_cuda_findings, toolkit_findings),
        *(jit_findings, arch_variable_findings, _kernel_findings),
    )
    return gravest_first(finding for check in checks for finding in check(case))
