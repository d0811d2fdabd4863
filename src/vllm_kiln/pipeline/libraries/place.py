"""What a build asks of the place that its external projects come from."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from vllm_kiln.base.findings import Finding
from vllm_kiln.kernels.verify import Check
from vllm_kiln.native.rewrite import Rewrite
from vllm_kiln.pipeline.workspace.folder import Layout, Workspace
from vllm_kiln.records.manifest import Origin
from vllm_kiln.records.plan import Plan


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


class Place(Layout):
    """A place overrides what it needs. As it is, this class supplies nothing."""

    def stage_libraries(self, space: Workspace, plan: Plan, check: Check) -> Supply:
        """Put the libraries that the plan does not compile in the staging folder, and judge them."""
        return Supply()

    def stage_files(self, space: Workspace, present: Collection[str]) -> None:
        """Add the projects' other files, but for those that are `present` or were deleted."""
