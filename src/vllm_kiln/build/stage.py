"""The compile stage: take the machine, choose a schedule, compile, and keep what was measured."""

import time
from collections.abc import Mapping
from pathlib import Path

from vllm_kiln.build.compile import compile_wheel
from vllm_kiln.build.costs import Cost, remember
from vllm_kiln.build.journal import read_journal, write_timeline
from vllm_kiln.build.plan import Plan
from vllm_kiln.build.request import Request, request_capacity
from vllm_kiln.build.schedule import Schedule, choose_schedule
from vllm_kiln.build.workspace import Workspace
from vllm_kiln.kernels.rewrite import Rewrite, apply_rewrite
from vllm_kiln.model import Minor

# The newest stable ABI that any of vLLM's extensions asks for.
_STABLE_ABI = Minor(3, 11)


def pending_schedule(space: Workspace, costs: Mapping[str, Cost], request: Request) -> Schedule:
    """For the units that are still to compile, and the memory that is free now."""
    done = {unit for unit, event in read_journal(space.journal).items() if event.status == 0}
    pending = {unit: cost for unit, cost in costs.items() if unit not in done}
    return choose_schedule(pending, request_capacity(request))


def compile_stage(space: Workspace, plan: Plan, costs: Mapping[str, Cost], rewrite: Rewrite, request: Request) -> Path:
    cache = space.cache
    # One compile at a time, since each counts on all the memory that it finds free.
    with cache.locked("work/compile"):
        schedule = pending_schedule(space, costs, request)
        apply_rewrite(cache, rewrite, request_capacity(request))
        cache.reporter.step(f"Compiling with {schedule.jobs} jobs, in at most about {schedule.peak_mib / 1024:.1f} GiB")
        abi = min(space.target.python, _STABLE_ABI)
        started = time.time()
        try:
            with space.explaining():
                return compile_wheel(space, plan, costs, schedule, f"cp{abi.major}{abi.minor}")
        finally:
            events = read_journal(space.journal, started).values()
            measured = {it.unit: Cost(it.cpu_seconds, it.peak_mib) for it in events if it.status == 0 and not it.cached}
            remember(measured, cache, space.costs_name)
            write_timeline(read_journal(space.journal).values(), space.root / "timeline.json")
