"""The official libraries as the last build has left them, judged and made native, which the next one takes over."""

import shutil
from contextlib import suppress
from typing import Self

from vllm_kiln.base.files import write_atomically
from vllm_kiln.base.values import Frozen, MinorField
from vllm_kiln.host.trees import copy_tree
from vllm_kiln.native.assembler import choose_assembler_series, pin_assembler
from vllm_kiln.pipeline.libraries.place import Supply
from vllm_kiln.pipeline.workspace.folder import Workspace
from vllm_kiln.policy.arch import ArchField, find_cuda_for_ptx
from vllm_kiln.records.manifest import Origin
from vllm_kiln.wheels.package import Pins

_FILES = "files"
_RECORD = "record.json"


class SupplyRecord(Frozen):
    """This is all that a build needs to know of the supplied libraries once they are native."""

    # A hash of what decides them.
    key: str
    origins: dict[str, Origin]
    dropped: tuple[str, ...]
    # For each family, the arch of each of its units.
    archs: dict[str, tuple[ArchField, ...]]
    assembler: Pins
    # What the assembler was chosen by, if there was any PTX.
    series: MinorField | None
    assembled_for: tuple[ArchField, ...]

    @classmethod
    def of(cls, key: str, supply: Supply) -> Self:
        rewrite = supply.rewrite
        whole = [edit for edit in rewrite.edits if not edit.left_out]
        ptx_cuda = max((find_cuda_for_ptx(edit.image.isa) for edit in rewrite.assemblies), default=None)
        return cls(
            key=key,
            origins=dict(supply.origins),
            dropped=supply.dropped,
            archs={name: tuple(edit.arch for edit in whole if name in edit.families) for name in supply.families},
            assembler=rewrite.assembler,
            series=ptx_cuda and choose_assembler_series(ptx_cuda, rewrite.driver),
            assembled_for=tuple(rewrite.assembled_for),
        )

    def make_supply(self) -> Supply:
        """Make one that has no work left to do."""
        return Supply(self.origins, tuple(self.archs), dropped=self.dropped)


def read_kept_supply(space: Workspace, key: str, locked_assembler: Pins) -> SupplyRecord | None:
    """Read the record, if the libraries are those of `key` and were assembled with the ptxas that is pinned now."""
    record = None
    with suppress(OSError, ValueError):
        record = SupplyRecord.model_validate_json((space.supplied / _RECORD).read_bytes())
    if not record or record.key != key:
        return None
    assembler = locked_assembler or (record.series and pin_assembler(space.cache, record.series, record.assembled_for))
    return record if record.assembler == (assembler or ()) else None


def keep_supply(space: Workspace, record: SupplyRecord) -> None:
    """Keep the staging folder, which holds the supplied libraries with their rewrite done, and nothing else yet."""
    # The record goes first and comes last, since the seal also vouches for what Ctrl-C has left half done.
    (space.supplied / _RECORD).unlink(missing_ok=True)
    shutil.rmtree(space.supplied, ignore_errors=True)
    space.staging.mkdir(exist_ok=True)
    shutil.copytree(space.staging, space.supplied / _FILES)
    write_atomically(space.supplied / _RECORD, record.model_dump_json())


def stage_kept_supply(space: Workspace) -> None:
    copy_tree(space.supplied / _FILES, space.staging)
