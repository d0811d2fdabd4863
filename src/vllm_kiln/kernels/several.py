"""One verdict from those on each of several GPUs."""

from collections.abc import Mapping, Sequence

from vllm_kiln.base.findings import Finding, gravest_first
from vllm_kiln.records.report import FamilyResult, FeatureResult, GpuResult, Verdict

_BEST_FIRST: tuple[Verdict, ...] = ("works", "slow to start", "not on this GPU", "left out", "unknown", "fails")


def worst_families(gpus: Mapping[str, GpuResult]) -> dict[str, FamilyResult]:
    """Each family as it is on the GPU that it serves worst, of those that use it."""
    found: dict[str, list[FamilyResult]] = {}
    for gpu in gpus.values():
        for name, result in gpu.families.items():
            found.setdefault(name, []).append(result)
    return {
        name: max(results, key=lambda it: (_BEST_FIRST.index(it.verdict), it.status.rank))
        for name, results in found.items()
    }


def worst_features(gpus: Mapping[str, GpuResult]) -> dict[str, FeatureResult]:
    """The note names the GPU, unless all agree."""

    def worst(feature: str) -> FeatureResult:
        results = {name: gpu.features[feature] for name, gpu in gpus.items()}
        name, result = max(results.items(), key=lambda item: (_BEST_FIRST.index(item[1].verdict), bool(item[1].note)))
        if len(set(results.values())) == 1:
            return result
        return FeatureResult(verdict=result.verdict, note=f"on {name}: {result.note}")

    return {feature: worst(feature) for feature in next(iter(gpus.values())).features}


def joined_findings(findings: Mapping[str, Sequence[Finding]]) -> tuple[Finding, ...]:
    """What holds for all is said once, and the rest names its GPU."""
    joined = (
        it
        if all(it in other for other in findings.values())
        else it.model_copy(update={"message": f"On {name}: {it.message}"})
        for name, own in findings.items()
        for it in own
    )
    return tuple(gravest_first(dict.fromkeys(joined)))
