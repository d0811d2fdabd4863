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
from vllm_kiln.base.progress import reporter
from vllm_kiln.base.values import Frozen
from vllm_kiln.cache.store import Cache, ColdCache
from vllm_kiln.pipeline.compile import costs
from vllm_kiln.pipeline.compile.schedule import order_units
from vllm_kiln.pipeline.compile.turn_keeper import keeping_turns
from vllm_kiln.pipeline.planned import Planned
from vllm_kiln.pipeline.planning import planning
from vllm_kiln.pipeline.request import Request
from vllm_kiln.records.plan import Plan, Unit
from vllm_kiln.workflows.bench.attention import Estimate, estimate_attention
from vllm_kiln.workflows.bench.sides import Side, SideResult, configure_stock, count_safe_jobs, kernels_by_fate

# The sides take turns, so that a change in the machine's speed falls on both.
ROUNDS = 6


class Benchmark(Frozen):
    profile: str
    vllm: str
    toolchain: dict[str, str]
    units: str | None
    stock: SideResult
    kiln: SideResult
    kernels: dict[str, list[str]]
    # Both are by side.
    attention_estimate: dict[str, Estimate] | None
    whole_wheel_estimate: dict[str, int] | None


def matching(plan: Plan, units: re.Pattern[str]) -> list[Unit]:
    return [unit for unit in plan.units if any(map(units.search, (unit.source, *unit.merges)))]


def chosen_units(plan: Plan, units: re.Pattern[str] | None, ours: Plan) -> list[Unit]:
    """Where our side merges a chosen source with others, the stock side compiles those too."""
    if units is None:
        return list(plan.units)
    merged = {source for unit in matching(ours, units) for source in unit.merges}
    if not (chosen := [*matching(plan, units), *(unit for unit in plan.units if unit.source in merged)]):
        raise InputError(f"No unit matches '{units.pattern}'.", "`vllm-kiln plan --json` lists them.")
    return list(dict.fromkeys(chosen))


def rounds(ours: list[Unit], stock: list[Unit], seconds: Mapping[str, float]) -> list[tuple[list[str], list[str]]]:
    """The sources of each side, round by round. Units of like length share a round, so that its jobs end together."""
    longest_first = sorted((unit.source for unit in ours), key=lambda source: -seconds[source])
    total, done, place = sum(seconds[source] for source in longest_first), 0.0, {}
    for source in longest_first:
        place[source] = int(done / total * ROUNDS)
        done += seconds[source]
    place |= {source: place[unit.source] for unit in ours for source in unit.merges}

    def share(units: list[Unit], number: int) -> list[str]:
        return [unit.source for unit in units if place.get(unit.source, 0) == number]

    return [(share(ours, number), share(stock, number)) for number in sorted({*place.values()})]


def remove_all_but(folder: Path, file: Path | None) -> None:
    kept = {file: file.read_bytes()} if file and file.exists() else {}
    shutil.rmtree(folder)
    for path, content in kept.items():
        path.parent.mkdir(parents=True)
        path.write_bytes(content)


def _compile_both(ready: Planned, folder: Path, units: re.Pattern[str] | None) -> tuple[Side, Side]:
    """Give the stock side and ours, each with what it took."""
    ours = ready.workspace
    schedule = ready.schedule()
    stock, stock_plan = configure_stock(ready, folder)
    stock_costs = costs.estimate(stock_plan.units, ready.lock.profile, ours.cache, "stock", ready.lock.vllm)
    theirs = Side(stock, count_safe_jobs(stock_costs, schedule.budget.here), {})
    seconds = {unit: cost.cpu_seconds for unit, cost in ready.costs.items()}
    shares = rounds(chosen_units(ready.plan, units, ready.plan), chosen_units(stock_plan, units, ready.plan), seconds)
    order_units(ours.build / "build.ninja", ours.source, ready.costs)
    with keeping_turns(ready.costs, schedule.budget) as keeper:
        caching = {"CCACHE_DIR": str(ours.cache.root / "ccache"), "CCACHE_RECACHE": "1"}
        kiln = Side(ours, schedule.jobs, {**caching, **keeper.variables})
        for number, sources in enumerate(shares, 1):
            reporter().step(f"Round {number} of {len(shares)}; the logs are {ours.log} and {stock.log}")
            for side, share in list(zip((kiln, theirs), sources, strict=True))[:: 1 if number % 2 else -1]:
                side.compile(share)
        if units is None:
            kiln.make(ready.plan.targets)
            theirs.make(stock_plan.targets)
    return theirs, kiln


def run_benchmark(request: Request, cache: Cache, units: re.Pattern[str] | None, samples: int = 0) -> Benchmark:
    with cache.locked(f"bench/{request.profile.name}") as folder:
        shutil.rmtree(folder, ignore_errors=True)
        own_sources = replace(request, externals="none", external=())
        with planning(own_sources, ColdCache(cache.root, folder)) as ready, cache.locked("work/compile"):
            try:
                chosen_units(ready.plan, units, ready.plan)  # To refuse a wrong pattern before the samples.
                attention = (
                    estimate_attention(ready, folder / "attention", samples, request.external) if samples else None
                )
                stock, kiln = _compile_both(ready, folder / "stock", units)
                sides = {"stock": stock.sum_up(), "kiln": kiln.sum_up()}
                fates = kernels_by_fate(stock.kernels(), kiln.kernels())
            finally:
                ready.workspace.forget()
        # An estimate that failed has sent the user to its log.
        remove_all_but(folder, None if attention and attention.is_whole else folder / "attention/build.log")
    whole = None
    if attention and attention.is_whole and units is None:
        extra = {
            side: sum(part["cpu_seconds"] for part in parts.values()) for side, parts in attention.estimates.items()
        }
        whole = {side: round(result.cpu_seconds + extra[side]) for side, result in sides.items()}
    return Benchmark(
        profile=request.profile.name,
        vllm=ready.lock.vllm,
        toolchain=ready.lock.compilation.toolchain.versions(),
        units=units.pattern if units else None,
        **sides,
        kernels=fates,
        attention_estimate=attention.estimates if attention else None,
        whole_wheel_estimate=whole,
    )
