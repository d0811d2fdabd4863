"""Every check of a machine and an environment, gravest findings first."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.findings import Finding, Severity, sort_by_severity
from vllm_kiln.base.values import Minor
from vllm_kiln.diagnose.arch_variables import check_arch_variables
from vllm_kiln.diagnose.jit_checks import check_memory, check_ptxas, check_tools
from vllm_kiln.diagnose.machine_checks import check_hidden_gpus, check_wsl
from vllm_kiln.diagnose.package_checks import check_companions, check_overlaps
from vllm_kiln.diagnose.system import System
from vllm_kiln.diagnose.toolkit_checks import check_toolkit
from vllm_kiln.diagnose.torch_checks import check_arch_detection, check_torch
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.host.environment import Environment, open_environment
from vllm_kiln.host.gpu import advise_on_driver, detect_hardware, is_auto, match_profile
from vllm_kiln.kernels.linkage import Providers
from vllm_kiln.kernels.subject import read_environment
from vllm_kiln.kernels.verify import Check, verify


def open_system(python: Path | None, name: str | None) -> System:
    """Take the profile that is named, else the GPU's, else the environment's."""
    environment = open_environment(python)
    hardware = detect_hardware()
    if name is not None:
        profile = match_profile(hardware) if is_auto(name) else find_profile(name)
        return System(environment, hardware, os.environ, profile, name)
    with suppress(InputError):
        profile = match_profile(hardware)
        return System(environment, hardware, os.environ, profile, profile.name)
    return System(environment, hardware, os.environ, environment.read_profile())


def _check_gpu(system: System) -> Iterator[Finding]:
    hardware = system.hardware
    profile = system.profile
    evidence = (hardware.describe(),)
    if not hardware.gpus:
        assumed = f"{profile.name} with a CUDA {system.driver} driver is assumed" if profile else ""
        # A driver that is installed and fails is a fault; a machine without one may only be for building.
        severity: Severity = "note" if "not installed" in hardware.trouble and not hardware.spark else "warning"
        message = f"No NVIDIA GPU was found, so {assumed or 'what depends on the GPU is not checked'}."
        remedy = ("" if profile else "Name the target with --profile. ") + advise_on_driver(hardware)
        yield Finding.of(severity, "no-gpu", message, remedy, (*evidence, hardware.trouble))
    elif profile is None:
        try:
            match_profile(hardware)
        except InputError as error:
            message = f"{error.message} vLLM's kernels are not checked."
            yield Finding.warning("no-profile", message, error.remedy, evidence)
    elif not hardware.has_gpu_for(profile):
        archs = ", ".join(gpu.sm for gpu in system.gpus)
        message = f"The checks are for {profile.name} ({archs}), which is not this machine's GPU."
        yield Finding.warning("other-gpu", message, "To serve here: vllm-kiln doctor --profile auto", evidence)
    else:
        yield Finding.note("gpu", f"The GPU's profile is {profile.name}.", evidence=evidence)


def _use_local_libraries(profile: Profile, environment: Environment) -> Profile:
    """Put this machine's C and C++ libraries in the place of the oldest ones, which a profile assumes."""
    folders = (environment.base_prefix / "lib", Path("/usr/lib64"), Path("/usr/lib"), *Path("/usr/lib").glob("*-gnu"))
    names = (file.name for folder in folders for file in folder.glob("libstdc++.so.6.0.*"))
    releases = [int(match[1]) for name in names if (match := re.search(r"\.(\d+)$", name))]
    real: dict[str, object] = {"glibc": Minor.parse((os.confstr("CS_GNU_LIBC_VERSION") or "").removeprefix("glibc "))}
    real |= {"glibcxx": f"3.4.{max(releases)}"} if releases else {}
    return profile.model_copy(update={"platform": profile.platform.model_copy(update=real)})


def _check_kernels(system: System) -> Iterator[Finding]:
    environment = system.environment
    if not (vllm := environment.packages.get("vllm")):
        message = "vLLM is not installed in this environment."
        remedy = f"Name another with --python, or make one: {system.install_command}"
        yield Finding.note("no-vllm", message, remedy, (str(environment.python),))
    elif system.profile and system.driver:
        torch = environment.packages.get("torch")
        providers = Providers.installed(torch.info.parent) if torch else None
        check = Check(_use_local_libraries(system.profile, environment), system.driver, providers=providers)
        try:
            yield from verify(read_environment(vllm.info.parent), check).findings
        except InputError as error:
            remedy = f"Install it again: {system.install_command}"
            yield Finding.error("vllm-damaged", error.message, remedy, (str(vllm.info),))


def examine(system: System) -> list[Finding]:
    compile_checks = (check_toolkit, check_tools, check_ptxas, check_memory)
    machine_checks = (_check_gpu, check_hidden_gpus, check_wsl)
    package_checks = (check_torch, check_arch_detection, check_companions, check_overlaps)
    checks = (*machine_checks, *package_checks, *compile_checks, check_arch_variables, _check_kernels)
    return sort_by_severity(finding for check in checks for finding in check(system))
