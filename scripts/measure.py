"""Run a command and print its wall time, CPU time and peak memory: `measure.py COMMAND...`.

Peak memory is the resident sizes of all its processes added up, sampled once a second.
"""

import contextlib
import json
import resource
import subprocess
import sys
import time

import psutil


def measure_resident_bytes(root: psutil.Process) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
    return total


def main(command: list[str]) -> int:
    started = time.monotonic()
    peak = 0
    with psutil.Popen(command) as process:
        while process.poll() is None:
            peak = max(peak, measure_resident_bytes(process))
            with contextlib.suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                process.wait(1)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    figures = {
        "wall_seconds": round(time.monotonic() - started, 1),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_mib": max(peak >> 20, usage.ru_maxrss >> 10),
    }
    print(json.dumps(figures), file=sys.stderr)
    return int(process.returncode)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
