"""`install`."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NoReturn

from typer import Argument, Exit, Option

from vllm_kiln.base.documents import parse_minor
from vllm_kiln.base.errors import InputError
from vllm_kiln.base.files import expand_user
from vllm_kiln.base.findings import sample, sort_by_severity
from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.cache.store import Cache
from vllm_kiln.cli.build_options import taking_build_options
from vllm_kiln.cli.doctor import print_examination
from vllm_kiln.cli.options import CacheDir, CommitWheels, Jobs, Json, Python
from vllm_kiln.cli.output import print_json, reporting, say
from vllm_kiln.cli.serve import (
    READY,
    FlashinferIndex,
    NoKernels,
    TorchIndex,
    Update,
    With,
    describe_outcome,
    list_serve_commands,
    resolve_venv,
)
from vllm_kiln.diagnose.system import System
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.host.gpu import find_target
from vllm_kiln.models.hub import name_for_serving
from vllm_kiln.models.options import ServeOptions
from vllm_kiln.pipeline.request import OPTIONS
from vllm_kiln.serve.flashinfer import INDEX
from vllm_kiln.serve.install import InstallOptions
from vllm_kiln.serve.pylock import Locked, read_locked
from vllm_kiln.serve.record import read_record
from vllm_kiln.serve.requirements import split_extras
from vllm_kiln.serve.wheel import WheelNeeds, read_wheel_needs
from vllm_kiln.simulator.models import SAMPLE, Model, open_models, read_shell_variables
from vllm_kiln.sources.commits import UPSTREAM
from vllm_kiln.sources.official import fetch_named_wheel
from vllm_kiln.workflows.editable import EditableRequest, install_editable
from vllm_kiln.workflows.install import KernelOptions, Outcome, make_ready, roll_back
from vllm_kiln.workflows.setup.machine import Machine

# Those of `build`'s options that --editable takes too.
_FOR_EDITABLE = (
    *("cuda", "release_wheel", "cutlass", "cutlass_url", "skip_patches", "externals", "external"),
    *("families", "for_model", "debug_info", "memory", "vllm_version", "torch", "line_info"),
)


def _choose_profile(wheel: WheelNeeds, name: str | None) -> Profile:
    if name is not None:
        return find_target(name)
    if wheel.lock is None:
        raise InputError(
            f"{wheel.path.name} was not made by vllm-kiln, so it does not say which GPU it is for.",
            "Pass --profile auto, or a target from `vllm-kiln profiles`.",
        )
    return wheel.lock.profile


def write_lines(system: System, venv: Path, models: Sequence[Model]) -> list[str]:
    """Write the lines that were rehearsed: those of the named models, or else those of earlier installs."""
    room = Machine.describe_for(system.profile, system.hardware).leave_room() if system.profile else ServeOptions()
    lines = []
    for model in models:
        needed = ["--quantization", model.quantization] if model.quantization else []
        name = "MODEL" if model.name.startswith(SAMPLE) else name_for_serving(model.name)
        lines.append((room | ServeOptions.parse(needed) | ServeOptions.parse(model.serve_options)).format_command(name))
    record = None if models else read_record(venv)
    for served in record.models if record else ():
        options = ServeOptions.parse(served.line) if served.line else room | ServeOptions.parse(served.options)
        lines.append(options.format_command(served.name, served.variables))
    return lines or [room.format_command("MODEL")]


def _report(outcome: Outcome, venv: Path, models: Sequence[Model], json: bool, passed: str = READY) -> NoReturn:
    rehearsed = outcome.rehearsal.findings if outcome.rehearsal else ()
    findings = sort_by_severity([*outcome.findings, *(found for found in rehearsed if found.severity != "note")])
    print_examination(outcome.system, findings, json, venv=venv, in_place=outcome.in_place, ready=outcome.is_ready)
    if not json:
        commands = list_serve_commands(venv, write_lines(outcome.system, venv, models))
        say(describe_outcome(outcome, venv, commands, passed))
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


def _report_refresh(changed: Sequence[str], venv: Path, json: bool) -> NoReturn:
    if json:
        print_json({"ok": True, "venv": venv, "changed": changed, "findings": ()})
    else:
        say(f"Replaced {', '.join(sample(changed))}." if changed else "The libraries are up to date.")
    raise Exit(0)


@taking_build_options(names=_FOR_EDITABLE)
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
    editable: Annotated[
        Path | None,
        Option(metavar="CHECKOUT", help="Run this checkout's Python, and compile its kernels with the options below."),
    ] = None,
    **options: Any,
) -> None:
    """Make an environment that is ready to serve: the wheel, its torch, a CUDA toolkit and FlashInfer's kernels."""
    cache = Cache.at(cache_dir)
    folder = resolve_venv(venv)
    wanted, serve_options = _split_words(words or ())
    wheel, extras = split_extras(wanted) if wanted is not None else (None, ())
    if editable:
        _refuse_with("--editable", {"a wheel": wheel, "--locked": locked, "--rollback": rollback})
    elif given := [OPTIONS[name].flags[0] for name, value in options.items() if value]:
        raise InputError(f"{given[0]} is for compiling a checkout.", "Add --editable CHECKOUT, or give it to `build`.")
    if rollback:
        choices = {"a wheel": wheel, "--locked": locked, "--with": requirements, "--model": model, "--python": python}
        _refuse_with("--rollback", choices | {"--profile": profile, "--torch-index": torch_index, "--": serve_options})
        with reporting():
            earlier = roll_back(folder)
        _report(earlier, folder, (), json, "It is back as it was. To serve:")
    if locked:
        _refuse_with("--locked", {"--with": requirements, "an extra": extras, "--python": python})
    kernels = None if no_kernels else KernelOptions(flashinfer_index, jobs)

    def install_wheel(path: Path, target: Profile | None = None, lock: Locked | None = None) -> Outcome:
        needs = read_wheel_needs(path)
        order = InstallOptions(
            needs,
            target or _choose_profile(needs, profile),
            folder,
            lock.record.python if lock else parse_minor("--python", python),
            torch_index,
            own_gcc,
            # Whether a checkout may change this folder was settled before it was compiled.
            update or editable is not None,
            extras,
            tuple(requirements or ()),
            wheel_url=wheel if wheel and wheel.lower().startswith(("http://", "https://")) else None,
            locked=lock,
        )
        return make_ready(cache, order, kernels, models=models)

    with reporting():
        models = open_models(
            model or ([f"{SAMPLE}dense"] if serve_options else []), serve_options, read_shell_variables()
        )
        if editable:
            record = read_record(folder)
            target = record.profile if record and profile is None else find_target(profile or "auto")
            options |= {"vllm": expand_user(editable).absolute(), "python": python, "jobs": jobs}
            stated = {name: value for name, value in options.items() if value is not None}
            request = EditableRequest(target, commit_wheels=commit_wheels, **stated)
            refreshed = install_editable(cache, request, folder, update, partial(install_wheel, target=target))
            if not (outcome := refreshed.outcome) and (requirements or model or serve_options or torch_index):
                get_reporter().warn("The environment's packages and models stay as they are without --update.")
        else:
            if wheel is not None and wheel.lower() == "vllm" and not Path(wheel).is_file():
                wheel = f"vllm=={find_target(profile or 'auto').vllm}"
            path = None if wheel is None else fetch_named_wheel(cache, wheel, get_host_cpu(), commit_wheels)
            lock = read_locked(cache, expand_user(locked), path) if locked else None
            if not (path := lock.files["vllm"] if lock else path):
                remedy = "Give a wheel or vllm==VERSION, or --editable, --locked or --rollback."
                raise InputError("Missing argument WHEEL.", remedy)
            outcome = install_wheel(path, lock.record.profile if lock and profile is None else None, lock)
    if not outcome:
        _report_refresh(refreshed.changed, folder, json)
    _report(outcome, folder, models, json)
