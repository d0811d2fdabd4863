"""Running the cells, one after another. None can stop the rest."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_kiln.base.documents import validate
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.cache.store import Cache
from vllm_kiln.pipeline.build import build_wheel
from vllm_kiln.pipeline.inputs.gathering import Inputs, gather_inputs
from vllm_kiln.pipeline.planning import planning
from vllm_kiln.pipeline.request import Request
from vllm_kiln.records.lock import LOCK, BuildLock
from vllm_kiln.records.stored import REBUILD, read_lock
from vllm_kiln.workflows.matrix.cells import Cell
from vllm_kiln.workflows.matrix.outcome import CellOutcome, Status
from vllm_kiln.workflows.matrix.state import State, read_state, write_state
from vllm_kiln.workflows.matrix.tidy import tidy
from vllm_kiln.workflows.matrix.versions import Resolver


def _record_wheel(outcome: CellOutcome, status: Status, state: State, folder: Path) -> CellOutcome:
    wheel = {"wheel": folder / state.wheel, "sha256": state.sha256}
    return outcome.copy_with(status=status, version=state.version, units_planned=state.units, **wheel)


def _build(request: Request, inputs: Inputs, cache: Cache, folder: Path) -> State:
    wheel, manifest = build_wheel(request, cache, folder)
    # The build gathered its inputs again, and a folder or a patch may have been edited in between.
    lock = validate(BuildLock, read_lock(folder / LOCK), folder / LOCK, REBUILD)
    as_gathered = (lock.compilation, lock.release_wheel) == (inputs.compilation, inputs.release_wheel)
    state = State(
        inputs=inputs.digest() if as_gathered else None,
        source=lock.compilation.source.name,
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
            get_reporter().step(f"Cell {number} of {len(cells)}: {cell.name}")
            started = time.monotonic()
            outcome = self._run_cell(cell, resolver).copy_with(seconds=round(time.monotonic() - started, 1))
            for finding in outcome.findings[:-1]:  # The last is the reason.
                get_reporter().step(finding.message)
            get_reporter().step(f"{cell.name}: {outcome.status}" + (f". {outcome.reason}" if outcome.reason else ""))
            yield outcome

    def _run_cell(self, cell: Cell, resolver: Resolver) -> CellOutcome:
        outcome = CellOutcome.pending(cell)
        folder = self.out / cell.name
        try:
            source = resolver.resolve(cell.wanted)
            outcome = outcome.copy_with(version=source.version, commit=source.commit)
            if reason := cell.find_obstacle(source.version, source.requires_python):
                return outcome.copy_with(status="skipped", reason=reason)
            request = replace(cell.request, vllm=source.value)
            inputs = gather_inputs(request, self.cache)
            state = None if self.plan_only or self.force else read_state(folder)
            if state and state.is_made_from(inputs) and state.is_published(folder):
                return _record_wheel(outcome, "unchanged", state, folder)
        except Exception as error:
            return outcome.record_failure(error)
        # With the routes fixed, the network gets no second say.
        request = replace(request, cutlass=inputs.cutlass.pin.route)
        return self._plan_or_build(outcome, request, inputs, folder)

    def _plan_or_build(self, outcome: CellOutcome, request: Request, inputs: Inputs, folder: Path) -> CellOutcome:
        started = time.time()
        try:
            if self.plan_only:
                with planning(request, self.cache) as ready:
                    outcome = outcome.copy_with(status="planned", units_planned=len(ready.plan.units))
            else:
                outcome = _record_wheel(outcome, "built", _build(request, inputs, self.cache, folder), folder)
        except Exception as error:
            outcome = outcome.record_failure(error)
        log = folder / ("plan.log" if self.plan_only else "build.log")
        try:
            return tidy(outcome, inputs.target, self.cache, log, started)
        except OSError as error:
            get_reporter().warn(f"Could not clear up after {outcome.name}: {error}")
            return outcome
