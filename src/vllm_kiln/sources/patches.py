"""Reading a diff, as a user has saved it."""

import hashlib
import os
import re
import tempfile
from codecs import BOM_UTF8
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from subprocess import CompletedProcess

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.process import Command, capture
from vllm_kiln.base.redaction import make_presentable
from vllm_kiln.host.git import make_git_environment
from vllm_kiln.sources.hunks import read_hunks

MAX_PATCH_BYTES = 64 << 20
_SAVE_AGAIN = "Write it with `git diff --no-color --output=FILE`, or save it again as plain UTF-8."
# git would skip such a line as a comment, or blame the source.
_SPOILED = {
    rb"\0": "NUL bytes, as the UTF-16 does that PowerShell's > writes",
    rb"(?m)^\x1b\[": "a terminal's colour codes",
    rb"(?m)^(diff|new|old|deleted|rename|index|---|\+\+\+|@@)\xc2\xa0": "no-break spaces, as a web page's text does",
    rb"\A[^\n\r]*\r[^\n]*\n\Z": "CR alone as its line ending",
}


@dataclass(frozen=True)
class Patch:
    name: str
    content: bytes
    # The diffs of our own patches may hold on to one line alone, so that they fit many releases.
    anchored: bool = False
    # git's options that bring its paths to the top of the source.
    placement: tuple[str, ...] = ()

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    @property
    def effects(self) -> list[str]:
        return find_effects(b"\n".join(re.findall(rb"(?m)^\+(.*)", self.content)))


def find_effects(cmake: bytes) -> list[str]:
    """Find the names under which a patch's CMake code reports a change."""
    return [name.decode() for name in re.findall(rb"(?m)^\s*kiln_(?:changed|split)\(\s*([\w.-]+)[\s)]", cmake)]


def _read_plain_diff(path: Path) -> bytes:
    # vLLM's files end their lines with LF, whatever the editor that saved the patch does.
    content = path.read_bytes().replace(b"\r\n", b"\n").removesuffix(b"\n") + b"\n"
    # git takes a line that starts with a BOM for a comment. Patches joined by `cat` have one each.
    content = re.sub(b"(?m)^" + BOM_UTF8, b"", content)
    for pattern, what in _SPOILED.items():
        if re.search(pattern, content):
            raise InputError(f"{path} holds {what}.", _SAVE_AGAIN)
    # Copied from a terminal, every line is padded, even those that git never ends with a space.
    return content if re.search(rb"[^ \n]\n", content) else re.sub(rb" +\n", b"\n", content)


def read_patch(path: Path) -> Patch:
    if not path.is_file() or path.stat().st_size > MAX_PATCH_BYTES:
        raise InputError(f"{path} is not a patch file of at most 64 MiB.", "Check the path given to --patch.")
    return Patch(re.sub(r"^\d+-", "", make_presentable(path.stem)), _read_plain_diff(path))


def run_git_apply(patch: Patch, *options: str, tree: Path | None = None) -> CompletedProcess[str]:
    """Run it in `tree` or, with none, in a folder that belongs to no repository."""
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "given.patch")).write_bytes(patch.content)
        command: Command = ["git", "apply", "--whitespace=nowarn", *patch.placement, *options, file]
        return capture(command, make_git_environment(tree or file.parent), tree or file.parent)


@lru_cache(maxsize=32)
def list_touched_paths(patch: Patch) -> frozenset[str]:
    """List the files that it changes, adds or removes, under both names if it renames one."""
    runs = (run_git_apply(patch, "--numstat", "-z", *direction) for direction in ([], ["--reverse"]))
    return frozenset(line.split("\t", 2)[-1] for run in runs for line in run.stdout.split("\0") if line)


def require_diff(patch: Patch) -> None:
    """Refuse a diff that git cannot read. It fits no release, and the release must not get the blame."""
    if (listed := run_git_apply(patch, "--numstat")).returncode:
        message = f"The patch '{patch.name}' is not a diff that git can read:\n{listed.stderr.strip()}"
        raise InputError(message, _SAVE_AGAIN)
    if binary := re.search(rb"(?m)^Binary files (?!.*/__pycache__/)(.+) differ$", patch.content):
        raise InputError(
            f"The patch '{patch.name}' changes a binary file, and holds none of its data: {os.fsdecode(binary[1])}.",
            "Write it again with `git diff --binary`.",
        )
    if lone := re.search(rb"(?m)^Only in (.+): (.+\.(py|json|yaml|jinja|cuh?|h|hpp|cpp|cmake))$", patch.content):
        raise InputError(
            f"The patch '{patch.name}' names {os.fsdecode(lone[2])} as added or deleted, and holds none of its lines.",
            "Write it again with `diff -ruN`, or with `git diff`.",
        )
    if hunk := next((hunk for hunk in read_hunks(patch.content) if hunk.overflows), None):
        raise InputError(
            f"The hunk at line {hunk.line} of the patch '{patch.name}' has more lines than its header counts.",
            "Make the change in the source, and write the patch again with `git diff`.",
        )
