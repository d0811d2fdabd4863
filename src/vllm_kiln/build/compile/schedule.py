"""The order of the units, and the pools with which ninja alone keeps them within memory, as a cluster needs."""

import math
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from vllm_kiln.build.compile.costs import Cost
from vllm_kiln.errors import BuildError
from vllm_kiln.files import write_atomically
from vllm_kiln.findings import sample
from vllm_kiln.host.machine import Capacity

HEAVY_MIB = 2048
# setup.py holds torch in memory while it waits for ninja.
OVERHEAD_MIB = 900
_MOST_ALONE = 8

# Whether these units may run with this many jobs, and this many heavy jobs.
Fits = Callable[[Mapping[str, Cost], int, int], bool]


@dataclass(frozen=True)
class Schedule:
    """First each unit of `alone` by itself. Then at most `jobs` at once, of which at most `heavy_jobs` are heavy."""

    jobs: int
    heavy_jobs: int
    peak_mib: int
    seconds: float
    alone: tuple[str, ...] = ()
    # If set, the units take turns within it, and there are no pools.
    turns_within: Capacity | None = None

    def together(self, costs: Mapping[str, Cost]) -> dict[str, Cost]:
        return {unit: cost for unit, cost in costs.items() if unit not in self.alone}


def worst_peak(costs: Mapping[str, Cost], jobs: int, heavy_jobs: int) -> int:
    peaks = sorted((cost.peak_mib for cost in costs.values()), reverse=True)
    heavy = [peak for peak in peaks if peak > HEAVY_MIB][:heavy_jobs]
    light = [peak for peak in peaks if peak <= HEAVY_MIB][: jobs - len(heavy)]
    return OVERHEAD_MIB + sum(heavy) + sum(light)


def safe_flat_jobs(costs: Mapping[str, Cost], capacity: Capacity) -> int:
    """What a stock build can afford: the largest MAX_JOBS with which the largest units, all at once, still fit."""
    counts = range(1, min(capacity.cores, len(costs)) + 1)
    return max((jobs for jobs in counts if worst_peak(costs, jobs, jobs) <= capacity.memory_mib), default=1)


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


def _fullest(costs: Mapping[str, Cost], cores: int, fits: Fits) -> Iterator[tuple[int, int]]:
    """For each number of heavy jobs that fits, the most jobs that fit with it."""
    heavy_units = sum(cost.peak_mib > HEAVY_MIB for cost in costs.values())
    for heavy_jobs in range(1, min(cores, heavy_units or 1) + 1):
        counts = range(heavy_jobs, min(cores, len(costs) or 1) + 1)
        if not (fitting := bisect_left(counts, True, key=lambda jobs: not fits(costs, jobs, heavy_jobs))):
            return
        yield counts[fitting - 1], heavy_jobs


def fitting_schedules(costs: Mapping[str, Cost], cores: int, fits: Fits) -> Iterator[Schedule]:
    """The schedules worth comparing; none if the largest unit does not fit by itself.

    Room for the largest units stands idle for most of a build. On a tight budget it pays to compile them first, alone.
    """
    if not fits(costs, 1, 1):
        return
    heavy = [unit for unit in sorted(costs, key=lambda unit: -costs[unit].peak_mib) if costs[unit].peak_mib > HEAVY_MIB]
    for count in range(min(len(heavy), _MOST_ALONE) + 1):
        alone = tuple(heavy[:count])
        rest = {unit: cost for unit, cost in costs.items() if unit not in alone}
        first = sum(costs[unit].cpu_seconds for unit in alone)
        for jobs, heavy_jobs in _fullest(rest, cores, fits):
            peak = max(worst_peak(costs, 1, 1), worst_peak(rest, jobs, heavy_jobs))
            seconds = first + simulate(rest, jobs, heavy_jobs)
            yield Schedule(jobs, heavy_jobs, peak, seconds, alone)


