"""What a cell's folder remembers of its last good build."""

import os
from pathlib import Path
from typing import Literal

from pydantic import Field

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.files import has_pattern, write_atomically
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.base.values import Frozen, is_unset
from vllm_kiln.pipeline.finish.deliver import is_our_record
from vllm_kiln.pipeline.request import Request
from vllm_kiln.records.lock import LOCK
from vllm_kiln.records.manifest import MANIFEST
from vllm_kiln.records.stored import find_record_prefix, read_published
from vllm_kiln.workflows.matrix import STATE

_OPENING = r'\A\W*"format":\s*\d+,\s*"inputs":'


class State(Frozen):
    format: Literal[1] = 1
    # None if the inputs moved while it was built, so that it matches no later run.
    inputs: str | None
    source: str
    version: str
    commit: str = Field("", exclude_if=is_unset)
    units: int
    wheel: str = Field(pattern=r"^[^/]+\.whl$")
    sha256: str
    rehearsed: bool = Field(False, exclude_if=is_unset)
    compared: bool = Field(False, exclude_if=is_unset)

    def is_made_from(self, digest: str, request: Request) -> bool:
        is_checked = (self.rehearsed or not request.rehearse) and (self.compared or not request.compare)
        return is_checked and self.inputs == digest

    def is_published(self, folder: Path) -> bool:
        """Say whether the wheel is still there with this hash, and its lock and manifest too."""
        wheel = folder / self.wheel
        try:
            return read_published(wheel, find_record_prefix(wheel) or "")[0].wheel.sha256 == self.sha256
        except (InputError, FileNotFoundError):
            return False


def read_state(folder: Path) -> State | None:
    """Give None for a state that is missing or damaged, so that the cell is built again."""
    try:
        return State.model_validate_json((folder / STATE).read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def write_state(folder: Path, state: State) -> None:
    earlier = read_state(folder)
    path = folder / STATE
    if os.path.lexists(path) and not earlier and not has_pattern(path, _OPENING):
        get_reporter().warn(f"{path} is not vllm-kiln's. Until it is moved away, this cell is built on every run.")
        return
    write_atomically(path, state.model_dump_json(indent=1) + "\n")
    # Or `latest` would pile up wheels. An index is what keeps earlier ones.
    if earlier and earlier.wheel != state.wheel:
        records = filter(is_our_record, (folder / f"{earlier.wheel}.{name}" for name in (LOCK, MANIFEST)))
        for file in filter(Path.is_file, (folder / earlier.wheel, *records)):
            file.unlink()
            get_reporter().step(f"Removed {file}")
