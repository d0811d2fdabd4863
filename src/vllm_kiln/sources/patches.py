"""Patches to a private copy of vLLM. Each is applied, already present, or an error."""

import hashlib
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from email.parser import HeaderParser
from pathlib import Path
from typing import Literal

from vllm_kiln.errors import BuildError, InputError, did_you_mean
from vllm_kiln.files import shipped
from vllm_kiln.process import capture
from vllm_kiln.sources.git import git_environment
from vllm_kiln.targets.family import covers

MAX_PATCH_BYTES = 64 << 20


@dataclass(frozen=True)
class Patch:
    name: str
    content: bytes
    releases: str = ""

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()


def read_patch(path: Path) -> Patch:
    if not path.is_file() or path.stat().st_size > MAX_PATCH_BYTES:
        raise InputError(f"{path} is not a patch file of at most 64 MiB.", "Check the path given to --patch.")
    # vLLM's files end their lines with LF, whatever the editor that saved the patch does.
    content = path.read_bytes().replace(b"\r\n", b"\n").removesuffix(b"\n") + b"\n"
    header = HeaderParser().parsestr(content.decode("utf-8-sig", errors="replace"))
    return Patch(re.sub(r"^\d+-", "", path.stem), content, header.get("Applies-To", ""))


def select_patches(vllm: str, skipped: Collection[str] = (), extra: Iterable[Path] = ()) -> list[Patch]:
    builtin = [read_patch(path) for path in sorted(shipped("patches").glob("*.patch"))]
    names = [patch.name for patch in builtin]
    for name in skipped:
        if name not in names:
            raise InputError(
                f"There is no patch '{name}'.", f"{did_you_mean(name, names)}Choose from {', '.join(names)}."
            )
    chosen = [patch for patch in builtin if patch.name not in skipped and covers(patch.releases, vllm)]
    # The user's come first, since they are written against upstream's files.
    return [*map(read_patch, extra), *chosen]


def apply_patch(patch: Patch, tree: Path, vllm: str) -> Literal["applied", "already present"]:
    file = tree.parent / "applying.patch"
    file.write_bytes(patch.content)
    command: list[str | Path] = ["git", "apply", "--unidiff-zero", "--whitespace=nowarn", file]
    env = git_environment(tree)
    if capture([*command, "--reverse", "--check"], env, tree).returncode == 0:
        return "already present"
    result = capture(command, env, tree)
    if result.returncode:
        raise BuildError(
            f"The patch '{patch.name}' does not fit vLLM {vllm}:\n{result.stderr.strip()}",
            "Update the patch for this version, or choose another release with --vllm.",
        )
    return "applied"
