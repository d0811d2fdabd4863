"""Public reports of wrong results from kernels that were made from the official wheel's PTX."""

from collections.abc import Iterable
from pathlib import Path

from vllm_kiln.base.documents import read_builtin_list
from vllm_kiln.base.values import Frozen
from vllm_kiln.policy.arch import Arch, ArchField


class PtxReport(Frozen):
    family: str
    gpus: tuple[ArchField, ...]
    effect: str
    source: str

    def __str__(self) -> str:
        return f"{self.family} from PTX was reported to give {self.effect} on this GPU ({self.source})"


def find_ptx_reports(gpus: Iterable[Arch]) -> list[PtxReport]:
    present = {gpu.capability for gpu in gpus}
    reports = read_builtin_list(PtxReport, Path(__file__).with_name("reports.toml"), "report")
    return [report for report in reports if present & {gpu.capability for gpu in report.gpus}]
