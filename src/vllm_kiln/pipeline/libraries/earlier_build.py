"""The wheels of earlier builds. One gives its libraries to a source that differs in nothing that is compiled."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vllm_kiln.base.files import hash_file, hash_text, replacing, write_atomically
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.base.values import Frozen
from vllm_kiln.cache.kinds import is_ours
from vllm_kiln.pipeline.workspace.folder import VERSION, Workspace
from vllm_kiln.records.lock import Compilation, Pinned
from vllm_kiln.records.manifest import Manifest
from vllm_kiln.records.plan import Plan
from vllm_kiln.wheels.pack import COMPRESSOR

_KIND = "libraries"
_KEPT_BUILDS = 8
_RECORD = "record.json"
_WHEEL = "last.whl"


class Record(Frozen):
    # The wheel that the libraries were compiled for, and the members that CMake put into it.
    compiled_for: Pinned
    installed: tuple[str, ...]
    # Of the last wheel that was published with them, which lies beside the record, and a hash of all its inputs.
    manifest: Manifest
    inputs: str
    compressor: str = COMPRESSOR


@dataclass(frozen=True)
class Earlier:
    """This is a checked copy, in the work folder, of a wheel that has passed gate 2."""

    wheel: Path
    record: Record

    @property
    def is_compressed_alike(self) -> bool:
        return self.record.compressor == COMPRESSOR


def name_libraries_entry(space: Workspace, compilation: Compilation, plan: Plan, also_read: Mapping[str, str]) -> str:
    """Hash all that decides the libraries' bytes. The source and its patches count by the files that they leave."""
    parts = (
        list(Record.model_fields),  # An entry of another form is then not taken for a damaged one.
        space.hash_compiled_inputs(plan.targets),
        also_read,
        plan.digest(),
        compilation.toolchain.digest(),
        compilation.cutlass.revision,
        [(pin.name, pin.revision) for pin in compilation.externals],
        {name: value for name, value in compilation.environment.items() if name != VERSION},
    )
    return f"{_KIND}/{hash_text(repr(parts))[:16]}"


def _list_entries(space: Workspace) -> list[str]:
    """List them, with the one that was used last in front."""
    records = space.cache.root.glob(f"{_KIND}/{'[0-9a-f]' * 16}/{_RECORD}")
    ours = sorted((file for file in records if is_ours(_KIND, file.parent)), key=lambda file: -file.stat().st_mtime)
    return [f"{_KIND}/{file.parent.name}" for file in ours]


def keep_wheel(space: Workspace, entry: str, wheel: Path, record: Record) -> None:
    """Keep a wheel that has passed gate 2. Only the entries that were made or used last stay."""
    with space.cache.locked(entry) as folder:
        with replacing(folder / _WHEEL) as partial:
            shutil.copyfile(wheel, partial)
        write_atomically(folder / _RECORD, record.model_dump_json())
    for old in _list_entries(space)[_KEPT_BUILDS:]:
        with space.cache.locked(old) as folder:
            shutil.rmtree(folder, ignore_errors=True)


def _copy_out(space: Workspace, folder: Path) -> Earlier:
    record = Record.model_validate_json((folder / _RECORD).read_bytes())
    if hash_file(shutil.copyfile(folder / _WHEEL, space.earlier_wheel)) != record.manifest.wheel.sha256:
        raise ValueError
    return Earlier(space.earlier_wheel, record)


def take_earlier(space: Workspace, entry: str) -> Earlier | None:
    """Take the wheel of a build that had these very compiled inputs, if its files are sound."""
    if not (space.cache.root / entry).exists():
        return None
    with space.cache.locked(entry) as folder:
        try:
            earlier = _copy_out(space, folder)
        except (OSError, ValueError):
            get_reporter().warn(f"The libraries kept in {folder} are damaged, so they are built again.")
            return None
        (folder / _RECORD).touch()
    return earlier


def take_latest(space: Workspace) -> Earlier | None:
    """Take the profile's last wheel, which has most of the next one's files, compressed already."""
    for entry in _list_entries(space):
        with space.cache.locked(entry) as folder, suppress(OSError, ValueError):
            if (
                Record.model_validate_json((folder / _RECORD).read_bytes()).manifest.profile
                == space.target.profile.name
            ):
                return _copy_out(space, folder)
    return None
