"""The libraries of earlier builds, kept for a source that differs from theirs in nothing that is compiled."""

import shutil
from pathlib import Path

from vllm_kiln.base.files import hash_file, hash_text, write_atomically
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.base.values import Frozen
from vllm_kiln.cache.kinds import is_ours
from vllm_kiln.pipeline.workspace.folder import Workspace
from vllm_kiln.records.lock import Compilation, Pinned
from vllm_kiln.records.manifest import Reused
from vllm_kiln.records.plan import Plan
from vllm_kiln.wheels.archive import find_dist_info, open_wheel, unpack

_KIND = "libraries"
_KEPT_BUILDS = 8
_RECORD = "record.json"
_WHEEL = "compiled.whl"


class _Record(Frozen):
    published: Pinned
    # The hash of vLLM's own wheel, without the externals, and the members that CMake put into it.
    sha256: str
    installed: tuple[str, ...]


def name_libraries_entry(space: Workspace, compilation: Compilation, plan: Plan) -> str:
    """Hash all that decides the libraries' bytes. The source and its patches count by the files that they leave."""
    parts = (
        space.hash_compiled_inputs(plan.targets),
        plan.digest(),
        compilation.toolchain.digest(),
        compilation.cutlass.revision,
        [(pin.name, pin.revision) for pin in compilation.externals],
        {name: value for name, value in compilation.environment.items() if name != "VLLM_VERSION_OVERRIDE"},
    )
    return f"{_KIND}/{hash_text(repr(parts))[:16]}"


def _list_installed(space: Workspace, compiled: Path) -> tuple[str, ...]:
    with open_wheel(compiled) as wheel:
        files = ((name, space.source / name) for name in wheel.namelist() if not name.startswith(find_dist_info(wheel)))
        return tuple(name for name, file in files if not file.is_file() or file.read_bytes() != wheel.read(name))


def keep_libraries(space: Workspace, entry: str, compiled: Path, published: Pinned) -> None:
    """Keep those of a build that has passed gate 2. Only the builds that were made or reused last stay."""
    record = _Record(published=published, sha256=hash_file(compiled), installed=_list_installed(space, compiled))
    with space.cache.locked(entry) as folder:
        folder.mkdir(exist_ok=True)
        shutil.copyfile(compiled, folder / _WHEEL)
        write_atomically(folder / _RECORD, record.model_dump_json())
    ours = (file for file in folder.parent.glob(f"{'[0-9a-f]' * 16}/{_RECORD}") if is_ours(_KIND, file.parent))
    for old in sorted(ours, key=lambda file: -file.stat().st_mtime)[_KEPT_BUILDS:]:
        with space.cache.locked(f"{_KIND}/{old.parent.name}") as folder:
            shutil.rmtree(folder, ignore_errors=True)


def take_libraries(space: Workspace, entry: str) -> Reused | None:
    """Unpack them into `space.prebuilt`, if an earlier build had these very inputs and its files are sound."""
    if not (space.cache.root / entry).exists():
        return None
    with space.cache.locked(entry) as folder:
        try:
            record = _Record.model_validate_json((folder / _RECORD).read_bytes())
            if hash_file(folder / _WHEEL) != record.sha256:
                raise ValueError
        except (OSError, ValueError):
            get_reporter().warn(f"The libraries kept in {folder} are damaged, so they are built again.")
            return None
        with open_wheel(folder / _WHEEL) as wheel:
            unpack(wheel, record.installed, space.prebuilt)
        (folder / _RECORD).touch()
    return Reused(origin="build", wheel=record.published)
