"""Jobs against cores and memory."""

import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import write_files
from vllm_kiln.pipeline.compile.sharing import WAITING_MIB, choose_sharing

from vllm_kiln.base.errors import BuildError, InputError
from vllm_kiln.distribute.client import Offer
from vllm_kiln.host.machine import Capacity, capacity, cgroup_cores, cgroup_memory_mib
from vllm_kiln.pipeline.compile.budgets import HEAVY_MIB, OVERHEAD_MIB
from vllm_kiln.pipeline.compile.costs import Cost
from vllm_kiln.pipeline.compile.schedule import Schedule, choose_schedule, safe_flat_jobs, simulate, write_schedule

GIB = 1024
LOPSIDED = {
    **{f"gemm{number}.cu": Cost(200, 10 * GIB) for number in range(4)},
    **{f"small{number}.cu": Cost(30, GIB // 2) for number in range(100)},
}


COSTS = st.builds(Cost, st.integers(1, 900), st.integers(100, 11_000))
UNITS = st.lists(COSTS, min_size=1, max_size=20).map(lambda costs: dict(enumerate(costs)))
BUDGETS = st.integers(12_000, 60_000)


def running_together(costs, schedule, most):
    """The largest units that ninja would let run at once, up to `most` of them."""
    running = []
    for peak in sorted((cost.peak_mib for cost in schedule.together(costs).values()), reverse=True):
        if len(running) < most and sum(other > HEAVY_MIB for other in (*running, peak)) <= schedule.heavy_jobs:
            running.append(peak)
    return OVERHEAD_MIB + sum(running)


@pytest.mark.parametrize(
    ("memory_gib", "jobs", "heavy_jobs", "alone"),
    [(11, 14, 1, 4), (12, 14, 1, 4), (16, 11, 1, 0), (32, 14, 2, 0), (128, 14, 4, 0)],
)
def test_heavy_units_do_not_hold_the_light_ones_back(memory_gib, jobs, heavy_jobs, alone):
    schedule = choose_schedule(LOPSIDED, Capacity(14, memory_gib * GIB))
    assert (schedule.jobs, schedule.heavy_jobs, len(schedule.alone)) == (jobs, heavy_jobs, alone)


@pytest.mark.parametrize(("memory_gib", "jobs"), [(8, 1), (20, 1), (21, 2), (32, 3), (42, 6), (128, 14)])
def test_a_flat_job_count_must_hold_the_largest_units_at_once(memory_gib, jobs):
    assert safe_flat_jobs(LOPSIDED, Capacity(14, memory_gib * GIB)) == jobs


def test_a_budget_below_the_largest_unit_is_refused():
    with pytest.raises(BuildError, match=r"gemm0\.cu takes about 11 GiB") as raised:
        choose_schedule(LOPSIDED, Capacity(8, 8 * GIB))
    assert "cross-compile" in raised.value.remedy


@given(UNITS, st.integers(1, 16), BUDGETS)
def test_no_set_of_units_that_may_run_together_passes_the_budget(costs, cores, memory):
    schedule = choose_schedule(costs, Capacity(cores, memory))
    assert schedule.jobs <= cores
    assert running_together(costs, schedule, schedule.jobs) <= schedule.peak_mib <= memory


@given(UNITS, st.builds(Capacity, st.integers(1, 8), BUDGETS), st.integers(1, 4), BUDGETS, st.booleans())
def test_neither_a_worker_nor_this_machine_without_workers_passes_its_budget(costs, here, workers, memory, shared):
    sharing = choose_sharing(costs, here, Offer(workers, 4 * workers, memory, shared))
    schedule = sharing.schedule
    assert sharing.local_jobs <= here.cores
    assert running_together(costs, schedule, -(-schedule.jobs // workers)) <= memory
    local = running_together(costs, schedule, schedule.jobs if shared else sharing.local_jobs)
    assert local + (schedule.jobs - 1) * WAITING_MIB <= here.memory_mib


def test_jobs_rise_to_what_the_cluster_offers_but_not_past_the_users_limit():
    here, offer = Capacity(4, 32 * GIB), Offer(workers=4, cores=32, worker_memory_mib=32 * GIB)
    sharing = choose_sharing(LOPSIDED, here, offer)
    assert (sharing.schedule.jobs, sharing.schedule.heavy_jobs, sharing.local_jobs) == (32, 2, 4)
    assert choose_sharing(LOPSIDED, here, offer, most_jobs=6).schedule.jobs == 6
    with pytest.raises(BuildError, match=r"11 GiB, and a worker has 8\.0"):
        choose_sharing(LOPSIDED, here, Offer(4, 32, 8 * GIB))


def test_ninja_runs_the_largest_units_alone_and_heavy_ones_in_turn(arm, tmp_path):
    costs = {"small": Cost(9, 100), "tiny": Cost(1, 100), "big1": Cost(5, 3000), "big2": Cost(4, 3000)}
    costs |= {"huge1": Cost(3, 9000), "huge2": Cost(2, 9000)}
    write_files(tmp_path, dict.fromkeys(costs, ""))
    rule = "rule c\n  command = echo +$out >> log; sleep 0.1; echo -$out >> log\nbuild first: phony\n"
    builds = (f"build {unit}.o: c {tmp_path}/{unit}{' || first' * ('big' in unit)}\n  x = 1\n" for unit in costs)
    (tmp_path / "build.ninja").write_text(rule + "".join(builds))
    write_schedule(tmp_path / "build.ninja", tmp_path, costs, Schedule(4, 1, 0, 0, alone=("huge1", "huge2")))
    subprocess.run([arm.toolchain.venv / "bin/ninja", "-j4"], cwd=tmp_path, check=True)
    log = (tmp_path / "log").read_text().replace(".o", "").split()
    assert log[:4] == ["+huge1", "-huge1", "+huge2", "-huge2"]
    assert [word for word in log if "big" in word] == ["+big1", "-big1", "+big2", "-big2"]
    assert len(log) == 2 * len(costs)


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
