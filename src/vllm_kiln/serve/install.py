"""A serving environment: the wheel, its torch, its dependencies and one toolkit."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.files import write_atomically
from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.base.redaction import quote_login
from vllm_kiln.base.values import Minor
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.host.cuda_packages import plan_mend
from vllm_kiln.host.environment import Environment, open_environment
from vllm_kiln.host.toolkits import choose_toolkit
from vllm_kiln.records.lock import redact_profile
from vllm_kiln.serve.base import provide_base
from vllm_kiln.serve.mend import apply_mend
from vllm_kiln.serve.nvcc import provide_cuda12
from vllm_kiln.serve.wheel import WheelNeeds
from vllm_kiln.toolchain import pypi


@dataclass(frozen=True)
class InstallOptions:
    wheel: WheelNeeds
    profile: Profile
    venv: Path
    python: Minor | None = None
    torch_index: str | None = None
    own_gcc: bool = False
    update: bool = False


def _require_python(wheel: WheelNeeds, python: Minor) -> None:
    if not wheel.requires_python.contains(str(python)) or wheel.only_python not in (None, python):
        needed = wheel.only_python or wheel.requires_python
        raise InputError(
            f"{wheel.path.name} needs Python {needed}, not {python}.", "Choose another with --python, in a new --venv."
        )


def require_room_for(venv: Path, profile: Profile, update: bool) -> bool:
    """Check that the environment can be made or updated here, and say whether it will be a new one."""
    if profile.cpu != get_host_cpu():
        raise InputError(
            f"{profile.name} has an {profile.cpu} CPU, and this machine is {get_host_cpu()}.",
            "Run this on the machine that will serve, or pass --profile auto.",
        )
    if ":" in str(venv):
        raise InputError(f"{venv} has a colon, which PATH cannot hold.", "Choose a folder without one.")
    if not venv.exists() or (venv.is_dir() and not any(venv.iterdir())):
        return True
    if not (venv / "pyvenv.cfg").is_file():
        raise InputError(f"{venv} exists and is not a virtual environment.", "Give --venv a new or empty folder.")
    if not update:
        raise InputError(f"{venv} is already an environment.", "Pass --update to change it, or choose a new folder.")
    return False


@contextmanager
def _undoing_on_failure(venv: Path) -> Iterator[None]:
    """Remove half an environment, which would make the same command refuse to run again."""
    existed = venv.exists()
    try:
        yield
    except BaseException:
        shutil.rmtree(venv.resolve(), ignore_errors=True)
        if existed:
            venv.resolve().mkdir(exist_ok=True)
        raise


def _install_packages(cache: Cache, order: InstallOptions) -> None:
    wheel = order.wheel
    install = partial(pypi.pip_install, cache, order.venv, "--python", order.venv / "bin/python")
    built_with = wheel.toolchain.target_packages if wheel.toolchain else ()
    pins = [f"torch=={package.version.partition('+')[0]}" for package in built_with if package.name == "torch"]
    if index := order.torch_index or order.profile.platform.torch_index or wheel.torch_index:
        # Apart from the rest: such an index also has stale copies of common packages, which uv would prefer.
        get_reporter().step(f"Installing torch from {index}")
        wanted = [*(f"{member.name}{member.specifier}" for member in wheel.torch_family), *pins, "torch"]
        wanted += [f"--reinstall-package={member.name}" for member in wheel.torch_family]
        install(f"--index={quote_login(index)}", *wanted, failure=f"Installing torch from {index} failed")
        pins = [f"torch=={open_environment(order.venv).packages['torch'].version}"]
    get_reporter().step(f"Installing {wheel.path.name} and its dependencies (several GB the first time)")
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as constraints:
        constraints.write("".join(f"{pin}\n" for pin in pins))
        constraints.flush()
        options = ("--constraints", constraints.name, "--reinstall-package=vllm")
        install(*options, f"vllm @ {wheel.path.as_uri()}", failure="Installing the wheel failed")


def _install_toolkit(cache: Cache, environment: Environment, profile: Profile) -> None:
    if mend := plan_mend(environment, profile.gpus):
        get_reporter().step("Setting up the CUDA toolkit for the run-time compilers")
        apply_mend(cache, mend, os.environ)
    elif cuda := environment.torch_cuda:
        toolkit = choose_toolkit(environment, os.environ)
        if not toolkit or toolkit.version != cuda:
            provide_cuda12(cache, environment, cuda)


def _fill(cache: Cache, order: InstallOptions) -> Environment:
    _install_packages(cache, order)
    environment = open_environment(order.venv)
    _install_toolkit(cache, environment, order.profile)
    record = {"wheel": str(order.wheel.path), "profile": redact_profile(order.profile).model_dump(mode="json")}
    write_atomically(environment.extras / "install.json", json.dumps(record, indent=1) + "\n")
    return open_environment(order.venv)


def install(cache: Cache, order: InstallOptions) -> Environment:
    wheel = order.wheel
    venv = order.venv
    if not require_room_for(venv, order.profile, order.update):
        if order.own_gcc:
            raise InputError("--own-gcc needs a new environment, since it brings its Python.", "Choose a new folder.")
        present = open_environment(venv).version
        if order.python not in (None, present):
            raise InputError(f"{venv} has Python {present}, not {order.python}.", "Choose a new folder.")
        _require_python(wheel, present)
        return _fill(cache, order)
    built_for = wheel.toolchain.python if wheel.toolchain else None
    python = order.python or wheel.only_python or built_for or order.profile.platform.python
    _require_python(wheel, python)
    with _undoing_on_failure(venv):
        cuda = wheel.cuda or order.profile.platform.driver_cuda
        base = provide_base(cache, venv / "kiln/base", python, cuda, order.own_gcc)
        options = ("--no-project", "--allow-existing", "--python", base)
        pypi.run_uv(cache, "venv", *options, venv, failure="Making a virtual environment failed")
        return _fill(cache, order)
