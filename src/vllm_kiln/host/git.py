"""git, as the user has set it up, but never asking questions."""

import os
from pathlib import Path

from vllm_kiln.base.process import make_environment, run


def make_git_environment(cwd: Path | None = None) -> dict[str, str]:
    return make_environment() | {
        "PATH": os.environ.get("PATH", os.defpath),
        "GIT_TERMINAL_PROMPT": "0",
        # A cache inside someone's repository must not be taken for part of it.
        "GIT_CEILING_DIRECTORIES": str(cwd.parent) if cwd else "",
    }


def run_git(*arguments: str | Path, cwd: Path | None = None) -> str:
    verb = next(word for word in map(str, arguments) if word.replace("-", "").isalpha() and word[0] != "-")
    remedy = "Check that git is installed and can reach the repository."
    return run(["git", *arguments], f"git {verb} failed", remedy, make_git_environment(cwd), cwd)
