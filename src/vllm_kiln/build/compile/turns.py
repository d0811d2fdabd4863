"""The schedule of one machine: a unit starts once a core and its memory are free, and the longest goes first."""

from collections.abc import Hashable, Iterable, Mapping
from itertools import islice
from typing import TypeVar

from vllm_kiln.build.compile.costs import Cost
from vllm_kiln.build.compile.schedule import HEAVY_MIB, OVERHEAD_MIB, Schedule, require_memory, worst_peak
from vllm_kiln.host.machine import Capacity

# ninja starts this many units more than there are cores, so that a light one can pass those that wait for memory.
MOST_WAITING = 24
_WAITING_MIB = MOST_WAITING * 8

Key = TypeVar("Key", bound=Hashable)


def _longest_first(costs: Mapping[Key, Cost]) -> list[Key]:
    return sorted(costs, key=lambda key: -costs[key].cpu_seconds)


def starting(waiting: Mapping[Key, Cost], running: Iterable[Cost], capacity: Capacity) -> list[Key]:
    """Those whose turn it is. An idle machine takes any unit, so that none waits for ever."""
    room, peaks, chosen = capacity.memory_mib - OVERHEAD_MIB - _WAITING_MIB, [it.peak_mib for it in running], []
    for key in _longest_first(waiting):
        if not peaks or (len(peaks) < capacity.cores and sum(peaks) + waiting[key].peak_mib <= room):
            peaks.append(waiting[key].peak_mib)
            chosen.append(key)
    return chosen


def schedule_turns(costs: Mapping[str, Cost], capacity: Capacity) -> Schedule:
    """By a replay of `starting`."""
    require_memory(costs, capacity)
    waiting = {unit: costs[unit] for unit in _longest_first(costs)}
    ends: dict[str, float] = {}
    now, heavy_jobs = 0.0, 1
    while waiting or ends:
        known_to_ninja = dict(islice(waiting.items(), capacity.cores + MOST_WAITING - len(ends)))
        for unit in starting(known_to_ninja, (costs[it] for it in ends), capacity):
            ends[unit] = now + waiting.pop(unit).cpu_seconds
        heavy_jobs = max(heavy_jobs, sum(costs[unit].peak_mib > HEAVY_MIB for unit in ends))
        now = min(ends.values())
        ends = {unit: end for unit, end in ends.items() if end > now}
    jobs = min(capacity.cores, len(costs) or 1)
    peak = min(capacity.memory_mib, worst_peak(costs, jobs, jobs) + _WAITING_MIB)
    return Schedule(jobs, heavy_jobs, peak, now, turns_within=capacity)
