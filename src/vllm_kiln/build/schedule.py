"""How many units may compile at once, and in what order. ninja does the scheduling itself."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from vllm_kiln.build.costs import Cost
from vllm_kiln.errors import BuildError
from vllm_kiln.files import write_atomically
from vllm_kiln.machine import Capacity

HEAVY_MIB = 2048
# setup.py holds torch in memory while it waits for ninja.
OVERHEAD_MIB = 900


@dataclass(frozen=True)
class Schedule:
    """At most `jobs` units at once, of which at most `heavy_jobs` are heavy."""

    jobs: int
    heavy_jobs: int
    peak_mib: int
    seconds: float


def worst_peak(costs: Mapping[str, Cost], jobs: int, heavy_jobs: int) -> int:
    peaks = sorted((cost.peak_mib for cost in costs.values()), reverse=True)
    heavy = [peak for peak in peaks if peak > HEAVY_MIB][:heavy_jobs]
    light = [peak for peak in peaks if peak <= HEAVY_MIB][: jobs - len(heavy)]
    return OVERHEAD_MIB + sum(heavy) + sum(light)


def simulate(costs: Mapping[str, Cost], jobs: int, heavy_jobs: int) -> float:
    """Seconds to the end, if each free slot takes the longest unit that is allowed to start."""
    waiting = sorted(costs.values(), key=lambda cost: -cost.cpu_seconds)
    running: list[tuple[float, bool]] = []
    now = 0.0
    while waiting:
        heavy_room = sum(heavy for _, heavy in running) < heavy_jobs
        unit = next((cost for cost in waiting if heavy_room or cost.peak_mib <= HEAVY_MIB), None)
        if unit and len(running) < jobs:
            waiting.remove(unit)
            running.append((now + unit.cpu_seconds, unit.peak_mib > HEAVY_MIB))
        else:
            running.sort()
            now, _ = running.pop(0)
    return max((end for end, _ in running), default=0.0)


def choose_schedule(costs: Mapping[str, Cost], capacity: Capacity) -> Schedule:
    """The fastest schedule whose worst case fits in memory."""
    heavy_units = sum(cost.peak_mib > HEAVY_MIB for cost in costs.values())
    candidates = []
    for heavy_jobs in range(1, min(capacity.cores, heavy_units or 1) + 1):
        counts = range(heavy_jobs, min(capacity.cores, len(costs) or 1) + 1)
        if fitting := [jobs for jobs in counts if worst_peak(costs, jobs, heavy_jobs) <= capacity.memory_mib]:
            jobs = fitting[-1]
            candidates.append(
                Schedule(jobs, heavy_jobs, worst_peak(costs, jobs, heavy_jobs), simulate(costs, jobs, heavy_jobs))
            )
    if not candidates:
        largest = max(costs, key=lambda unit: costs[unit].peak_mib)
        needed = math.ceil(worst_peak(costs, 1, 1) / 1024)
        raise BuildError(
            f"Too little memory: compiling {largest} takes about {needed} GiB, "
            f"and the budget is {capacity.memory_mib / 1024:.1f} GiB.",
            f"Close other programs, or cross-compile on a larger machine. With enough swap, pass --memory {needed}.",
        )
    return min(candidates, key=lambda schedule: (schedule.seconds, schedule.peak_mib))


def write_schedule(ninja_file: Path, source_root: Path, costs: Mapping[str, Cost], schedule: Schedule) -> None:
    """Put the longest units first and the heavy ones in a pool.

    Among equals ninja starts what comes first in its file. Commands and link order stay as they are.
    """
    statement = re.compile(rf"^build \S+\.o: \S+ {re.escape(str(source_root))}/(\S+).*\n(?:  .*\n)*", re.MULTILINE)
    text = ninja_file.read_text()
    units = [(costs[match[1]], match[0]) for match in statement.finditer(text) if match[1] in costs]
    rest = statement.sub(lambda match: "" if match[1] in costs else match[0], text)
    lines = [rest, f"\npool kiln_heavy\n  depth = {schedule.heavy_jobs}\n"]
    for cost, build in sorted(units, key=lambda unit: -unit[0].cpu_seconds):
        pool = "  pool = kiln_heavy\n" if cost.peak_mib > HEAVY_MIB else ""
        lines.append("\n" + re.sub(r"^  pool = .*\n", "", build, flags=re.MULTILINE) + pool)
    write_atomically(ninja_file, "".join(lines))
