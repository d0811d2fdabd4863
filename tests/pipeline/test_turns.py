"""Units and chores that take turns: the rule, its replay, and real ninja with the real launcher."""

import os
import subprocess
import sys
from threading import Event

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import write_files
from vllm_kiln.pipeline.compile.turns import schedule_turns, starting

from vllm_kiln.base.errors import BuildError
from vllm_kiln.host.machine import Capacity
from vllm_kiln.pipeline.compile.budgets import OVERHEAD_MIB
from vllm_kiln.pipeline.compile.costs import Cost
from vllm_kiln.pipeline.compile.schedule import choose_schedule
from vllm_kiln.pipeline.compile.turn_keeper import keeping_turns
from vllm_kiln.pipeline.workspace import launcher
from vllm_kiln.pipeline.workspace.journal import read_journal

GIB = 1024
COSTS = st.builds(Cost, st.integers(0, 900), st.integers(100, 11_000))
UNITS = st.lists(COSTS, min_size=1, max_size=50).map(lambda costs: dict(enumerate(costs)))
MACHINES = st.builds(Capacity, st.integers(1, 16), st.integers(12_000, 60_000))


@given(UNITS, MACHINES, st.randoms())
def test_in_whatever_order_units_end_all_start_and_none_passes_the_budget(costs, machine, random):
    waiting, running, promised = dict(costs), [], schedule_turns(costs, machine).peak_mib
    while waiting:
        running += [waiting.pop(unit) for unit in starting(waiting, running, machine)]
        assert 1 <= len(running) <= machine.cores
        assert OVERHEAD_MIB + sum(it.peak_mib for it in running) <= promised <= machine.memory_mib
        running.remove(random.choice(running))


@given(UNITS, MACHINES)
def test_the_replay_takes_no_less_than_the_cores_need_and_no_more_than_one_core(costs, machine):
    total, seconds = sum(it.cpu_seconds for it in costs.values()), schedule_turns(costs, machine).seconds
    assert total / machine.cores - 1e-6 <= seconds <= total + 1e-6


def test_the_longest_that_fits_goes_first():
    waiting = {"short": Cost(1, GIB), "too large": Cost(90, 9 * GIB), "long": Cost(50, GIB), "shortest": Cost(0, 1)}
    assert starting(waiting, [Cost(9, 6 * GIB)], Capacity(3, 12 * GIB)) == ["long", "short"]


def test_light_units_take_the_memory_that_a_pool_would_keep_idle():
    costs = {"huge": Cost(150, 9 * GIB), "large": Cost(100, 3 * GIB)}
    costs |= {f"light{number}": Cost(100, GIB) for number in range(18)}
    machine = Capacity(8, 13 * GIB)
    assert schedule_turns(costs, machine).seconds < choose_schedule(costs, machine).seconds


@pytest.fixture
def ninja(arm, tmp_path):
    """Compiles each text as a C++ unit, and gives ninja's status and the journal."""

    def run(sources, keeper):
        write_files(tmp_path, sources)
        command = f"{sys.executable} {launcher.__file__} journal {tmp_path} {arm.toolchain.gnu('g++')} -c $in -o $out"
        builds = "".join(f"build {name}.o: cxx {tmp_path}/{name}\n" for name in sources)
        (tmp_path / "build.ninja").write_text(f"rule cxx\n  command = {command}\n{builds}")
        env = {**os.environ, **arm.toolchain.environment(), "CCACHE_DISABLE": "1", **keeper.variables}
        done = subprocess.run([arm.toolchain.venv / "bin/ninja", f"-j{env['MAX_JOBS']}"], cwd=tmp_path, env=env)
        return done.returncode, read_journal(tmp_path / "journal")

    return run


def test_ninja_waits_for_a_chore_that_holds_the_memory_and_runs_no_two_heavy_units_at_once(ninja):
    costs = {f"heavy{number}.cpp": Cost(9, 5 * GIB) for number in range(3)} | {"light.cpp": Cost(1, GIB)}
    holding, released = Event(), Event()

    def hold():
        holding.set()
        released.wait(60)

    with keeping_turns(costs, Capacity(4, 8 * GIB), [(Cost(7, 5 * GIB), hold)]) as keeper:
        assert (holding.wait(60), keeper.chore_seconds_left()) == (True, 7)
        assert ninja({"light.cpp": ""}, keeper)[0] == 0
        released.set()
        status, events = ninja(dict.fromkeys(costs, "#include <vector>\n"), keeper)
        assert keeper.chore_seconds_left() == 0
    spans = sorted((it.start, it.end) for unit, it in events.items() if "heavy" in unit)
    assert (status, len(spans)) == (0, 3)
    assert [moment for span in spans for moment in span] == sorted(moment for span in spans for moment in span)


def test_after_a_failure_those_that_wait_do_not_start(ninja):
    sources = {f"broken{number}.cpp": "}" for number in range(6)}
    with keeping_turns({}, Capacity(1, 8 * GIB)) as keeper:
        status, events = ninja(sources, keeper)
    assert (status, [it.status for it in events.values()]) == (1, [1])


def test_the_error_of_a_chore_is_raised():
    def fail():
        raise BuildError("ptxas failed.", "")

    with keeping_turns({}, Capacity(1, 8 * GIB), [(Cost(1, 1), fail)]) as keeper:
        next(iter(keeper.chores)).exception(60)
        with pytest.raises(BuildError, match="ptxas failed"):
            keeper.chore_seconds_left()
