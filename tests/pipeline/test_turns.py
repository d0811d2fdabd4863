"""Units and chores that take turns, with real ninja and the real launcher."""

import os
import subprocess
import sys
from threading import Event

import pytest
from support import write_files

from vllm_kiln.base.errors import BuildError
from vllm_kiln.distribute.client import Offer
from vllm_kiln.host.machine import Capacity
from vllm_kiln.pipeline.compile.budgets import ClusterBudget, LocalBudget
from vllm_kiln.pipeline.compile.costs import Cost
from vllm_kiln.pipeline.compile.schedule import order_units
from vllm_kiln.pipeline.compile.turn_keeper import keeping_turns
from vllm_kiln.pipeline.workspace import launcher
from vllm_kiln.pipeline.workspace.journal import read_journal

GIB = 1024
ONE_CORE = LocalBudget(Capacity(1, 8 * GIB))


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


@pytest.mark.parametrize(
    "budget",
    [
        LocalBudget(Capacity(4, 8 * GIB)),
        ClusterBudget(Capacity(4, 64 * GIB), Offer(4, 16, 8 * GIB), jobs=16, local_jobs=4),
        ClusterBudget(Capacity(4, 8 * GIB), Offer(4, 16, 64 * GIB), jobs=16, local_jobs=4),
    ],
    ids=["local", "small workers", "small client"],
)
def test_ninja_waits_for_a_chore_that_holds_the_memory_and_runs_no_two_heavy_units_at_once(ninja, budget):
    costs = {f"heavy{number}.cpp": Cost(9, 5 * GIB) for number in range(3)} | {"light.cpp": Cost(1, GIB)}
    holding = Event()
    released = Event()

    def hold():
        holding.set()
        released.wait(60)

    with keeping_turns(costs, budget, [(Cost(7, 5 * GIB), hold)]) as keeper:
        assert (holding.wait(60), keeper.count_chore_seconds()) == (True, 7)
        assert ninja({"light.cpp": ""}, keeper)[0] == 0
        released.set()
        status, events = ninja(dict.fromkeys(costs, "#include <vector>\n"), keeper)
        assert keeper.count_chore_seconds() == 0
    spans = sorted((event.start, event.end) for unit, event in events.items() if "heavy" in unit)
    assert (status, len(spans)) == (0, 3)
    assert [moment for span in spans for moment in span] == sorted(moment for span in spans for moment in span)


def test_ninja_starts_the_longest_first_whatever_vllms_pool_and_links_in_the_old_order(arm, tmp_path):
    costs = {"short": Cost(1, 100), "longest": Cost(9, 100), "long": Cost(5, 9000)}
    write_files(tmp_path, dict.fromkeys(costs, ""))
    rule = "pool compile\n  depth = 1\nrule note\n  command = echo $in >> log\n"
    units = "".join(f"build {unit}.o: note {tmp_path}/{unit}\n  pool = compile\n" for unit in costs)
    (file := tmp_path / "build.ninja").write_text(f"{rule}{units}build library: note short.o longest.o long.o\n")
    order_units(file, tmp_path, costs)
    assert "pool = " not in file.read_text()
    subprocess.run([arm.toolchain.venv / "bin/ninja", "-j1"], cwd=tmp_path, check=True)
    log = (tmp_path / "log").read_text().replace(f"{tmp_path}/", "")
    assert log.splitlines() == ["longest", "long", "short", "short.o longest.o long.o"]


def test_after_a_failure_those_that_wait_do_not_start(ninja):
    sources = {f"broken{number}.cpp": "}" for number in range(6)}
    with keeping_turns({}, ONE_CORE) as keeper:
        status, events = ninja(sources, keeper)
    assert (status, [event.status for event in events.values()]) == (1, [1])


def test_the_error_of_a_chore_is_raised():
    def fail():
        raise BuildError("ptxas failed.", "")

    with keeping_turns({}, ONE_CORE, [(Cost(1, 1), fail)]) as keeper:
        next(iter(keeper.chores)).exception(60)
        with pytest.raises(BuildError, match="ptxas failed"):
            keeper.count_chore_seconds()
