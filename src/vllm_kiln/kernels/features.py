"""What the verdicts on kernel families mean for the features that a user asks for."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from vllm_kiln.policy.families import CORE, Feature
from vllm_kiln.records.report import FamilyResult, FeatureResult


@dataclass(frozen=True)
class FamilyVerdicts:
    results: Mapping[str, FamilyResult]
    loads: bool
    # The families that may be left out on purpose.
    optional: set[str]
    # Those that are in neither the profile nor the wheel.
    omitted: Collection[str]
    # Those that are left out in part.
    thinned: Collection[str]

    def _judge_by_results(self, feature: Feature) -> FeatureResult:
        results = self.results
        own = [name for name in feature.families if name in results]
        used = [name for name in own or feature.fallback if name in results and not results[name].refused]
        if not used:
            return FeatureResult(verdict="not on this GPU", note="vLLM's compiled kernels for it refuse this GPU")
        if {results[name].verdict for name in used if name in self.optional} == {"left out"}:
            return FeatureResult(verdict="left out", note="on purpose")
        if not self.loads:
            return FeatureResult(verdict="fails", note="vLLM does not load")
        for verdict in ("fails", "unknown", "slow to start"):
            if culprits := [name for name in (CORE, *used) if name in results and results[name].verdict == verdict]:
                return FeatureResult(verdict=verdict, note=", ".join(culprits))
        if not own:
            return FeatureResult(verdict="works", note=f"weights only, through {', '.join(used)}")
        refused = [name for name in own if results[name].refused or results[name].verdict == "left out"]
        return FeatureResult(verdict="works", note=f"without {', '.join(refused)}" if refused else "")

    def judge_feature(self, feature: Feature) -> FeatureResult:
        result = self._judge_by_results(feature)
        if result.verdict != "fails" and (unjudged := [name for name in feature.families if name in self.omitted]):
            return FeatureResult(verdict="unknown", note=f"the profile omits {', '.join(unjudged)}")
        if result.verdict == "works" and any(name in self.thinned for name in (*feature.families, *feature.fallback)):
            return FeatureResult(verdict="works", note="only for the models that it was made for")
        return result
