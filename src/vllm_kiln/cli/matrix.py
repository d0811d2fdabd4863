"""`matrix`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from rich.text import Text
from typer import Argument, Exit, Option

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.files import user_path, write_atomically
from vllm_kiln.base.findings import Finding, has_errors
from vllm_kiln.cache.store import Cache
from vllm_kiln.cli.matrix_index import publish_cells, require_index
from vllm_kiln.cli.options import CacheDir, Jobs, Json, Offline
from vllm_kiln.cli.output import duration, print_findings, print_json, print_table, reporting, say
from vllm_kiln.host.machine import requested_jobs
from vllm_kiln.pipeline.finish.deliver import require_writable
from vllm_kiln.pipeline.request import OPTIONS
from vllm_kiln.pipeline.workspace.folder import require_plain_path
from vllm_kiln.workflows.matrix.cells import Cell, choose, read_cells
from vllm_kiln.workflows.matrix.junit import junit_xml
from vllm_kiln.workflows.matrix.outcome import CellOutcome
from vllm_kiln.workflows.matrix.run import Runner

_STYLES = {"failed": "bold red", "skipped": "yellow"}


def _print_list(cells: Sequence[Cell], json: bool) -> None:
    rows = [
        {
            "name": cell.name,
            "profile": cell.request.profile.name,
            "vllm": cell.wanted.shown,
            "impossible": cell.impossible(cell.wanted.value) if cell.wanted.kind == "release" else None,
        }
        for cell in cells
    ]
    if json:
        print_json({"ok": True, "cells": rows})
    else:
        print_table(("Cell", "Profile", "vLLM", "Impossible"), ([text or "" for text in row.values()] for row in rows))


def _row(it: CellOutcome) -> tuple[str | Text, ...]:
    version = " ".join(filter(None, (it.version, it.commit and it.commit[:10])))
    units = "" if it.units_planned is None else f"{it.units_compiled} of {it.units_planned}"
    result = it.wheel.name if it.wheel else it.reason if it.status == "skipped" else None
    return it.name, version, Text(it.status, _STYLES.get(it.status, "green")), duration(it.seconds), units, result or ""


def _print_outcomes(outcomes: Sequence[CellOutcome], index_findings: Sequence[Finding]) -> None:
    print_table(("Cell", "vLLM", "Status", "Time", "Compiled", "Result"), map(_row, outcomes))
    for outcome in outcomes:
        if outcome.findings:
            say(outcome.status, label=outcome.name)
            print_findings(outcome.findings)
    print_findings(index_findings)
    say(", ".join(f"{count} {status}" for status, count in Counter(it.status for it in outcomes).items()))


def matrix(
    file: Annotated[Path, Argument(help="A TOML file of profiles and vLLM versions.")] = Path("matrix.toml"),
    out: Annotated[Path, Option(help="Gets a folder for each cell.")] = Path("dist/matrix"),
    plan_only: Annotated[bool, Option("--plan-only", help="Run gate 1 on every cell, compiling nothing.")] = False,
    list_: Annotated[bool, Option("--list", help="Show the cells, fetching nothing.")] = False,
    only: Annotated[list[str] | None, Option(metavar="CELL", help="A name from --list. May be repeated.")] = None,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Also report as JUnit XML.")] = None,
    index: Annotated[Path | None, Option(metavar="DIR", help="Add the wheels to the index in this folder.")] = None,
    keep: Annotated[int, Option(min=1, help="How many builds of each profile the index lists.")] = 5,
    force: Annotated[bool, Option("--force", help="Build unchanged cells too.")] = False,
    jobs: Jobs = None,
    memory: Annotated[float | None, Option(metavar="GIB", help=OPTIONS["memory"].help)] = None,
    offline: Offline = False,
    cache_dir: CacheDir = None,
    json: Json = False,
) -> None:
    """Build several profiles for several vLLM versions, skipping what has not changed."""
    cells = choose(read_cells(user_path(file), requested_jobs(jobs), memory), only or ())
    if list_:
        _print_list(cells, json)
        return
    if plan_only and index:
        raise InputError("--plan-only makes no wheel for --index.", "Leave one of them out.")
    out, index = user_path(out), index and user_path(index)
    outcomes = [CellOutcome.pending(cell) for cell in cells]

    def write_junit(index_findings: Sequence[Finding] = ()) -> None:
        if junit:
            write_atomically(user_path(junit), junit_xml(outcomes, index_findings))

    with reporting(offline):
        cache = Cache.at(cache_dir)
        require_plain_path(cache)
        require_writable(out)
        # From the start, so that a run that is killed never leaves a report that looks good.
        write_junit()
        if index:
            require_index(index, keep)
        for number, outcome in enumerate(Runner(cache, out, plan_only, force).run(cells)):
            outcomes[number] = outcome
            write_junit()
    findings = publish_cells(outcomes, index, keep) if index else ()
    write_junit(findings)
    ok = not has_errors(findings) and all(outcome.status != "failed" for outcome in outcomes)
    if json:
        print_json({"ok": ok, "cells": outcomes, "index": index, "findings": findings})
    else:
        _print_outcomes(outcomes, findings)
    raise Exit(0 if ok else 1)
