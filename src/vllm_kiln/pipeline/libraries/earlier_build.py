"""The wheels of earlier builds. One gives its libraries to a source that differs in nothing that is compiled."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vllm_kiln.base.files import hash_file, hash_text, replacing, write_atomically
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.base.values import Frozen
from vllm_kiln.cache.checksums import is_sound, record_checksum
from vllm_kiln.cache.kinds import is_ours
from vllm_kiln.gpus.target import VERSION_VARIABLE
from vllm_kiln.pipeline.workspace.folder import Workspace
from vllm_kiln.records.code import hash_code
from vllm_kiln.records.lock import Compilation, Pinned
from vllm_kiln.records.manifest import Manifest
from vllm_kiln.records.plan import Plan
from vllm_kiln.sources.compiled import is_compiled_input
from vllm_kiln.wheels.pack import COMPRESSOR

_KIND = "libraries"
_KEPT_BUILDS = 8
_RECORD = "record.json"
_WHEEL = "last.whl"


class Record(Frozen):
    # The wheel that the libraries were compiled for, and the members that CMake put into it.
    compiled_for: Pinned
    installed: tuple[str, ...]
    # The fingerprints of the files that went into them although they are not compiled inputs by name.
    also_compiled: dict[str, str]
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
        hash_code(),
        space.hash_compiled_inputs(plan.targets),
        also_read,
        plan.digest(),
        compilation.toolchain.digest(),
        compilation.cutlass.revision,
        space.list_header_wheels(compilation.taken),
        [(pin.name, pin.revision) for pin in compilation.externals],
        {name: value for name, value in compilation.environment.items() if name != VERSION_VARIABLE},
    )
    return f"{_KIND}/{hash_text(repr(parts))[:16]}"


def list_also_compiled(space: Workspace, files: Mapping[str, str]) -> dict[str, str]:
    """List the files that only the compile has shown to count, such as a header among the tests."""
    names = sorted(space.list_read_by_ninja() & files.keys())
    return {name: files[name] for name in names if not is_compiled_input(name)}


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
        record_checksum(folder / _RECORD)
    for old in _list_entries(space)[_KEPT_BUILDS:]:
        with space.cache.locked(old) as folder:
            shutil.rmtree(folder, ignore_errors=True)


def _copy_out(space: Workspace, folder: Path) -> Earlier:
    if not is_sound(folder / _RECORD):
        raise ValueError
    record = Record.model_validate_json((folder / _RECORD).read_bytes())
    if hash_file(shutil.copyfile(folder / _WHEEL, space.earlier_wheel)) != record.manifest.wheel.sha256:
        raise ValueError
    return Earlier(space.earlier_wheel, record)


def take_earlier(space: Workspace, entry: str, files: Mapping[str, str]) -> Earlier | None:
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
    return earlier if earlier.record.also_compiled.items() <= files.items() else None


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
