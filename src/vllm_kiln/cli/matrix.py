"""`matrix`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from rich.text import Text
from typer import Argument, Exit, Option

from vllm_kiln.base.errors import InputError, convert_error
from vllm_kiln.base.files import expand_user, write_atomically
from vllm_kiln.base.findings import Finding, has_errors
from vllm_kiln.cache.store import Cache
from vllm_kiln.cli.options import CacheDir, Jobs, Json, Offline
from vllm_kiln.cli.output import (
    err,
    format_duration,
    print_findings,
    print_json,
    print_table,
    reporting,
    say,
    style_word,
)
from vllm_kiln.host.machine import read_requested_jobs
from vllm_kiln.pipeline.finish.deliver import require_writable
from vllm_kiln.pipeline.request import OPTIONS
from vllm_kiln.pipeline.workspace.folder import require_plain_path
from vllm_kiln.workflows.index.publish import publish_index
from vllm_kiln.workflows.index.store import require_index_folder
from vllm_kiln.workflows.matrix.cells import Cell, choose_cells, read_cells
from vllm_kiln.workflows.matrix.junit import render_junit
from vllm_kiln.workflows.matrix.outcome import CellOutcome
from vllm_kiln.workflows.matrix.run import Runner


def _print_list(cells: Sequence[Cell], json: bool) -> None:
    described = []
    rows = []
    for cell in cells:
        names = {"name": cell.name, "profile": cell.request.profile.name, "vllm": cell.wanted.shown}
        impossible = cell.find_obstacle(cell.wanted.value) if cell.wanted.kind == "release" else None
        described.append({**names, "retarget": cell.retarget, "impossible": impossible})
        source = cell.wanted.shown + (", retargeted" if cell.retarget else "")
        rows.append((cell.name, cell.request.profile.name, source, impossible or ""))
    if json:
        print_json({"ok": True, "cells": described})
    else:
        print_table(("Cell", "Profile", "vLLM", "Impossible"), rows)


def _make_row(cell: CellOutcome) -> tuple[str | Text, ...]:
    version = " ".join(filter(None, (cell.version, cell.commit and cell.commit[:10])))
    units = "" if cell.units_planned is None else f"{cell.units_compiled} of {cell.units_planned}"
    result = cell.wheel.name if cell.wheel else cell.reason if cell.status == "skipped" else None
    return cell.name, version, style_word(cell.status), format_duration(cell.seconds), units, result or ""


def _publish(outcomes: Sequence[CellOutcome], index: Path, keep: int) -> tuple[Finding, ...]:
    """Add the good cells' wheels to the index, and give its warnings."""
    done = publish_index([cell.wheel for cell in outcomes if cell.wheel], index, keep)
    for path in done.removed:
        say(str(path), err, "removed")
    return tuple(done.list_warnings())


def _print_outcomes(outcomes: Sequence[CellOutcome], index_findings: Sequence[Finding]) -> None:
    print_table(("Cell", "vLLM", "Status", "Time", "Compiled", "Result"), map(_make_row, outcomes))
    for outcome in outcomes:
        if outcome.findings:
            say(outcome.status, label=outcome.name)
            print_findings(outcome.findings)
    print_findings(index_findings)
    say(", ".join(f"{count} {status}" for status, count in Counter(cell.status for cell in outcomes).items()))


def matrix(
    file: Annotated[Path, Argument(help="A TOML file of profiles and vLLM versions.")] = Path("matrix.toml"),
    out: Annotated[Path, Option(help="Gets a folder for each cell.")] = Path("dist/matrix"),
    plan_only: Annotated[bool, Option("--plan-only", help="Run gate 1 on every cell, compiling nothing.")] = False,
    list_: Annotated[bool, Option("--list", help="Show the cells, fetching nothing.")] = False,
    only: Annotated[list[str] | None, Option(metavar="CELL", help="A name from --list. May be repeated.")] = None,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Also report as JUnit XML.")] = None,
    index: Annotated[Path | None, Option(metavar="DIR", help="Add the wheels to the index in this folder.")] = None,
    keep: Annotated[
        int, Option(min=1, help="How many releases of each profile the index lists, and as many nightlies.")
    ] = 5,
    force: Annotated[bool, Option("--force", help="Build unchanged cells too.")] = False,
    jobs: Jobs = None,
    memory: Annotated[float | None, Option(metavar="GIB", help=OPTIONS["memory"].help)] = None,
    offline: Offline = False,
    cache_dir: CacheDir = None,
    json: Json = False,
) -> None:
    """Build several profiles for several vLLM versions, skipping what has not changed."""
    cells = choose_cells(read_cells(expand_user(file), read_requested_jobs(jobs), memory), only or ())
    if list_:
        _print_list(cells, json)
        return
    if plan_only and index:
        raise InputError("--plan-only makes no wheel for --index.", "Leave one of them out.")
    out = expand_user(out)
    index = index and expand_user(index)
    outcomes = [CellOutcome.pending(cell) for cell in cells]

    def write_junit(index_findings: Sequence[Finding] = ()) -> None:
        if junit:
            write_atomically(expand_user(junit), render_junit(outcomes, index_findings))

    with reporting(offline):
        cache = Cache.at(cache_dir)
        require_plain_path(cache)
        require_writable(out)
        # From the start, so that a run that is killed never leaves a report that looks good.
        write_junit()
        if index:
            require_index_folder(index)  # Now, and not hours later.
        for number, outcome in enumerate(Runner(cache, out, plan_only, force).run(cells)):
            outcomes[number] = outcome
            write_junit()
    try:
        findings = _publish(outcomes, index, keep) if index else ()
    except Exception as error:  # The cells are still reported.
        findings = convert_error(error).list_findings()
    write_junit(findings)
    ok = not has_errors(findings) and all(outcome.status != "failed" for outcome in outcomes)
    if json:
        print_json({"ok": ok, "cells": outcomes, "index": index, "findings": findings})
    else:
        _print_outcomes(outcomes, findings)
    raise Exit(0 if ok else 1)
