"""Run the commands whose output the manual shows, and compare: `check_manual.py [--slow] [PAGE...]`.

In a `console` block, a line that starts with `$ ` is a command, and `...` stands for lines that are left out, or for
the rest of a line. Times may differ. Blocks marked `console slow` build or install, and run only with `--slow`.
The commands run in this clone, with a home folder of their own and your cache.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from vllm_kiln.cache.store import Cache

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
_TIME = re.compile(r"^\[ *\d+:\d\d\]|\d+ h \d+ min|\b\d+ (s|min)\b")


def list_transcripts(text: str, slow: bool = False) -> Iterator[tuple[str, str]]:
    """List each command, with what the page shows that it prints."""
    for marked, block in re.findall(r"^```console( slow)?\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if slow or not marked:
            for entry in re.split(r"(?m)^\$ ", block)[1:]:
                command, _, shown = entry.partition("\n")
                yield command, shown


def _simplify(text: str) -> list[str]:
    """Take out the times, the blank lines and the widths of a table."""
    lines = (" ".join(re.sub("─+", "─", _TIME.sub("TIME", line)).split()) for line in text.splitlines())
    return [line for line in lines if line]


def is_as_shown(shown: str, printed: str) -> bool:
    def make_pattern(line: str) -> str:
        if line == "...":
            return r"(.*\n)*?"
        return re.escape(line.removesuffix("...")) + (r".*\n" if line.endswith("...") else r"\n")

    pattern = "".join(map(make_pattern, _simplify(shown)))
    return bool(re.fullmatch(pattern, "".join(f"{line}\n" for line in _simplify(printed))))


def run(command: str, home: str) -> str:
    cache = str(Cache.at(None).root)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = os.environ | {"HOME": home, "VLLM_KILN_CACHE": cache, "PATH": path}
    done = subprocess.run(
        ["bash", "-c", command], cwd=ROOT, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    return done.stdout.replace(cache, "~/.cache/vllm-kiln").replace(home, "~")


def find_stale(transcripts: Iterable[tuple[str, str]]) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as home:
        for command, shown in transcripts:
            if not is_as_shown(shown, printed := run(command, home)):
                yield f"`{command}` now prints:\n{printed}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slow", action="store_true")
    parser.add_argument("pages", nargs="*", type=Path, default=PAGES)
    options = parser.parse_args()
    faults = [
        f"{page.name}: {fault}"
        for page in options.pages
        for fault in find_stale(list_transcripts(page.read_text(encoding="utf-8"), options.slow))
    ]
    print(*faults, f"{len(faults)} commands print something else than the manual shows.", sep="\n")
    sys.exit(bool(faults))
