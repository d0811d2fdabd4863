"""`env`, and what `install` and `setup` both say and take."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from vllm_kiln.base.files import expand_user
from vllm_kiln.cli.options import Json
from vllm_kiln.cli.output import err, print_json, say
from vllm_kiln.host.cuda_packages import plan_mend
from vllm_kiln.host.environment import open_environment, quote
from vllm_kiln.host.gpu import find_target
from vllm_kiln.host.toolkits import choose_toolkit, find_own_toolkit
from vllm_kiln.host.variables import make_serving_variables
from vllm_kiln.serve.formats import Format, expand_values, render

if TYPE_CHECKING:
    from vllm_kiln.workflows.install import Outcome

READY = "It is ready. To serve:"

Update = Annotated[bool, Option("--update", help="Replace the environment if it exists, once every check has passed.")]
With = Annotated[
    list[str] | None,
    Option("--with", metavar="REQUIREMENT", help="Another package, as for pip, a pull request's URL or vllm[EXTRA]."),
]
TorchIndex = Annotated[str | None, Option(metavar="URL", help="Default: the profile's, or else PyPI.")]
NoKernels = Annotated[bool, Option("--no-kernels", help="Leave FlashInfer's kernels to the server's first start.")]
FlashinferIndex = Annotated[str, Option(metavar="URL", help="Where FlashInfer's prebuilt kernels are.")]


def resolve_venv(venv: Path) -> Path:
    return Path(os.path.normpath(expand_user(venv).absolute()))


def list_serve_commands(venv: Path, lines: Iterable[str]) -> list[str]:
    return [f'eval "$(vllm-kiln env --venv {quote(venv)})"', *lines]


def describe_outcome(outcome: "Outcome", venv: Path, commands: Sequence[str], passed: str = READY) -> str:
    """Write the last lines of an install, which call it ready only if every check has passed."""
    if not outcome.in_place:
        return f"The update failed its checks, so {venv} is as it was. Mend the errors above, then run it again."
    if outcome.is_ready:
        opening = passed
    elif outcome.ok:
        opening = "It is installed, but the checks could not show that it starts here. To try it:"
    else:
        opening = "It is installed. Mend the errors above, then serve:"
    return "\n  ".join([opening, *commands])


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
