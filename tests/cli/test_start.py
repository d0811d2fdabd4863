"""A quick command imports only what it uses."""

import subprocess
import sys

import pytest
from support import kiln
from typer.testing import CliRunner

from vllm_kiln.cli.main import make_application

SLOW_TO_IMPORT = {"huggingface_hub", "jinja2", "pypi_simple", "rattler", "requests", "scikit_build_core"}


@pytest.mark.parametrize("arguments", ["--help", "resolve --profile thor", "verify --help", "explain --help"])
def test_it_waits_for_no_library_that_builds_or_fetches(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "vllm_kiln", *arguments.split()]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "typer" in imported
    assert not imported & SLOW_TO_IMPORT


def test_the_help_is_that_of_the_commands_themselves():
    read, imported = (CliRunner().invoke(make_application(wanted), ["--help"]).output for wanted in ("--help", None))
    assert "Say what a vLLM wheel will do on a GPU" in read
    assert read == imported


def test_a_command_after_a_separator_still_runs():
    assert "Jetson" in kiln("--", "profiles").out
