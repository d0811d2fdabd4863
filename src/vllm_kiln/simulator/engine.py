"""The process in which vLLM runs on the simulated GPU. It imports vLLM once, and forks for each start."""

import json
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from vllm_kiln.base.process import Command, MemoryLimitError, describe_ending, make_environment, redact_log, supervise
from vllm_kiln.base.threads import Threads, stop_if_abandoned
from vllm_kiln.gpus.matching import find_device
from vllm_kiln.simulator.gpu import Observed, SimulatedGpu, answering
from vllm_kiln.simulator.runtime import Runtime

Table = dict[str, Any]

# Imports `inside` without vllm_kiln around it, and without its neighbours hiding any of vLLM's dependencies.
_START = (
    "import runpy, sys; sys.path.insert(0, sys.argv.pop()); import inside; del sys.path[0]; "
    "runpy.run_module('inside', run_name='__main__')"
)
_SETTINGS = {
    # One process, which asks nothing of the network.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # vLLM then chooses its kernels as on a machine that can reach NVIDIA's server, and does not ask that server.
    "VLLM_HAS_FLASHINFER_CUBIN": "1",
    # It would compile a kernel for each of hundreds of batch sizes. Those that are launched are still compiled.
    "VLLM_DEEP_GEMM_WARMUP": "skip",
    **dict.fromkeys(("HF_HUB_OFFLINE", "VLLM_NO_USAGE_STATS", "FLASHINFER_NO_DOWNLOAD"), "1"),
    **dict.fromkeys(("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS", "PYTHONUNBUFFERED", "PYTHONNOUSERSITE"), "1"),
}
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Limits:
    seconds: int
    memory_mib: int


@dataclass(frozen=True)
class Start:
    """This is what came of one start of the engine."""

    # What inside/ said of it. If it said nothing, `ending` says why.
    answer: Mapping[str, Any]
    ending: str
    observed: Observed
    log: Path

    @property
    def finished(self) -> bool:
        return self.answer.get("stage") == "done"

    @property
    def lacks_towers(self) -> bool:
        """The model has towers for images or sound, and none of them was run."""
        return bool(self.answer.get("has_towers") and not self.answer.get("tower_ran"))


class _Process:
    def __init__(self, listener: socket.socket, ending: Future[int], output: Path) -> None:
        self.output = output
        self._listener = listener
        self._ending = ending
        self._connection: Connection | None = None

    def _wait(self, is_ready: Callable[[], object], deadline: float) -> None:
        while not is_ready():
            stop_if_abandoned()
            if time.monotonic() > deadline:
                raise TimeoutError
            if self._ending.done() and not is_ready():
                raise EOFError

    def _accept(self) -> Connection | None:
        if not self._connection:
            with suppress(TimeoutError):
                self._connection = Connection(self._listener.accept()[0].detach())
        return self._connection

    def converse(self, job: Table, reply: Callable[[Table], Table], answer: Table, seconds: int) -> int:
        """Fill in the answer, and give the status with which the forked copy ended."""
        deadline = time.monotonic() + seconds
        self._wait(self._accept, deadline)
        connection = self._connection
        assert connection
        connection.send_bytes(json.dumps({"job": job}, default=str).encode())
        while True:
            self._wait(lambda: connection.poll(_POLL_SECONDS), deadline)
            match json.loads(connection.recv_bytes()):
                case {"question": question}:
                    connection.send_bytes(json.dumps(reply(question), default=str).encode())
                case {"answer": said}:
                    answer |= said
                case {"status": int(status)}:
                    return status

    def describe_loss(self, limits: Limits) -> str:
        try:
            return describe_ending(self._ending.result(), limits.seconds)
        except MemoryLimitError:
            return f"took more than the {limits.memory_mib / 1024:.1f} GiB of memory that it may have, and was stopped"

    def hang_up(self) -> None:
        if self._connection:
            self._connection.close()


class Engine:
    """The process is started when it is first needed, and again if it was lost or other variables are wanted."""

    def __init__(self, runtime: Runtime, gpu: SimulatedGpu, home: Path, limits: Limits) -> None:
        self._runtime = runtime
        self._gpu = gpu
        self._home = home
        self._limits = limits
        self._held = ExitStack()
        self._process: _Process | None = None
        self._variables: Mapping[str, str] = {}

    def close(self) -> None:
        """Stop the process, and all that it started."""
        self._process = None
        self._held.close()

    def _make_variables(self, scratch: Path) -> dict[str, str]:
        own = {
            # Triton's and vLLM's own caches go under this home, and never the user's.
            "HOME": self._home,
            "TORCHINDUCTOR_CACHE_DIR": self._home / "inductor",
            "TMPDIR": scratch,
            "HF_MODULES_CACHE": scratch / "modules",
            "TRITON_LIBCUDA_PATH": self._runtime.simulator,
            "KILN_DEVICE_SOCKET": scratch / "gpu",
            "KILN_DEVICE_NAME": find_device(self._gpu.profile).name,
        }
        given = make_environment() | self._runtime.variables | dict(self._variables)
        return given | _SETTINGS | {name: str(value) for name, value in own.items()}

    @contextmanager
    def _running(self) -> Iterator[_Process]:
        # In /tmp, since a socket's path must be short.
        with tempfile.TemporaryDirectory() as name, socket.socket(socket.AF_UNIX) as listener:
            scratch = Path(name)
            python, line, output = map(scratch.joinpath, ("python", "line", "output"))
            self._runtime.write_python(python)
            listener.bind(str(line))
            listener.listen()
            listener.settimeout(_POLL_SECONDS)
            command: Command = [python, "-P", "-c", _START, line, python, Path(__file__).parent]
            variables = self._make_variables(scratch)
            with answering(self._gpu, scratch / "gpu"), output.open("ab") as log, Threads(1) as threads:
                mib = self._limits.memory_mib
                ending = threads.submit(supervise, command, log, log, variables, scratch, memory_mib=mib)
                process = _Process(listener, ending, output)
                try:
                    yield process
                finally:
                    process.hang_up()

    def start(self, job: Table, reply: Callable[[Table], Table], variables: Mapping[str, str], log: Path) -> Start:
        """Start one model. `reply` is told what vLLM read in the options and the config, and gives the files."""
        if variables != self._variables:
            self.close()
            self._variables = variables
        process = self._process = self._process or self._held.enter_context(self._running())
        answer: Table = {}
        status = None
        try:
            status = process.converse(job, reply, answer, self._limits.seconds)
            ending = describe_ending(status, self._limits.seconds)
        except TimeoutError:
            ending = describe_ending(None, self._limits.seconds)
        except (EOFError, ConnectionError):
            ending = process.describe_loss(self._limits)
        log.write_bytes(process.output.read_bytes())
        process.output.write_bytes(b"")
        redact_log(log, 0)
        if status is None:
            self.close()
        return Start(answer, ending, self._gpu.take_observed(), log)
