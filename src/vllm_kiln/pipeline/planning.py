"""The stages as far as gate 1."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from vllm_kiln.base.errors import GateError
from vllm_kiln.base.files import hash_text
from vllm_kiln.base.findings import Finding
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.cache.store import Cache
from vllm_kiln.distribute.client import probe_cluster
from vllm_kiln.host.gpu import choose_driver
from vllm_kiln.kernels.verify import Check
from vllm_kiln.native.assembler import provision_assembler, warn_of_ptxas
from vllm_kiln.pipeline.compare.reference import fetch_reference
from vllm_kiln.pipeline.compile import costs
from vllm_kiln.pipeline.follow.state import follow
from vllm_kiln.pipeline.inputs.gathering import Inputs, gather_inputs
from vllm_kiln.pipeline.libraries.earlier_build import Earlier, name_libraries_entry, take_earlier
from vllm_kiln.pipeline.libraries.kept_supply import SupplyRecord, read_kept_supply
from vllm_kiln.pipeline.libraries.place import Supply
from vllm_kiln.pipeline.plan.cmake import find_idle_patches
from vllm_kiln.pipeline.plan.gate1 import check_plan, list_plan_notes
from vllm_kiln.pipeline.planned import Planned
from vllm_kiln.pipeline.request import Request
from vllm_kiln.pipeline.workspace.emptied import find_emptied_sources, is_emptied
from vllm_kiln.pipeline.workspace.folder import Workspace, list_stray_variables, name_work_folder
from vllm_kiln.pipeline.workspace.launcher import is_derived
from vllm_kiln.pipeline.workspace.probe import make_providers, probe
from vllm_kiln.pipeline.workspace.seal import sealing
from vllm_kiln.pipeline.workspace.tree import read_tree
from vllm_kiln.records.lock import BuildLock
from vllm_kiln.records.manifest import Reused
from vllm_kiln.records.plan import Plan
from vllm_kiln.toolchain import provision


def _pass_gate_1(space: Workspace, inputs: Inputs, plan: Plan, supply: Supply) -> tuple[Finding, ...]:
    """Stop if the plan does not meet the profile. Otherwise, give what is worth a note."""
    profile = space.target.profile
    notes = (
        *profile.check_omissions(space.target.vllm),
        *list_plan_notes(plan, find_idle_patches(space, inputs.patches)),
    )
    external = [family.name for family in profile.catalogue.family if family.external]
    not_compiled = external if inputs.externals.route == "none" else list(supply.families)
    projects = [project.pin.name for project in inputs.externals.projects]
    if findings := [*check_plan(plan, space.target, not_compiled, projects), *supply.faults]:
        message = f"Gate 1: the plan does not meet the {profile.name} profile. Nothing was compiled."
        remedy = f"CMake's log is {space.log}" if plan.units else "Leave --reuse-release out, so that it is compiled."
        raise GateError(message, remedy, [*findings, *notes])
    emptied = sum(is_emptied(unit, space.left_out) for unit in plan.units)
    get_reporter().step(
        f"Gate 1 passed: {len(plan.units)} units" + (f", {emptied} of them left out" if emptied else "")
    )
    return notes


def _empty_left_out(space: Workspace, plan: Plan) -> Plan:
    space.empty(source for unit in plan.units for source in find_emptied_sources(unit, space.left_out))
    emptied = [unit for unit in plan.units if is_emptied(unit, space.left_out)]
    space.compile_as_host_code(unit.source for unit in emptied)
    units = (unit.model_copy(update={"cuda": False, "sass": ()}) if unit in emptied else unit for unit in plan.units)
    return Plan(targets=plan.targets, units=tuple(units))


def _hash_supply_inputs(inputs: Inputs, plan: Plan, check: Check) -> str:
    """Hash what decides the supplied libraries, beyond the setting of the work folder that keeps them."""
    libraries = sorted({unit.library for unit in plan.units})
    changes = inputs.externals.changes
    offer = (inputs.compilation.taken, inputs.release_wheel, inputs.externals.declared)
    # It decides whether a library that the plan lacks is taken from the wheel.
    has_other_cmake = bool(changes and "CMakeLists.txt" in changes.files)
    return hash_text(repr((offer, has_other_cmake, libraries, check.driver)))


def _stage_supply(space: Workspace, inputs: Inputs, plan: Plan, check: Check) -> Supply:
    supply = inputs.externals.stage_libraries(space, plan, check)
    if (locked := inputs.request.locked) and locked.assembler:
        return replace(supply, rewrite=replace(supply.rewrite, assembler=locked.assembler))
    return supply


def _name_reused(inputs: Inputs, earlier: Earlier | None) -> Reused | None:
    if inputs.compilation.reuse_release and inputs.release_wheel:
        return Reused(origin="release", wheel=inputs.release_wheel)
    return Reused(origin="build", wheel=earlier.record.compiled_for) if earlier else None


@contextmanager
def planning(request: Request, cache: Cache) -> Iterator[Planned]:
    """Make a plan that has passed gate 1. Its work folder is locked while the block runs."""
    if request.distribute:
        probe_cluster(request.cluster, cache)
    inputs = gather_inputs(request, cache)
    target = inputs.target
    compilation = inputs.compilation
    pins = compilation.toolchain
    if stray := list_stray_variables():
        get_reporter().warn(f"Ignoring {', '.join(stray)} from the environment: the profile and the toolchain decide.")
    reference = fetch_reference(cache, inputs) if request.compare else None
    toolchain = provision.provision(cache, pins, inputs.request.own)
    if not compilation.reuse_release:
        get_reporter().step("Probing " + ", ".join(f"{name} {version}" for name, version in pins.versions().items()))
        for member in target.members:
            probe(toolchain, member)
    python = None if pins.cross else toolchain.python
    check = Check(
        target.profile, choose_driver(target.profile), True, make_providers(toolchain), python, inherited=True
    )

    with cache.locked(name_work_folder(target, cache)) as root, ExitStack() as stack:
        settings = (compilation.flags, compilation.environment, inputs.externals, compilation.left_out)
        space = Workspace(root, cache, target, toolchain, inputs.cutlass.tree, *settings)
        seal = stack.enter_context(sealing(space))
        stack.callback(space.earlier_wheel.unlink, missing_ok=True)
        tree = read_tree(inputs.source, inputs.patches)
        state = follow(space, inputs, tree)
        shutil.rmtree(space.staging, ignore_errors=True)
        for rejected in root.glob("*.whl"):
            rejected.unlink()
        supply_key = _hash_supply_inputs(inputs, state.plan, check)
        kept_supply = read_kept_supply(
            space, supply_key, inputs.request.locked.assembler if inputs.request.locked else ()
        )
        supply = kept_supply.make_supply() if kept_supply else _stage_supply(space, inputs, state.plan, check)
        supply_record = kept_supply or SupplyRecord.of(supply_key, supply)
        notes = _pass_gate_1(space, inputs, state.plan, supply)
        plan = _empty_left_out(space, state.plan)
        seal.settle()

        entry = name_libraries_entry(space, compilation, plan, state.list_read_by_cmake())
        # A locked or cold build is asked for in order to see the compile come out the same. A comparison needs its PTX.
        must_compile = request.locked or request.compare or cache.is_cold
        earlier = None if must_compile else take_earlier(space, entry, tree.fingerprints)
        if reused := _name_reused(inputs, earlier):
            get_reporter().step(f"No compiled input has changed, so the libraries of {reused.wheel.name} are reused")
        if supply_record.assembler:
            provision_assembler(cache, supply_record.assembler)  # Now, so that `plan` fetches everything.
            warn_of_ptxas(supply_record.assembler, supply_record.assembled_for)
        lock = inputs.repeated_lock or BuildLock(
            profile=target.profile,
            vllm=target.vllm,
            driver_cuda=check.driver,
            externals_route=inputs.externals.route,
            release_wheel=inputs.release_wheel,
            assembler=supply_record.assembler,
            compilation=compilation,
            merged=tuple(unit.merges for unit in plan.units if is_derived(space.source, unit.source)),
        )
        unit_costs = costs.estimate(plan.units, target.profile, cache, space.costs_name, target.vllm)
        unit_costs |= {unit.source: costs.EMPTIED for unit in plan.units if is_emptied(unit, space.left_out)}
        yield Planned(
            inputs=inputs,
            tree=tree,
            workspace=space,
            seal=seal,
            lock=lock,
            plan=plan,
            supply=supply,
            supply_record=supply_record,
            is_supply_kept=kept_supply is not None,
            check=check,
            costs=unit_costs,
            notes=notes,
            libraries_entry=entry,
            earlier=earlier,
            reused=reused,
            reference=reference,
        )
