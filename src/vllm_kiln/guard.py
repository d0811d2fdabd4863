"""Runs a command, and kills all that it started once it ends or our parent dies.

Standard input is a pipe that only the parent holds, so it closes even when the parent gets SIGKILL.
ninja gives each compiler its own process group, which rules out a plain killpg.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time

import psutil

PR_SET_CHILD_SUBREAPER = 36


def kill_descendants() -> None:
    # Orphans become our children, so the loop also catches those forked during a pass.
    while processes := psutil.Process().children(recursive=True):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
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
