"""Adding the good cells' wheels to an index."""

from collections.abc import Sequence
from pathlib import Path

from vllm_kiln.base.findings import Finding
from vllm_kiln.cli.output import err, say
from vllm_kiln.workflows.index.publish import IndexUpdate, publish_index
from vllm_kiln.workflows.matrix.outcome import CellOutcome, error_findings


def _tell_removed(done: IndexUpdate) -> None:
    for path in done.removed:
        say(str(path), err, "removed")


def require_index(index: Path, keep: int) -> None:
    """Refuse a folder that cannot be the index now, and not after hours of compiling."""
    _tell_removed(publish_index([], index, keep))


def publish_cells(outcomes: Sequence[CellOutcome], index: Path, keep: int) -> tuple[Finding, ...]:
    """A failure comes back as findings, so that the cells are still reported."""
    try:
        done = publish_index([it.wheel for it in outcomes if it.wheel], index, keep)
    except Exception as error:
        return error_findings(error)
    _tell_removed(done)
    unlisted = (it.name for it in outcomes if it.wheel and it.sha256 not in done.catalogue.listed)
    why = f"it keeps the newest {keep} of a profile"
    return tuple(
        Finding.warning("not-listed", f"The index does not list the wheel of {name}: {why}.", "Raise --keep.")
        for name in unlisted
    )
