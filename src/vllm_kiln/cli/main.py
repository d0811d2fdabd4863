"""The `vllm-kiln` command."""

import os
import signal
import sys
import threading
import time
from types import FrameType

import psutil
import typer

from vllm_kiln.cli import build, clean, cluster, doctor, explain, index, matrix, serve, smoke, targets, verify
from vllm_kiln.cli.output import err, print_findings, print_json, say
from vllm_kiln.errors import BuildError, InputError, KilnError
from vllm_kiln.findings import Finding

app = typer.Typer(
    help="Compile vLLM for one NVIDIA GPU and prove that the kernels are in the wheel.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("plan", help="Configure and check the plan (gate 1), compiling nothing.")(build.plan_or_build)
app.command("build", help="Compile vLLM for one GPU, and publish the wheel if it is whole.")(build.plan_or_build)
for command in (
    *(targets.profiles, targets.resolve, verify.verify, verify.retarget),
    *(serve.install, serve.env, doctor.doctor, smoke.smoke, explain.explain),
    *(matrix.matrix, index.index, cluster.cluster, clean.clean),
):
    app.command()(command)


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


def _fail(error: KilnError) -> None:
    summary = Finding(id=error.id, severity="error", message=error.message, remedy=error.remedy)
    print_findings([*error.findings, summary], err)
    if "--json" in sys.argv:
        print_json({"ok": False, "findings": [*error.findings, summary]})
    _exit_now(error.exit_code)


def _exit_now(status: int) -> None:
    # Without waiting for worker threads: the guards stop their tools as soon as we are gone.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, _stop)
    _stop_with_uv()
    try:
        app(prog_name="vllm-kiln")
    except KilnError as error:
        _fail(error)
    except OSError as error:
        unusable = FileNotFoundError | PermissionError | NotADirectoryError | IsADirectoryError | FileExistsError
        kind = InputError if isinstance(error, unusable) else BuildError
        _fail(kind(f"{error}.", "Check that path, its permissions and the free disk space."))
    except Stopped as stop:
        say("Stopped. Finished work is kept: the same command resumes.", err)
        _exit_now(128 + stop.args[0])
