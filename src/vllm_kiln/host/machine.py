"""What this machine can give a build: its CPU, cores and memory, within any cgroup limits."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from vllm_kiln.base.errors import InputError

MIB = 1 << 20


@dataclass(frozen=True)
class Capacity:
    cores: int
    memory_mib: int


def _list_cgroups(root: Path, controller: str) -> Iterator[Path]:
    """List our cgroup and its ancestors, any of which may hold the limit, for v1 and v2 alike."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / level


def _read_numbers(*files: Path) -> list[int]:
    words = [word for file in files if file.exists() for word in file.read_text().split()]
    return [int(word) for word in words if word.isdigit()]


def read_cgroup_cores(root: Path = Path("/")) -> int | None:
    quotas = [
        _read_numbers(folder / "cpu.max", folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us")
        for folder in _list_cgroups(root, "cpu")
    ]
    return min((math.ceil(quota[0] / quota[1]) for quota in quotas if len(quota) == 2), default=None)


def read_cgroup_memory_mib(root: Path = Path("/")) -> int | None:
    room = []
    for folder in _list_cgroups(root, "memory"):
        if limits := _read_numbers(folder / "memory.max", folder / "memory.high", folder / "memory.limit_in_bytes"):
            stat = folder / "memory.stat"
            counters = dict(line.split() for line in stat.read_text().splitlines()) if stat.exists() else {}
            # Page cache is left out: the kernel gives it back under pressure.
            used = int(counters.get("anon", counters.get("total_rss", 0)))
            room.append(max(0, min(limits) - used) // MIB)
    return min(room, default=None)


def read_requested_jobs(jobs: int | None) -> int | None:
    """Take `--jobs`, or else MAX_JOBS."""
    text = os.environ.get("MAX_JOBS", "").strip()
    if jobs is not None and jobs < 1:
        raise InputError(f"The number of jobs is {jobs}.", "Give a whole number from 1 up.")
    if jobs is not None or not text:
        return jobs
    if not text.isdecimal() or len(text) > 18 or int(text) < 1:
        raise InputError(f"MAX_JOBS is '{text}'.", "Set it to a whole number from 1 up, or unset it.")
    return int(text)


def measure_capacity(jobs: int | None = None, memory_mib: int | None = None) -> Capacity:
    """Take the least of what the machine has, what its cgroup allows and what the user asks for."""
    cores = (len(os.sched_getaffinity(0)), read_cgroup_cores(), read_requested_jobs(jobs))
    # A stated budget may count on swap, but nothing lifts a cgroup's limit.
    memory = (memory_mib or psutil.virtual_memory().available // MIB, read_cgroup_memory_mib())
    return Capacity(min(filter(None, cores)), min(limit for limit in memory if limit is not None))
