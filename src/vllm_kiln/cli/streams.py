"""Standard streams that may be closed, full, or in an encoding that lacks our characters."""

import io
import os
import sys
from contextlib import suppress

from vllm_kiln.base.redaction import redact


class _Diagnostics(io.TextIOWrapper):
    """Redact usage errors, which quote the command line, and let no work fail because nobody reads its progress."""

    def write(self, text: str) -> int:
        with suppress(OSError):
            super().write(redact(text))
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            super().flush()


def guard_streams() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: PTH123, SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        # `env` prints paths for a shell, which needs their very bytes.
        sys.stdout.reconfigure(errors="surrogateescape" if sys.stdout.encoding == "utf-8" else "replace")
    if (original := sys.__stderr__) and sys.stderr is original:
        file = io.FileIO(original.fileno(), "w", closefd=False)
        sys.stderr = _Diagnostics(file, original.encoding, "backslashreplace", write_through=True)
