"""The one way in which tools are run: a clean environment, quiet until they fail, and never orphaned."""

import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

from vllm_kiln.base.errors import BuildError
from vllm_kiln.base.redaction import redact
from vllm_kiln.base.threads import stop_if_abandoned

Command = Sequence[str | Path]

_INHERITED = re.compile(
    r"HOME|TMPDIR|XDG_CONFIG_HOME|NETRC|SSH_AUTH_SOCK|(?i:(https?|all|no)_proxy)"
    r"|SSL_(CERT_FILE|CERT_DIR|CLIENT_CERT)|(REQUESTS|CURL)_CA_BUNDLE|GIT_SSL_CAINFO"
    r"|UV_(INDEX.*|DEFAULT_INDEX|EXTRA_INDEX_URL|NATIVE_TLS|SYSTEM_CERTS|HTTP_TIMEOUT|INSECURE_HOST)"
)
_TAIL_BYTES = 1 << 16
# Compilers make millions of small allocations. Huge pages and a heap that grows in large steps spare them page faults.
COMPILER_HEAP = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=33554432:glibc.malloc.tcache_count=4096",
    # nvcc's device compiler brings jemalloc, which would pad each large block with a page.
    "MALLOC_CONF": "cache_oblivious:false",
}


def make_environment() -> dict[str, str]:
    """Make an environment with the user's proxies, certificates and index settings, and nothing else of theirs."""
    inherited = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
    return inherited | {"PATH": "/usr/bin:/bin", "LC_ALL": "C.UTF-8", "TZ": "UTC", "NO_COLOR": "1"}


def read_tail(log: Path, lines: int = 25) -> str:
    with log.open("rb") as stream:
        stream.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        return redact("\n".join(stream.read().decode(errors="replace").strip().splitlines()[-lines:]))


def redact_log(log: Path, start: int) -> None:
    """Take the secrets out of a log. Tools write it themselves, so that has to wait until they have ended."""
    with suppress(FileNotFoundError), log.open("r+b") as stream:
        stream.seek(start)
        text = stream.read().decode(errors="surrogateescape")
        if (redacted := redact(text)) != text:
            stream.seek(start)
            stream.write(redacted.encode(errors="surrogateescape"))
            stream.truncate()


class MemoryLimitError(Exception):
    """A process was stopped for the memory that it took."""


def _measure_largest_mib(guard: int) -> int:
    """Measure the largest process under the guard. Their sum would count one twice while it starts another."""
    largest = 0
    for process in psutil.Process(guard).children(recursive=True):
        with suppress(psutil.Error):
            largest = max(largest, process.memory_info().rss >> 20)
    return largest


def supervise(
    command: Command,
    stdout: IO[bytes],
    stderr: IO[bytes],
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    tick: Callable[[], None] = lambda: None,
    memory_mib: int | None = None,
) -> int:
    """Run `command` under the guard, calling `tick` twice a second, and give its exit status."""
    with subprocess.Popen(
        [sys.executable, "-I", "-S", Path(__file__).with_name("guard.py"), *command],
        stdin=subprocess.PIPE,
        stdout=stdout,
        stderr=stderr,
        env=env or make_environment(),
        cwd=cwd,
        start_new_session=True,
    ) as guard:
        while True:
            with suppress(subprocess.TimeoutExpired):
                return guard.wait(timeout=0.5)
            stop_if_abandoned()
            tick()
            if memory_mib is not None and _measure_largest_mib(guard.pid) > memory_mib:
                raise MemoryLimitError


def supervise_within(
    seconds: float,
    command: Command,
    log: IO[bytes],
    env: Mapping[str, str],
    cwd: Path | None = None,
    memory_mib: int | None = None,
) -> int | None:
    """Give the exit status, None if time ran out, or OutgrownError if memory did. All that it started then stops."""
    deadline = time.monotonic() + seconds

    def check_deadline() -> None:
        if time.monotonic() > deadline:
            raise TimeoutError

    with suppress(TimeoutError):
        return supervise(command, log, log, env, cwd, check_deadline, memory_mib)
    return None


def describe_ending(status: int | None, limit_seconds: float) -> str:
    """Say how a process ended that should have left a result, and did not."""
    if status is None:
        return f"did not end within {limit_seconds:g} s"
    signals = {128 + number: number.name for number in signal.Signals}
    return f"died of {signals[status]}" if status in signals else f"ended with status {status} and no result"


def capture(
    command: Command, env: Mapping[str, str] | None = None, cwd: Path | None = None
) -> subprocess.CompletedProcess[str]:
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        status = supervise(command, out, err, env, cwd)
        out.seek(0)
        err.seek(0)
        return subprocess.CompletedProcess(
            command, status, out.read().decode(errors="replace"), err.read().decode(errors="replace")
        )


def run(
    command: Command, failure: str, remedy: str, env: Mapping[str, str] | None = None, cwd: Path | None = None
) -> str:
    """Give the command's standard output, or raise a BuildError that quotes the end of what it printed."""
    result = capture(command, env, cwd)
    if result.returncode:
        output = "\n".join((result.stdout + result.stderr).strip().splitlines()[-25:])
        raise BuildError(f"{failure}:\n{output}", remedy)
    return result.stdout


def get_host_cpu() -> str:
    return platform.machine()
