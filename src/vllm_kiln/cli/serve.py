"""`install` and `env`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from vllm_kiln.base.documents import parse_minor
from vllm_kiln.base.errors import InputError
from vllm_kiln.base.files import expand_user
from vllm_kiln.base.findings import has_errors
from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.cache.store import Cache
from vllm_kiln.cli.doctor import print_examination
from vllm_kiln.cli.options import CacheDir, Jobs, Json, Python
from vllm_kiln.cli.output import err, print_json, reporting, say
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.host.cuda_packages import plan_mend
from vllm_kiln.host.environment import open_environment, quote
from vllm_kiln.host.gpu import find_target
from vllm_kiln.host.toolkits import choose_toolkit, find_own_toolkit
from vllm_kiln.host.variables import make_serving_variables
from vllm_kiln.serve.flashinfer import INDEX
from vllm_kiln.serve.formats import Format, expand_values, render
from vllm_kiln.serve.install import InstallOptions
from vllm_kiln.serve.wheel import WheelNeeds, read_wheel_needs
from vllm_kiln.sources.official import fetch_named_wheel

Update = Annotated[bool, Option("--update", help="Change the environment if it exists.")]
NoKernels = Annotated[bool, Option("--no-kernels", help="Leave FlashInfer's kernels to the server's first start.")]
FlashinferIndex = Annotated[str, Option(metavar="URL", help="Where FlashInfer's prebuilt kernels are.")]


def _choose_profile(wheel: WheelNeeds, name: str | None) -> Profile:
    if name is not None:
        return find_target(name)
    if wheel.lock is None:
        raise InputError(
            f"{wheel.path.name} was not made by vllm-kiln, so it does not say which GPU it is for.",
            "Pass --profile auto, or a target from `vllm-kiln profiles`.",
        )
    return wheel.lock.profile


def resolve_venv(venv: Path) -> Path:
    return Path(os.path.normpath(expand_user(venv).absolute()))


def list_serve_commands(venv: Path, model: str) -> list[str]:
    return [f'eval "$(vllm-kiln env --venv {quote(venv)})"', f"vllm serve {model}"]


def install(
    wheel: Annotated[str, Argument(help="Any vLLM wheel for this machine's CPU, its URL, or vllm==X.")],
    venv: Annotated[Path, Option(help="The folder of the new environment.")],
    profile: Annotated[str | None, Option("--profile", "-p", help="Default: the one the wheel was built for.")] = None,
    python: Python = None,
    torch_index: Annotated[str | None, Option(metavar="URL", help="Default: the profile's, or else PyPI.")] = None,
    own_gcc: Annotated[bool, Option("--own-gcc", help="Take GCC from conda-forge, whatever the machine has.")] = False,
    update: Update = False,
    cache_dir: CacheDir = None,
    json: Json = False,
    model: Annotated[
        list[str] | None,
        Option("--model", "-m", metavar="MODEL", help="Get FlashInfer's kernels for it. Default: for a dense model."),
    ] = None,
    no_kernels: NoKernels = False,
    flashinfer_index: FlashinferIndex = INDEX,
    jobs: Jobs = None,
) -> None:
    """Make an environment that is ready to serve: the wheel, its torch, a CUDA toolkit and FlashInfer's kernels."""
    # Here, so that `env` does not wait for the modules of a rehearsal.
    from vllm_kiln.simulator.models import open_models
    from vllm_kiln.workflows.install import KernelOptions, make_ready

    cache = Cache.at(cache_dir)
    folder = resolve_venv(venv)
    with reporting():
        kernels = KernelOptions(open_models(model or ()), flashinfer_index, jobs)
        needs = read_wheel_needs(fetch_named_wheel(cache, wheel, get_host_cpu()))
        target = _choose_profile(needs, profile)
        order = InstallOptions(needs, target, folder, parse_minor("--python", python), torch_index, own_gcc, update)
        system, findings = make_ready(cache, order, None if no_kernels else kernels)
    print_examination(system, findings, json, venv=folder)
    if not json:
        ready = "It is installed. Mend the errors above, then" if has_errors(findings) else "It is ready. To"
        say("\n  ".join([f"{ready} serve:", *list_serve_commands(folder, "MODEL")]))
    raise Exit(1 if has_errors(findings) else 0)


def env(
    profile: Annotated[
        str | None, Option("--profile", "-p", help="Default: the environment's, or else the GPU's.")
    ] = None,
    venv: Annotated[
        Path | None, Option("--venv", "--python", help="An environment's folder or python. Default: the active one.")
    ] = None,
    style: Annotated[Format, Option("--format", case_sensitive=False, help="Who will read it.")] = Format.SHELL,
    jobs: Annotated[int | None, Option("--jobs", "-j", min=1, help="MAX_JOBS. Default: what memory allows.")] = None,
    json: Json = False,
) -> None:
    """Print the variables to serve with, for a shell, a systemd unit or a Docker env file."""
    environment = open_environment(venv)
    target = find_target(profile) if profile is not None else environment.read_profile() or find_target("auto")
    toolkit = choose_toolkit(environment, os.environ)
    mend = plan_mend(environment, target.gpus)
    doctor = f"vllm-kiln doctor --python {quote(environment.python)}"
    if toolkit is None:
        say(f"There is no CUDA toolkit for this environment, so CUDA_HOME is left out. Run: {doctor}", err, "warning")
    elif mend and toolkit.is_same(find_own_toolkit(environment)) and mend.list_steps():
        say(f"The environment's CUDA toolkit is not whole, or has a faulty nvcc. Run: {doctor} --fix", err, "warning")
    variables = make_serving_variables(environment, toolkit, target, jobs)
    if json:
        values = variables.prepend_to(os.environ) if style == Format.SHELL else expand_values(variables, style)
        print_json({"profile": target.name, "env": values})
    else:
        print(render(variables, style))
