"""The stages in order: `planned` goes as far as gate 1, and `build` from there to the published wheel."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from packaging.version import Version

from vllm_kiln.build import costs, workspace
from vllm_kiln.build.externals import Externals, merge, survey_externals
from vllm_kiln.build.finish import finish
from vllm_kiln.build.gate1 import plan_findings
from vllm_kiln.build.inputs import gather
from vllm_kiln.build.journal import read_journal
from vllm_kiln.build.plan import Plan, configure
from vllm_kiln.build.probe import probe, providers
from vllm_kiln.build.request import ExternalsRoute, Request
from vllm_kiln.build.schedule import Schedule
from vllm_kiln.build.stage import compile_stage, pending_schedule
from vllm_kiln.build.workspace import Workspace
from vllm_kiln.cache import Cache
from vllm_kiln.distribute.client import probe_cluster
from vllm_kiln.errors import GateError, InputError
from vllm_kiln.kernels.verify import Check
from vllm_kiln.model import Frozen
from vllm_kiln.publish.deliver import require_writable
from vllm_kiln.publish.records import Lock, Manifest, UnitCost
from vllm_kiln.publish.wheel import require_torch
from vllm_kiln.sources.vllm import Source
from vllm_kiln.toolchain import provision
from vllm_kiln.toolchain.assembler import provision_assembler


class FamilyPlan(Frozen):
    origin: Literal["compiled", "release", "left out"]
    units: int
    archs: list[str]


@dataclass(frozen=True)
class Planned:
    source: Source
    workspace: Workspace
    lock: Lock
    plan: Plan
    externals: Externals
    check: Check
    costs: dict[str, costs.Cost]
    request: Request
    route: ExternalsRoute = "release"

    def schedule(self) -> Schedule:
        return pending_schedule(self.workspace, self.costs, self.request)

    def families(self) -> dict[str, FamilyPlan]:
        profile, rewrite, found = self.lock.profile, self.externals.rewrite, {}
        for name in dict.fromkeys((*profile.families, *(unit.family for unit in self.plan.units))):
            if units := [unit for unit in self.plan.units if unit.family == name]:
                archs = {arch.sm for unit in units for arch in unit.sass}
                built = FamilyPlan(origin="compiled", units=len(units), archs=sorted(archs))
                found[name] = (
                    FamilyPlan(origin="left out", units=0, archs=[]) if name in self.workspace.left_out else built
                )
            elif name in self.externals.families:
                edits = [it for it in rewrite.edits if profile.catalogue.of_library(it.library.name).name == name]
                archs = {rewrite.result(edit).sm for edit in edits}
                found[name] = FamilyPlan(origin="release", units=len(edits), archs=sorted(archs))
        return found


def _gate_1(space: Workspace, plan: Plan, externals: Externals, route: ExternalsRoute) -> None:
    profile = space.target.profile
    not_compiled = (
        [it.name for it in profile.catalogue.family if it.external] if route == "none" else externals.families
    )
    if findings := [*plan_findings(plan, space.target, list(not_compiled)), *externals.findings]:
        message = f"Gate 1: the plan does not meet the {profile.name} profile. Nothing was compiled."
        raise GateError(message, f"CMake's log is {space.log}", findings)


@contextmanager
def planned(request: Request, cache: Cache) -> Iterator[Planned]:
    """A plan that has passed gate 1. Its work folder is locked while the block runs."""
    report = cache.reporter
    if request.distribute:
        probe_cluster(request.distribute, cache)
    inputs = gather(request, cache)
    target, compilation, supply = inputs.target, inputs.compilation, inputs.externals
    profile, pins, left_out = target.profile, compilation.toolchain, compilation.left_out
    if stray := workspace.stray_variables():
        report.warn(f"Ignoring {', '.join(stray)} from the environment: the profile and the toolchain decide.")
    toolchain = provision.provision(cache, pins, request.own)
    report.step("Probing " + ", ".join(f"{name} {version}" for name, version in pins.versions().items()))
    probe(toolchain, target)
    driver = profile.platform.driver_cuda
    check = Check(profile, driver, True, providers(toolchain), None if pins.cross else toolchain.python)
    with cache.locked(workspace.entry_name(target, cache)) as root:
        settings = (compilation.flags, compilation.environment, supply.projects, left_out)
        space = Workspace(root, cache, target, toolchain, inputs.cutlass.tree, *settings)
        space.prepare(inputs.source, inputs.patches, compilation.digest())
        report.step(f"Configuring; the log is {space.log}")
        with space.explaining():
            plan = configure(space)
        externals = survey_externals(space, supply.wheel, plan, check)
        _gate_1(space, plan, externals, supply.route)
        emptied = [unit for unit in plan.units if unit.family in left_out]
        # A merged unit keeps its list of sources, which CMake reads again when the build resumes.
        space.empty(source for unit in emptied for source in unit.merges or [unit.source])
        report.step(
            f"Gate 1 passed: {len(plan.units)} units" + (f", {len(emptied)} of them left out" if emptied else "")
        )
        if request.locked:
            externals = replace(externals, rewrite=replace(externals.rewrite, assembler=request.locked.assembler))
        if externals.rewrite.assembler:
            provision_assembler(cache, externals.rewrite.assembler)  # Now, so that `plan` fetches everything.
        lock = request.locked or Lock(
            profile=profile,
            vllm=target.vllm,
            driver_cuda=driver,
            release_wheel=inputs.release_wheel,
            assembler=externals.rewrite.assembler,
            compilation=compilation,
        )
        unit_costs = costs.estimate(plan.units, profile, cache, space.costs_name, target.vllm)
        unit_costs |= {unit.source: costs.EMPTIED for unit in emptied}
        yield Planned(inputs.source, space, lock, plan, externals, check, unit_costs, request, supply.route)


def build(request: Request, cache: Cache, out: Path) -> tuple[Path, Manifest]:
    if request.externals == "none":
        raise InputError("vLLM does not import without flash-attention.", "Use --externals none with `plan` only.")
    require_writable(out)
    with planned(request, cache) as ready:
        space, externals = ready.workspace, ready.externals
        assert ready.lock.compilation
        (space.root / workspace.UNFINISHED).write_text(ready.lock.compilation.cutlass.route)
        compiled = compile_stage(space, ready.plan, ready.costs, externals.rewrite, request)
        (space.root / workspace.UNFINISHED).unlink()
        if cache.cold:
            space.forget()
        merge(space, externals, compiled, ready.source)
        if request.own.python:
            # vLLM's own pin would make an installer replace the torch that the wheel was built against.
            require_torch(space.staging, Version(space.toolchain.pins.versions()["torch"]).public)
        units = (
            UnitCost(
                source=event.unit, **event.model_dump(include={"cpu_seconds", "peak_mib", "cached", "distributed"})
            )
            for event in read_journal(space.journal).values()
        )
        wheel = space.root / compiled.name
        slowest_first = sorted(units, key=lambda unit: -unit.cpu_seconds)
        return finish(
            cache,
            space.staging,
            wheel,
            ready.lock,
            ready.check,
            externals.rewrite,
            externals.left_out,
            out,
            plan=ready.plan,
            units=slowest_first,
        )
