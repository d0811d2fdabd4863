"""sccache's client daemon, private to one build: it splits each compile into steps and sends them to workers."""

import json
import os
import re
import shlex
import shutil
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from pydantic import BaseModel

from vllm_kiln.base.errors import BuildError
from vllm_kiln.base.files import Subpath, expand_user
from vllm_kiln.base.process import read_tail, run, supervise
from vllm_kiln.cache.store import Cache
from vllm_kiln.distribute.config import CLIENT
from vllm_kiln.distribute.programs import provision_sccache
from vllm_kiln.gpus.target import Target

# Workers get a compiler's whole environment, so it must hold no index, proxy or cache credentials.
_FOR_COMPILERS = re.compile(r"PATH|LC_ALL|TZ|SOURCE_DATE_EPOCH|GLIBC_TUNABLES|(NVCC|MALLOC)_\w+")
_FOLDER = "sccache"
# From the build folder, since a socket's path may have only 107 bytes.
_SOCKET = f"../{_FOLDER}/socket"
_START_SECONDS = 60


class BuildFolder(Protocol):
    """This is what a cluster needs to know of the build that it serves."""

    @property
    def root(self) -> Path: ...
    @property
    def source(self) -> Path: ...
    @property
    def build(self) -> Path: ...
    @property
    def cache(self) -> Cache: ...
    @property
    def target(self) -> Target: ...
    def environment(self) -> dict[str, str]: ...


class Statistics(BaseModel):
    """sccache counts steps: a CUDA unit has one for each of cudafe++, cicc, ptxas and g++."""

    dist_compiles: dict[str, int]
    dist_errors: int
    requests_not_cacheable: int
    requests_unsupported_compiler: int

    @property
    def on_workers(self) -> int:
        return sum(self.dist_compiles.values())

    @property
    def fell_back(self) -> int:
        return self.dist_errors + self.requests_not_cacheable + self.requests_unsupported_compiler

    def __str__(self) -> str:
        each = ", ".join(f"{count} on {worker}" for worker, count in sorted(self.dist_compiles.items()))
        each = f" ({each})" if each else ""
        return f"{self.on_workers} compile steps ran on workers{each}, and {self.fell_back} fell back to this machine"


class _FinishedError(Exception):
    """This makes `supervise` let go of the guard, which then kills the daemon."""


@dataclass(frozen=True)
class Daemon:
    space: BuildFolder
    _ended: Future[int]

    folder = Subpath("space.root", _FOLDER)
    log = Subpath("space.root", "sccache.log")
    # sccache's client, to be run in the build folder.
    distributor = Subpath("folder", "distribute")

    def require_alive(self) -> None:
        """Stop the build if the daemon is gone, since each client would compile here, with no regard to memory."""
        if self._ended.done():
            raise BuildError(
                f"sccache's daemon stopped, with status {self._ended.result()}:\n{read_tail(self.log, 5)}",
                f"Check the cluster's {CLIENT}. Finished units are kept: the same command resumes.",
            )

    def _ask(self, *arguments: str) -> str:
        self.require_alive()
        remedy = f"Its log is {self.log}"
        return run([self.distributor, *arguments], "sccache's daemon does not answer", remedy, cwd=self.space.build)

    def read_statistics(self) -> Statistics:
        return Statistics.model_validate(json.loads(self._ask("--show-stats", "--stats-format=json"))["stats"])

    def zero_statistics(self) -> None:
        self._ask("--zero-stats")


def _make_distributor(space: BuildFolder, sccache: Path) -> str:
    env = {name: value for name, value in space.environment().items() if _FOR_COMPILERS.fullmatch(name)}
    env |= {"SCCACHE_SERVER_UDS": _SOCKET, "SCCACHE_CONF": os.devnull, "SCCACHE_NO_CACHE": "1"}
    # sccache gives nvcc the source's absolute path, which must not reach __FILE__.
    relative = f"-Xcompiler=-fmacro-prefix-map={space.source.resolve()}={os.path.relpath(space.source, space.build)}"
    command = shlex.join(["env", "-i", *(f"{name}={value}" for name, value in env.items()), str(sccache)])
    return f'#!/bin/sh\ncase $1 in *nvcc) set -- "$@" {shlex.quote(relative)};; esac\nexec {command} "$@"\n'


@contextmanager
def running_daemon(space: BuildFolder, cluster: Path, local_jobs: int) -> Iterator[Daemon]:
    sccache = provision_sccache(space.cache) / "sccache"
    folder = space.root / _FOLDER
    finished = threading.Event()
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(mode=0o700)  # Whoever reaches the socket can run programs as this user.
    env = {
        "PATH": "/usr/bin:/bin",
        "TMPDIR": str(folder),
        "SCCACHE_DIR": str(folder / "cache"),
        "SCCACHE_DIRECT": "false",
        "SCCACHE_CONF": str(expand_user(cluster).resolve() / CLIENT),
        "SCCACHE_SERVER_UDS": _SOCKET,
        "SCCACHE_START_SERVER": "1",
        "SCCACHE_NO_DAEMON": "1",
        "SCCACHE_IDLE_TIMEOUT": "0",
        "SCCACHE_LOG": "warn",
    }

    def stop_if_finished() -> None:
        if finished.is_set():
            raise _FinishedError

    def serve(packed: Path) -> int:
        # The daemon runs one local process for each core that it may use. This narrows our thread alone.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:local_jobs])
        with (space.root / "sccache.log").open("wb") as log:
            return supervise([sccache], log, log, env | {"XDG_CACHE_HOME": str(packed)}, space.build, stop_if_finished)

    with ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        # Packing the compilers for the workers is slow, so they outlive the work folder.
        packed = stack.enter_context(space.cache.locked("work/packed-compilers"))
        thread = stack.enter_context(ThreadPoolExecutor(1))
        stack.callback(finished.set)
        daemon = Daemon(space, thread.submit(serve, packed))
        daemon.distributor.write_text(_make_distributor(space, sccache))
        daemon.distributor.chmod(0o700)
        _wait_for_socket(daemon)
        yield daemon


def _wait_for_socket(daemon: Daemon) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while not (daemon.space.build / _SOCKET).exists():
        daemon.require_alive()
        if time.monotonic() > deadline:
            raise BuildError(f"sccache's daemon did not start in {_START_SECONDS} s.", f"Its log is {daemon.log}")
        time.sleep(0.05)
