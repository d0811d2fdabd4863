"""What became of a cell."""

from pathlib import Path
from typing import Literal, Self

from vllm_kiln.base.errors import convert_error
from vllm_kiln.base.findings import Finding
from vllm_kiln.base.values import Frozen
from vllm_kiln.workflows.matrix.cells import Cell

Status = Literal["built", "unchanged", "planned", "skipped", "failed", "pending"]


class CellOutcome(Frozen):
    name: str
    profile: str
    # As the file asks for it, and what that came to.
    vllm: str
    version: str | None = None
    commit: str | None = None
    retarget: bool = False
    status: Status = "pending"
    reason: str | None = None
    findings: tuple[Finding, ...] = ()
    seconds: float = 0
    units_planned: int | None = None
    # By the compiler in this run, so not counting ccache's hits.
    units_compiled: int = 0
    wheel: Path | None = None
    sha256: str | None = None
    log: Path | None = None

    @classmethod
    def pending(cls, cell: Cell) -> Self:
        return cls(name=cell.name, profile=cell.request.profile.name, vllm=cell.wanted.shown, retarget=cell.retarget)

    def copy_with(self, **changes: object) -> Self:
        return self.model_copy(update=changes)

    def record_failure(self, error: Exception) -> Self:
        findings = convert_error(error).list_findings()
        return self.copy_with(status="failed", reason=findings[-1].message, findings=findings)
