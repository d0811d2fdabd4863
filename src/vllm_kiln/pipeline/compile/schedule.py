"""The one schedule: a unit starts once its budget has a job slot and memory for it, and the longest goes first."""

import re
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TypeVar

from vllm_kiln.base.files import write_atomically
from vllm_kiln.distribute.client import Offer
from vllm_kiln.host.machine import Capacity
from vllm_kiln.pipeline.compile.budgets import HEAVY_MIB, MOST_WAITING, Budget, ClusterBudget, require_memory
from vllm_kiln.pipeline.compile.costs import Cost

# What a unit on a worker still costs this machine, whatever its size: sccache preprocesses it several times over.
LOCAL_SECONDS = 9

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Schedule:
    """This is what a replay of the units' turns expects. The peak is this machine's."""

    budget: Budget
    jobs: int
    heavy_jobs: int
    peak_mib: int
    seconds: float


def _sort_longest_first(costs: Mapping[Key, Cost]) -> list[Key]:
    return sorted(costs, key=lambda key: -costs[key].cpu_seconds)


def choose_starters(waiting: Mapping[Key, Cost], running: Iterable[Cost], budget: Budget) -> list[Key]:
    """Choose those whose turn it is. An idle build takes any unit, so that none waits for ever."""
    peaks = [cost.peak_mib for cost in running]
    chosen = []
    for key in _sort_longest_first(waiting):
        if not peaks or (len(peaks) < budget.jobs and budget.fits([*peaks, waiting[key].peak_mib])):
            peaks.append(waiting[key].peak_mib)
            chosen.append(key)
    return chosen


def replay_turns(costs: Mapping[str, Cost], budget: Budget) -> Schedule:
    remedy = "Close other programs, or cross-compile on a larger machine. With enough swap, pass --memory {needed}."
    require_memory(costs, budget.here.memory_mib, "the budget is", remedy)
    waiting = {unit: costs[unit] for unit in _sort_longest_first(costs)}
    ends: dict[str, float] = {}
    now = 0.0
    heavy_jobs = 1
    while waiting or ends:
        known_to_ninja = dict(islice(waiting.items(), budget.jobs + MOST_WAITING - len(ends)))
        for unit in choose_starters(known_to_ninja, (costs[running] for running in ends), budget):
            ends[unit] = now + waiting.pop(unit).cpu_seconds
        heavy_jobs = max(heavy_jobs, sum(costs[unit].peak_mib > HEAVY_MIB for unit in ends))
        now = min(ends.values())
        ends = {unit: end for unit, end in ends.items() if end > now}
    peak = min(budget.here.memory_mib, budget.estimate_mib([cost.peak_mib for cost in costs.values()]))
    return Schedule(budget, min(budget.jobs, len(costs) or 1), heavy_jobs, peak, now)


def schedule_on_cluster(
    costs: Mapping[str, Cost], here: Capacity, offer: Offer, most_jobs: int | None = None
) -> Schedule:
    """Choose how many steps may run here. More prepare the units sooner, and need more memory if the workers go."""
    jobs = min(offer.cores, most_jobs or offer.cores)
    local_seconds = sum(min(LOCAL_SECONDS, cost.cpu_seconds) for cost in costs.values())
    candidates = []
    for local_jobs in range(min(here.cores, jobs), 0, -1):
        schedule = replay_turns(costs, ClusterBudget(here, offer, jobs, local_jobs))
        candidates.append(replace(schedule, seconds=max(schedule.seconds, local_seconds / local_jobs)))
    remedy = "Use larger workers, and set worker_memory_mib in the cluster's cluster.toml to match."
    require_memory(costs, offer.worker_memory_mib, "a worker has", remedy)
    return min(candidates, key=lambda schedule: round(schedule.seconds))


def order_units(ninja_file: Path, source_root: Path, costs: Mapping[str, Cost]) -> None:
    """Put the longest units first in ninja's file, since among equals it starts those. Link order stays as it is."""
    # A compile, or the custom command that runs an external project's script on a source.
    known = "|".join(map(re.escape, costs))
    statement = re.compile(
        rf"^build [^\s:]+[^:\n]*: (?!phony)\S+(?: \S+)*? {re.escape(str(source_root))}/"
        rf"(?P<unit>{known})(?!\S).*\n(?:  .*\n)*",
        re.MULTILINE,
    )
    text = ninja_file.read_text()
    units = sorted(statement.finditer(text), key=lambda match: -costs[match["unit"]].cpu_seconds)
    # vLLM's own pool would hold back units whose turn it is.
    moved = ("\n" + re.sub(r"(?m)^  pool = .*\n", "", match[0]) for match in units)
    write_atomically(ninja_file, "".join([statement.sub("", text), *moved]))
