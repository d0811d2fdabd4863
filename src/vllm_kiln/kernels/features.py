"""What the verdicts on kernel families mean for the features that a user asks for."""

from collections.abc import Collection, Mapping

from vllm_kiln.policy.families import CORE, Feature
from vllm_kiln.records.report import FamilyResult, FeatureResult


def _by_families(
    feature: Feature, results: Mapping[str, FamilyResult], loads: bool, optional: set[str]
) -> FeatureResult:
    own = [name for name in feature.families if name in results]
    used = [name for name in own or feature.fallback if name in results and not results[name].refused]
    if not used:
        return FeatureResult(verdict="not on this GPU", note="vLLM's compiled kernels for it refuse this GPU")
    if all(results[name].verdict == "left out" for name in used if name in optional) and optional & {*used}:
        return FeatureResult(verdict="left out", note="on purpose")
    if not loads:
        return FeatureResult(verdict="fails", note="vLLM does not load")
    for verdict in ("fails", "unknown", "slow to start"):
        if culprits := [name for name in (CORE, *used) if name in results and results[name].verdict == verdict]:
            return FeatureResult(verdict=verdict, note=", ".join(culprits))
    if not own:
        return FeatureResult(verdict="works", note=f"weights only, through {', '.join(used)}")
    refused = [name for name in own if results[name].refused or results[name].verdict == "left out"]
    return FeatureResult(verdict="works", note=f"without {', '.join(refused)}" if refused else "")


def feature_result(
    feature: Feature,
    results: Mapping[str, FamilyResult],
    loads: bool,
    optional: set[str],
    omitted: Collection[str],
    thinned: Collection[str] = (),
) -> FeatureResult:
    """`optional` families may be left out on purpose, and `thinned` ones are left out in part.

    `omitted` ones are in neither the profile nor the wheel.
    """
    result = _by_families(feature, results, loads, optional)
    if result.verdict != "fails" and (unjudged := [name for name in feature.families if name in omitted]):
        return FeatureResult(verdict="unknown", note=f"the profile omits {', '.join(unjudged)}")
    if result.verdict == "works" and any(name in thinned for name in (*feature.families, *feature.fallback)):
        return FeatureResult(verdict="works", note="only for the models that it was made for")
    return result
