"""What the compile has left of each unit: its PTX, and the files that it read."""

import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

from vllm_kiln.base.errors import BuildError
from vllm_kiln.pipeline.workspace.folder import Workspace
from vllm_kiln.pipeline.workspace.journal import read_journal
from vllm_kiln.pipeline.workspace.launcher import name_ptx_archive


@dataclass(frozen=True)
class CubinSource:
    """This says where one cubin of our wheel came from."""

    archive: Path
    member: str
    # By their paths in the source.
    sources: frozenset[str]
    reads_cutlass: bool

    def read_ptx(self) -> bytes:
        with zipfile.ZipFile(self.archive) as archive:
            return archive.read(self.member)


def _list_objects(space: Workspace) -> list[Path]:
    events = read_journal(space.journal).values()
    return [file for event in events if event.unit.endswith(".cu") and (file := space.build / event.object).is_file()]


def _is_sound(archive: Path) -> bool:
    try:
        with zipfile.ZipFile(archive) as opened:
            return opened.testzip() is None
    except (OSError, zipfile.BadZipFile, zlib.error):
        return False


def drop_objects_without_ptx(space: Workspace) -> None:
    """Have ninja make them again, since an earlier run of this build may have left them with none."""
    for object_ in _list_objects(space):
        if not _is_sound(archive := name_ptx_archive(space.ptx, object_)):
            archive.unlink(missing_ok=True)
            object_.unlink()


def read_cubin_sources(space: Workspace) -> dict[str, CubinSource]:
    """Find each cubin's origin, under its SHA-256."""
    read = space.read_dependencies()
    cutlass = (space.root / "cutlass", space.cutlass)
    origins: dict[str, CubinSource] = {}
    for object_ in _list_objects(space):
        if not (archive := name_ptx_archive(space.ptx, object_)).exists():
            continue  # The unit is left out, and has no device code.
        if not _is_sound(archive):
            raise BuildError(f"{archive} is damaged.", "Run the same command again, which makes it anew.")
        files = read.get(object_, set())
        sources = frozenset(str(file.relative_to(space.source)) for file in files if file.is_relative_to(space.source))
        reads_cutlass = any(file.is_relative_to(folder) for file in files for folder in cutlass)
        with zipfile.ZipFile(archive) as opened:
            origins |= {member: CubinSource(archive, member, sources, reads_cutlass) for member in opened.namelist()}
    return origins
