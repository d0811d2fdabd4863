"""The outcomes as JUnit XML, which CI services show as tests."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from vllm_kiln.base.findings import Finding
from vllm_kiln.workflows.matrix.outcome import CellOutcome

# XML 1.0 cannot hold these even as references, and a compiler's colours are among them.
_FORBIDDEN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def _describe(findings: Iterable[Finding]) -> str:
    parts = ((f"{finding.id}: {finding.message}", *finding.evidence, finding.remedy) for finding in findings)
    return "\n".join(line for lines in parts for line in lines if line)


def _add_case(suite: Element, outcome: CellOutcome) -> None:
    case = SubElement(suite, "testcase", classname=outcome.profile, name=outcome.name, time=str(outcome.seconds))
    reason = (outcome.reason or "").partition("\n")[0]
    if outcome.status == "failed":
        SubElement(case, "failure", message=reason).text = _describe(outcome.findings)
    elif outcome.status == "skipped":
        SubElement(case, "skipped", message=reason)
    elif outcome.status == "pending":
        SubElement(case, "error", message="The run stopped before this cell ended.")
    else:
        SubElement(case, "system-out").text = f"{outcome.status}: {outcome.wheel or f'vLLM {outcome.version}'}"


def render_junit(outcomes: Sequence[CellOutcome], index_findings: Sequence[Finding] = ()) -> str:
    """Write a case for each cell, and one more if the index could not be published."""
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name="vllm-kiln matrix")
    for outcome in outcomes:
        _add_case(suite, outcome)
    if errors := [finding for finding in index_findings if finding.severity == "error"]:
        case = SubElement(suite, "testcase", classname="index", name="index", time="0")
        SubElement(case, "failure", message=errors[-1].message).text = _describe(errors)
    counts = Counter(element.tag for element in suite.iter())
    for total, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(total, str(counts[tag]))
    suite.set("time", f"{sum(outcome.seconds for outcome in outcomes):.1f}")
    indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + _FORBIDDEN.sub("?", tostring(root, encoding="unicode")) + "\n"
