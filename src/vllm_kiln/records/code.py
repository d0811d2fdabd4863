"""Which code of vllm-kiln wrote a lock. Only that code is sure to make the same bytes from it."""

import os
from functools import cache
from pathlib import Path

from pydantic import Field

from vllm_kiln.base.files import PACKAGE, find_shipped, hash_text
from vllm_kiln.base.process import capture, make_environment
from vllm_kiln.base.values import Frozen, is_unset


class CodePin(Frozen):
    # Of the package and its patches. The profile does not count, since a lock holds it whole.
    sha256: str
    # In a git checkout: the last commit that changed them, and whether they were edited after it.
    commit: str = Field("", exclude_if=is_unset)
    edited: bool = Field(False, exclude_if=is_unset)


def read_shipped_files(folder: Path) -> dict[str, bytes]:
    """Read a folder of ours the same on every machine: with LF, and without what Python and editors leave in it."""
    kinds = (".py", ".toml", ".tsv", ".cmake", ".diff", ".h", ".hpp", ".cuh", ".cu", ".cpp", ".inl", ".html", ".css")
    files = (file for file in folder.rglob("[!.]*") if file.suffix in kinds)
    named = {file.relative_to(folder).as_posix(): file for file in files}
    return {name: named[name].read_bytes().replace(b"\r\n", b"\n") for name in sorted(named)}


@cache
def hash_code() -> str:
    package = read_shipped_files(PACKAGE).items()
    own = [(name, content) for name, content in package if not name.startswith(("profiles/", "patches/"))]
    return hash_text(repr((own, read_shipped_files(find_shipped("patches")))))


@cache
def pin_code() -> CodePin:
    # Once installed, that is the package itself, so a repository of the user's around it is never asked.
    checkout = find_shipped("patches").parent

    def ask_git(*arguments: str) -> str:
        env = make_environment() | {"PATH": os.environ.get("PATH", os.defpath)}
        return capture(["git", "--no-optional-locks", *arguments, "--", "src", "patches"], env, checkout).stdout.strip()

    if not (checkout / ".git").exists():
        return CodePin(sha256=hash_code())
    commit = ask_git("rev-list", "-1", "HEAD")
    return CodePin(sha256=hash_code(), commit=commit, edited=bool(ask_git("status", "--porcelain")))
