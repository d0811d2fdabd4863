"""Print the CPU time and peak memory of each quick command, through the command line and the API.

Give it real wheels, environments and models. It makes a log, an index, a matrix and a cache itself, each small and
large. A figure is the least of `--repeat` runs, each in a new process with Python's bytecode in place. Memory is that
of the largest process.
"""

import argparse
import hashlib
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

TOP = Path(__file__).parents[1]
FAILURE = TOP / "tests/logs/nvfp4-illegal-instruction.log"
RECORDS = TOP / "tests/data/formats/325ccdd"
CHATTER = (
    "[{0}/{1}] Building CUDA object CMakeFiles/_C.dir/csrc/quantization/kernel_{2}.cu.o",
    "ptxas info    : Used {0} registers, used 1 barriers, {1} bytes smem, {2} bytes cmem[0]",
    '/src/csrc/unit_{0}.cu({1}): warning #177-D: variable "scale_{2}" was declared but never referenced',
    "(APIServer pid={0}) INFO [loggers.py:123] Engine 000: Avg generation throughput: {1} tokens/s, Running: {2} reqs",
    '(APIServer pid={0}) INFO:     10.0.0.{1}:{2} - "POST /v1/chat/completions HTTP/1.1" 200 OK',
)


class Case(NamedTuple):
    name: str
    # What follows `python`.
    arguments: list[str | Path]
    # Makes the input, which is not timed.
    prepare: Callable[[], object] | None = None
    # It is run once beforehand, to fill the cache.
    is_warm: bool = False


def command(name: str, *arguments: str | Path, **settings) -> Case:
    return Case(name, ["-m", "vllm_kiln", *arguments], **settings)


def call(name: str, expression: str, **settings) -> Case:
    return Case(f"API: {name}", ["-c", f"import vllm_kiln; vllm_kiln.{expression}"], **settings)


def write_log(path: Path, megabytes: int) -> None:
    """Write what builds and servers print, with no two lines alike, and a real failure at the end."""
    numbers = random.Random(0)
    with path.open("w") as stream:
        for _ in range(megabytes * 11_000):
            print(numbers.choice(CHATTER).format(*numbers.choices(range(10_000), k=3)), file=stream)
        stream.write(FAILURE.read_text())


def write_results(folder: Path, count: int) -> None:
    """Write empty wheels of different versions, each with a stored manifest and lock."""
    manifest = json.loads((RECORDS / "manifest.json").read_bytes())
    _, version, *tags = manifest["wheel"]["name"].split("-")
    for number in range(count):
        own = version.replace("+", f".dev{number}+")
        wheel = folder / str(number) / "-".join(["vllm", own, *tags])
        wheel.parent.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(wheel, "w") as archive:
            archive.writestr(zipfile.ZipInfo(f"vllm-{own}.dist-info/METADATA"), f"Name: vllm\nVersion: {own}\n")
        pinned = {"name": wheel.name, "sha256": hashlib.sha256(wheel.read_bytes()).hexdigest()}
        wheel.with_name("manifest.json").write_text(json.dumps(manifest | {"wheel": pinned}))
        shutil.copy(RECORDS / "kiln.lock", wheel.parent)


def prepare_index(results: Path, count: int, index: Path) -> None:
    shutil.rmtree(index, ignore_errors=True)
    if not results.exists():
        write_results(results, count)


def write_matrix(path: Path, releases: int) -> None:
    profiles = sorted(file.stem for file in (TOP / "profiles").glob("*.toml"))
    versions = [f"0.36.{number}" for number in range(releases)]
    path.write_text(f"format = 1\nprofiles = {json.dumps(profiles)}\nvllm = {json.dumps(versions)}\n")


