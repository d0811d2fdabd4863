"""`setup`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from typer import Argument, Exit, Option

from vllm_kiln.base.errors import InputError, KilnError
from vllm_kiln.base.findings import Finding
from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.cache.store import Cache
from vllm_kiln.cli.build_options import make_request, taking_build_options
from vllm_kiln.cli.options import CacheDir, Jobs, Json
from vllm_kiln.cli.output import err, format_duration, out, print_findings, print_json, reporting, say
from vllm_kiln.cli.rehearse import print_rehearsal
from vllm_kiln.cli.serve import (
    FlashinferIndex,
    NoKernels,
    TorchIndex,
    Update,
    With,
    describe_outcome,
    list_serve_commands,
    resolve_venv,
)
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.host.gpu import detect_hardware, replace_driver
from vllm_kiln.serve.disk import require_disk_for_environment
from vllm_kiln.serve.flashinfer import INDEX
from vllm_kiln.serve.install import InstallOptions, require_room_for
from vllm_kiln.serve.record import read_record
from vllm_kiln.serve.requirements import parse_requirements
from vllm_kiln.simulator.models import SAMPLE
from vllm_kiln.workflows.install import KernelOptions
from vllm_kiln.workflows.setup.advice import Route
from vllm_kiln.workflows.setup.earlier import find_earlier_vllm, open_earlier
from vllm_kiln.workflows.setup.line import ServeLine, Wanted, open_wanted
from vllm_kiln.workflows.setup.machine import Machine
from vllm_kiln.workflows.setup.origin import BUILD_OPTIONS, list_changes
from vllm_kiln.workflows.setup.planning import Goal, Plan, make_plan
from vllm_kiln.workflows.setup.run import carry_out

_VLLM_HELP = (
    "Any source that `build` takes, vllm@COMMIT, or a wheel's path or URL. "
    "Default: the profile's release or, with --update, a newer or changed vLLM that the environment has."
)


def _open_models(names: Sequence[str], options: Sequence[str]) -> list[Wanted]:
    if options and not options[0].startswith("-"):
        remedy = "Give a model with --model, and options of `vllm serve` after --, such as -- --dtype float16."
        raise InputError(f"'{options[0]}' is not an option.", remedy)
    if any(name.lower().startswith(SAMPLE) for name in names):
        raise InputError("A sample has no weights, so it cannot be served.", "Give a name such as Qwen/Qwen3-0.6B.")
    return list({model.name: model for model in (open_wanted(name, options) for name in names)}.values())


def _require_folder(cache: Cache, venv: Path, profile: Profile, update: bool) -> None:
    require_room_for(venv, profile, update)
    require_disk_for_environment(cache, venv)


def _check_folder(cache: Cache, venv: Path, profile: Profile, update: bool) -> list[Finding]:
    try:
        _require_folder(cache, venv, profile, update)
    except KilnError as error:
        return [Finding.warning("venv-unusable", error.message, error.remedy)]
    return []


def _print_plan(goal: Goal, plan: Plan, console: Console) -> None:
    advice = plan.advice
    wheel = "the official wheel" if plan.origin.request else "the wheel"
    action = {Route.OFFICIAL: f"install {wheel}", Route.RETARGET: f"retarget {wheel}", Route.BUILD: "build a wheel"}
    say(str(goal.machine), console, "GPU")
    say(f"{action[advice.route]} of vLLM {plan.origin.version}", console, "Route")
    say(advice.reason, console, "Why")
    times = {"the wheel": advice.seconds, "FlashInfer's kernels": plan.flashinfer_seconds}
    waits = [f"about {format_duration(seconds)} for {what}" for what, seconds in times.items() if seconds]
    say(", ".join([*waits, "and " * bool(waits) + "a few minutes to install and check"]), console, "Time")
    print_findings(plan.findings, console)


def _describe_line(line: ServeLine) -> dict[str, object]:
    return {
        "name": line.model.name,
        "serve": str(line),
        "gpus": line.gpus,
        "weights_gib": line.weights and round(line.weights.gib, 1),
        "recipe": line.recipe and line.recipe.path,
    }


def _describe_plan(goal: Goal, plan: Plan) -> dict[str, object]:
    return {
        "models": [_describe_line(line) for line in plan.lines] if goal.models or goal.earlier else [],
        "profile": goal.machine.profile.name,
        "driver_cuda": str(goal.machine.driver),
        "vllm": plan.origin.version,
        "route": plan.advice.route,
        "reason": plan.advice.reason,
        "expected_seconds": round(plan.advice.seconds + plan.flashinfer_seconds),
        "flashinfer_seconds": round(plan.flashinfer_seconds),
        "left_out": plan.advice.left_out.names,
        "serve": list(map(str, plan.lines)),
        "findings": plan.findings,
    }


@taking_build_options(names=BUILD_OPTIONS)
def setup(
    serve_options: Annotated[
        list[str] | None, Argument(metavar="-- OPTIONS", help="Options of `vllm serve`. They win over ours.")
    ] = None,
    model: Annotated[
        list[str] | None,
        Option("--model", "-m", metavar="MODEL", help="A Hugging Face name, or a model's folder. May be repeated."),
    ] = None,
    venv: Annotated[Path | None, Option(help="The folder of the new environment. Not needed with --dry-run.")] = None,
    profile: Annotated[str, Option("--profile", "-p", help="A card's name, a target or a TOML file.")] = "auto",
    driver_cuda: Annotated[
        str | None, Option(metavar="X.Y", help="As nvidia-smi shows it. Default: this machine's, or the platform's.")
    ] = None,
    gpus: Annotated[
        int | None, Option(metavar="N", min=1, max=64, help="How many GPUs there are. Default: those in sight, or 1.")
    ] = None,
    gpu_memory: Annotated[
        float | None, Option(metavar="GIB", min=1, max=1e6, help="Of each GPU. Default: this machine's, or the card's.")
    ] = None,
    vllm: Annotated[str | None, Option(metavar="SOURCE", help=_VLLM_HELP)] = None,
    index: Annotated[str | None, Option(metavar="URL", help="Take the wheel from this index of vllm-kiln's.")] = None,
    route: Annotated[Route | None, Option(case_sensitive=False, help="Default: the cheapest that is right.")] = None,
    narrow: Annotated[
        bool, Option("--narrow", help="Make only the kernels of these models, which is quicker.")
    ] = False,
    requirements: With = None,
    torch_index: TorchIndex = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Stop after saying what it would do.")] = False,
    update: Update = False,
    no_kernels: NoKernels = False,
    flashinfer_index: FlashinferIndex = INDEX,
    jobs: Jobs = None,
    cache_dir: CacheDir = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Make an environment that serves your models, by the cheapest route that is right for the GPU."""
    cache = Cache.at(cache_dir)
    machine = Machine.describe_from(profile, detect_hardware(), driver_cuda, gpus, gpu_memory)
    folder = resolve_venv(venv) if venv else None
    if not dry_run:
        if not folder:
            raise InputError("Missing option --venv.", "Name a folder for the environment, or pass --dry-run.")
        _require_folder(cache, folder, machine.profile, update)
    # Or a mistake would show only once the wheel is made.
    parse_requirements(requirements or ())
    record = read_record(folder) if folder and update else None
    # A build is for the platform's driver, which suits any newer one.
    target = replace_driver(machine.profile, min(machine.driver, machine.profile.platform.driver_cuda))
    request = make_request(target, options | {"vllm": vllm, "jobs": jobs})
    if folder and record and not (vllm or index or list_changes(request)):
        request = replace(request, vllm=find_earlier_vllm(folder, record, machine.profile, bool(narrow or route)))
    words = tuple(serve_options or ())
    with reporting():
        models = _open_models(model or (), words)
        earlier = open_earlier(record, models, words, narrow)
        packages = (*(requirements or ()), *(record.requirements if record else ()))
        goal = Goal(machine, request, models, earlier, words, packages, narrow, route, index, not no_kernels)
        plan = make_plan(cache, goal)
        if dry_run and folder and machine.profile.cpu == get_host_cpu():
            plan = replace(plan, findings=[*_check_folder(cache, folder, machine.profile, update), *plan.findings])
        _print_plan(goal, plan, err if json else out)
        facts = {"model": model[0] if model else None, **_describe_plan(goal, plan)}
        if dry_run or not folder:
            if json:
                print_json({"ok": True, **facts})
            else:
                say("\n  ".join(["It would serve with:", *map(str, plan.lines)]))
            return
        order = partial(
            InstallOptions,
            profile=machine.profile,
            venv=folder,
            torch_index=torch_index,
            update=update,
            requirements=tuple(requirements or ()),
        )
        kernels = None if no_kernels else KernelOptions(flashinfer_index, jobs)
        outcome, left_out = carry_out(cache, goal, plan, order, kernels)
    commands = list_serve_commands(folder, map(str, plan.lines))
    faults = [finding for finding in outcome.findings if finding.severity != "note"]
    if json:
        facts |= {"venv": folder, "serve": commands, "left_out": left_out.names, "rehearsal": outcome.rehearsal}
        facts |= {"in_place": outcome.in_place, "findings": [*plan.findings, *faults]}
        print_json({"ok": outcome.ok, "ready": outcome.is_ready, **facts})
    else:
        print_findings(faults)
        if outcome.rehearsal:
            print_rehearsal(outcome.rehearsal)
        say(describe_outcome(outcome, folder, commands))
    raise Exit(0 if outcome.ok else 1)
