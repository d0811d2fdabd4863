"""`nox -s NAME -- ARGS` runs `vllm-kiln NAME ARGS` from the locked environment."""

import os
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "tests"]

VENV = Path(__file__).parent / ".venv"
COMMANDS = [
    "setup",
    "profiles",
    "resolve",
    "plan",
    "build",
    "verify",
    "retarget",
    "install",
    "env",
    "doctor",
    "rehearse",
    "smoke",
    "explain",
    "reproduce",
    "bench",
    "matrix",
    "index",
    "cluster",
    "clean",
]


def sync(session: nox.Session, *options: str) -> None:
    session.run(
        *("uv", "sync", "--frozen", "--inexact", "--quiet", *options),
        env={"UV_PROJECT_ENVIRONMENT": str(VENV), "VIRTUAL_ENV": None},
    )


def forward(session: nox.Session) -> None:
    """Run the vllm-kiln command of the same name."""
    sync(session, "--no-dev")
    os.chdir(session.invoked_from)
    # exec, so that signals and the exit code belong to the command and not to nox.
    os.execv(VENV / "bin/vllm-kiln", ["vllm-kiln", session.name, *session.posargs])


for command in COMMANDS:
    nox.session(name=command)(forward)


def run_pytest(session: nox.Session, marks: str) -> None:
    sync(session)
    in_parallel = ("--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile", "--no-loadscope-reorder")
    session.run(VENV / "bin/pytest", *in_parallel, "-m", marks, *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the quick tests and the toy's real builds; arguments go to pytest."""
    run_pytest(session, "not release")


@nox.session(name="release-tests")
def release_tests(session: nox.Session) -> None:
    """Run the tests on real vLLM releases; arguments go to pytest."""
    run_pytest(session, "release")


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on all Python, mypy and import-linter on the source, and gersemi and clang-format on the patches."""
    sync(session)
    session.run(VENV / "bin/ruff", "check")
    session.run(VENV / "bin/ruff", "format", "--check")
    session.run(VENV / "bin/mypy")
    session.run(VENV / "bin/lint-imports", "--no-cache")
    session.run(VENV / "bin/gersemi", "--check", "--warnings-as-errors", "--no-cache", "patches")
    session.run(VENV / "bin/clang-format", "--dry-run", "--Werror", *sorted(Path("patches").rglob("*.h")))
