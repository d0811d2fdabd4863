"""One question to the user's Python, in a process of its own and within a time limit."""

import json
import os
import signal
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_kiln.process import supervise, tail

# Imports `ongpu` without vllm_kiln around it, and keeps the working folder from hiding torch.
_START = (
    "import runpy, sys; sys.path[:] = [sys.argv.pop(), *filter(None, sys.path)]; "
    "runpy.run_module('ongpu', run_name='__main__')"
)
_SIGNALS = {128 + number: number.name for number in signal.Signals}


class _OverdueError(Exception):
    pass


@dataclass(frozen=True)
class Reply:
    # None unless the process ended well; `ending` then says how it did end.
    answer: dict[str, Any] | None
    ending: str
    last_lines: tuple[str, ...]
    timed_out: bool = False


def ask(python: Path, request: Mapping[str, object], limit_seconds: float, eager: bool = False) -> Reply:
    """Unlike a build's tools, the child has the user's whole environment: it is what vLLM would run in."""
    env = dict(os.environ) | ({"CUDA_MODULE_LOADING": "EAGER"} if eager else {})
    deadline = time.monotonic() + limit_seconds

    def watch_clock() -> None:
        if time.monotonic() > deadline:
            raise _OverdueError

    with tempfile.TemporaryDirectory() as folder:
        question, answer, log = (Path(folder, name) for name in ("request.json", "answer.json", "log"))
        question.write_text(json.dumps(request))
        command = [python, "-B", "-W", "ignore", "-c", _START, question, answer, Path(__file__).parent]
        with log.open("wb") as stream:
            try:
                status = supervise([*map(str, command)], stream, stream, env, tick=watch_clock)
            except _OverdueError:
                status = None
        last_lines = tuple(tail(log, 3).splitlines())
        if status is None:
            return Reply(None, f"did not end within {limit_seconds:g} s", last_lines, timed_out=True)
        ending = f"died of {_SIGNALS[status]}" if status in _SIGNALS else f"ended with status {status} and no result"
        return Reply(json.loads(answer.read_bytes()) if status == 0 and answer.exists() else None, ending, last_lines)
