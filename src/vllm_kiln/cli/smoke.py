"""`smoke`."""

from itertools import starmap
from pathlib import Path
from typing import Annotated

from rich.text import Text
from typer import Argument, Exit, Option

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.cache.store import Cache
from vllm_kiln.cli.options import CacheDir, Json
from vllm_kiln.cli.output import print_findings, print_json, print_table, reporting, say, style_word
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.host.environment import find_python
from vllm_kiln.host.gpu import is_auto
from vllm_kiln.kernels.subject import open_subject
from vllm_kiln.smoke.host import choose_profile, probe_host
from vllm_kiln.smoke.suite import CaseOutcome, SmokeReport, Suite
from vllm_kiln.sources.official import fetch_named_wheel

_SUBJECTS = "Give a wheel, a library, or the folder or python of an environment."


def _make_row(name: str, outcome: CaseOutcome) -> tuple[str, Text, str, str]:
    errors = [check.error for check in outcome.checks if check.error is not None]
    worst = f"{max(errors):.2g}" if errors and len(errors) == len(outcome.checks) else "-"
    return name, style_word(outcome.status), worst, f"{outcome.seconds:.0f}"


def _print_report(report: SmokeReport) -> None:
    gpu = report.gpu
    say(f"{gpu.name}, compute capability {gpu.capability}, torch {gpu.torch}, profile {report.profile}", label="GPU")
    print_table(("Family", "Status", "Worst error", "Seconds"), starmap(_make_row, report.families.items()))
    print_findings(report.findings)
    passed = sum(outcome.status == "passed" for outcome in report.families.values())
    say(f"{report.subject} {'passes' if report.ok else 'FAILS'}: {passed} of {len(report.families)} cases passed.")


def smoke(
    subject: Annotated[str | None, Argument(help="As for `verify`. Default: the active environment.")] = None,
    python: Annotated[Path | None, Option(help="A Python with torch. Default: the environment's.")] = None,
    profile: Annotated[str, Option("--profile", "-p", help="A target or TOML file. Default: the GPU's.")] = "auto",
    families: Annotated[
        list[str] | None, Option("--family", "-f", help="Only this family, or `load`. Repeat it or use commas.")
    ] = None,
    eager: Annotated[bool, Option("--eager", help="Run every case with CUDA_MODULE_LOADING=EAGER.")] = False,
    timeout: Annotated[int, Option(min=1, metavar="SECONDS", help="The time limit of each case.")] = 300,
    cache_dir: CacheDir = None,
    json: Json = False,
) -> None:
    """Run a small case for each kernel family on this GPU, and compare it with torch."""
    wanted = None if is_auto(profile) else find_profile(profile)
    with reporting() as reporter:
        path = fetch_named_wheel(Cache.at(cache_dir), subject, get_host_cpu()) if subject else None
        if path and not path.exists():
            raise InputError(f"{path} does not exist.", _SUBJECTS)
        host = probe_host(find_python(python, path))
        target = choose_profile(host.gpu, wanted)
        if not (path := path or host.vllm_site):
            raise InputError(f"vLLM is not installed for {host.python}.", _SUBJECTS)
        with Cache.at(cache_dir).scratch() as scratch, open_subject(path, scratch) as opened:
            report = Suite(opened, host, target, eager, timeout).run(families or (), reporter)
    (print_json if json else _print_report)(report)
    raise Exit(0 if report.ok else 1)
