"""The one shape in which every check reports."""

from collections.abc import Iterable
from typing import Literal, get_args

from vllm_kiln.model import Frozen

Severity = Literal["error", "warning", "note"]


class Finding(Frozen):
    id: str
    severity: Severity
    message: str
    remedy: str = ""
    evidence: tuple[str, ...] = ()


def has_errors(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def gravest_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: get_args(Severity).index(finding.severity))


def sample(lines: Iterable[str], most: int = 3) -> tuple[str, ...]:
    """The first few distinct lines, short enough to read, and a count of the rest."""
    distinct = list(dict.fromkeys(lines))
    shown = [line if len(line) <= 200 else line[:200] + "..." for line in distinct[:most]]
    return (*shown, f"and {len(distinct) - most} more") if len(distinct) > most else tuple(shown)
