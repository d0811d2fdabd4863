"""The list of commands, and the options that they take from a `Request`."""

import re
from importlib.metadata import version

import pytest
from support import kiln
from typer.main import get_command

from vllm_kiln.cli.main import make_application
from vllm_kiln.pipeline.options import Trait
from vllm_kiln.pipeline.request import OPTIONS


@pytest.fixture(scope="module")
def commands():
    return get_command(make_application()).commands


def test_version():
    assert kiln("--version").out == f"vllm-kiln {version('vllm-kiln')}\n"


@pytest.mark.parametrize("columns", ["50", "200"])
def test_help_has_every_command_in_one_group_with_its_whole_summary(commands, columns):
    listing = kiln("--help", env={"COLUMNS": columns}).out.partition("Commands:\n")[2]
    before_any, *groups = re.split(r"(?m)^  \S.*:\n", listing)
    rows = [row for group in groups for row in re.findall(r"(?m)^    (\S+) +(.*\n(?:     .*\n)*)", group)]
    assert (before_any, len(groups) > 3, all(groups)) == ("", True, True)
    assert sorted(name for name, _ in rows) == sorted(commands)
    assert {name: summary.split() for name, summary in rows} == {
        name: command.help.partition("\n\n")[0].split() for name, command in commands.items()
    }
    assert all(summary.endswith(".\n") and "..." not in summary for _, summary in rows)


@pytest.mark.parametrize(
    ("command", "trait", "own"),
    [
        ("build", Trait.NONE, "profile out offline cache_dir json"),
        ("plan", Trait.NONE, "profile out offline cache_dir json"),
        ("reproduce", Trait.REPRODUCE, "wheel out offline cache_dir json"),
        ("bench", Trait.BENCH, "profile units samples out cache_dir json"),
    ],
)
def test_a_commands_build_options_are_those_of_the_request(commands, command, trait, own):
    taken = {option.name: option for option in commands[command].params if option.name not in own.split()}
    declared = {name: option for name, option in OPTIONS.items() if trait in option.traits}
    assert {"vllm", "jobs", "memory"} <= taken.keys()
    assert {name: option.opts for name, option in taken.items()} == {
        name: option.flags for name, option in declared.items()
    }
    assert all(taken[name].help.startswith(option.help) for name, option in declared.items())


@pytest.mark.parametrize("command", [("build", "-p", "thor"), ("bench",)], ids=lambda words: words[0])
@pytest.mark.parametrize(("option", "value"), [("--memory", "lots"), ("--jobs", "0"), ("--cutlass", "latest")])
def test_the_request_refuses_a_wrong_value_of_an_option(command, option, value, tmp_path):
    result = kiln(*command, option, value, "--json", cwd=tmp_path)
    assert (result.code, result.errors("bad-input")[0]["message"].partition(":")[0]) == (2, option)
    assert list(tmp_path.iterdir()) == []
