"""Kills, memory shortage, a full disk and two builds at once."""

import json
import os
import shutil
import signal
import subprocess
from collections import Counter

import psutil
import pytest
from support import KILN, PATIENCE_SECONDS, TOY, kiln, wait_for
from uv import find_uv_bin

from vllm_kiln.base.errors import BuildError
from vllm_kiln.base.files import hash_file, require_disk
from vllm_kiln.cache.store import Cache
from vllm_kiln.host.machine import measure_capacity


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class HeldBuild:
    """A build of the toy in which one unit includes a named pipe, and so waits in the compiler."""

    def __init__(self, toy, profiles, arm_wheel, cache):
        self.work = cache.root / "work/thor-0.35.0"
        self.out = toy.parent / "out"
        self.header = toy.parent / "held.h"
        os.mkfifo(self.header)
        (toy / "csrc/entry.cu").write_text(f'#include "{self.header}"\n')
        options = ["--profile", profiles["thor"], "--release-wheel", arm_wheel, "--cutlass", "bundled"]
        self.command = [*KILN, "build", *map(str, [*options, "--vllm", toy, "--out", self.out, "--jobs", 2])]
        shutil.rmtree(self.work, ignore_errors=True)

    def start(self, *launcher):
        # A test run in the background ignores SIGINT, and its children would too.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        return subprocess.Popen(
            [*launcher, *self.command], stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True
        )

    def held_compiler(self, build):
        assert build.poll() is None, build.stderr.read()
        for process in psutil.Process(build.pid).children(recursive=True):
            try:
                if process.name() == "cc1plus" and any(word.endswith("entry.cu") for word in process.cmdline()):
                    return process
            except psutil.NoSuchProcess:
                continue
        return None

    def is_left_with_the_held_unit(self, build):
        """The other units may start before it or after it."""
        if not (compiler := self.held_compiler(build)):
            return False
        return len(next(parent for parent in compiler.parents() if parent.name() == "ninja").children()) == 1

    def release(self):
        self.header.unlink()
        self.header.write_text("")

    def events(self):
        return [json.loads(line) for line in (self.work / "units.jsonl").read_text().splitlines()]


@pytest.fixture
def held(toy, profiles, arm_wheel, cache):
    return HeldBuild(toy, profiles, arm_wheel, cache)


@pytest.mark.skipif(measure_capacity().cores < 2, reason="the held unit takes one core")
def test_no_compiler_outlives_a_stop_no_finished_unit_compiles_again_and_a_killed_one_is_tried_alone(held):
    uv_run = (find_uv_bin(), "run", "--no-project")
    for launcher, stop, status in (((), signal.SIGKILL, -9), ((), signal.SIGINT, 130), (uv_run, signal.SIGKILL, -9)):
        build = held.start(*launcher)
        wait_for(lambda build=build: held.is_left_with_the_held_unit(build))
        family = psutil.Process(build.pid).children(recursive=True)
        build.send_signal(stop)
        assert "Traceback" not in build.communicate(timeout=PATIENCE_SECONDS)[1]
        assert build.returncode == status
        wait_for(lambda family=family: all(map(is_gone, family)))
    finished = {event["unit"] for event in held.events() if event.get("status") == 0}
    assert finished
    assert not held.out.exists()

    build = held.start()
    compiler = wait_for(lambda: held.held_compiler(build))
    compiler.suspend()
    held.release()
    compiler.kill()  # As the kernel's OOM killer does.
    printed = build.communicate(timeout=PATIENCE_SECONDS)[1]
    assert build.returncode == 0, printed
    assert "csrc/entry.cu ran out of memory; compiling it again alone" in printed
    starts = Counter(event["unit"] for event in held.events() if "end" not in event)
    assert {starts[unit] for unit in finished} == {1}
    assert len(list(held.out.glob("*.whl"))) == 1


def test_two_builds_in_one_cache_take_turns(profiles, arm_wheel, cache, tmp_path):
    for kind in ("work", "libraries"):  # So that the first takes long enough for the second to meet it.
        shutil.rmtree(cache.root / kind, ignore_errors=True)
    options = ["--profile", profiles["thor"], "--vllm", TOY, "--release-wheel", arm_wheel, "--cutlass", "bundled"]
    builds = [
        subprocess.Popen([*KILN, "build", *options, "--out", tmp_path / name], stderr=subprocess.PIPE, text=True)
        for name in "ab"
    ]
    printed = "".join(build.communicate(timeout=PATIENCE_SECONDS)[1] for build in builds)
    assert [build.returncode for build in builds] == [0, 0], printed
    assert "Waiting for another vllm-kiln" in printed
    first, second = map(hash_file, tmp_path.glob("?/*.whl"))
    assert first == second


def test_a_cache_entry_that_was_cut_short_is_made_again(tmp_path):
    cache = Cache(tmp_path)

    def cut_short(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.folder("entry", cut_short)
    folder = cache.folder("entry", lambda folder: (folder / "whole").touch())
    assert [path.name for path in folder.glob("[!.]*")] == ["whole"]
    assert cache.folder("entry", cut_short) == folder


def test_too_little_disk_is_reported(tmp_path):
    with pytest.raises(BuildError, match="Too little disk"):
        require_disk(tmp_path / "not/yet", shutil.disk_usage(tmp_path).total / (1 << 30) + 1)


def test_unusable_folders_are_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    assert "not a writable folder" in kiln("build", "--profile", "thor", "--out", tmp_path / "file/dist").err
    assert "holds ' '" in kiln("plan", "--profile", "thor", "--cache-dir", tmp_path / "my cache").err
