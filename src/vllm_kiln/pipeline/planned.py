"""A plan that has passed gate 1, and what can be said of it before it is compiled."""

from dataclasses import dataclass
from typing import Literal

from vllm_kiln.base.files import hash_text
from vllm_kiln.base.findings import Finding
from vllm_kiln.base.values import Frozen
from vllm_kiln.kernels.verify import Check
from vllm_kiln.pipeline.compare.reference import Reference
from vllm_kiln.pipeline.compile.costs import Cost
from vllm_kiln.pipeline.compile.schedule import Schedule
from vllm_kiln.pipeline.compile.stage import schedule_pending
from vllm_kiln.pipeline.inputs.gathering import Inputs
from vllm_kiln.pipeline.libraries.earlier_build import Earlier
from vllm_kiln.pipeline.libraries.kept_supply import SupplyRecord
from vllm_kiln.pipeline.libraries.place import Supply
from vllm_kiln.pipeline.workspace.emptied import is_emptied
from vllm_kiln.pipeline.workspace.folder import Workspace
from vllm_kiln.pipeline.workspace.seal import Seal
from vllm_kiln.pipeline.workspace.tree import Tree
from vllm_kiln.records.lock import BuildLock
from vllm_kiln.records.manifest import Reused
from vllm_kiln.records.plan import Plan


class FamilyPlan(Frozen):
    origin: Literal["compiled", "reused", "release", "left out"]
    units: int
    archs: list[str]


@dataclass(frozen=True)
class Planned:
    inputs: Inputs
    tree: Tree
    workspace: Workspace
    seal: Seal
    lock: BuildLock
    plan: Plan
    supply: Supply
    # What the work folder keeps with the supplied libraries, and whether it has them, native already.
    supply_record: SupplyRecord
    is_supply_kept: bool
    check: Check
    costs: dict[str, Cost]
    notes: tuple[Finding, ...]
    # Where the cache keeps a wheel with the libraries of these very inputs, and that wheel if it is taken.
    libraries_entry: str
    earlier: Earlier | None
    # Whose libraries take the place of a compile.
    reused: Reused | None
    # What the wheel is to be compared with, if that was asked for.
    reference: Reference | None

    def hash_inputs(self) -> str:
        """Hash all that decides the wheel. The lock lacks the files' modes, and how much the official wheel gives."""
        changes = self.inputs.externals.changes
        baseline = changes and (changes.release.sha256, changes.knows_release)
        return hash_text(repr((self.inputs.digest(), self.lock.text(), self.tree.fingerprints, baseline)))

    def schedule(self) -> Schedule:
        if self.reused:
            return schedule_pending(self.workspace, {}, self.inputs.request)
        return schedule_pending(self.workspace, self.costs, self.inputs.request, self.supply.rewrite.assemblies)

    def estimate_seconds(self) -> float:
        """Add the time for PTX, unless an earlier build has assembled it or a local compile has scheduled it."""
        request = self.inputs.request
        is_unscheduled = self.reused.origin == "release" if self.reused else request.distribute
        assembling = self.supply.rewrite.cpu_seconds if is_unscheduled else 0
        return self.schedule().seconds + assembling / request.measure_capacity().cores

    def describe_families(self) -> dict[str, FamilyPlan]:
        found = {}
        for name in dict.fromkeys((*self.lock.profile.families, *(unit.family for unit in self.plan.units))):
            planned = [unit for unit in self.plan.units if unit.family == name]
            units = [unit for unit in planned if not is_emptied(unit, self.lock.left_out)]
            if planned and not any(unit.cuda or unit.scripted for unit in units) and units != planned:
                found[name] = FamilyPlan(origin="left out", units=0, archs=[])
            elif units:
                archs = sorted({arch.sm for unit in units for arch in unit.sass})
                found[name] = FamilyPlan(origin="reused" if self.reused else "compiled", units=len(units), archs=archs)
            elif (supplied := self.supply_record.archs.get(name)) is not None:
                archs = sorted({arch.sm for arch in supplied})
                found[name] = FamilyPlan(origin="release", units=len(supplied), archs=archs)
        return found
