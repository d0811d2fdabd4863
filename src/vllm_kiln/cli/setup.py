"""`setup`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.findings import has_errors
from vllm_kiln.cache.store import Cache
from vllm_kiln.cli.options import CacheDir, Jobs, Json
from vllm_kiln.cli.output import err, format_duration, out, print_findings, print_json, reporting, say
from vllm_kiln.cli.rehearse import print_rehearsal
from vllm_kiln.cli.serve import FlashinferIndex, NoKernels, Update, list_serve_commands, resolve_venv
from vllm_kiln.host.gpu import choose_driver, detect_hardware, find_target, measure_gpu_memory
from vllm_kiln.policy.releases import parse_release
from vllm_kiln.serve.flashinfer import INDEX
from vllm_kiln.serve.install import require_room_for
from vllm_kiln.simulator.models import SAMPLE, Model, open_models
from vllm_kiln.workflows.install import KernelOptions
from vllm_kiln.workflows.setup import Goal, carry_out, choose_route

_ROUTES = {
    "official": "install the official wheel",
    "retarget": "retarget the official wheel",
    "build": "build a wheel",
}


def _format_serve_arguments(model: Model) -> str:
    quantisation = model.make_engine_options().get("quantization")
    return shlex.join([model.name, *(["--quantization", quantisation] if quantisation else [])])


def setup(
    model: Annotated[str, Option("--model", "-m", metavar="MODEL", help="A Hugging Face name, or a model's folder.")],
    venv: Annotated[Path | None, Option(help="The folder of the new environment. Not needed with --dry-run.")] = None,
    profile: Annotated[str, Option("--profile", "-p", help="A card's name, a target or a TOML file.")] = "auto",
    driver_cuda: Annotated[
        str | None, Option(metavar="X.Y", help="As nvidia-smi shows it. Default: this machine's, or the platform's.")
    ] = None,
    gpu_memory: Annotated[
        float | None, Option(metavar="GIB", min=1, max=1e6, help="The GPU's memory. Default: as this machine says.")
    ] = None,
    vllm: Annotated[str | None, Option(help="A release. Default: the profile's.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Stop after saying what it would do.")] = False,
    update: Update = False,
    no_kernels: NoKernels = False,
    flashinfer_index: FlashinferIndex = INDEX,
    jobs: Jobs = None,
    cache_dir: CacheDir = None,
    json: Json = False,
) -> None:
    """Make an environment that serves a model, by the cheapest route that works."""
    cache = Cache.at(cache_dir)
    target = find_target(profile)
    hardware = detect_hardware()
    if model.lower().startswith(SAMPLE):
        raise InputError("A sample has no weights, so it cannot be served.", "Give a name such as Qwen/Qwen3-0.6B.")
    if not dry_run:
        if not venv:
            raise InputError("Missing option --venv.", "Name a folder for the environment, or pass --dry-run.")
        require_room_for(venv := resolve_venv(venv), target, update)
    with reporting():
        driver = choose_driver(target, driver_cuda, hardware)
        goal = Goal(open_models([model])[0], target, driver, vllm and str(parse_release(vllm)), jobs)
        advice, findings = choose_route(cache, goal, gpu_memory or measure_gpu_memory(target, hardware))
        console = err if json else out
        say(f"{target.title}, with a CUDA {driver} driver", console, "GPU")
        wait = f", which takes about {format_duration(advice.seconds)} here" if advice.seconds else ""
        say(f"{_ROUTES[advice.route]}{wait}", console, "Route")
        say(advice.reason, console, "Why")
        print_findings(findings, console)
        result = {"model": model, "profile": target.name, "driver_cuda": str(driver), "route": advice.route}
        facts = {**result, "reason": advice.reason, "expected_seconds": advice.seconds}
        if dry_run or not venv:
            if json:
                print_json({"ok": True, **facts, "findings": findings})
            return
        kernels = None if no_kernels else KernelOptions([goal.model], flashinfer_index, jobs)
        rehearsal, faults = carry_out(cache, goal, advice, venv, update, kernels)
    ok = rehearsal.ok and not has_errors(faults)
    lines = list_serve_commands(venv, _format_serve_arguments(goal.model))
    if json:
        findings += faults
        print_json({"ok": ok, **facts, "venv": venv, "serve": lines, "rehearsal": rehearsal, "findings": findings})
    else:
        print_findings(faults)
        print_rehearsal(rehearsal)
        ending = "It is ready. To serve:" if ok else "It is installed. Mend the errors above, then serve:"
        say("\n  ".join([ending, *lines]))
    raise Exit(0 if ok else 1)
