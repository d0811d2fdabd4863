"""Completing the staging folder, which then holds every file of the wheel."""

from pathlib import Path

from vllm_kiln.host.trees import copy_tree
from vllm_kiln.pipeline.finish.gate2 import SourceFiles
from vllm_kiln.pipeline.planned import Planned
from vllm_kiln.wheels.archive import open_wheel, unpack

_VERSION_MODULE = "vllm/_version.py"


def complete_staging(ready: Planned, compiled: Path) -> SourceFiles:
    """Add the compiled wheel, the source's other files and the externals', and say what gate 2 must find of them."""
    space = ready.workspace
    externals = ready.inputs.externals
    supplied = {*ready.supply.dropped, *ready.supply.origins}
    # A folder may also hold what an earlier build in it has made.
    made = {_VERSION_MODULE, *supplied}
    libraries = {unit.library for unit in ready.plan.units}
    names = ready.inputs.source.list_package_files()
    own = {name: space.source / name for name in names if name not in made and Path(name).name not in libraries}
    released = externals.get_baseline(ready.inputs.source).list_package_files() if externals.wheel else ()
    deleted = frozenset(released) - {*names, *made}
    with open_wheel(compiled) as wheel:
        packed = set(wheel.namelist())
        unpack(wheel, packed, space.staging)
    # Upstream packages from a git checkout, where setuptools finds data files that it otherwise skips.
    copy_tree(space.source, space.staging, own.keys() - packed)
    externals.stage_files(space, {*packed, *own, *deleted, *supplied})
    return SourceFiles(own, deleted)
