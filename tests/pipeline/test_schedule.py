"""Jobs against cores and memory."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import write_files

from vllm_kiln.base.errors import BuildError, InputError
from vllm_kiln.distribute.client import Offer
from vllm_kiln.host.machine import Capacity, measure_capacity, read_cgroup_cores, read_cgroup_memory_mib
from vllm_kiln.pipeline.compile.budgets import AWAY_MIB, HEAVY_MIB, OVERHEAD_MIB, ClusterBudget, LocalBudget
from vllm_kiln.pipeline.compile.costs import Cost
from vllm_kiln.pipeline.compile.schedule import choose_starters, replay_turns, schedule_on_cluster
from vllm_kiln.workflows.bench.sides import count_safe_jobs

GIB = 1024
LOPSIDED = {
    **{f"gemm{number}.cu": Cost(200, 10 * GIB) for number in range(4)},
    **{f"small{number}.cu": Cost(30, GIB // 2) for number in range(100)},
}
COSTS = st.builds(Cost, st.integers(0, 900), st.integers(100, 2500) | st.integers(100, 11_000))
UNITS = st.lists(COSTS, min_size=1, max_size=50).map(lambda costs: dict(enumerate(costs)))
MEMORY = st.integers(12_000, 60_000)
MACHINES = st.builds(Capacity, st.integers(1, 16), MEMORY)
OFFERS = st.builds(lambda workers, *rest: Offer(workers, 4 * workers, *rest), st.integers(1, 4), MEMORY, st.booleans())
RANDOM = st.randoms(use_true_random=True)


def replay_here(costs, cores, memory_gib):
    return replay_turns(costs, LocalBudget(Capacity(cores, memory_gib * GIB)))


def run_in_any_order(costs, budget, random):
    """Give the peaks of the units that run at each moment, the largest first, while they end at random."""
    waiting = dict(costs)
    running = []
    while waiting:
        running += [waiting.pop(unit) for unit in choose_starters(waiting, running, budget)]
        yield sorted((cost.peak_mib for cost in running), reverse=True)
        running.remove(random.choice(running))


@pytest.mark.parametrize(
    ("memory_gib", "heavy_jobs", "seconds"), [(11, 1, 1040), (12, 1, 980), (16, 1, 800), (32, 3, 440), (128, 4, 290)]
)
def test_heavy_units_do_not_hold_the_light_ones_back(memory_gib, heavy_jobs, seconds):
    schedule = replay_here(LOPSIDED, 14, memory_gib)
    assert (schedule.jobs, schedule.heavy_jobs, schedule.seconds) == (14, heavy_jobs, seconds)


@pytest.mark.parametrize(("memory_gib", "jobs"), [(8, 1), (20, 1), (21, 2), (32, 3), (42, 6), (128, 14)])
def test_a_flat_job_count_must_hold_the_largest_units_at_once(memory_gib, jobs):
    assert count_safe_jobs(LOPSIDED, Capacity(14, memory_gib * GIB)) == jobs


def test_a_budget_below_the_largest_unit_is_refused():
    with pytest.raises(BuildError, match=r"gemm0\.cu takes about 11 GiB") as raised:
        replay_here(LOPSIDED, 8, 8)
    assert "cross-compile" in raised.value.remedy
    assert "--memory 11." in raised.value.remedy


@given(UNITS, MACHINES, RANDOM)
def test_in_whatever_order_units_end_all_start_and_none_passes_the_budget(costs, machine, random):
    schedule = replay_turns(costs, LocalBudget(machine))
    for peaks in run_in_any_order(costs, schedule.budget, random):
        assert 1 <= len(peaks) <= schedule.jobs <= machine.cores
        assert OVERHEAD_MIB + sum(peaks) <= schedule.peak_mib <= machine.memory_mib


@given(UNITS, MACHINES, OFFERS, RANDOM)
def test_neither_a_worker_nor_this_machine_without_workers_passes_its_budget(costs, here, offer, random):
    schedule = schedule_on_cluster(costs, here, offer)
    assert schedule.budget.local_jobs <= here.cores
    for peaks in run_in_any_order(costs, schedule.budget, random):
        assert 1 <= len(peaks) <= schedule.jobs <= offer.cores
        # One worker may get its even share of the largest units, or every heavy one.
        for on_a_worker in (peaks[: -(-len(peaks) // offer.workers)], [peak for peak in peaks if peak > HEAVY_MIB]):
            assert OVERHEAD_MIB + sum(on_a_worker) <= offer.worker_memory_mib
        local = peaks if offer.shares_this_machine else peaks[: schedule.budget.local_jobs]
        assert OVERHEAD_MIB + sum(local) + (len(peaks) - 1) * AWAY_MIB <= schedule.peak_mib <= here.memory_mib


@given(UNITS, MACHINES)
def test_the_replay_takes_no_less_than_the_cores_need_and_no_more_than_one_core(costs, machine):
    total = sum(cost.cpu_seconds for cost in costs.values())
    assert total / machine.cores - 1e-6 <= replay_turns(costs, LocalBudget(machine)).seconds <= total + 1e-6


def test_jobs_rise_to_what_the_cluster_offers_but_not_past_the_users_limit():
    here = Capacity(4, 32 * GIB)
    offer = Offer(workers=4, cores=32, worker_memory_mib=32 * GIB)
    schedule = schedule_on_cluster(LOPSIDED, here, offer)
    assert (schedule.jobs, schedule.heavy_jobs, schedule.budget.local_jobs) == (32, 3, 4)
    assert schedule_on_cluster(LOPSIDED, here, offer, most_jobs=6).jobs == 6


@pytest.mark.parametrize(("here_gib", "worker_gib", "whose"), [(32, 8, "a worker has"), (8, 32, "the budget is")])
def test_a_cluster_is_refused_unless_the_largest_unit_fits_a_worker_and_this_machine(here_gib, worker_gib, whose):
    with pytest.raises(BuildError, match=rf"11 GiB, and {whose} 8\.0"):
        schedule_on_cluster(LOPSIDED, Capacity(4, here_gib * GIB), Offer(4, 32, worker_gib * GIB))


@pytest.mark.parametrize(
    "budget",
    [LocalBudget(Capacity(3, 12 * GIB)), ClusterBudget(Capacity(1, 64 * GIB), Offer(3, 3, 12 * GIB), 3, 1)],
    ids=["local", "cluster"],
)
def test_the_longest_that_fits_goes_first(budget):
    waiting = {"short": Cost(1, GIB), "too large": Cost(90, 9 * GIB), "long": Cost(50, GIB), "shortest": Cost(0, 1)}
    assert choose_starters(waiting, [Cost(9, 6 * GIB)], budget) == ["long", "short"]


def test_light_units_take_the_memory_that_a_huge_one_leaves():
    costs = {"huge": Cost(150, 9 * GIB), "large": Cost(100, 3 * GIB)}
    costs |= {f"light{number}": Cost(100, GIB) for number in range(18)}
    # With the huge one alone, three rounds of the others would follow.
    assert replay_here(costs, 8, 13).seconds < 150 + 3 * 100


@pytest.mark.parametrize(("cores", "memory_gib", "seconds"), [(3, 12, 18), (3, 24, 10), (2, 24, 11), (1, 24, 21)])
def test_the_replay_runs_the_longest_first_and_heavy_ones_in_turn(cores, memory_gib, seconds):
    costs = {"short": Cost(3, 100), "long": Cost(8, 9000), "longest": Cost(10, 9000)}
    assert replay_here(costs, cores, memory_gib).seconds == seconds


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
    assert (read_cgroup_cores(tmp_path), read_cgroup_memory_mib(tmp_path)) == (3, 7 * GIB)


def test_cgroup_v1_limits(tmp_path):
    files = {
        "proc/self/cgroup": "4:memory:/docker/x\n3:cpu,cpuacct:/docker/x\n",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "400000\n",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{2 << 30}\n",
    }
    write_files(tmp_path, files)
    assert (read_cgroup_cores(tmp_path), read_cgroup_memory_mib(tmp_path)) == (4, 2 * GIB)
    (tmp_path / "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us").write_text("-1\n")
    assert read_cgroup_cores(tmp_path) is None


def test_jobs_are_an_upper_bound(monkeypatch):
    monkeypatch.setenv("MAX_JOBS", " 1 ")
    assert measure_capacity().cores == 1
    assert measure_capacity(jobs=10_000).cores == min(len(os.sched_getaffinity(0)), read_cgroup_cores() or 10_000)
    monkeypatch.setenv("MAX_JOBS", "many")
    with pytest.raises(InputError, match="MAX_JOBS is 'many'"):
        measure_capacity()
