"""Compile vLLM for one NVIDIA GPU and prove that the kernels are in the wheel. docs/api.md describes these names."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm_kiln.api.building import BuildPlan as BuildPlan
    from vllm_kiln.api.building import build as build
    from vllm_kiln.api.building import plan as plan
    from vllm_kiln.api.rehearsing import rehearse as rehearse
    from vllm_kiln.api.resolving import Resolved as Resolved
    from vllm_kiln.api.resolving import resolve as resolve
    from vllm_kiln.api.retargeting import retarget as retarget
    from vllm_kiln.api.verifying import verify as verify
    from vllm_kiln.base.errors import KilnError as KilnError
    from vllm_kiln.base.findings import Finding as Finding
    from vllm_kiln.base.progress import Reporter as Reporter
    from vllm_kiln.gpus.target import Target as Target
    from vllm_kiln.pipeline.finish.stage import Published as Published
    from vllm_kiln.pipeline.request import Request as Request
    from vllm_kiln.records.manifest import Manifest as Manifest
    from vllm_kiln.records.rehearsal import Rehearsal as Rehearsal
    from vllm_kiln.records.report import Report as Report

# Each is imported at its first use, so that one command does not wait for the modules of all the others.
_HOMES = {
    "resolve": "api.resolving",
    "plan": "api.building",
    "build": "api.building",
    "verify": "api.verifying",
    "retarget": "api.retargeting",
    "rehearse": "api.rehearsing",
    "Request": "pipeline.request",
    "Reporter": "base.progress",
    "Target": "gpus.target",
    "Resolved": "api.resolving",
    "BuildPlan": "api.building",
    "Published": "pipeline.finish.stage",
    "Manifest": "records.manifest",
    "Report": "records.report",
    "Rehearsal": "records.rehearsal",
    "Finding": "base.findings",
    "KilnError": "base.errors",
}
__all__ = list(_HOMES)


def _load(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


if not TYPE_CHECKING:
    __getattr__ = _load
