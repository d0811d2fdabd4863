"""Compiles a merged unit if none of its sources changes a later one: `merge_check.py [WRAPPER] NVCC ARGUMENTS...`.

ccache runs it on a miss only. Each of vLLM's files must leave the preprocessor as it does for the source alone.
"""

import os
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

# These tell where a line stands, so they differ by design.
_STEADY = ("-D__COUNTER__=0", "-D__FILE__=0")
_OUTPUT_SWITCHES = ("-c", "-MD", "--objdir-as-tempdir")
_OUTPUT_OPTIONS = ("-o", "-MT", "-MF")


def _make_preprocessor(command: Sequence[str], unit: str) -> list[str]:
    """Make the command that preprocesses. nvcc does that for one arch at a time, so it is given the first."""
    words = command[next(place for place, word in enumerate(command) if word.endswith("nvcc")) :]
    later_archs = [word for word in words if word.startswith("-gencode=")][1:]
    dropped = {unit, *later_archs, *_OUTPUT_SWITCHES, *_OUTPUT_OPTIONS}
    pairs = pairwise(("", *words))
    return [*(word for before, word in pairs if word not in dropped and before not in _OUTPUT_OPTIONS), *_STEADY, "-E"]


def _read_lines(preprocessor: Sequence[str], source: Path, csrc: Path) -> dict[Path, set[str]]:
    """Preprocess the source, and give each file's lines as a set, since each source reads an unguarded header again."""
    env = {name: value for name, value in os.environ.items() if name != "NVCC_APPEND_FLAGS"}
    command = [*preprocessor, str(source)]
    text = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace", check=True).stdout
    _, *parts = re.split(r'\n# \d+ "(.*)".*', "\n" + text)
    paths = {name: Path(name).resolve() for name in set(parts[::2])}
    ours = {name: path for name, path in paths.items() if path.is_relative_to(csrc)}
    lines: defaultdict[Path, set[str]] = defaultdict(set)
    for name, code in zip(parts[::2], parts[1::2], strict=True):
        if name in ours:
            lines[ours[name]].update(filter(None, map(str.strip, code.splitlines())))
    return lines


def find_changes(command: Sequence[str]) -> Iterator[str]:
    given = next(word for word in command if word.endswith(".cu") and not word.startswith("-"))
    unit = Path(given).resolve()
    preprocessor = _make_preprocessor(command, given)
    csrc = unit.parents[1]
    together = _read_lines(preprocessor, unit, csrc)
    for source in re.findall(r'(?m)^#include "(.+)"', unit.read_text())[1:]:
        for file, lines in _read_lines(preprocessor, csrc / source, csrc).items():
            if changed := lines ^ together[file]:
                yield f"error: the sources before {source} change {file.name}: {min(changed)[:200]}"


if __name__ == "__main__":
    try:
        found = next(find_changes(sys.argv[1:]), None)
    except subprocess.CalledProcessError as failure:
        found = failure.stderr
    if found is not None:
        sys.exit(found)
    os.execvp(sys.argv[1], sys.argv[1:])
