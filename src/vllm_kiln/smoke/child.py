"""One question to the user's Python, in a process of its own and within a time limit."""

import json
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_kiln.base.process import describe_ending, read_tail, supervise_within

# Imports `ongpu` without vllm_kiln around it, and keeps the working folder from hiding torch.
_START = (
    "import runpy, sys; sys.path[:] = [sys.argv.pop(), *filter(None, sys.path)]; "
    "runpy.run_module('ongpu', run_name='__main__')"
)


@dataclass(frozen=True)
class Reply:
    # None unless the process ended well; `ending` then says how it did end.
    answer: dict[str, Any] | None
    ending: str
    last_lines: tuple[str, ...]
    timed_out: bool = False


def ask(python: Path, request: Mapping[str, object], limit_seconds: float, eager: bool = False) -> Reply:
    """Give the child the user's whole environment, unlike a build's tools: it is what vLLM would run in."""
    env = dict(os.environ) | ({"CUDA_MODULE_LOADING": "EAGER"} if eager else {})
    with tempfile.TemporaryDirectory() as folder:
        question, answer, log = (Path(folder, name) for name in ("request.json", "answer.json", "log"))
        question.write_text(json.dumps(request))
        command = [python, "-B", "-W", "ignore", "-c", _START, question, answer, Path(__file__).parent]
        with log.open("wb") as stream:
            status = supervise_within(limit_seconds, [*map(str, command)], stream, env)
        said = json.loads(answer.read_bytes()) if status == 0 and answer.exists() else None
        return Reply(
            said,
            describe_ending(status, limit_seconds),
            tuple(read_tail(log, 3).splitlines()),
            timed_out=status is None,
        )
