"""How many units go to a cluster at once, with neither a worker nor this machine running out of memory."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from vllm_kiln.build.compile.costs import Cost
from vllm_kiln.build.compile.schedule import Schedule, fitting_schedules, largest_unit, require_memory, worst_peak
from vllm_kiln.distribute.client import Offer
from vllm_kiln.errors import BuildError
from vllm_kiln.host.machine import Capacity

# For a unit that is away: its launcher, ccache, sccache's client, and the preprocessed text that the daemon holds.
WAITING_MIB = 96
# What a unit still costs this machine, whatever its size: sccache preprocesses it several times over.
LOCAL_SECONDS = 9


@dataclass(frozen=True)
class Sharing:
    """The schedule's peak is this machine's. No more than `local_jobs` steps run here at once, fall-backs included."""

    schedule: Schedule
    local_jobs: int


def choose_sharing(costs: Mapping[str, Cost], here: Capacity, offer: Offer, most_jobs: int | None = None) -> Sharing:
    """The fastest whose worst case fits: all heavy units on one worker, or every worker gone."""
    require_memory(costs, here)  # Any unit may fall back, so refuse what a local build refuses.

    def peak_here(units: Mapping[str, Cost], jobs: int, heavy_jobs: int, local_jobs: int) -> int:
        running = jobs if offer.shares_this_machine else local_jobs
        return worst_peak(units, running, min(running, heavy_jobs)) + (jobs - 1) * WAITING_MIB

    def fits(units: Mapping[str, Cost], jobs: int, heavy_jobs: int) -> bool:
        # sccache evens out the number of jobs, whatever their size, so one worker may get every heavy one.
        on_a_worker = worst_peak(units, max(heavy_jobs, math.ceil(jobs / offer.workers)), heavy_jobs)
        return on_a_worker <= offer.worker_memory_mib and peak_here(units, jobs, heavy_jobs, 1) <= here.memory_mib

    def shared(schedule: Schedule) -> Sharing:
        units, jobs = schedule.together(costs), schedule.jobs
        peaks = {n: peak_here(units, jobs, schedule.heavy_jobs, n) for n in range(1, min(here.cores, jobs) + 1)}
        local_jobs = max(n for n, peak in peaks.items() if peak <= here.memory_mib)
        local_seconds = sum(min(LOCAL_SECONDS, cost.cpu_seconds) for cost in costs.values()) / local_jobs
        peak = max(worst_peak(costs, 1, 1), peaks[local_jobs])
        return Sharing(replace(schedule, peak_mib=peak, seconds=max(schedule.seconds, local_seconds)), local_jobs)

    candidates = [shared(it) for it in fitting_schedules(costs, min(offer.cores, most_jobs or offer.cores), fits)]
    if not candidates:
        largest, needed = largest_unit(costs)
        raise BuildError(
            f"Too little memory: compiling {largest} takes about {needed} GiB, "
            f"and a worker has {offer.worker_memory_mib / 1024:.1f} GiB.",
            "Use larger workers, and set worker_memory_mib in the cluster's cluster.toml to match.",
        )
    return min(candidates, key=lambda it: (round(it.schedule.seconds), len(it.schedule.alone), -it.local_jobs))
