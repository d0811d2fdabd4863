"""git, as the user has set it up, but never asking questions."""

import os
import re
from pathlib import Path

from vllm_kiln.base.process import capture, make_environment, run

_SETTINGS = re.compile(r"GIT_CONFIG_(GLOBAL|SYSTEM|NOSYSTEM|COUNT|KEY_\d+|VALUE_\d+)")


def make_git_environment(cwd: Path | None = None) -> dict[str, str]:
    settings = {name: value for name, value in os.environ.items() if _SETTINGS.fullmatch(name)}
    return make_environment() | {
        **settings,
        "PATH": os.environ.get("PATH", os.defpath),
        "GIT_TERMINAL_PROMPT": "0",
        # A cache inside someone's repository must not be taken for part of it.
        "GIT_CEILING_DIRECTORIES": str(cwd.parent) if cwd else "",
    }


def run_git(*arguments: str | Path, cwd: Path | None = None) -> str:
    verb = next(word for word in map(str, arguments) if word.replace("-", "").isalpha() and word[0] != "-")
    remedy = "Check that git is installed and can reach the repository."
    return run(["git", *arguments], f"git {verb} failed", remedy, make_git_environment(cwd), cwd)


def ask_git(*arguments: str, cwd: Path, borrowed: Path | None = None) -> str | None:
    """Give git's answer, or None if it has none. It also sees the objects in the folder `borrowed`."""
    # Quoted, since the variable is a list that a colon would split.
    quoted = '"' + re.sub(r'(["\\])', r"\\\1", str(borrowed)) + '"'
    env = make_git_environment(cwd) | ({"GIT_ALTERNATE_OBJECT_DIRECTORIES": quoted} if borrowed else {})
    answer = capture(["git", *arguments], env, cwd)
    return None if answer.returncode else answer.stdout
