"""What setup.py adds to the source's files and the libraries: the metadata, and whatever else it generates."""

import os
import shutil
from pathlib import Path

from uv import find_uv_bin

from vllm_kiln.base.errors import BuildError
from vllm_kiln.base.process import Command, read_tail
from vllm_kiln.base.values import Frozen, Minor
from vllm_kiln.gpus.target import VERSION_VARIABLE
from vllm_kiln.pipeline.workspace.folder import Workspace
from vllm_kiln.pipeline.workspace.tree import Changes, Tree
from vllm_kiln.pipeline.workspace.watch import watching
from vllm_kiln.sources.vllm import PACKAGE

VERSION_MODULE = f"{PACKAGE}/_version.py"
# The newest stable ABI that any of vLLM's extensions asks for.
_STABLE_ABI = Minor(3, 11)


class Packaging(Frozen):
    version: str
    # The files that setup.py has read, or None if that could not be observed.
    opened: frozenset[str] | None
    # A hash of the command with which it would start CMake. vllm/envs.py has a say in that, for example.
    cmake_command: str

    def holds_after(self, space: Workspace, changes: Changes) -> bool:
        is_read = bool(changes.edited) if self.opened is None else not self.opened.isdisjoint(changes.edited)
        return self.version == space.environment()[VERSION_VARIABLE] and not is_read and not changes.added_or_removed


def find_bare_wheel(space: Workspace) -> Path:
    return next(space.packaging.glob("*.whl"))


def package(space: Workspace, tree: Tree) -> Packaging:
    """Have vLLM's own backend make a bare wheel, which has no library and none of the source's `vllm/` folder."""
    # setuptools trusts what an earlier run has left.
    for stale in (space.packaging, space.source / "build", *space.source.glob("*.egg-info")):
        shutil.rmtree(stale, ignore_errors=True)
    space.packaging.mkdir()
    ours = (name for name in tree.fingerprints if name.startswith(f"{PACKAGE}/") and name != VERSION_MODULE)
    (space.packaging / "files.txt").write_bytes(os.fsencode("\0".join(ours)))
    abi = min(space.target.python, _STABLE_ABI)
    command: Command = [
        *(find_uv_bin(), "build", "--wheel", "--no-build-isolation"),
        *("--python", space.toolchain.python, "--out-dir", space.packaging),
        f"-C--build-option=--plat-name={space.target.platform_tag}",
        f"-C--build-option=--py-limited-api=cp{abi.major}{abi.minor}",
    ]
    env = space.environment() | {"KILN_PACKAGING": str(space.packaging)}
    with watching(space.source, (name for name in tree.fingerprints if ".egg-info/" not in name)) as opened:
        if space.run(command, env):
            message = f"vLLM's setup.py could not package it:\n{read_tail(space.log)}"
            raise BuildError(message, f"The full log is {space.log}")
    return Packaging(
        version=env[VERSION_VARIABLE],
        opened=frozenset(tree.fingerprints.keys() & opened.names) if opened.is_complete else None,
        cmake_command=(space.packaging / "cmake.txt").read_text(),
    )
