"""One verdict from those on each of several GPUs."""

from collections import Counter
from collections.abc import Iterator, Mapping

from vllm_kiln.base.findings import Finding, sort_by_severity
from vllm_kiln.records.report import FamilyResult, FeatureResult, GpuResult, Report, Verdict

_BEST_FIRST: tuple[Verdict, ...] = ("works", "slow to start", "not on this GPU", "left out", "unknown", "fails")


def _find_worst_family(name: str, reports: Mapping[str, Report]) -> FamilyResult:
    """Find how a family is on the GPU that it serves worst, of those that use it."""
    results = (report.families[name] for report in reports.values() if name in report.families)
    return max(results, key=lambda result: (_BEST_FIRST.index(result.verdict), result.status.rank))


def _find_worst_feature(name: str, reports: Mapping[str, Report]) -> FeatureResult:
    """Find how a feature is at worst. The note names the GPU, unless all agree."""
    results = {gpu: report.features[name] for gpu, report in reports.items()}
    gpu, worst = max(results.items(), key=lambda item: (_BEST_FIRST.index(item[1].verdict), bool(item[1].note)))
    if len(set(results.values())) == 1:
        return worst
    return FeatureResult(verdict=worst.verdict, note=f"on {gpu}: {worst.note}")


def _join_findings(reports: Mapping[str, Report]) -> Iterator[Finding]:
    """Name the GPU in each finding that does not hold for all."""
    for gpu, report in reports.items():
        for finding in report.findings:
            is_common = all(finding in other.findings for other in reports.values())
            yield finding if is_common else finding.model_copy(update={"message": f"On {gpu}: {finding.message}"})


def join_reports(reports: Mapping[str, Report]) -> Report:
    first = next(iter(reports.values()))
    families = dict.fromkeys(name for report in reports.values() for name in report.families)
    gpus = {gpu: GpuResult(ok=own.ok, families=own.families, features=own.features) for gpu, own in reports.items()}
    whole = {
        "ok": all(report.ok for report in reports.values()),
        "families": {name: _find_worst_family(name, reports) for name in families},
        "features": {name: _find_worst_feature(name, reports) for name in first.features},
        "findings": tuple(sort_by_severity(dict.fromkeys(_join_findings(reports)))),
        "gpus": gpus,
        "compilers": dict(sum((Counter(report.compilers) for report in reports.values()), Counter[str]())),
    }
    return first.model_copy(update=whole)
