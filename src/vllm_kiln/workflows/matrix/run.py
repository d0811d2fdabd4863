"""Running the cells, one after another. None can stop the rest."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_kiln.base.progress import get_reporter
from vllm_kiln.cache.store import Cache
from vllm_kiln.pipeline.build import build_wheel
from vllm_kiln.pipeline.finish.stage import Published
from vllm_kiln.pipeline.inputs.gathering import Inputs, gather_inputs
from vllm_kiln.pipeline.planning import planning
from vllm_kiln.pipeline.request import Request
from vllm_kiln.records.lock import LOCK
from vllm_kiln.records.stored import read_lock
from vllm_kiln.workflows.matrix.cells import Cell
from vllm_kiln.workflows.matrix.outcome import CellOutcome, Status
from vllm_kiln.workflows.matrix.retargeting import Retarget, prepare_retarget
from vllm_kiln.workflows.matrix.state import State, read_state, write_state
from vllm_kiln.workflows.matrix.tidy import tidy
from vllm_kiln.workflows.matrix.versions import Resolver


def _record_wheel(outcome: CellOutcome, status: Status, state: State, folder: Path) -> CellOutcome:
    source = {"version": state.version, "commit": outcome.commit or state.commit or None}
    wheel = {"wheel": folder / state.wheel, "sha256": state.sha256}
    return outcome.copy_with(status=status, units_planned=None if outcome.retarget else state.units, **source, **wheel)


def _remember(published: Published, inputs: Inputs | Retarget, digest: str) -> State:
    wheel, manifest = published
    lock = read_lock(wheel.with_name(LOCK))
    # The inputs were read again, and a folder, a patch or a pull request may have moved in between.
    if isinstance(inputs, Retarget):
        as_gathered = lock.release_wheel == inputs.pin
    else:
        as_gathered = (lock.compilation, lock.release_wheel) == (inputs.compilation, inputs.release_wheel)
    state = State(
        inputs=digest if as_gathered else None,
        source=(lock.compilation.source if lock.kind == "build" else lock.release_wheel).name,
        version=lock.vllm,
        commit=lock.commit,
        units=len(manifest.units),
        wheel=wheel.name,
        sha256=manifest.wheel.sha256,
        rehearsed=manifest.rehearsal is not None,
        compared=manifest.comparison is not None,
    )
    write_state(wheel.parent, state)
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
            run_cell = self._run_retargeted if cell.retarget else self._run_built
            outcome = run_cell(cell, resolver).copy_with(seconds=round(time.monotonic() - started, 1))
            for finding in outcome.findings[:-1]:  # The last is the reason.
                get_reporter().step(finding.message)
            get_reporter().step(f"{cell.name}: {outcome.status}" + (f". {outcome.reason}" if outcome.reason else ""))
            yield outcome

    def _find_unchanged(self, folder: Path, digest: str, request: Request) -> State | None:
        state = None if self.plan_only or self.force else read_state(folder)
        return state if state and state.is_made_from(digest, request) and state.is_published(folder) else None

    def _run_retargeted(self, cell: Cell, resolver: Resolver) -> CellOutcome:
        outcome = CellOutcome.pending(cell)
        folder = self.out / cell.name
        request = cell.request
        try:
            inputs = prepare_retarget(
                request, resolver.fetch_wheel(cell.wanted, request.profile.cpu, request.commit_wheels)
            )
            outcome = outcome.copy_with(version=inputs.version)
            reason = cell.find_obstacle(inputs.version, inputs.requires_python)
            if reason or self.plan_only:
                return outcome.copy_with(status="skipped", reason=reason or "A retarget has no plan. Its wheel exists.")
            if state := self._find_unchanged(folder, digest := inputs.digest(), request):
                return _record_wheel(outcome, "unchanged", state, folder)
            return _record_wheel(outcome, "built", _remember(inputs.run(self.cache, folder), inputs, digest), folder)
        except Exception as error:
            return outcome.record_failure(error)

    def _run_built(self, cell: Cell, resolver: Resolver) -> CellOutcome:
        outcome = CellOutcome.pending(cell)
        folder = self.out / cell.name
        try:
            source = resolver.resolve(cell.wanted, cell.request.vllm_version)
            outcome = outcome.copy_with(version=source.version, commit=source.commit)
            if reason := cell.find_obstacle(source.version, source.requires_python):
                return outcome.copy_with(status="skipped", reason=reason)
            request = replace(cell.request, vllm=source.value)
            inputs = gather_inputs(request, self.cache)
            if state := self._find_unchanged(folder, inputs.digest(), request):
                return _record_wheel(outcome, "unchanged", state, folder)
        except Exception as error:
            return outcome.record_failure(error)
        # With its route fixed, the network gets no second say.
        request = replace(request, cutlass=inputs.cutlass.pin.route)
        return self._plan_or_build(outcome, request, inputs, folder)

    def _plan_or_build(self, outcome: CellOutcome, request: Request, inputs: Inputs, folder: Path) -> CellOutcome:
        started = time.time()
        try:
            if self.plan_only:
                with planning(request, self.cache) as ready:
                    outcome = outcome.copy_with(status="planned", units_planned=len(ready.plan.units))
            else:
                state = _remember(build_wheel(request, self.cache, folder), inputs, inputs.digest())
                outcome = _record_wheel(outcome, "built", state, folder)
        except Exception as error:
            outcome = outcome.record_failure(error)
        log = folder / ("plan.log" if self.plan_only else "build.log")
        try:
            return tidy(outcome, inputs.target, self.cache, log, started)
        except OSError as error:
            get_reporter().warn(f"Could not clear up after {outcome.name}: {error}")
            return outcome
