"""Which code of vllm-kiln wrote a lock. Only that code is sure to make the same bytes from it."""

import json
import os
import re
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

from pydantic import Field

from vllm_kiln.base.files import PACKAGE, find_shipped, hash_text
from vllm_kiln.base.process import capture, make_environment
from vllm_kiln.base.values import Frozen, is_unset

_LITTER = re.compile(r"(^|/)([.#]|__pycache__/)|(~|\.(pyc|orig|rej|bak))$")


class CodePin(Frozen):
    # Of the package and its patches. The profile does not count, since a lock holds it whole.
    sha256: str
    # In a git checkout: the last commit that changed them, and whether they were edited after it.
    commit: str = Field("", exclude_if=is_unset)
    edited: bool = Field(False, exclude_if=is_unset)


def read_shipped_files(folder: Path) -> dict[str, bytes]:
    """Read a folder of ours the same on every machine: with LF, and without what Python and editors leave in it."""
    named = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}
    kept = (name for name in sorted(named) if not _LITTER.search(name))
    return {name: named[name].read_bytes().replace(b"\r\n", b"\n") for name in kept}


def _hash_folders(package: Path, patches: Path) -> str:
    files = read_shipped_files(package).items()
    own = [(name, content) for name, content in files if not name.startswith(("profiles/", "patches/"))]
    return hash_text(repr((own, read_shipped_files(patches))))


@cache
def hash_code() -> str:
    return _hash_folders(PACKAGE, find_shipped("patches"))


def _find_checkout() -> Path | None:
    """Find the git checkout that this code runs from, or that it was installed from and that still has it."""
    notes = (json.loads(note.read_bytes()) for note in PACKAGE.parent.glob("vllm_kiln-*.dist-info/direct_url.json"))
    origins = (Path(unquote(urlsplit(note["url"]).path)) for note in notes if "dir_info" in note)
    for top in (find_shipped("patches").parent, *origins):
        if (top / ".git").exists() and _hash_folders(top / "src/vllm_kiln", top / "patches") == hash_code():
            return top
    return None


@cache
def pin_code() -> CodePin:
    if not (checkout := _find_checkout()):
        return CodePin(sha256=hash_code())

    def ask_git(*arguments: str) -> str:
        env = make_environment() | {"PATH": os.environ.get("PATH", os.defpath)}
        return capture(["git", "--no-optional-locks", *arguments, "--", "src", "patches"], env, checkout).stdout.strip()

    commit = ask_git("rev-list", "-1", "HEAD")
    return CodePin(sha256=hash_code(), commit=commit, edited=bool(ask_git("status", "--porcelain")))
