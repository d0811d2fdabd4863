"""Filling the staging folder with every file of the wheel that the source does not have."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from vllm_kiln.host.trees import copy_tree, list_tree_files
from vllm_kiln.pipeline.finish.gate2 import SourceFiles
from vllm_kiln.pipeline.follow.packaging import VERSION_MODULE, find_bare_wheel
from vllm_kiln.pipeline.libraries.kept_supply import keep_supply, stage_kept_supply
from vllm_kiln.pipeline.planned import Planned
from vllm_kiln.sources.vllm import PACKAGE
from vllm_kiln.wheels.archive import open_wheel, unpack
from vllm_kiln.wheels.pack import require_torch


@dataclass(frozen=True)
class Staged:
    # It has the libraries, the external projects' files, vllm/_version.py and the .dist-info folder.
    folder: Path
    wheel_name: str
    # What CMake has installed.
    installed: tuple[str, ...]
    # The source's own files, which stay where they are.
    files: SourceFiles


def _stage_installed(ready: Planned) -> tuple[str, ...]:
    space = ready.workspace
    if ready.earlier:
        with open_wheel(ready.earlier.wheel) as wheel:
            unpack(wheel, ready.earlier.record.installed, space.staging)
        return ready.earlier.record.installed
    installed = () if ready.reused else tuple(list_tree_files(space.installed))
    copy_tree(space.installed, space.staging, installed)
    shutil.rmtree(space.installed, ignore_errors=True)
    return installed


def complete_staging(ready: Planned) -> Staged:
    """Add the rest to the supplied libraries, once those are native and ours are compiled."""
    space = ready.workspace
    externals = ready.inputs.externals
    if ready.is_supply_kept:
        stage_kept_supply(space)
    else:
        keep_supply(space, ready.supply_record)
    supplied = {*ready.supply.dropped, *ready.supply.origins}
    # A folder may also hold what an earlier build in it has made.
    made = {VERSION_MODULE, *supplied}
    libraries = {unit.library for unit in ready.plan.units}
    names = [name for name in ready.tree.fingerprints if name.startswith(f"{PACKAGE}/")]
    own = {name: space.source / name for name in names if name not in made and name.rpartition("/")[2] not in libraries}
    released = externals.get_baseline(ready.inputs.source).list_package_files() if externals.wheel else ()
    deleted = frozenset(released) - {*names, *made}
    with open_wheel(bare := find_bare_wheel(space)) as wheel:
        unpack(wheel, packed := wheel.namelist(), space.staging)
    installed = _stage_installed(ready)
    externals.stage_files(space, {*packed, *installed, *own, *deleted, *supplied})
    if ready.inputs.request.own.python or ready.inputs.request.torch:
        # vLLM's own pin would make an installer replace the torch that the wheel was built against.
        require_torch(space.staging, Version(space.toolchain.pins.versions()["torch"]).public)
    return Staged(space.staging, bare.name, installed, SourceFiles(own, deleted))
