"""The benchmark itself.

Both sides compile and link from nothing, in turns. Neither packs a wheel, and FlashAttention is only sampled.
Our objects are left in the compiler cache, so that a build afterwards is warm.
"""

import re
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.base.values import Frozen
from vllm_kiln.cache.store import Cache, ColdCache
from vllm_kiln.pipeline.compile import costs
from vllm_kiln.pipeline.compile.schedule import order_units
from vllm_kiln.pipeline.compile.turn_keeper import keeping_turns
from vllm_kiln.pipeline.planned import Planned
from vllm_kiln.pipeline.planning import planning
from vllm_kiln.pipeline.request import Request
from vllm_kiln.records.plan import Plan, Unit
from vllm_kiln.workflows.bench.attention import Attention, Estimate, estimate_attention
from vllm_kiln.workflows.bench.sides import Side, SideResult, compare_kernels, configure_stock, count_safe_jobs

# The sides take turns, so that a change in the machine's speed falls on both.
_ROUNDS = 6
_Pattern = re.Pattern[str] | None


class Benchmark(Frozen):
    profile: str
    vllm: str
    toolchain: dict[str, str]
    units: str | None
    stock: SideResult
    kiln: SideResult
    kernels: dict[str, list[str]]
    # These are by side.
    attention_estimate: dict[str, Estimate] | None
    whole_wheel_estimate: dict[str, int] | None
    # Against the best that the stock recipe can do for a GPU with no use for FA3, which is to patch it out.
    whole_wheel_without_fa3_estimate: dict[str, int] | None


def choose_units(plan: Plan, pattern: _Pattern, ours: Plan) -> list[Unit]:
    """Choose those that match. Where our side merges a chosen source with others, the stock side compiles those too."""
    if pattern is None:
        return list(plan.units)
    matching = [unit for unit in (*plan.units, *ours.units) if any(map(pattern.search, (unit.source, *unit.merges)))]
    sources = {source for unit in matching for source in (unit.source, *unit.merges)}
    if not (chosen := [unit for unit in plan.units if unit.source in sources]):
        raise InputError(f"No unit matches '{pattern.pattern}'.", "`vllm-kiln plan --json` lists them.")
    return chosen


def plan_rounds(ours: list[Unit], stock: list[Unit], seconds: Mapping[str, float]) -> list[tuple[list[str], list[str]]]:
    """List each side's sources, round by round. Units of like length share a round, so that its jobs end together."""
    total = sum(seconds[unit.source] for unit in ours)
    done = 0.0
    numbers: dict[str, int] = {}
    for unit in sorted(ours, key=lambda unit: -seconds[unit.source]):
        numbers |= dict.fromkeys((unit.source, *unit.merges), int(done / total * _ROUNDS))
        done += seconds[unit.source]

    def list_sources(units: list[Unit], number: int) -> list[str]:
        return [unit.source for unit in units if numbers.get(unit.source, 0) == number]

    return [(list_sources(ours, number), list_sources(stock, number)) for number in sorted({*numbers.values()})]


def _compile_both(ready: Planned, folder: Path, units: list[Unit], pattern: _Pattern) -> tuple[Side, Side]:
    """Give the stock side and ours, each with what it took."""
    ours = ready.workspace
    schedule = ready.schedule()
    stock, stock_plan = configure_stock(ready, folder)
    stock_costs = costs.estimate(stock_plan.units, ready.lock.profile, ours.cache, "stock", ready.lock.vllm)
    theirs = Side(stock, count_safe_jobs(stock_costs, schedule.budget.here), {})
    seconds = {unit: cost.cpu_seconds for unit, cost in ready.costs.items()}
    shares = plan_rounds(units, choose_units(stock_plan, pattern, ready.plan), seconds)
    order_units(ours.build / "build.ninja", ours.source, ready.costs)
    with keeping_turns(ready.costs, schedule.budget) as keeper:
        caching = {"CCACHE_DIR": str(ours.cache.root / "ccache"), "CCACHE_RECACHE": "1"}
        kiln = Side(ours, schedule.jobs, {**caching, **keeper.variables})
        for number, (our_sources, their_sources) in enumerate(shares, 1):
            get_reporter().step(f"Round {number} of {len(shares)}; the logs are {ours.log} and {stock.log}")
            turns = [(kiln, our_sources), (theirs, their_sources)]
            for side, sources in turns if number % 2 else reversed(turns):
                if sources:
                    side.make(f"{side.space.source / source}^" for source in sources)
        if pattern is None:
            kiln.make(ready.plan.targets)
            theirs.make(stock_plan.targets)
    return theirs, kiln


def run_benchmark(request: Request, cache: Cache, pattern: _Pattern, samples: int = 0) -> Benchmark:
    attention = Attention({})
    with cache.locked(f"bench/{request.profile.name}") as folder:
        shutil.rmtree(folder, ignore_errors=True)
        own_sources = replace(request, externals="none", external=())
        with planning(own_sources, ColdCache(cache.root, folder)) as ready, cache.locked("work/compile"):
            try:
                units = choose_units(ready.plan, pattern, ready.plan)
                if samples:
                    attention = estimate_attention(ready, folder / "attention", samples, request.external)
                stock, kiln = _compile_both(ready, folder / "stock", units, pattern)
                sides = {"stock": stock.sum_up(), "kiln": kiln.sum_up()}
                fates = compare_kernels(stock.read_kernels(), kiln.read_kernels())
            finally:
                ready.workspace.forget()
        # An estimate that failed has sent the user to its log.
        log = folder / "attention/build.log"
        logged = log.read_bytes() if log.exists() and attention.failed else None
        shutil.rmtree(folder)
        if logged is not None:
            log.parent.mkdir(parents=True)
            log.write_bytes(logged)
    own_seconds = {name: side.cpu_seconds for name, side in sides.items()}
    needs_fa3 = "fa3" in request.profile.families
    return Benchmark(
        profile=request.profile.name,
        vllm=ready.lock.vllm,
        toolchain=ready.lock.compilation.toolchain.versions(),
        units=pattern.pattern if pattern else None,
        **sides,
        kernels=fates,
        attention_estimate=attention.by_side or None,
        whole_wheel_estimate=None if pattern else attention.add_to(own_seconds, "fa2", "fa3"),
        whole_wheel_without_fa3_estimate=None if pattern or needs_fa3 else attention.add_to(own_seconds, "fa2"),
    )
