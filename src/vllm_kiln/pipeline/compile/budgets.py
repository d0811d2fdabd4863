"""Which units may run together: on this machine, or on the workers of a cluster."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Protocol

from vllm_kiln.base.errors import BuildError
from vllm_kiln.distribute.client import Offer
from vllm_kiln.host.machine import Capacity
from vllm_kiln.pipeline.compile.costs import Cost

HEAVY_MIB = 2048
# setup.py holds torch in memory while it waits for ninja.
OVERHEAD_MIB = 900
# ninja starts this many units more than may run, so that a light one can pass those that wait for memory.
MOST_WAITING = 24
_WAITING_MIB = MOST_WAITING * 8
# For a unit that is away: its launcher, ccache, sccache's client, and the preprocessed text that the daemon holds.
AWAY_MIB = 96


class Budget(Protocol):
    """A budget says which units may run together. Each method takes their peaks in MiB."""

    @property
    def jobs(self) -> int: ...
    @property
    def here(self) -> Capacity: ...
    def estimate_mib(self, peaks: Collection[int]) -> int: ...
    def fits(self, peaks: Collection[int]) -> bool: ...


def add_largest(peaks: Collection[int], count: int) -> int:
    """Give the MiB of a machine that runs the `count` largest of these at once."""
    return OVERHEAD_MIB + sum(sorted(peaks, reverse=True)[:count])


def require_memory(costs: Mapping[str, Cost], memory_mib: int, whose: str, remedy: str) -> None:
    """Refuse a build whose largest unit does not fit alone. `remedy` may name the `{needed}` GiB."""
    largest = max(costs, key=lambda unit: costs[unit].peak_mib, default="anything")
    if (needed_mib := add_largest([cost.peak_mib for cost in costs.values()], 1)) > memory_mib:
        needed = math.ceil(needed_mib / 1024)
        raise BuildError(
            f"Too little memory: compiling {largest} takes about {needed} GiB, "
            f"and {whose} {memory_mib / 1024:.1f} GiB.",
            remedy.format(needed=needed),
        )


@dataclass(frozen=True)
class LocalBudget:
    here: Capacity

    @property
    def jobs(self) -> int:
        return self.here.cores

    def estimate_mib(self, peaks: Collection[int]) -> int:
        return add_largest(peaks, self.jobs) + _WAITING_MIB

    def fits(self, peaks: Collection[int]) -> bool:
        return self.estimate_mib(peaks) <= self.here.memory_mib


@dataclass(frozen=True)
class ClusterBudget:
    """This budget holds in the worst cases: with every heavy unit on one worker, and with every worker gone."""

    here: Capacity
    offer: Offer
    jobs: int
    # No more steps than this run here at once, fall-backs included.
    local_jobs: int

    def estimate_mib(self, peaks: Collection[int]) -> int:
        running = self.jobs if self.offer.shares_this_machine else self.local_jobs
        return add_largest(peaks, running) + (min(len(peaks), self.jobs) - 1) * AWAY_MIB + _WAITING_MIB

    def fits(self, peaks: Collection[int]) -> bool:
        # sccache evens out the number of jobs, whatever their size.
        on_a_worker = max(sum(peak > HEAVY_MIB for peak in peaks), math.ceil(len(peaks) / self.offer.workers))
        has_room = add_largest(peaks, on_a_worker) <= self.offer.worker_memory_mib
        return has_room and self.estimate_mib(peaks) <= self.here.memory_mib
