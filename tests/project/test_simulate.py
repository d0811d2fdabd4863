"""scripts/simulate.py, on one core, where a build takes the sum of its units."""

import csv
import json
import re
import sys

import pytest
import simulate
from support import write_files

STOCK = list(csv.DictReader(simulate.STOCK.read_text().splitlines(), delimiter="\t"))
UNIT = STOCK[0]["source"]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(stock_seconds, manifest=("manifest.json",), units=None):
        bench = {"units": units, "stock": {"unit_seconds": stock_seconds}, "kiln": {"unit_seconds": {UNIT: 5}}}
        ours = {"units": [{"source": UNIT, "cpu_seconds": 50, "peak_mib": 100}]}
        write_files(tmp_path, {"bench.json": json.dumps(bench), "manifest.json": json.dumps(ours)})
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["simulate.py", *manifest, "--bench", "bench.json", "--machine", "1x32"])
        simulate.main()
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("manifest", [["manifest.json"], []])
def test_each_row_replays_the_seconds_that_it_names(run, manifest):
    printed = run({row["source"]: 2 for row in STOCK}, manifest)
    rows = re.findall(r"(?m)^\| (.*build's.*?) \| 1 \| (\d+) \|.*\| (\d+) \| ([\d.]+) \|$", printed)
    assert {label: tuple(map(float, figures)) for label, *figures in rows} == {
        "The stock build's, for both": (2 * len(STOCK), 2, len(STOCK)),
        "Our build's, for both": (5, 5, 1),
        "Each build's own": (2 * len(STOCK), 5, 2 * len(STOCK) / 5),
    }


def test_a_bench_of_another_release_brings_its_own_units(run):
    printed = run({UNIT: 2, "csrc/new.cu": 7})
    assert "| Each build's own | 1 | 9 |" in printed


def test_a_bench_of_some_units_is_refused(run):
    with pytest.raises(SystemExit, match="Give a whole bench"):
        run({UNIT: 2}, units="spinloop")
