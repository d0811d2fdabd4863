"""Completing the staging folder, which then holds every file of the wheel."""

from pathlib import Path

from vllm_kiln.host.trees import copy_tree
from vllm_kiln.pipeline.finish.source_files import SourceFiles
from vllm_kiln.pipeline.libraries.place import Place, Supply
from vllm_kiln.pipeline.workspace.folder import Workspace
from vllm_kiln.records.plan import Plan
from vllm_kiln.sources.vllm import Source
from vllm_kiln.wheels.archive import open_wheel, unpack

_VERSION_MODULE = "vllm/_version.py"


def complete_staging(
    space: Workspace, compiled: Path, plan: Plan, source: Source, externals: Place, supply: Supply
) -> SourceFiles:
    """Add the compiled wheel, the source's other files and the externals', and say what gate 2 must find of them."""
    # A folder may also hold what an earlier build in it has made.
    made = {_VERSION_MODULE, *supply.dropped, *supply.origins}
    libraries = {unit.library for unit in plan.units}
    names = source.package_files()
    own = {name: space.source / name for name in names if name not in made and Path(name).name not in libraries}
    release = externals.changes.release if externals.changes else source.unpatched
    deleted = frozenset(release.package_files() if externals.wheel else ()) - {*names, *made}
    with open_wheel(compiled) as wheel:
        packed = set(wheel.namelist())
        unpack(wheel, packed, space.staging)
    # Upstream packages from a git checkout, where setuptools finds data files that it otherwise skips.
    copy_tree(space.source, space.staging, own.keys() - packed)
    externals.stage_files(space, {*packed, *own, *deleted, *supply.dropped, *supply.origins})
    return SourceFiles(own, deleted)
