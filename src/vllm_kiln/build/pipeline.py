"""The stages in order: `planned` goes as far as gate 1, and `build` from there to the published wheel."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vllm_kiln.build import costs, workspace
from vllm_kiln.build.compile import compile_wheel
from vllm_kiln.build.externals import Externals, merge, release_wheel, survey_externals
from vllm_kiln.build.finish import finish
from vllm_kiln.build.gate1 import plan_findings
from vllm_kiln.build.journal import read_journal, write_timeline
from vllm_kiln.build.plan import Plan, configure
from vllm_kiln.build.probe import probe, providers
from vllm_kiln.build.request import Request, open_request, request_capacity, request_patches
from vllm_kiln.build.schedule import Schedule, choose_schedule
from vllm_kiln.build.workspace import Workspace
from vllm_kiln.cache import Cache, require_disk
from vllm_kiln.errors import GateError
from vllm_kiln.kernels.rewrite import apply_rewrite
from vllm_kiln.kernels.verify import Check
from vllm_kiln.model import Frozen, Minor
from vllm_kiln.publish.deliver import require_writable
from vllm_kiln.publish.records import Compilation, Lock, Manifest, Pinned, UnitCost
from vllm_kiln.sources.cutlass import Route, fetch_cutlass
from vllm_kiln.sources.vllm import Source
from vllm_kiln.toolchain import provision
from vllm_kiln.toolchain.assembler import provision_assembler
from vllm_kiln.toolchain.pins import pin_toolchain

# The newest stable ABI that any of vLLM's extensions asks for.
_STABLE_ABI = Minor(3, 11)
_UNFINISHED = "unfinished"


class FamilyPlan(Frozen):
    origin: Literal["compiled", "release"]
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

    def schedule(self) -> Schedule:
        """For the units that are still to compile, and the memory that is free now."""
        done = {unit for unit, event in read_journal(self.workspace.journal).items() if event.status == 0}
        pending = {unit: cost for unit, cost in self.costs.items() if unit not in done}
        return choose_schedule(pending, request_capacity(self.request))

    def families(self) -> dict[str, FamilyPlan]:
        profile, rewrite, found = self.lock.profile, self.externals.rewrite, {}
        for name in dict.fromkeys((*profile.families, *(unit.family for unit in self.plan.units))):
            if units := [unit for unit in self.plan.units if unit.family == name]:
                archs = {arch.sm for unit in units for arch in unit.sass}
                found[name] = FamilyPlan(origin="compiled", units=len(units), archs=sorted(archs))
            elif name in self.externals.families:
                edits = [it for it in rewrite.edits if profile.catalogue.of_library(it.library.name).name == name]
                archs = {rewrite.result(edit).sm for edit in edits}
                found[name] = FamilyPlan(origin="release", units=len(edits), archs=sorted(archs))
        return found


def _unfinished_route(work: Path) -> Route | None:
    """A build that fell back to the bundled CUTLASS resumes with it, whatever the network does now."""
    marker = work / _UNFINISHED
    return "bundled" if marker.exists() and marker.read_text() == "bundled" else None


def _costs_name(space: Workspace) -> str:
    return f"{space.target.profile.name}-{space.target.vllm}.tsv"


@contextmanager
def planned(request: Request, cache: Cache) -> Iterator[Planned]:
    """A plan that has passed gate 1. Its work folder is locked while the block runs."""
    report = cache.reporter
    workspace.require_plain_path(cache)
    target, source = open_request(request, cache)
    profile = target.profile
    patches = request_patches(request, target.vllm, cache)
    if stray := workspace.stray_variables():
        report.warn(f"Ignoring {', '.join(stray)} from the environment: the profile and the toolchain decide.")
    pins = pin_toolchain(cache, target, source.build_requires)
    require_disk(cache.root, workspace.DISK_GIB + (0 if cache.has(provision.entry_name(pins)) else provision.DISK_GIB))
    wheel = release_wheel(cache, request.release_wheel, source, target)
    work = f"work/{profile.name}-{target.vllm}"
    route = request.cutlass or _unfinished_route(cache.root / work)
    cutlass = fetch_cutlass(cache, source, wheel, route, request.cutlass_url, "machete" in profile.families)
    toolchain = provision.provision(cache, pins)
    report.step("Probing " + ", ".join(f"{name} {version}" for name, version in pins.versions().items()))
    probe(toolchain, target)
    compilation = Compilation(
        source=Pinned(name=source.name, sha256=source.sha256),
        patches=tuple(Pinned(name=patch.name, sha256=patch.sha256) for patch in patches),
        cutlass=cutlass.pin,
        toolchain=pins,
        environment=target.environment(),
        flags=workspace.FLAGS,
    )
    driver = profile.platform.driver_cuda
    check = Check(profile, driver, True, providers(toolchain), None if pins.cross else toolchain.python)
    with cache.locked(work) as root:
        space = Workspace(root, cache, target, toolchain, cutlass.tree)
        space.prepare(source, patches, compilation.digest())
        report.step(f"Configuring; the log is {space.log}")
        with space.explaining():
            plan = configure(space)
        externals = survey_externals(space, wheel, plan, check)
        if findings := [*plan_findings(plan, target, list(externals.families)), *externals.findings]:
            message = f"Gate 1: the plan does not meet the {profile.name} profile. Nothing was compiled."
            raise GateError(message, f"CMake's log is {space.log}", findings)
        report.step(f"Gate 1 passed: {len(plan.units)} units")
        if externals.rewrite.assembler:
            provision_assembler(cache, externals.rewrite.assembler)  # Now, so that `plan` fetches everything.
        lock = Lock(
            profile=profile,
            vllm=target.vllm,
            driver_cuda=driver,
            release_wheel=Pinned.of(wheel),
            assembler=externals.rewrite.assembler,
            compilation=compilation,
        )
        unit_costs = costs.estimate(plan.units, profile.catalogue, cache, _costs_name(space))
        yield Planned(source, space, lock, plan, externals, check, unit_costs, request)


def _compile(ready: Planned) -> Path:
    space, cache = ready.workspace, ready.workspace.cache
    # One compile at a time, since each counts on all the memory that it finds free.
    with cache.locked("work/compile"):
        schedule = ready.schedule()
        assert ready.lock.compilation
        (space.root / _UNFINISHED).write_text(ready.lock.compilation.cutlass.route)
        apply_rewrite(cache, ready.externals.rewrite, request_capacity(ready.request))
        cache.reporter.step(f"Compiling with {schedule.jobs} jobs, in at most about {schedule.peak_mib / 1024:.1f} GiB")
        abi = min(space.target.python, _STABLE_ABI)
        started = time.time()
        try:
            with space.explaining():
                return compile_wheel(space, ready.plan, ready.costs, schedule, f"cp{abi.major}{abi.minor}")
        finally:
            events = read_journal(space.journal, started).values()
            measured = {
                it.unit: costs.Cost(it.cpu_seconds, it.peak_mib) for it in events if it.status == 0 and not it.cached
            }
            costs.remember(measured, cache, _costs_name(space))
            write_timeline(read_journal(space.journal).values(), space.root / "timeline.json")


def build(request: Request, cache: Cache, out: Path) -> tuple[Path, Manifest]:
    require_writable(out)
    with planned(request, cache) as ready:
        space, externals = ready.workspace, ready.externals
        compiled = _compile(ready)
        (space.root / _UNFINISHED).unlink()
        merge(space, externals, compiled, ready.source)
        units = (
            UnitCost(source=event.unit, cpu_seconds=event.cpu_seconds, peak_mib=event.peak_mib, cached=event.cached)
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
