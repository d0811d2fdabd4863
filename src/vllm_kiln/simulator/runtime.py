"""The Python in which the engine starts: the user's own environment, or one in the cache for a wheel."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.files import hash_file, require_disk
from vllm_kiln.base.process import Command, get_host_cpu, make_environment
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.base.values import Minor
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.host.environment import Environment, open_environment
from vllm_kiln.host.toolkits import choose_toolkit
from vllm_kiln.host.variables import choose_flashinfer_arch, make_serving_variables
from vllm_kiln.kernels.subject import Distribution, Subject
from vllm_kiln.simulator.simulator import LIBRARY, provide_simulator
from vllm_kiln.simulator.tools import Tools, name_entry, provide_emulator, provide_tools
from vllm_kiln.toolchain import conda, pypi
from vllm_kiln.wheels.archive import open_wheel, read_headers, unpack

_DISK_GIB = 12


@dataclass(frozen=True)
class Runtime:
    subject: Subject
    environment: Environment
    # The folder that holds the `vllm` package.
    package: Path
    tools: Tools
    simulator: Path
    variables: dict[str, str]
    # Empty where the wheel is for this machine's CPU.
    emulator: Command = ()

    def write_python(self, path: Path) -> None:
        """Write a script that starts this Python on the simulated GPU. The compilers that it runs stay off that GPU."""
        folders = filter(None, (str(self.simulator), self.variables.get("LD_LIBRARY_PATH")))
        loader = (f"LD_PRELOAD={self.simulator / LIBRARY}", f"LD_LIBRARY_PATH={':'.join(folders)}")
        start = [*self.emulator, "-E", loader[0], "-E", loader[1]] if self.emulator else ["env", *loader]
        path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, (*start, self.environment.python)))} "$@"\n')
        path.chmod(0o755)


def name_wheel_entry(wheel: Path) -> str:
    return name_entry("wheel", hash_file(wheel))


def _install_dependencies(cache: Cache, requires: list[Requirement], profile: Profile, python: Minor) -> Environment:
    """Install all that the wheel needs but not the wheel, so that every build of a release shares them."""
    cpu = profile.cpu
    glibc = profile.platform.glibc
    index = profile.platform.torch_index or ""
    site = f"lib/python{python}/site-packages"

    def install(prefix: Path) -> None:
        require_disk(prefix, _DISK_GIB)
        get_reporter().step(f"Installing Python {python} and vLLM's dependencies for {cpu} (several GB the first time)")
        conda.install(cache, conda.solve(cache, [f"python {python}.*", "libstdcxx"], cpu), prefix, cpu)
        if index:
            # Apart from the rest, as in `install`: such an index has stale copies of common packages.
            torch = [str(need) for need in requires if need.name.startswith("torch") and need.name != "torchcodec"]
            pypi.resolve_into_folder(cache, torch, python, cpu, glibc, prefix / site, index)
        pypi.resolve_into_folder(cache, list(map(str, requires)), python, cpu, glibc, prefix / site)

    prefix = cache.folder(name_entry("python", sorted(map(str, requires)), python, cpu, glibc, index), install)
    includes = (prefix / f"include/python{python}",)
    return Environment(prefix / "bin/python", prefix, prefix, python, prefix / site, includes, (prefix / site,))


def prepare_wheel(cache: Cache, wheel: Path, subject: Distribution, profile: Profile) -> Runtime:
    if get_host_cpu() not in (profile.cpu, "x86_64"):
        raise InputError(
            f"A {profile.cpu} wheel cannot run on this {get_host_cpu()} machine.", "Rehearse it on x86-64."
        )
    pythons = subject.contents.pythons
    python = profile.platform.python if profile.platform.python in pythons else min(pythons)
    with open_wheel(wheel) as archive:
        lines = read_headers(archive, "METADATA").get_all("Requires-Dist", [])
        package = cache.ensure_checked(
            name_wheel_entry(wheel), lambda folder: unpack(archive, archive.namelist(), folder)
        )
    requires = [need for need in map(Requirement, map(str, lines)) if "extra" not in str(need.marker)]
    environment = _install_dependencies(cache, requires, profile, python)
    tools = provide_tools(cache, profile.cpu, environment)
    emulator = () if profile.cpu == get_host_cpu() else provide_emulator(cache, profile.platform.glibc)
    folders = (tools.toolkit / "bin", environment.purelib / "bin", make_environment()["PATH"])
    archs = (choose_flashinfer_arch(member.gpu, tools.cuda) for member in profile.members)
    variables = {
        "CC": str(tools.find_gnu("gcc")),
        **dict.fromkeys(("CXX", "NVCC_CCBIN"), str(tools.find_gnu("g++"))),
        "PYTHONPATH": str(package),
        "PATH": ":".join(map(str, folders)),
        "CUDA_HOME": str(tools.toolkit),
        "FLASHINFER_CUDA_ARCH_LIST": " ".join(map(str, archs)),
        # Triton's own may not know the GPU, or be an Arm program. `env` makes the same change where it is needed.
        **dict.fromkeys(("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"), str(tools.toolkit / "bin/ptxas")),
    }
    simulator = provide_simulator(cache, tools, environment.sites)
    return Runtime(subject, environment, package, tools, simulator, variables, emulator)


def prepare_environment(cache: Cache, path: Path, subject: Subject, profile: Profile) -> Runtime:
    """Set it up as `env` would to serve. Nothing is written into it, not even bytecode."""
    environment = open_environment(path)
    tools = provide_tools(cache, profile.cpu, environment)
    variables = make_serving_variables(environment, choose_toolkit(environment, os.environ), profile).prepend_to(
        make_environment()
    )
    # An entry of its own, which `clean --older-than` removes once the environment is out of use.
    variables["PYTHONPYCACHEPREFIX"] = str(cache.folder(name_entry("bytecode", environment.prefix), lambda _: None))
    package = subject.libraries[0].file.parents[subject.libraries[0].name.count("/")]
    return Runtime(subject, environment, package, tools, provide_simulator(cache, tools, environment.sites), variables)
