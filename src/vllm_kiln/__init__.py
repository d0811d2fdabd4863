"""Compile vLLM for one NVIDIA GPU and prove that the kernels are in the wheel. docs/api.md describes these names."""

from importlib import import_module
from typing import TYPE_CHECKING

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
_EXPORTS = {
    "api.resolving": ("resolve", "Resolved"),
    "api.building": ("plan", "build", "BuildPlan"),
    "api.verifying": ("verify",),
    "api.retargeting": ("retarget",),
    "api.rehearsing": ("rehearse",),
    "base.errors": ("KilnError",),
    "base.findings": ("Finding",),
    "base.progress": ("Reporter",),
    "gpus.target": ("Target",),
    "pipeline.finish.stage": ("Published",),
    "pipeline.request": ("Request",),
    "records.manifest": ("Manifest",),
    "records.rehearsal": ("Rehearsal",),
    "records.report": ("Report",),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = list(_HOMES)

# Hidden from type checkers, which would take any misspelt name for one of ours.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
