"""Bring the table in docs/status.md up to date: `write_status.py FILE...`.

A FILE is what `plan`, `matrix` or `rehearse` printed with `--json`, or a build's manifest.json.
Cells that no FILE speaks of stay.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from packaging.version import Version

from vllm_kiln.gpus.profile import builtin_profiles

PAGE = Path(__file__).parent.parent / "docs/status.md"
HEAD = """\
# What has been planned and built

`scripts/write_status.py` writes this page from the reports of `plan`, `matrix` and `rehearse`, and builds' manifests.
All ran on x86-64, with the release externals. 0.36.0 for Thor and RTX 50 was built with the default compiler and a
clone of CUTLASS 4.7.0. The other builds, and the rehearsal for Thor, had nvcc 13.0.88 and the bundled CUTLASS.
**No wheel has run on a GPU.**

- planned: it passes gate 1.
- built: compiled, and through gate 2. "In part" is a build with `--families` or `--for-model`.
- rehearsed: built, and vLLM's engine [starts with it](rehearsing.md) on a simulated GPU.
- refused: the pair is impossible, and vllm-kiln says why. For `orin-jp6`, see [Your own toolchain](own-toolchain.md).
- fails: gate 1 stops it.
- An empty cell has not been tried.

"""
WORDS = {"planned": "planned", "built": "built", "unchanged": "built", "skipped": "refused", "failed": "**fails**"}
SUCCESSES = ("planned", "built in part", "built", "rehearsed")
Cell = tuple[tuple[str, str], str]


def written() -> Iterator[Cell]:
    lines = PAGE.read_text().splitlines() if PAGE.exists() else []
    rows = [[word.strip() for word in line.strip("|").split("|")] for line in lines if line.startswith("| ")]
    for profile, *words in rows[1:]:
        yield from (((profile, version), word) for version, word in zip(rows[0][1:], words, strict=True) if word)


def reported(path: Path) -> Iterator[Cell]:
    report = json.loads(path.read_bytes())
    if "cells" in report:
        yield from (((it["profile"], it["version"]), WORDS[it["status"]]) for it in report["cells"] if it["version"])
    elif "models" in report:
        if report["ok"]:
            yield (report["profile"], Version(report["subject"].split("-")[1]).public), "rehearsed"
    elif "verification" not in report:
        yield (report["profile"], report["vllm"]), "planned" if report["ok"] else WORDS["failed"]
    else:
        partial = any(it["verdict"] == "left out" for it in report["verification"]["families"].values())
        yield (
            (report["profile"], report["vllm"]),
            "built in part" if partial else "rehearsed" if "rehearsal" in report else "built",
        )


def main(paths: list[str]) -> None:
    cells = dict(written())
    for key, word in (cell for path in paths for cell in reported(Path(path))):
        # A lesser success does not take back a greater one.
        if not (word in SUCCESSES and cells.get(key) in SUCCESSES[SUCCESSES.index(word) :]):
            cells[key] = word
    versions = sorted({version for _, version in cells}, key=Version)
    rows = [[it.name, *(cells.get((it.name, version), "") for version in versions)] for it in builtin_profiles()]
    lines = [f"| {' | '.join(row)} |" for row in (["Profile", *versions], *rows)]
    lines.insert(1, "|---" * (len(versions) + 1) + "|")
    PAGE.write_text(HEAD + "\n".join(lines) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