def write_cache(root: Path, files: int) -> None:
    """Write unpacked sources with empty files, 1,000 in each."""
    for number in range(0 if root.exists() else files // 1000):
        (folder := root / "vllm-kiln-cache/sources" / f"{number:016x}").mkdir(parents=True)
        (folder / ".complete").write_text("vllm-kiln")
        for leaf in range(1000):
            os.close(os.open(f"{folder}/{leaf}.py", os.O_CREAT))


def list_made_cases(scratch: Path) -> Iterator[Case]:
    for megabytes in (1, 100):
        log = scratch / f"{megabytes}.log"
        yield command(f"explain {megabytes} MB", "explain", log, "--json", prepare=partial(write_log, log, megabytes))
    for count in (3, 300):
        results = scratch / f"results-{count}"
        index = scratch / f"index-{count}"
        arguments = ("index", results, "--out", index, "--keep", str(count))
        yield command(f"index {count} wheels", *arguments, prepare=partial(prepare_index, results, count, index))
    for releases in (1, 20):
        file = scratch / f"matrix-{releases}.toml"
        name = f"matrix --list, {releases} of each profile"
        yield command(name, "matrix", file, "--list", "--json", prepare=partial(write_matrix, file, releases))
    for files in (1000, 100_000):
        cache = scratch / f"cache-{files}"
        arguments = ("clean", "--all", "--dry-run", "--cache-dir", cache)
        yield command(f"clean --dry-run, {files:,} files", *arguments, prepare=partial(write_cache, cache, files))


def list_cases(options: argparse.Namespace, scratch: Path) -> Iterator[Case]:
    profile = ("--profile", options.profile)
    yield command("--version", "--version")
    yield command("--help", "--help")
    yield command("profiles", "profiles")
    yield command("resolve", "resolve", *profile, "--json")
    yield call("resolve", f"resolve({options.profile!r})")
    for subject in options.verify:
        name = f"verify {Path(subject).name}"
        yield command(name, "verify", subject, *profile, "--json")
        yield command(f"{name} --profile all", "verify", subject, "--profile", "all", "--json")
        yield call(name, f"verify({subject!r}, {options.profile!r})")
    for venv in options.venv:
        for name in ("doctor", "env"):
            yield command(f"{name} {Path(venv).name}", name, "--venv", venv, *profile, "--json")
    for model in options.model:
        arguments = ("setup", "--dry-run", "--model", model, *profile, "--json")
        yield command(f"setup --dry-run {Path(model).name}", *arguments, is_warm=True)
    yield from list_made_cases(scratch)
    if options.plan:
        yield command("plan, warm", "plan", *profile, "--json", is_warm=True)
        yield call("plan, warm", f"plan({options.profile!r})", is_warm=True)
    for wheel in options.retarget:
        name = f"retarget {Path(wheel).name}, warm"
        yield command(name, "retarget", wheel, *profile, "--out", scratch / "dist", is_warm=True)
        yield call(name, f"retarget({wheel!r}, {options.profile!r}, {str(scratch / 'dist')!r})", is_warm=True)


def run_once(python: str, case: Case, output: Path) -> tuple[float, int]:
    """Give the CPU seconds and the peak MiB. A command may find faults, but one that gave up has not been timed."""
    if case.prepare:
        case.prepare()
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    with output.open("wb") as stdout, tempfile.TemporaryFile("w+", errors="replace") as stderr:
        process = subprocess.Popen([python, *case.arguments], stdout=stdout, stderr=stderr, env=env)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        stderr.seek(0)
        complaint = stderr.read()
    if process.returncode not in (0, 1) or (process.returncode and re.search("(?m)^(error:|Traceback)", complaint)):
        sys.exit(f"{case.name} failed:\n{complaint}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss >> 10


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    repeatable = partial(parser.add_argument, action="append", default=[])
    repeatable("--verify", metavar="SUBJECT", help="a wheel, a library or an environment")
    repeatable("--venv", help="an environment for `doctor` and `env`")
    repeatable("--model", help="a model for `setup --dry-run`")
    repeatable("--retarget", metavar="WHEEL", help="its first run may assemble PTX for a long time")
    parser.add_argument("--plan", action="store_true", help="its first run fetches a toolchain")
    parser.add_argument("--profile", default="thor")
    parser.add_argument("--only", metavar="PATTERN", default="", help="run the cases whose names match")
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--python", action="append", help="one with another vllm-kiln, to compare; may be repeated")
    parser.add_argument("--outputs", type=Path, help="keep what each printed here, in a folder for each --python")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    pythons = options.python or [sys.executable]
    print("| Command |", *(f"{python} |" for python in pythons))
    print("|---|" + "---|" * len(pythons))
    with tempfile.TemporaryDirectory() as scratch:
        folders = [(options.outputs or Path(scratch)) / str(number) for number in range(len(pythons))]
        for python, folder in zip(pythons, folders, strict=True):
            folder.mkdir(parents=True, exist_ok=True)
            run_once(python, command("--help", "--help"), folder / "help")  # This writes the bytecode.
        for case in list_cases(options, Path(scratch)):
            if re.search(options.only, case.name):
                cells = []
                for python, folder in zip(pythons, folders, strict=True):
                    output = folder / re.sub(r"[^\w.]+", "-", case.name).strip("-")
                    runs = [run_once(python, case, output) for _ in range(case.is_warm + options.repeat)]
                    seconds, peak = min(runs[case.is_warm :])
                    cells.append(f"{seconds:.2f} s, {peak} MiB |")
                print(f"| `{case.name}` |", *cells, flush=True)


if __name__ == "__main__":
    main()
