"""scripts/time_commands.py times commands that really work on the inputs that it makes."""

import json
import re
import sys

import pytest
import time_commands


def test_each_small_input_is_taken_for_what_it_is(tmp_path, monkeypatch, capsys):
    small = r"explain 1 |index 3 |list, 1 |1,000 files|API: resolve"
    monkeypatch.setattr(sys, "argv", ["", "--repeat", "1", "--only", small, "--outputs", str(tmp_path)])
    time_commands.main()
    assert len(re.findall(r"(?m)^\| `.*` \| \d+\.\d\d s, \d+ MiB \|$", capsys.readouterr().out)) == 5
    printed = {file.name.partition("-")[0]: file.read_text() for file in (tmp_path / "0").iterdir()}
    assert "illegal instruction" in json.dumps(json.loads(printed["explain"])["findings"])
    assert "dev2" in printed["index"]
    assert "thor@0.36.0" in printed["matrix"]
    assert "would remove from sources" in printed["clean"]


def test_a_command_that_gives_up_is_not_timed(tmp_path):
    case = time_commands.command("verify", "verify", tmp_path / "none.whl", "--profile", "thor")
    with pytest.raises(SystemExit, match="does not exist"):
        time_commands.run_once(sys.executable, case, tmp_path / "out")
