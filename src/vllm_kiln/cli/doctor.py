"""`doctor`."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.findings import Finding, has_errors
from vllm_kiln.cache.store import Cache
from vllm_kiln.cli.options import CacheDir, Json
from vllm_kiln.cli.output import err, print_findings, print_json, reporting, say
from vllm_kiln.diagnose.doctor import examine, open_system
from vllm_kiln.diagnose.system import System
from vllm_kiln.host.cuda_packages import plan_mend
from vllm_kiln.serve.mend import apply_mend


def print_examination(system: System, findings: Sequence[Finding], json: bool, **more: object) -> None:
    profile = system.profile.name if system.profile else None
    if json:
        facts = {
            "python": system.environment.python,
            "profile": profile,
            "driver_cuda": system.driver and str(system.driver),
        }
        print_json({"ok": not has_errors(findings), **facts, **more, "findings": findings})
        return
    print_findings(findings)
    counts = {kind: sum(finding.severity == kind for finding in findings) for kind in ("error", "warning")}
    summary = " and ".join(f"{count} {kind}{'s' * (count != 1)}" for kind, count in counts.items())
    say(f"{system.environment.python}{f' for {profile}' if profile else ''}: {summary}.")


def _confirm() -> bool:
    if not sys.stdin.isatty():
        raise InputError("Nothing was changed: there is no terminal to ask on.", "Pass --yes to take these steps.")
    err.print("Go ahead? [y/N] ", end="")
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _fix(system: System, yes: bool, cache_dir: Path | None) -> list[str]:
    """Mend the environment, and list the steps that were taken."""
    mend = plan_mend(system.environment, system.gpus)
    if not mend or not (steps := mend.list_steps()):
        say("Nothing to fix: " + ("its CUDA packages match and link." if mend else "it has no CUDA 13 packages."), err)
        return []
    say("\n  - ".join([f"In {system.environment.prefix}, --fix will:", *steps]), err)
    if not yes and not _confirm():
        say("Nothing was changed.", err)
        return []
    with reporting():
        apply_mend(Cache.at(cache_dir), mend, os.environ)
    return steps


def doctor(
    python: Annotated[
        Path | None, Option("--python", "--venv", help="An environment's python or folder. Default: the active one.")
    ] = None,
    profile: Annotated[
        str | None, Option("--profile", "-p", help="Default: the GPU's, or else the environment's.")
    ] = None,
    fix: Annotated[bool, Option("--fix", help="Mend the environment's CUDA packages, links and compiler.")] = False,
    yes: Annotated[bool, Option("--yes", "-y", help="With --fix, do not ask.")] = False,
    cache_dir: CacheDir = None,
    json: Json = False,
) -> None:
    """Find what would stop vLLM from serving on this machine, in any environment."""
    if fix and python is None:
        raise InputError("--fix changes only an environment that you name.", "Pass --python PATH.")
    system = open_system(python, profile)
    fixed = _fix(system, yes, cache_dir) if fix else []
    if fixed:
        system = open_system(python, profile)
    findings = examine(system)
    print_examination(system, findings, json, **({"fixed": fixed} if fix else {}))
    raise Exit(1 if has_errors(findings) else 0)
