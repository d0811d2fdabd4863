"""Kill real updates at seeded moments: `check_updates.py VENV WHEEL WHEEL [-- OPTIONS OF SETUP]`.

`setup --update` goes back and forth between the two wheels. After each SIGKILL the environment must be the old one or
the new one, and the same command must then succeed. It needs room for three environments.
"""

import argparse
import random
import subprocess
import sys
import time
from pathlib import Path

from vllm_kiln.base.files import MIB, hash_file, hash_text

# These name the generation, or the time.
_VARYING = ("RECORD", "direct_url.json", "uv_cache.json")


def describe(venv: Path) -> str:
    """Hash its lock, its packages' files and what it imports. A large file counts by its size."""
    files = sorted(file for file in (venv / "lib").rglob("*") if file.is_file())
    kept = (file for file in files if file.name not in _VARYING and file.suffix != ".pyc")
    facts = [(file, size if (size := file.stat().st_size) > MIB else hash_file(file)) for file in kept]
    ask = [venv / "bin/python", "-B", "-c", "import torch, vllm; print(vllm.__version__)"]
    version = subprocess.run(ask, capture_output=True, text=True, check=True).stdout.split()[-1]
    return f"{version} {hash_text(repr((facts, hash_file(venv / 'kiln/pylock.toml'))))[:12]}"


def check(options: argparse.Namespace) -> bool:
    setup = [sys.executable, "-m", "vllm_kiln", "setup", "--update", "--venv", options.venv, *options.words, "--vllm"]

    def update(wheel: str) -> float:
        began = time.monotonic()
        subprocess.run([*setup, wheel], stdout=subprocess.DEVNULL, check=True)
        return time.monotonic() - began

    states = {}
    for wheel in reversed(options.wheels):
        seconds = update(wheel)
        states[wheel] = describe(options.venv)
    old, new = options.wheels
    chance = random.Random(options.seed)
    killed = faults = 0
    while killed < options.kills:
        moment = chance.uniform(0, seconds)
        with subprocess.Popen([*setup, new], stdout=subprocess.DEVNULL) as process:
            time.sleep(moment)
            is_running = process.poll() is None
            process.kill()
        found = {states[old]: "old", states[new]: "new"}.get(describe(options.venv), "NEITHER")
        seconds = update(new)
        is_new = describe(options.venv) == states[new]
        ending = "Killed" if is_running else "Ended before the kill"
        print(f"{ending} at {moment:.1f} s: {found}; then {'new' if is_new else 'NOT NEW'} in {seconds:.0f} s.")
        killed += is_running
        faults += found == "NEITHER" or not is_new
        old, new = new, old
    print(f"{killed} updates were killed, and {faults} went wrong.")
    return not faults


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("venv", type=Path)
    parser.add_argument("wheels", nargs=2)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    sys.exit(not check(parser.parse_args()))
