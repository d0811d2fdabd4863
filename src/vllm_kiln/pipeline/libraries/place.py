"""What a build asks of the place that its external projects come from."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from vllm_kiln.base.findings import Finding
from vllm_kiln.kernels.verify import Check
from vllm_kiln.native.rewrite import Rewrite
from vllm_kiln.pipeline.libraries.official import Changes
from vllm_kiln.pipeline.workspace.folder import Layout, Workspace
from vllm_kiln.records.manifest import Origin
from vllm_kiln.records.pins import ExternalsRoute
from vllm_kiln.records.plan import Plan
from vllm_kiln.sources.externals import External
from vllm_kiln.sources.shipped import Circumstance
from vllm_kiln.sources.vllm import Source


@dataclass(frozen=True)
class Supply:
    """These are the libraries that a place has put in the staging folder, and that are not compiled."""

    origins: Mapping[str, Origin] = field(default_factory=dict)
    # Their families, and the work that makes them native.
    families: Collection[str] = ()
    rewrite: Rewrite = field(default_factory=Rewrite)
    # The place's other libraries, which are for other GPUs.
    dropped: tuple[str, ...] = ()
    # What is wrong with them, and stops the build at gate 1.
    faults: tuple[Finding, ...] = ()


@dataclass(frozen=True)
class Place(Layout):
    """Each module beside this one overrides what its place needs. As it is, this class takes them from nowhere."""

    route: ClassVar[ExternalsRoute] = "none"
    # Our patches with this `when` are applied.
    circumstance: ClassVar[Circumstance] = "externals-not-compiled"

    # How the source differs from its release, if that was looked at.
    changes: Changes | None = None
    # What the lock pins: an official wheel, and the projects that are compiled.
    wheel: Path | None = None
    projects: tuple[External, ...] = ()

    def get_baseline(self, source: Source) -> Source:
        """Give the release's source if it was looked at, or else this one without its patches."""
        return self.changes.release if self.changes else source.unpatched

    def stage_libraries(self, space: Workspace, plan: Plan, check: Check) -> Supply:
        """Put the libraries that the plan does not compile in the staging folder, and judge them."""
        return Supply()

    def stage_files(self, space: Workspace, present: Collection[str]) -> None:
        """Add the projects' other files, but for those that are `present` or were deleted."""