def largest_unit(costs: Mapping[str, Cost]) -> tuple[str, int]:
    """Its name, and the GiB that a build needs for it."""
    largest = max(costs, key=lambda unit: costs[unit].peak_mib, default="anything")
    return largest, math.ceil(worst_peak(costs, 1, 1) / 1024)


def require_memory(costs: Mapping[str, Cost], capacity: Capacity) -> None:
    if worst_peak(costs, 1, 1) > capacity.memory_mib:
        largest, needed = largest_unit(costs)
        raise BuildError(
            f"Too little memory: compiling {largest} takes about {needed} GiB, "
            f"and the budget is {capacity.memory_mib / 1024:.1f} GiB.",
            f"Close other programs, or cross-compile on a larger machine. With enough swap, pass --memory {needed}.",
        )


def choose_schedule(costs: Mapping[str, Cost], capacity: Capacity) -> Schedule:
    """The fastest schedule of pools whose worst case fits in memory."""
    require_memory(costs, capacity)

    def fits(units: Mapping[str, Cost], jobs: int, heavy_jobs: int) -> bool:
        return worst_peak(units, jobs, heavy_jobs) <= capacity.memory_mib

    candidates = fitting_schedules(costs, capacity.cores, fits)
    return min(candidates, key=lambda schedule: (round(schedule.seconds), len(schedule.alone), schedule.peak_mib))


def _require_found(
    ninja_file: Path, source_root: Path, costs: Mapping[str, Cost], schedule: Schedule, statements: Sequence[str]
) -> None:
    """A heavy unit outside its pool could run beside any other, and take more memory than there is."""
    words = {word for statement in statements for word in statement.split()}
    pooled = (unit for unit, cost in costs.items() if cost.peak_mib > HEAVY_MIB or unit in schedule.alone)
    if missing := [unit for unit in (pooled if statements else costs) if f"{source_root}/{unit}" not in words]:
        raise BuildError(
            f"The memory pools cannot be written into {ninja_file}: "
            f"no statement there is seen to compile {', '.join(sample(missing))}.",
            "Report this with the vLLM release and the file. Meanwhile, choose another release with --vllm.",
        )


def write_schedule(ninja_file: Path, source_root: Path, costs: Mapping[str, Cost], schedule: Schedule) -> None:
    """Put the longest units first and the heavy ones in a pool, and make the rest wait for those that go alone.

    Among equals ninja starts what comes first in its file. Commands and link order stay as they are.
    """
    # A compile, or the custom command that runs an external project's script on a source.
    known = "|".join(map(re.escape, costs))
    statement = re.compile(
        rf"^build (?P<object>[^\s:]+)[^:\n]*: (?!phony)\S+(?: \S+)*? {re.escape(str(source_root))}/"
        rf"(?P<unit>{known})(?!\S).*\n(?:  .*\n)*",
        re.MULTILINE,
    )
    text = ninja_file.read_text()
    units = list(statement.finditer(text))
    if not schedule.turns_within:
        _require_found(ninja_file, source_root, costs, schedule, [match[0] for match in units])
    lines = [
        statement.sub("", text),
        f"\npool kiln_heavy\n  depth = {schedule.heavy_jobs}\n",
        "\npool kiln_alone\n  depth = 1\n",
    ]
    alone = "".join(f" {match['object']}" for match in units if match["unit"] in schedule.alone)
    for match in sorted(units, key=lambda match: -costs[match["unit"]].cpu_seconds):
        head, _, variables = re.sub(r"^  pool = .*\n", "", match[0], flags=re.MULTILINE).partition("\n")
        if match["unit"] in schedule.alone:
            variables += "  pool = kiln_alone\n"
        else:
            head += alone if "||" in head or not alone else f" ||{alone}"
            if costs[match["unit"]].peak_mib > HEAVY_MIB and not schedule.turns_within:
                variables += "  pool = kiln_heavy\n"
        lines.append(f"\n{head}\n{variables}")
    write_atomically(ninja_file, "".join(lines))
