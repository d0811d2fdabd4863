"""The compile stage: take the machine, choose a schedule, compile, and keep what was measured."""

import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

from vllm_kiln.base.progress import get_reporter
from vllm_kiln.distribute.client import fetch_offer
from vllm_kiln.distribute.programs import require_readable_nvcc
from vllm_kiln.distribute.trial import using_workers
from vllm_kiln.host.machine import read_requested_jobs
from vllm_kiln.native.assembling import PTXAS_MIB, apply_rewrite, assemble_ahead
from vllm_kiln.native.rewrite import Edit, Rewrite
from vllm_kiln.pipeline.compile.budgets import ClusterBudget, LocalBudget
from vllm_kiln.pipeline.compile.costs import Cost, remember
from vllm_kiln.pipeline.compile.run import compile_libraries
from vllm_kiln.pipeline.compile.schedule import Schedule, replay_turns, schedule_on_cluster
from vllm_kiln.pipeline.request import Request
from vllm_kiln.pipeline.workspace.folder import Workspace
from vllm_kiln.pipeline.workspace.journal import read_journal, write_timeline
from vllm_kiln.records.plan import Plan


def _estimate_assembly(edit: Edit) -> Cost:
    return Cost(edit.cpu_seconds, PTXAS_MIB)


def schedule_pending(
    space: Workspace, costs: Mapping[str, Cost], request: Request, assemblies: Sequence[Edit] = ()
) -> Schedule:
    """Schedule what is still to compile, for the memory that is free now. A cluster gets no assemblies."""
    finished = (event for event in read_journal(space.journal).values() if event.status == 0)
    done = {event.unit for event in finished if request.distribute or not event.distributed}
    pending = {unit: cost for unit, cost in costs.items() if unit not in done}
    here = request.measure_capacity()
    if request.distribute:
        require_readable_nvcc(space.toolchain.pins.nvcc_series)
        return schedule_on_cluster(pending, here, fetch_offer(request.cluster), read_requested_jobs(request.jobs))
    ptx = {f"PTX unit {number}": _estimate_assembly(edit) for number, edit in enumerate(assemblies, 1)}
    return replay_turns(pending | ptx, LocalBudget(here))


def _record(space: Workspace, started: float, thinned: Collection[str]) -> None:
    """Keep the costs and the timeline. A unit that lost some of its code must not pass for the real one."""
    events = (event for unit, event in read_journal(space.journal, started).items() if unit not in thinned)
    whole = (event for event in events if event.status == 0 and not event.cached and not event.distributed)
    remember({event.unit: Cost(event.cpu_seconds, event.peak_mib) for event in whole}, space.cache, space.costs_name)
    write_timeline(read_journal(space.journal).values(), space.root / "timeline.json")


def run_compile_stage(
    space: Workspace,
    plan: Plan,
    costs: Mapping[str, Cost],
    rewrite: Rewrite,
    request: Request,
    thinned: Collection[str] = (),
) -> None:
    cache = space.cache
    # One compile at a time, since each counts on all the memory that it finds free.
    with cache.locked("work/compile"), ExitStack() as stack:
        schedule = schedule_pending(space, costs, request, rewrite.assemblies)
        daemon = None
        if isinstance(schedule.budget, ClusterBudget):
            daemon = stack.enter_context(using_workers(space, request.cluster, schedule.budget.local_jobs))
            apply_rewrite(cache, rewrite, request.measure_capacity())
        assemblies = [] if daemon else rewrite.assemblies
        chores = [(_estimate_assembly(edit), partial(assemble_ahead, cache, rewrite, edit)) for edit in assemblies]
        # A build without workers links nothing that they made, so that its bytes rest on this machine alone.
        for event in read_journal(space.journal).values():
            if event.distributed and (event.status != 0 or not daemon):
                (space.build / event.object).unlink(missing_ok=True)
        also = ", and assembling PTX meanwhile" if chores else ""
        get_reporter().step(
            f"Compiling with {schedule.jobs} jobs{also}, in at most about {schedule.peak_mib / 1024:.1f} GiB"
        )
        stack.callback(_record, space, time.time(), thinned)
        with space.explaining():
            compile_libraries(space, plan, costs, schedule, daemon, chores, request.compare)
        if not daemon:
            apply_rewrite(cache, rewrite, request.measure_capacity())
