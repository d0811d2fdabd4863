"""Jobs against cores and memory."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import write_files

from vllm_kiln.build.costs import Cost
from vllm_kiln.build.schedule import HEAVY_MIB, OVERHEAD_MIB, choose_schedule, simulate
from vllm_kiln.errors import BuildError, InputError
from vllm_kiln.machine import Capacity, capacity, cgroup_cores, cgroup_memory_mib

GIB = 1024
LOPSIDED = {
    **{f"gemm{number}.cu": Cost(200, 10 * GIB) for number in range(4)},
    **{f"small{number}.cu": Cost(30, GIB // 2) for number in range(100)},
}


@pytest.mark.parametrize(
    ("cores", "memory_gib", "jobs", "heavy_jobs"), [(14, 11, 1, 1), (14, 12, 3, 1), (14, 32, 14, 2), (14, 128, 14, 4)]
)
def test_heavy_units_do_not_hold_the_light_ones_back(cores, memory_gib, jobs, heavy_jobs):
    schedule = choose_schedule(LOPSIDED, Capacity(cores, memory_gib * GIB))
    assert (schedule.jobs, schedule.heavy_jobs) == (jobs, heavy_jobs)


def test_a_budget_below_the_largest_unit_is_refused():
    with pytest.raises(BuildError, match=r"gemm0\.cu takes about 11 GiB") as raised:
        choose_schedule(LOPSIDED, Capacity(8, 8 * GIB))
    assert "cross-compile" in raised.value.remedy


@given(
    st.lists(st.builds(Cost, st.integers(1, 900), st.integers(100, 11_000)), min_size=1, max_size=20),
    st.integers(1, 16),
    st.integers(12_000, 60_000),
    st.randoms(),
)
def test_no_set_of_units_that_may_run_together_passes_the_budget(costs, cores, memory, random):
    schedule = choose_schedule(dict(enumerate(costs)), Capacity(cores, memory))
    running = []
    for cost in random.sample(costs, len(costs)):
        heavy = sum(other.peak_mib > HEAVY_MIB for other in (*running, cost))
        if len(running) < schedule.jobs and heavy <= schedule.heavy_jobs:
            running.append(cost)
    assert schedule.jobs <= cores
    assert OVERHEAD_MIB + sum(cost.peak_mib for cost in running) <= memory


def test_simulation_runs_the_longest_first_and_heavy_ones_in_turn():
    costs = {"a": Cost(10, 9000), "b": Cost(8, 9000), "c": Cost(3, 100)}
    assert (simulate(costs, 3, 1), simulate(costs, 3, 2), simulate(costs, 2, 2), simulate(costs, 1, 1)) == (
        18,
        10,
        11,
        21,
    )


def test_cgroup_v2_limits_of_an_ancestor_count(tmp_path):
    group = "sys/fs/cgroup/pod"
    files = {
        "proc/self/cgroup": "0::/pod/job\n",
        f"{group}/cpu.max": "250000 100000\n",
        f"{group}/memory.max": f"{8 << 30}\n",
        f"{group}/memory.stat": f"anon {1 << 30}\nfile {5 << 30}\n",
        f"{group}/job/cpu.max": "max 100000\n",
        f"{group}/job/memory.max": "max\n",
    }
    write_files(tmp_path, files)
    assert (cgroup_cores(tmp_path), cgroup_memory_mib(tmp_path)) == (3, 7 * GIB)


def test_cgroup_v1_limits(tmp_path):
    files = {
        "proc/self/cgroup": "4:memory:/docker/x\n3:cpu,cpuacct:/docker/x\n",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "400000\n",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{2 << 30}\n",
    }
    write_files(tmp_path, files)
    assert (cgroup_cores(tmp_path), cgroup_memory_mib(tmp_path)) == (4, 2 * GIB)
    (tmp_path / "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us").write_text("-1\n")
    assert cgroup_cores(tmp_path) is None


def test_jobs_are_an_upper_bound(monkeypatch):
    monkeypatch.setenv("MAX_JOBS", " 1 ")
    assert capacity().cores == 1
    assert capacity(jobs=10_000).cores == min(len(os.sched_getaffinity(0)), cgroup_cores() or 10_000)
    monkeypatch.setenv("MAX_JOBS", "many")
    with pytest.raises(InputError, match="MAX_JOBS is 'many'"):
        capacity()
