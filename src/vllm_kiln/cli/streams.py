"""Standard streams that may be closed, full, or in an encoding that lacks our characters."""

import io
import os
import sys
from contextlib import suppress
from typing import Literal, TextIO

from vllm_kiln.base.redaction import redact


class _Diagnostics(io.TextIOWrapper):
    """Usage errors quote the command line, secrets and all. And no work fails because nobody reads its progress."""

    def write(self, text: str) -> int:
        with suppress(OSError):
            super().write(redact(text))
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            super().flush()


def _or_nothing(stream: TextIO | None, mode: Literal["r", "w"]) -> TextIO:
    return stream or open(os.devnull, mode, encoding="utf-8")  # noqa: PTH123


def guard_streams() -> None:
    sys.stdin, sys.stdout = _or_nothing(sys.stdin, "r"), _or_nothing(sys.stdout, "w")
    sys.stderr = _or_nothing(sys.stderr, "w")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # `env` prints paths for a shell, which needs their very bytes.
        sys.stdout.reconfigure(errors="surrogateescape" if sys.stdout.encoding == "utf-8" else "replace")
    if (original := sys.__stderr__) and sys.stderr is original:
        file = io.FileIO(original.fileno(), "w", closefd=False)
        sys.stderr = _Diagnostics(file, original.encoding, "backslashreplace", write_through=True)
