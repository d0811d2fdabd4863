"""All of a build's external projects: those from official wheels, and those that are compiled."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vllm_kiln.base.values import Frozen
from vllm_kiln.kernels.verify import Check
from vllm_kiln.pipeline.libraries.official import Changes
from vllm_kiln.pipeline.libraries.place import Place, Supply
from vllm_kiln.pipeline.libraries.release import FromWheels, Share
from vllm_kiln.pipeline.libraries.source import FromSource
from vllm_kiln.pipeline.workspace.folder import Workspace
from vllm_kiln.records.pins import ExternalsRoute
from vllm_kiln.records.plan import Plan
from vllm_kiln.sources.externals import External
from vllm_kiln.sources.shipped import Circumstance
from vllm_kiln.sources.vllm import Source


class Decision(Frozen):
    """This says where one project comes from, and why."""

    origin: Literal["wheel", "compiled", "left out"]
    # The wheel's file name, or the project's URL and ref.
    where: str = ""
    reason: str


@dataclass(frozen=True)
class Externals(Place):
    """With no field given, this takes them from nowhere."""

    shares: tuple[Share, ...] = ()
    projects: tuple[External, ...] = ()
    decisions: tuple[tuple[str, Decision], ...] = ()
    # How the source differs from that of the base wheel, if that was looked at.
    changes: Changes | None = None
    declared: tuple[str, ...] = ()

    @property
    def route(self) -> ExternalsRoute:
        if self.projects:
            return "mixed" if self.shares else "source"
        return "release" if self.shares else "source" if self.decisions else "none"

    @property
    def circumstance(self) -> Circumstance:
        """Our patches with this `when` are applied."""
        return "externals-compiled" if self.projects else "externals-not-compiled"

    @property
    def wheel(self) -> Path | None:
        return next((share.wheel for share in self.shares if share.is_base), None)

    @property
    def _wheels(self) -> FromWheels:
        return FromWheels(self.shares, self.declared, self.changes)

    @property
    def _compiled(self) -> Place:
        return FromSource(self.projects) if self.projects else Place()

    def get_baseline(self, source: Source) -> Source:
        """Give the base wheel's source if it was looked at, or else this one without its patches."""
        return self.changes.release if self.changes else source.unpatched

    def lay_out(self, space: Workspace) -> None:
        self._wheels.lay_out(space)
        self._compiled.lay_out(space)

    def get_cmake_settings(self, space: Workspace) -> dict[str, object]:
        return self._wheels.get_cmake_settings(space) | self._compiled.get_cmake_settings(space)

    def get_variables(self, space: Workspace) -> dict[str, str]:
        return self._compiled.get_variables(space)

    def stage_libraries(self, space: Workspace, plan: Plan, check: Check) -> Supply:
        return self._wheels.stage_libraries(space, plan, check)

    def stage_files(self, space: Workspace, present: Collection[str]) -> None:
        self._wheels.stage_files(space, present)
