"""The stages from a plan to the published wheel."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from packaging.version import Version

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.findings import sample
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.cache.store import Cache
from vllm_kiln.host.gpu import choose_driver
from vllm_kiln.pipeline.compare.stage import compare_wheel
from vllm_kiln.pipeline.compare.units import drop_objects_without_ptx
from vllm_kiln.pipeline.compile.run import MergeError, PieceError
from vllm_kiln.pipeline.compile.stage import run_compile_stage, run_reuse_stage
from vllm_kiln.pipeline.finish.deliver import require_writable
from vllm_kiln.pipeline.finish.stage import Built, Gate3, Published, finish
from vllm_kiln.pipeline.finish.staging import complete_staging
from vllm_kiln.pipeline.libraries.earlier_build import keep_libraries
from vllm_kiln.pipeline.planned import Planned
from vllm_kiln.pipeline.planning import planning
from vllm_kiln.pipeline.request import Request
from vllm_kiln.pipeline.workspace.emptied import find_emptied_sources
from vllm_kiln.pipeline.workspace.folder import UNFINISHED
from vllm_kiln.pipeline.workspace.journal import read_journal
from vllm_kiln.records.manifest import UnitCost
from vllm_kiln.simulator.gate3 import prepare_gate_3
from vllm_kiln.simulator.run import Setting
from vllm_kiln.wheels.pack import require_torch


def _compile(ready: Planned) -> tuple[Path, list[UnitCost]]:
    """Make vLLM's own wheel, and list its units, the slowest first."""
    space = ready.workspace
    if ready.reused:
        return run_reuse_stage(space, ready.supply.rewrite, ready.inputs.request), []
    (space.root / UNFINISHED).write_text(ready.lock.compilation.cutlass.route)
    if ready.reference:
        drop_objects_without_ptx(space)
    thinned = [unit.source for unit in ready.plan.units if find_emptied_sources(unit, space.left_out)]
    compiled = run_compile_stage(space, ready.plan, ready.costs, ready.supply.rewrite, ready.inputs.request, thinned)
    (space.root / UNFINISHED).unlink()
    if space.cache.is_cold:
        space.forget()
    units = (
        UnitCost(source=event.unit, **event.model_dump(include={"cpu_seconds", "peak_mib", "cached", "distributed"}))
        for event in read_journal(space.journal).values()
        if event.status == 0
    )
    return compiled, sorted(units, key=lambda unit: -unit.cpu_seconds)


def _publish(ready: Planned, out: Path, gate3: Gate3 | None) -> Published:
    space = ready.workspace
    request = ready.inputs.request
    if unknown := [unit.source for unit in ready.plan.units if unit.unknown]:
        get_reporter().step(f"Units that the policy does not know: {', '.join(sample(unknown, 10))}")
    compiled, units = _compile(ready)
    files = complete_staging(ready, compiled)
    ready.seal.require_unchanged()
    if request.own.python:
        # vLLM's own pin would make an installer replace the torch that the wheel was built against.
        require_torch(space.staging, Version(space.toolchain.pins.versions()["torch"]).public)
    compare = partial(compare_wheel, space, ready.reference, request.measure_capacity()) if ready.reference else None
    built = Built(ready.plan, files, units, ready.reused, compare)
    published = finish(space.staging, compiled.name, ready.lock, ready.check, ready.supply, out, gate3, built)
    # What workers made is not kept, so that a later build's bytes rest on this machine alone.
    if not (ready.reused or space.cache.is_cold or any(unit.distributed for unit in units)):
        keep_libraries(space, ready.libraries_entry, compiled, published.manifest.wheel)
    return published


def build_wheel(request: Request, cache: Cache, out: Path) -> Published:
    if request.externals == "none":
        raise InputError("vLLM does not import without flash-attention.", "Use --externals none with `plan` only.")
    require_writable(out)
    setting = Setting(request.profile, choose_driver(request.profile))
    gate3 = prepare_gate_3(cache, setting, request.for_model) if request.rehearse else None
    while True:
        with planning(request, cache) as ready:
            try:
                return _publish(ready, out, gate3)
            except MergeError as error:
                if ready.inputs.repeated_lock:
                    raise
                for unit, reason in error.reasons.items():
                    get_reporter().warn(
                        f"The sources of {unit} do not compile together, and so compile apart: {reason}"
                    )
                    (ready.workspace.source / unit).unlink()
            except PieceError as error:
                if ready.inputs.repeated_lock or error.patch in request.skip_patches:
                    raise
                get_reporter().warn(f"The patch '{error.patch}' is left out, since {error.message}")
                request = replace(request, skip_patches=(*request.skip_patches, error.patch))
