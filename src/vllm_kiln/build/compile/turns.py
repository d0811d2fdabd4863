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
    """By a replay of `starting`. Where split units bring more threads than there are cores, all slow down alike."""
    require_memory(costs, capacity)
    waiting = {unit: costs[unit] for unit in _longest_first(costs)}
    # The CPU seconds that each running unit still needs.
    left: dict[str, float] = {}
    now, heavy_jobs = 0.0, 1
    while waiting or left:
        known_to_ninja = dict(islice(waiting.items(), capacity.cores + MOST_WAITING - len(left)))
        for unit in starting(known_to_ninja, (costs[it] for it in left), capacity):
            left[unit] = waiting.pop(unit).cpu_seconds
        heavy_jobs = max(heavy_jobs, sum(costs[unit].peak_mib > HEAVY_MIB for unit in left))
        share = min(1, capacity.cores / sum(costs[unit].cores for unit in left))
        ends = {unit: seconds / (costs[unit].cores * share) for unit, seconds in left.items()}
        now += (step := min(ends.values()))
        left = {unit: left[unit] * (1 - step / end) for unit, end in ends.items() if end > step}
    jobs = min(capacity.cores, len(costs) or 1)
    peak = min(capacity.memory_mib, worst_peak(costs, jobs, jobs) + _WAITING_MIB)
    return Schedule(jobs, heavy_jobs, peak, now, turns_within=capacity)
