"""The one shape in which every check reports."""

from collections.abc import Iterable
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator

from vllm_kiln.base.redaction import make_presentable, redact
from vllm_kiln.base.values import Frozen

Severity = Literal["error", "warning", "note"]
_Text = Annotated[str, AfterValidator(make_presentable)]


class Finding(Frozen):
    id: str
    severity: Severity
    message: _Text
    remedy: _Text = ""
    evidence: tuple[_Text, ...] = ()

    @classmethod
    def of(cls, severity: Severity, id_: str, message: str, remedy: str = "", evidence: Iterable[str] = ()) -> Self:
        return cls(id=id_, severity=severity, message=message, remedy=remedy, evidence=tuple(evidence))

    @classmethod
    def error(cls, id_: str, message: str, remedy: str = "", evidence: Iterable[str] = ()) -> Self:
        return cls.of("error", id_, message, remedy, evidence)

    @classmethod
    def warning(cls, id_: str, message: str, remedy: str = "", evidence: Iterable[str] = ()) -> Self:
        return cls.of("warning", id_, message, remedy, evidence)

    @classmethod
    def note(cls, id_: str, message: str, remedy: str = "", evidence: Iterable[str] = ()) -> Self:
        return cls.of("note", id_, message, remedy, evidence)


def has_errors(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def sort_by_severity(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: get_args(Severity).index(finding.severity))


def sample(lines: Iterable[str], most: int = 3) -> tuple[str, ...]:
    """Take the first few distinct lines, short enough to read, and add a count of the rest."""
    distinct = list(dict.fromkeys(lines))
    shown = [line if len(line) <= 200 else line[:200] + "..." for line in map(redact, distinct[:most])]
    return (*shown, f"and {len(distinct) - most} more") if len(distinct) > most else tuple(shown)
