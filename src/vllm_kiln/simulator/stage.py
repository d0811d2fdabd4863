"""The Python in which the engine starts: the user's own environment, or one in the cache for a wheel."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.files import require_disk, sha256
from vllm_kiln.base.process import Command, base_environment, host_cpu
from vllm_kiln.base.progress import reporter
from vllm_kiln.base.values import Minor
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.host.environment import Environment, open_environment
from vllm_kiln.host.toolkits import best_toolkit
from vllm_kiln.host.variables import flashinfer_arch, serving_variables
from vllm_kiln.kernels.subject import Distribution, Subject
from vllm_kiln.simulator.simulator import LIBRARY, provide_simulator
from vllm_kiln.simulator.tools import Tools, entry, provide_emulator, provide_tools
from vllm_kiln.toolchain import conda, pypi
from vllm_kiln.wheels.archive import open_wheel, read_headers, unpack

_DISK_GIB = 12


@dataclass(frozen=True)
class Stage:
    environment: Environment
    # The folder that holds the `vllm` package.
    package: Path
    tools: Tools
    simulator: Path
    variables: dict[str, str]
    # Empty where the wheel is for this machine's CPU.
    emulator: Command = ()

    def write_python(self, path: Path) -> None:
        """A script that starts this Python on the simulated GPU. The compilers that it runs stay off that GPU."""
        folders = filter(None, (str(self.simulator), self.variables.get("LD_LIBRARY_PATH")))
        loader = (f"LD_PRELOAD={self.simulator / LIBRARY}", f"LD_LIBRARY_PATH={':'.join(folders)}")
        start = [*self.emulator, *(word for it in loader for word in ("-E", it))] if self.emulator else ["env", *loader]
        path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, (*start, self.environment.python)))} "$@"\n')
        path.chmod(0o755)


def wheel_entry(wheel: Path) -> str:
    return entry("wheel", sha256(wheel))


def _install_dependencies(cache: Cache, requires: list[Requirement], profile: Profile, python: Minor) -> Environment:
    """All that the wheel needs but not the wheel, so that every build of a release shares them."""
    cpu, glibc, index = profile.cpu, profile.platform.glibc, profile.platform.torch_index or ""
    site = f"lib/python{python}/site-packages"

    def install(prefix: Path) -> None:
        require_disk(prefix, _DISK_GIB)
        reporter().step(f"Installing Python {python} and vLLM's dependencies for {cpu} (several GB the first time)")
        conda.install(cache, conda.solve(cache, [f"python {python}.*", "libstdcxx"], cpu), prefix, cpu)
        if index:
            # Apart from the rest, as in `install`: such an index has stale copies of common packages.
            torch = [str(it) for it in requires if it.name.startswith("torch") and it.name != "torchcodec"]
            pypi.resolve_into_folder(cache, torch, python, cpu, glibc, prefix / site, index)
        pypi.resolve_into_folder(cache, list(map(str, requires)), python, cpu, glibc, prefix / site)

    prefix = cache.folder(entry("python", sorted(map(str, requires)), python, cpu, glibc, index), install)
    includes = (prefix / f"include/python{python}",)
    return Environment(prefix / "bin/python", prefix, prefix, python, prefix / site, includes, (prefix / site,))


def _tools(cache: Cache, environment: Environment, profile: Profile) -> Tools:
    if not environment.torch_cuda:
        raise InputError(
            f"{environment.prefix} has no torch for CUDA.", "Make an environment with `vllm-kiln install`."
        )
    return provide_tools(cache, profile.cpu, environment.torch_cuda)


def _compilers(tools: Tools) -> dict[str, str]:
    return {"CC": str(tools.gnu("gcc")), "CXX": str(tools.gnu("g++")), "NVCC_CCBIN": str(tools.gnu("g++"))}


def stage_for_wheel(cache: Cache, wheel: Path, subject: Distribution, profile: Profile) -> Stage:
    if host_cpu() not in (profile.cpu, "x86_64"):
        raise InputError(f"A {profile.cpu} wheel cannot run on this {host_cpu()} machine.", "Rehearse it on x86-64.")
    pythons = subject.contents.pythons
    python = profile.platform.python if profile.platform.python in pythons else min(pythons)
    with open_wheel(wheel) as archive:
        lines = read_headers(archive, "METADATA").get_all("Requires-Dist", [])
        package = cache.checked_folder(wheel_entry(wheel), lambda folder: unpack(archive, archive.namelist(), folder))
    requires = [it for it in map(Requirement, map(str, lines)) if "extra" not in str(it.marker)]
    environment = _install_dependencies(cache, requires, profile, python)
    tools = _tools(cache, environment, profile)
    emulator = () if profile.cpu == host_cpu() else provide_emulator(cache, profile.platform.glibc)
    folders = (tools.toolkit / "bin", environment.purelib / "bin", base_environment()["PATH"])
    variables = _compilers(tools) | {
        "PYTHONPATH": str(package),
        "PATH": ":".join(map(str, folders)),
        "CUDA_HOME": str(tools.toolkit),
        "FLASHINFER_CUDA_ARCH_LIST": " ".join(str(flashinfer_arch(it.gpu, tools.cuda)) for it in profile.members),
        # Triton's own may not know the GPU, or be an Arm program. `env` makes the same change where it is needed.
        **dict.fromkeys(("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"), str(tools.toolkit / "bin/ptxas")),
    }
    return Stage(environment, package, tools, provide_simulator(cache, tools, environment.sites), variables, emulator)


def stage_for_environment(cache: Cache, path: Path, subject: Subject, profile: Profile) -> Stage:
    """As `env` would set it up to serve. Nothing is written into it, not even bytecode."""
    environment = open_environment(path)
    tools, toolkit = _tools(cache, environment, profile), best_toolkit(environment, os.environ)
    variables = serving_variables(environment, toolkit, profile).over(base_environment())
    variables["PYTHONPYCACHEPREFIX"] = str(cache.folder(entry("bytecode"), lambda _: None))
    package = subject.libraries[0].file.parents[subject.libraries[0].name.count("/")]
    return Stage(environment, package, tools, provide_simulator(cache, tools, environment.sites), variables)
