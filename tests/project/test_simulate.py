"""scripts/simulate.py, on one core, where a build takes the sum of its units."""

import csv
import json
import re
import subprocess
import sys

import pytest
from support import ROOT

SCRIPTS = ROOT / "scripts"
STOCK = list(csv.DictReader((SCRIPTS / "data/stock-thor-units.tsv").read_text().splitlines(), delimiter="\t"))
UNIT = STOCK[0]["source"]


def simulate(folder, stock_seconds, manifest=("manifest.json",), units=None):
    bench = {"units": units, "stock": {"unit_seconds": stock_seconds}, "kiln": {"unit_seconds": {UNIT: 5}}}
    (folder / "bench.json").write_text(json.dumps(bench))
    (folder / "manifest.json").write_text(json.dumps({"units": [{"source": UNIT, "cpu_seconds": 50, "peak_mib": 100}]}))
    command = [sys.executable, SCRIPTS / "simulate.py", *manifest, "--bench", "bench.json", "--machine", "1x32"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("manifest", [["manifest.json"], []])
def test_each_row_replays_the_seconds_that_it_names(tmp_path, manifest):
    printed = simulate(tmp_path, {row["source"]: 2 for row in STOCK}, manifest).stdout
    rows = re.findall(r"(?m)^\| (.*build's.*?) \| 1 \| (\d+) \|.*\| (\d+) \| ([\d.]+) \|$", printed)
    assert {label: tuple(map(float, figures)) for label, *figures in rows} == {
        "The stock build's, for both": (2 * len(STOCK), 2, len(STOCK)),
        "Our build's, for both": (5, 5, 1),
        "Each build's own": (2 * len(STOCK), 5, 2 * len(STOCK) / 5),
    }


def test_a_bench_of_another_release_brings_its_own_units(tmp_path):
    printed = simulate(tmp_path, {UNIT: 2, "csrc/new.cu": 7}).stdout
    assert "| Each build's own | 1 | 9 |" in printed


def test_a_bench_of_some_units_is_refused(tmp_path):
    done = simulate(tmp_path, {UNIT: 2}, units="spinloop")
    assert done.returncode == 1
    assert "Give a whole bench" in done.stderr
