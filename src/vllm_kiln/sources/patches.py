"""Patches to a private copy of vLLM. Each is applied, already present, or an error."""

import hashlib
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from email.parser import HeaderParser
from pathlib import Path
from typing import Literal

from vllm_kiln.errors import BuildError, InputError, did_you_mean
from vllm_kiln.files import shipped
from vllm_kiln.process import capture
from vllm_kiln.sources.git import git_environment
from vllm_kiln.targets.family import covers

MAX_PATCH_BYTES = 64 << 20
_FROM_SOURCE = "externals-from-source"


@dataclass(frozen=True)
class Patch:
    name: str
    content: bytes
    releases: str = ""
    opt_in: bool = False
    # Ours hold on to one line, with no context after it, so that they fit many releases.
    anchored: bool = False
    # The SHA-256 of the one source archive that it holds for.
    only_archive: str = ""

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()


def read_patch(path: Path) -> Patch:
    if not path.is_file() or path.stat().st_size > MAX_PATCH_BYTES:
        raise InputError(f"{path} is not a patch file of at most 64 MiB.", "Check the path given to --patch.")
    # vLLM's files end their lines with LF, whatever the editor that saved the patch does.
    content = path.read_bytes().replace(b"\r\n", b"\n").removesuffix(b"\n") + b"\n"
    header = HeaderParser().parsestr(content.decode("utf-8-sig", errors="replace"))
    name, archive = re.sub(r"^\d+-", "", path.stem), header.get("Only-Archive", "")
    return Patch(name, content, header.get("Applies-To", ""), "Opt-In" in header, only_archive=archive)


def every_shipped_patch() -> list[Patch]:
    return [replace(read_patch(path), anchored=True) for path in sorted(shipped("patches").glob("*.patch"))]


def shipped_patches(vllm: str, skipped: Collection[str] = (), added: Collection[str] = ()) -> list[Patch]:
    patches = {patch.name: patch for patch in every_shipped_patch() if patch.name != _FROM_SOURCE}
    for name in (*skipped, *added):
        if name not in patches:
            raise InputError(
                f"There is no patch '{name}'.", f"{did_you_mean(name, patches)}Choose from {', '.join(patches)}."
            )
        if name in added and not covers(patches[name].releases, vllm):
            raise InputError(f"The patch '{name}' is for vLLM {patches[name].releases}, not {vllm}.", "Leave it out.")
    wanted = (patch for patch in patches.values() if not patch.opt_in or patch.name in added)
    return [patch for patch in wanted if patch.name not in skipped and covers(patch.releases, vllm)]


def for_source_externals(patches: Iterable[Patch]) -> list[Patch]:
    swapped = next(patch for patch in every_shipped_patch() if patch.name == _FROM_SOURCE)
    return [swapped if patch.anchored and patch.name == "externals-from-release" else patch for patch in patches]


def apply_patch(patch: Patch, tree: Path, vllm: str) -> Literal["applied", "already present"]:
    file = tree.parent / "applying.patch"
    file.write_bytes(patch.content)
    command: list[str | Path] = ["git", "apply", "--whitespace=nowarn", file]
    command += ["--unidiff-zero"] if patch.anchored else []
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
