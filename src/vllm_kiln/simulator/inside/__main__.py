"""Imports vLLM once, and then starts each model that vllm-kiln asks for in a forked copy of itself."""

import gc
import importlib
import json
import os
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Client
from typing import Any, NoReturn

from . import stand_ins
from .options import make_parser
from .start import start

# What every engine imports later. A release may lack any of them.
_IMPORTED_AHEAD = (
    "vllm.v1.engine.llm_engine",
    "vllm.v1.worker.gpu_worker",
    "vllm.v1.worker.gpu.model_runner",
    "vllm.v1.attention.backends.flash_attn",
    "vllm.v1.attention.backends.flashinfer",
    "vllm.model_executor.models.transformers",
)


class Line:
    """This is the connection to vllm-kiln. Each message is one JSON object."""

    def __init__(self, socket: str) -> None:
        self._connection = Client(socket)

    def send(self, **message: object) -> None:
        self._connection.send_bytes(json.dumps(message, default=str).encode())

    def receive(self) -> Any:
        return json.loads(self._connection.recv_bytes())

    def ask(self, question: dict[str, Any]) -> Any:
        self.send(question=question)
        return self.receive()


def import_vllm() -> Any:
    """Give the parser of `vllm serve`."""
    # The collector would walk these millions of objects again and again, and so would vLLM's own calls of it.
    gc.disable()
    stand_ins.hide_cudnn()
    parser = make_parser()
    for name in _IMPORTED_AHEAD:
        with suppress(ModuleNotFoundError):
            importlib.import_module(name)
    stand_ins.allow_forks()
    gc.freeze()
    gc.enable()
    return parser


def describe(error: BaseException) -> dict[str, Any]:
    traceback.print_exception(error)
    while error.__cause__:
        error = error.__cause__
    kinds = [kind.__name__ for kind in type(error).__mro__]
    return {"error": "".join(traceback.format_exception_only(error)).strip(), "kinds": kinds}


def flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


def answer_job(line: Line, parser: Any, job: dict[str, Any]) -> NoReturn:
    answer: dict[str, Any] = {"stage": "parsing", "flashinfer": {}, "recipes": {}, "error": ""}
    try:
        start(parser, job, line.ask, answer)
    except BaseException as error:
        answer |= describe(error)
    flush()
    line.send(answer=answer)
    # The engine's own shutdown waits for requests that never end.
    os._exit(0)


def main(socket: str, python: str) -> None:
    # Only a Python that is started through this script gets the simulated GPU, or the emulator.
    sys.executable = python
    del os.environ["LD_PRELOAD"]
    line = Line(socket)
    try:
        parser = import_vllm()
    except Exception as error:
        line.send(answer={"stage": "importing"} | describe(error))
        return
    while True:
        # Anything else is a reply to a copy that died before it read it.
        if job := line.receive().get("job"):
            flush()
            if not (copy := os.fork()):
                answer_job(line, parser, job)
            status = os.waitstatus_to_exitcode(os.waitpid(copy, 0)[1])
            line.send(status=status if status >= 0 else 128 - status)


if __name__ == "__main__":
    with suppress(EOFError):
        main(*sys.argv[1:3])
    flush()
    os._exit(0)
