"""Work side by side: it overlaps, it has its caller's settings, and a stop does not wait for it."""

import signal
import subprocess
import sys
from threading import Barrier

import psutil
import pytest
from support import PATIENCE_SECONDS, wait_for

from vllm_kiln.base.errors import BuildError
from vllm_kiln.base.network import require_network, using_network
from vllm_kiln.base.process import capture
from vllm_kiln.base.threads import run_concurrently

FOREVER = ["sleep", str(10 * PATIENCE_SECONDS)]


def sleepers(pid=None):
    processes = psutil.process_iter(["cmdline"])
    return [process for process in processes if process.info["cmdline"] == FOREVER and is_under(process, pid)]


def is_under(process, pid):
    return psutil.Process(pid) in process.parents()


def test_all_run_at_once():
    barrier = Barrier(3, timeout=PATIENCE_SECONDS)
    places = []
    run_concurrently(*[lambda: places.append(barrier.wait())] * 3)
    assert sorted(places) == [0, 1, 2]


def test_offline_holds_in_every_thread():
    with using_network(False), pytest.raises(BuildError, match="--offline was given, and the cache lacks torch"):
        run_concurrently(lambda: None, lambda: require_network("torch"))


@pytest.mark.parametrize("place", range(3))
def test_an_error_kills_the_tools_beside_it(place):
    def fail():
        wait_for(lambda: len(sleepers()) == 2)
        raise BuildError("No compiler.", "Try again.")

    ended = []
    works = [lambda: ended.append(capture(FOREVER))] * 2
    works.insert(place, fail)
    with pytest.raises(BuildError, match="No compiler"):
        run_concurrently(*works)
    assert not ended
    assert not sleepers()


def test_ctrl_c_does_not_wait_for_the_tools():
    program = (
        "from vllm_kiln.base.process import capture; from vllm_kiln.base.threads import run_concurrently;"
        f"run_concurrently(lambda: None, lambda: capture({FOREVER}))"
    )
    # A test run in the background ignores SIGINT, and its children would too.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    child = subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.DEVNULL)
    tools = wait_for(lambda: sleepers(child.pid))
    child.send_signal(signal.SIGINT)
    assert child.wait(PATIENCE_SECONDS) == -signal.SIGINT
    assert not any(tool.is_running() for tool in tools)
