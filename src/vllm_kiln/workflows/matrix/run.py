"""Running the cells, one after another. None can stop the rest."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_kiln.base.progress import reporter
from vllm_kiln.cache.store import Cache
from vllm_kiln.pipeline.build import build_wheel
from vllm_kiln.pipeline.inputs.gathering import Inputs, gather
from vllm_kiln.pipeline.planning import planning
from vllm_kiln.pipeline.request import Request
from vllm_kiln.records.lock import LOCK
from vllm_kiln.records.stored import read_lock
from vllm_kiln.workflows.matrix.cells import Cell
from vllm_kiln.workflows.matrix.outcome import CellOutcome, Status, error_findings
from vllm_kiln.workflows.matrix.state import State, read_state, write_state
from vllm_kiln.workflows.matrix.tidy import tidy
from vllm_kiln.workflows.matrix.versions import Resolver


def _failed(outcome: CellOutcome, error: Exception) -> CellOutcome:
    findings = error_findings(error)
    return outcome.having(status="failed", reason=findings[-1].message, findings=findings)


def _published(outcome: CellOutcome, status: Status, state: State, folder: Path) -> CellOutcome:
    wheel = folder / state.wheel
    return outcome.having(
        status=status, version=state.version, units_planned=state.units, wheel=wheel, sha256=state.sha256
    )


def _build(request: Request, inputs: Inputs, cache: Cache, folder: Path) -> State:
    wheel, manifest = build_wheel(request, cache, folder)
    # The build gathered its inputs again, and a folder or a patch may have been edited in between.
    lock = read_lock(folder / LOCK)
    as_gathered = (lock.compilation, lock.release_wheel) == (inputs.compilation, inputs.release_wheel)
    state = State(
        inputs=inputs.digest() if as_gathered else None,
        source=(lock.compilation or inputs.compilation).source.name,
        version=lock.vllm,
        units=len(manifest.units),
        wheel=wheel.name,
        sha256=manifest.wheel.sha256,
        rehearsed=manifest.rehearsal is not None,
        compared=manifest.comparison is not None,
    )
    write_state(folder, state)
    return state


@dataclass(frozen=True)
class Runner:
    cache: Cache
    out: Path
    plan_only: bool = False
    force: bool = False

    def run(self, cells: Sequence[Cell]) -> Iterator[CellOutcome]:
        resolver = Resolver(self.cache)
        for number, cell in enumerate(cells, 1):
            reporter().step(f"Cell {number} of {len(cells)}: {cell.name}")
            started = time.monotonic()
            outcome = self._cell(cell, resolver).having(seconds=round(time.monotonic() - started, 1))
            for finding in outcome.findings[:-1]:  # The last is the reason.
                reporter().step(finding.message)
            reporter().step(f"{cell.name}: {outcome.status}" + (f". {outcome.reason}" if outcome.reason else ""))
            yield outcome

    def _cell(self, cell: Cell, resolver: Resolver) -> CellOutcome:
        outcome, folder = CellOutcome.pending(cell), self.out / cell.name
        try:
            source = resolver.resolve(cell.wanted)
            outcome = outcome.having(version=source.version, commit=source.commit)
            if reason := cell.impossible(source.version, source.requires_python):
                return outcome.having(status="skipped", reason=reason)
            request = replace(cell.request, vllm=source.value)
            inputs = gather(request, self.cache)
            state = None if self.plan_only or self.force else read_state(folder)
            state = None if request.rehearse and state and not state.rehearsed else state
            state = None if request.compare and state and not state.compared else state
            if state and state.inputs == inputs.digest() and state.is_published(folder):
                return _published(outcome, "unchanged", state, folder)
        except Exception as error:
            return _failed(outcome, error)
        # With the routes fixed, the network gets no second say.
        request = replace(request, cutlass=inputs.cutlass.pin.route, externals=inputs.externals.route)
        return self._work(outcome, request, inputs, folder)

    def _work(self, outcome: CellOutcome, request: Request, inputs: Inputs, folder: Path) -> CellOutcome:
        started = time.time()
        try:
            if self.plan_only:
                with planning(request, self.cache) as ready:
                    outcome = outcome.having(status="planned", units_planned=len(ready.plan.units))
            else:
                outcome = _published(outcome, "built", _build(request, inputs, self.cache, folder), folder)
        except Exception as error:
            outcome = _failed(outcome, error)
        log = folder / ("plan.log" if self.plan_only else "build.log")
        try:
            return tidy(outcome, inputs.target, self.cache, log, started)
        except OSError as error:
            reporter().warn(f"Could not clear up after {outcome.name}: {error}")
            return outcome
