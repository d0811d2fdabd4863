"""CMake's own answer: each unit that it will compile, and for which archs."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from scikit_build_core.file_api.model.codemodel import CodeModel, Target
from scikit_build_core.file_api.model.common import Paths
from scikit_build_core.file_api.query import stateless_query
from scikit_build_core.file_api.reply import load_reply_dir

from vllm_kiln.base.errors import BuildError
from vllm_kiln.base.process import read_tail
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.pipeline.workspace.folder import Workspace
from vllm_kiln.pipeline.workspace.launcher import MERGED
from vllm_kiln.policy.arch import Arch
from vllm_kiln.records.plan import PIECES, Plan, Unit
from vllm_kiln.sources.patches import Patch
from vllm_kiln.sources.shipped import ShippedPatch


def _parse_archs(flags: str, kind: str) -> tuple[Arch, ...]:
    codes = " ".join(re.findall(r"\bcode=(\S+)", flags))
    return tuple(sorted({Arch.parse(name) for name in re.findall(rf"{kind}_\d+[af]?", codes)}))


def _read_included_sources(root: Path, source: Path) -> tuple[str, ...]:
    text = (root / source).read_text() if source.parent.as_posix() in (MERGED, PIECES) else ""
    return tuple(f"csrc/{name}" for name in re.findall(r'^#include "(.+)"', text, re.MULTILINE))


def _find_scripted_sources(target: Target, paths: Paths) -> Iterator[str]:
    """Find the C++ sources that the target's custom commands depend on. Only ninja's file lists those."""
    rules = (source.path for source in target.sources if source.path.suffix == ".rule")
    for output in {os.path.relpath(paths.source / rule.with_suffix(""), paths.build) for rule in rules}:
        edge = re.search(rf"(?m)^build {re.escape(output)}[ :].*", (paths.build / "build.ninja").read_text())
        yield from re.findall(rf" {re.escape(str(paths.source))}/(\S+\.c(?:pp|c|xx))\b", edge[0] if edge else "")


def _read_codemodel(reply: Path) -> CodeModel:
    if codemodel := load_reply_dir(reply).reply.codemodel_v2:
        return codemodel
    raise BuildError("CMake did not describe the build's targets.", f"Delete {reply}, and run the same command again.")


def read_flag_sets(workspace: Workspace) -> dict[str, tuple[str, ...]]:
    """Read each source's flags, definitions and include folders."""
    return {
        str(target.sources[index].path): (
            *(fragment.fragment for fragment in group.compileCommandFragments),
            *(definition.define for definition in group.defines),
            *(str(include.path) for include in group.includes),
        )
        for target in _read_codemodel(stateless_query(workspace.build)).configurations[0].targets
        for group in target.compileGroups
        for index in group.sourceIndexes
    }


def read_plan(reply: Path, profile: Profile) -> Plan:
    codemodel = _read_codemodel(reply)
    catalogue = profile.catalogue
    # A utility target installs an external project's Python files.
    kinds = ("MODULE_LIBRARY", "UTILITY")
    targets = [
        target
        for target in codemodel.configurations[0].targets
        if target.type in kinds and profile.has_use_for(catalogue.classify_library(target.name))
    ]

    def list_units() -> Iterator[Unit]:
        for target in targets:
            library = str(target.nameOnDisk)
            if target.type == "UTILITY":
                family = catalogue.classify_library(target.name).name
                for name in sorted(_find_scripted_sources(target, codemodel.paths)):
                    yield Unit(source=name, library=target.name, family=family, cuda=False, scripted=True)
            for source in target.sources:
                if source.compileGroupIndex is None:
                    continue
                group = target.compileGroups[source.compileGroupIndex]
                flags = " ".join(fragment.fragment for fragment in group.compileCommandFragments)
                merges = _read_included_sources(codemodel.paths.source, source.path)
                known_by = merges[0] if merges else str(source.path)
                cuda = group.language == "CUDA"
                yield Unit(
                    source=str(source.path),
                    library=library,
                    family=catalogue.classify_source(library, known_by, profile.reachable).name,
                    cuda=cuda,
                    sass=_parse_archs(flags, "sm"),
                    ptx=_parse_archs(flags, "compute"),
                    merges=merges,
                    unknown=cuda and not catalogue.knows_source(library, known_by),
                )

    return Plan(targets=tuple(target.name for target in targets), units=tuple(list_units()))


def configure(workspace: Workspace) -> Plan:
    """Let vLLM's setup.py run CMake as it always does, and stop it there."""
    reply = stateless_query(workspace.build)
    shutil.rmtree(reply, ignore_errors=True)
    if workspace.run([workspace.toolchain.python, "setup.py", "build_ext"], workspace.environment()):
        text = read_tail(workspace.log, 200)
        errors = re.findall(r"^CMake Error.*\n(?:(?: .*)?\n)*", text + "\n", re.MULTILINE)
        raise BuildError(
            f"CMake could not configure vLLM {workspace.target.vllm}:\n"
            + (errors[0].strip() if errors else read_tail(workspace.log)),
            f"The full log is {workspace.log}",
        )
    return read_plan(reply, workspace.target.profile)


def find_idle_patches(workspace: Workspace, patches: Iterable[Patch | ShippedPatch]) -> list[str]:
    """Name the patches whose CMake code was in place when CMake last ran, and changed nothing."""
    log = workspace.build / "kiln-effects.txt"
    changed = set(log.read_text().split()) if log.exists() else set()
    return [patch.name for patch in patches if patch.effects and changed.isdisjoint(patch.effects)]
