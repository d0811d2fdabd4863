"""The verdict on a wheel for a GPU, as `verify --json` prints it and a manifest keeps it."""

from typing import Literal

from pydantic import Field

from vllm_kiln.base.findings import Finding
from vllm_kiln.base.values import Frozen, MinorField, is_unset
from vllm_kiln.policy.arch import Status

Verdict = Literal["works", "slow to start", "unknown", "fails", "not on this GPU", "left out"]


class FamilyResult(Frozen):
    status: Status
    kernels: int
    verdict: Verdict
    refused: str | None = None


class FeatureResult(Frozen):
    verdict: Verdict
    note: str = ""


class GpuResult(Frozen):
    ok: bool
    families: dict[str, FamilyResult]
    features: dict[str, FeatureResult]


class Report(Frozen):
    ok: bool
    subject: str
    vllm: str | None
    profile: str
    driver_cuda: MinorField
    families: dict[str, FamilyResult]
    features: dict[str, FeatureResult]
    libraries: dict[str, dict[str, dict[str, int]]]
    findings: tuple[Finding, ...]
    # For a profile of several GPUs: the verdicts on each, of which the two tables above give the worst.
    gpus: dict[str, GpuResult] = Field({}, exclude_if=is_unset)
    # How many of the kernels each version of NVIDIA's compiler has made.
    compilers: dict[str, int] = Field({}, exclude_if=is_unset)
