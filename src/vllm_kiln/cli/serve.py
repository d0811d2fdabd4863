"""`install` and `env`."""

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

from typer import Argument, Exit, Option

from vllm_kiln.base.documents import parse_minor
from vllm_kiln.base.errors import InputError
from vllm_kiln.base.files import expand_user
from vllm_kiln.base.findings import sort_by_severity
from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.cache.store import Cache
from vllm_kiln.cli.doctor import print_examination
from vllm_kiln.cli.options import CacheDir, CommitWheels, Jobs, Json, Python
from vllm_kiln.cli.output import err, print_json, reporting, say
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.host.cuda_packages import plan_mend
from vllm_kiln.host.environment import open_environment, quote
from vllm_kiln.host.gpu import find_target
from vllm_kiln.host.toolkits import choose_toolkit, find_own_toolkit
from vllm_kiln.host.variables import make_serving_variables
from vllm_kiln.serve.flashinfer import INDEX
from vllm_kiln.serve.formats import Format, expand_values, render
from vllm_kiln.serve.wheel import WheelNeeds, read_wheel_needs
from vllm_kiln.sources.commits import UPSTREAM
from vllm_kiln.sources.official import fetch_named_wheel

if TYPE_CHECKING:
    from vllm_kiln.workflows.install import Outcome

Update = Annotated[bool, Option("--update", help="Replace the environment if it exists, once every check has passed.")]
With = Annotated[
    list[str] | None,
    Option("--with", metavar="REQUIREMENT", help="Another package, as for pip, a pull request's URL or vllm[EXTRA]."),
]
TorchIndex = Annotated[str | None, Option(metavar="URL", help="Default: the profile's, or else PyPI.")]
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


def describe_outcome(outcome: "Outcome", venv: Path, commands: Sequence[str]) -> str:
    """Write the last lines of an install, which call it ready only if every check has passed."""
    if not outcome.in_place:
        return f"The update failed its checks, so {venv} is as it was. Mend the errors above, then run it again."
    if outcome.is_ready:
        opening = "It is ready. To serve:"
    elif outcome.ok:
        opening = "It is installed, but a rehearsal could not show that it starts. To try it:"
    else:
        opening = "It is installed. Mend the errors above, then serve:"
    return "\n  ".join([opening, *commands])


def _report(outcome: "Outcome", venv: Path, serve: str, json: bool) -> NoReturn:
    rehearsed = outcome.rehearsal.findings if outcome.rehearsal else ()
    findings = sort_by_severity([*outcome.findings, *(found for found in rehearsed if found.severity != "note")])
    print_examination(outcome.system, findings, json, venv=venv, in_place=outcome.in_place, ready=outcome.is_ready)
    if not json:
        say(describe_outcome(outcome, venv, list_serve_commands(venv, serve)))
    raise Exit(0 if outcome.ok else 1)


def _refuse_with(mode: str, others: Mapping[str, object]) -> None:
    if given := [name for name, value in others.items() if value]:
        raise InputError(f"{mode} cannot be combined with {given[0]}.", "Do one first, and the other with --update.")


def _split_words(words: Sequence[str]) -> tuple[str | None, tuple[str, ...]]:
    """Tell the wheel from the options of `vllm serve`, which follow `--`."""
    wheel = words[0] if words and not words[0].startswith("-") else None
    options = tuple(words[1:] if wheel is not None else words)
    if options and not options[0].startswith("-"):
        raise InputError(f"'{options[0]}' follows the wheel.", "Give one wheel. Other packages go after --with.")
    return wheel, options


def install(
    venv: Annotated[Path, Option(help="The folder of the environment.")],
    words: Annotated[
        list[str] | None,
        Argument(
            metavar="WHEEL [-- OPTIONS]",
            help="A vLLM wheel, its URL, vllm==X, vllm@COMMIT or vllm[EXTRA]==X; then options of `vllm serve`.",
        ),
    ] = None,
    profile: Annotated[str | None, Option("--profile", "-p", help="Default: the one the wheel was built for.")] = None,
    python: Python = None,
    torch_index: TorchIndex = None,
    own_gcc: Annotated[bool, Option("--own-gcc", help="Take GCC from conda-forge, whatever the machine has.")] = False,
    update: Update = False,
    requirements: With = None,
    locked: Annotated[
        Path | None, Option(metavar="FILE", help="Install just the packages of this pylock.toml, by hash.")
    ] = None,
    rollback: Annotated[bool, Option("--rollback", help="Go back to the environment before the last update.")] = False,
    cache_dir: CacheDir = None,
    json: Json = False,
    model: Annotated[
        list[str] | None,
        Option("--model", "-m", metavar="MODEL", help="Get FlashInfer's kernels for it. Default: for a dense model."),
    ] = None,
    no_kernels: NoKernels = False,
    flashinfer_index: FlashinferIndex = INDEX,
    jobs: Jobs = None,
    commit_wheels: CommitWheels = UPSTREAM,
) -> None:
    """Make an environment that is ready to serve: the wheel, its torch, a CUDA toolkit and FlashInfer's kernels."""
    # Here, so that `env` does not wait for the modules of an install and a rehearsal.
    from vllm_kiln.serve.install import InstallOptions
    from vllm_kiln.serve.pylock import read_locked
    from vllm_kiln.serve.requirements import split_extras
    from vllm_kiln.simulator.models import SAMPLE, open_models
    from vllm_kiln.workflows.install import KernelOptions, make_ready, roll_back

    cache = Cache.at(cache_dir)
    folder = resolve_venv(venv)
    wanted, serve_options = _split_words(words or ())
    wheel, extras = split_extras(wanted) if wanted is not None else (None, ())
    if rollback:
        choices = {"a wheel": wheel, "--locked": locked, "--with": requirements, "--model": model, "--python": python}
        _refuse_with("--rollback", choices | {"--profile": profile, "--torch-index": torch_index, "--": serve_options})
        with reporting():
            outcome = roll_back(folder)
        _report(outcome, folder, "MODEL", json)
    if locked:
        _refuse_with("--locked", {"--with": requirements, "an extra": extras, "--python": python})
    with reporting():
        models = open_models(model or ([f"{SAMPLE}dense"] if serve_options else []), serve_options)
        if wheel is not None and wheel.lower() == "vllm" and not Path(wheel).is_file():
            wheel = f"vllm=={find_target(profile or 'auto').vllm}"
        path = None if wheel is None else fetch_named_wheel(cache, wheel, get_host_cpu(), commit_wheels)
        lock = read_locked(cache, expand_user(locked), path) if locked else None
        if not (path := lock.files["vllm"] if lock else path):
            raise InputError("Missing argument WHEEL.", "Give a wheel or vllm==VERSION, or --locked or --rollback.")
        needs = read_wheel_needs(path)
        order = InstallOptions(
            needs,
            lock.record.profile if lock and profile is None else _choose_profile(needs, profile),
            folder,
            lock.record.python if lock else parse_minor("--python", python),
            torch_index,
            own_gcc,
            update,
            extras,
            tuple(requirements or ()),
            wheel_url=wheel if wheel and wheel.lower().startswith(("http://", "https://")) else None,
            locked=lock,
        )
        kernels = None if no_kernels else KernelOptions(flashinfer_index, jobs)
        outcome = make_ready(cache, order, kernels, models=models if kernels else ())
    _report(outcome, folder, shlex.join([model[0] if model and len(model) == 1 else "MODEL", *serve_options]), json)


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
