"""The `vllm-kiln` command."""

import ast
import gc
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from types import FrameType
from typing import Annotated, Any

import psutil
import typer
from typer.core import TyperGroup

from vllm_kiln.base.errors import convert_error
from vllm_kiln.cli.output import err, print_findings, print_json, say
from vllm_kiln.cli.streams import guard_streams

# Python's own 700 has it search our modules and a wheel's kernels again and again, and find nothing to free.
_NEW_OBJECTS_A_COLLECTION = 50_000
_GROUPS = {
    "Start here": ("setup", "profiles"),
    "Make a wheel": ("resolve", "plan", "build", "retarget"),
    "Check a wheel": ("verify", "rehearse", "smoke", "reproduce"),
    "Serve with it": ("install", "env"),
    "When something fails": ("doctor", "explain"),
    "Build for others": ("matrix", "index", "cluster"),
    "Upkeep": ("bench", "clean"),
}
# Each command's module in this package.
_MODULES = {name: name for names in _GROUPS.values() for name in names} | {
    **dict.fromkeys(("profiles", "resolve"), "targets"),
    "env": "serve",
    "plan": "build",
    "retarget": "verify",
}
_BUILD_HELP = {
    "plan": "Configure and check the plan (gate 1), compiling nothing.",
    "build": "Compile vLLM for one GPU, and publish the wheel if it is whole.",
}


class _GroupedCommands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """Show each summary whole, where typer would cut it at the end of the line."""
        width = max(map(len, _MODULES))
        with formatter.section("Commands"):
            for title, names in _GROUPS.items():
                formatter.write_heading(title)
                summaries = {name: (self.commands[name].help or "").partition("\n\n")[0] for name in names}
                with formatter.indentation():
                    formatter.write_dl([(name.ljust(width), summary) for name, summary in summaries.items()])


def _print_version(asked: bool) -> None:
    if asked:
        say(f"vllm-kiln {version('vllm-kiln')}")
        raise typer.Exit


def _take_root_options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def _read_docstring(name: str) -> str | None:
    """Read a command's help from its source, since importing every command takes longer than all the rest."""
    source = ast.parse(Path(__file__).with_name(f"{_MODULES[name]}.py").read_bytes())
    functions = (node for node in source.body if isinstance(node, ast.FunctionDef))
    return next(ast.get_docstring(function) for function in functions if function.name == name)


def make_application(wanted: str | None = None) -> typer.Typer:
    """Load only the wanted command, if there is one by that name, and none for an option that only prints."""
    commands = typer.Typer(
        help="Compile vLLM for one NVIDIA GPU and prove that the kernels are in the wheel.",
        cls=_GroupedCommands,
        callback=_take_root_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    if wanted in ("-h", "--help", "--version"):
        for name in _MODULES:
            commands.command(name, help=_BUILD_HELP.get(name) or _read_docstring(name))(lambda: None)
        return commands
    for name in [wanted] if wanted in _MODULES else _MODULES:
        module = import_module(f"vllm_kiln.cli.{_MODULES[name]}")
        handler = getattr(module, "plan_or_build" if name in _BUILD_HELP else name)
        commands.command(name, help=_BUILD_HELP.get(name))(handler)
    return commands


class Stopped(BaseException):
    """A signal asked us to stop."""


def _stop(number: int, _frame: FrameType | None) -> None:
    raise Stopped(number)


def _stop_with_uv() -> None:
    """`uvx` and `uv run` stay as our parent, and cannot pass a SIGKILL on."""
    parent = psutil.Process().parent()
    if parent is None or parent.name() != "uv":
        return

    def watch() -> None:
        while os.getppid() == parent.pid:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


def _exit_now(status: int) -> None:
    # Without waiting for worker threads: the guards stop their tools as soon as we are gone.
    with suppress(OSError):
        sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _run(commands: typer.Typer) -> None:
    try:
        commands(prog_name="vllm-kiln")
    except SystemExit:
        sys.stdout.flush()  # Now, while a failure can still be told.
        gc.freeze()  # Python would search all that is left for cycles, only to exit.
        raise


def main() -> None:
    gc.set_threshold(_NEW_OBJECTS_A_COLLECTION)
    guard_streams()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, _stop)
    _stop_with_uv()
    try:
        _run(make_application(sys.argv[1] if sys.argv[1:] else "--help"))
    except BrokenPipeError:
        _exit_now(1)  # Its reader has left, as `head` does.
    except Exception as error:
        failure = convert_error(error)
        print_findings(failure.list_findings(), err)
        if "--json" in sys.argv:
            with suppress(OSError):
                print_json({"ok": False, "findings": failure.list_findings()})
        _exit_now(failure.exit_code)
    except Stopped as stop:
        say("Stopped. Finished work is kept: the same command resumes.", err)
        _exit_now(128 + stop.args[0])
