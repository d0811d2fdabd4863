"""Runs a command, and kills all that it started once it ends or our parent dies.

Standard input is a pipe that only the parent holds, so it closes even when the parent gets SIGKILL.
ninja gives each compiler its own process group, which rules out a plain killpg.
It runs isolated, so it imports only the standard library.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36


def kill_children() -> None:
    for process in Path("/proc").iterdir():
        with contextlib.suppress(OSError, IndexError, ValueError):
            if int((process / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                os.kill(int(process.name), signal.SIGKILL)


def kill_descendants() -> None:
    # Orphans become our children, so each pass reaches one generation further, until none is left.
    with contextlib.suppress(ChildProcessError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                kill_children()
                time.sleep(0.01)


def stop_when_parent_dies() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def main(command: list[str]) -> int:
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    stops = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
    for number in stops:
        signal.signal(number, lambda received, _frame: sys.exit(128 + received))
    try:
        threading.Thread(target=stop_when_parent_dies, daemon=True).start()
        status = subprocess.call(command, stdin=subprocess.DEVNULL)
    except OSError as error:
        sys.stderr.write(f"cannot run {command[0]}: {error.strerror}\n")
        return 127
    finally:
        for number in stops:
            signal.signal(number, signal.SIG_IGN)
        kill_descendants()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
