"""The stages from a plan to the published wheel."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from vllm_kiln.base.errors import BuildError, InputError
from vllm_kiln.base.findings import sample
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.cache.store import Cache
from vllm_kiln.host.gpu import choose_driver
from vllm_kiln.native.assembling import apply_rewrite
from vllm_kiln.pipeline.compare.stage import compare_wheel
from vllm_kiln.pipeline.compare.units import drop_objects_without_ptx
from vllm_kiln.pipeline.compile.run import MergeError, PieceError
from vllm_kiln.pipeline.compile.stage import run_compile_stage
from vllm_kiln.pipeline.finish.deliver import require_writable
from vllm_kiln.pipeline.finish.stage import Built, Gate3, Published, finish, publish_again
from vllm_kiln.pipeline.finish.staging import Staged, complete_staging
from vllm_kiln.pipeline.follow.state import forget_failed_groups
from vllm_kiln.pipeline.libraries.earlier_build import Record, keep_wheel, list_also_compiled, take_latest
from vllm_kiln.pipeline.planned import Planned
from vllm_kiln.pipeline.planning import planning
from vllm_kiln.pipeline.request import Request
from vllm_kiln.pipeline.workspace.emptied import find_emptied_sources
from vllm_kiln.pipeline.workspace.folder import UNFINISHED
from vllm_kiln.pipeline.workspace.journal import read_journal
from vllm_kiln.records.manifest import UnitCost
from vllm_kiln.simulator.gate3 import prepare_gate_3
from vllm_kiln.simulator.run import Setting

Outcome = TypeVar("Outcome")


def _compile(ready: Planned) -> list[UnitCost]:
    space = ready.workspace
    request = ready.inputs.request
    if ready.reused:
        apply_rewrite(space.cache, ready.supply.rewrite, request.measure_capacity())
        return []
    (space.root / UNFINISHED).write_text(ready.lock.compilation.cutlass.route)
    if ready.reference:
        drop_objects_without_ptx(space)
    thinned = [unit.source for unit in ready.plan.units if find_emptied_sources(unit, space.left_out)]
    run_compile_stage(space, ready.plan, ready.costs, ready.supply.rewrite, request, thinned)
    (space.root / UNFINISHED).unlink()
    if space.cache.is_cold:
        space.forget()
    units = (
        UnitCost(source=event.unit, **event.model_dump(include={"cpu_seconds", "peak_mib", "cached", "distributed"}))
        for event in read_journal(space.journal).values()
        if event.status == 0
    )
    return sorted(units, key=lambda unit: -unit.cpu_seconds)


def compile_and_stage(ready: Planned) -> tuple[Staged, list[UnitCost]]:
    """Make all that a wheel adds to the source's files, and pack nothing. List the units too, the slowest first."""
    if unknown := [unit.source for unit in ready.plan.units if unit.unknown]:
        get_reporter().step(f"Units that the policy does not know: {', '.join(sample(unknown, 10))}")
    units = _compile(ready)
    staged = complete_staging(ready)
    ready.seal.require_unchanged()
    return staged, units


def _publish(ready: Planned, out: Path, gate3: Gate3 | None) -> Published:
    space = ready.workspace
    earlier = ready.earlier
    inputs = ready.hash_inputs()
    if earlier and earlier.record.inputs == inputs and earlier.is_compressed_alike:
        manifest = earlier.record.manifest.model_copy(update={"reused": ready.reused})
        return publish_again(earlier.wheel, ready.lock, manifest, out, gate3)
    staged, units = compile_and_stage(ready)
    capacity = ready.inputs.request.measure_capacity()
    compare = partial(compare_wheel, space, ready.reference, capacity) if ready.reference else None
    similar = earlier or (None if ready.inputs.request.locked or space.cache.is_cold else take_latest(space))
    compressed = similar.wheel if similar and similar.is_compressed_alike else None
    built = Built(ready.plan, staged.files, units, ready.reused, compare, compressed)
    published = finish(staged.folder, staged.wheel_name, ready.lock, ready.check, ready.supply, out, gate3, built)
    # What workers made is not kept, so that a later build's bytes rest on this machine alone.
    if not (space.cache.is_cold or any(unit.distributed for unit in units)):
        first = earlier.record.compiled_for if earlier else published.manifest.wheel
        also = earlier.record.also_compiled if earlier else list_also_compiled(space, ready.tree.fingerprints)
        record = Record(
            compiled_for=first,
            installed=staged.installed,
            also_compiled=also,
            manifest=published.manifest,
            inputs=inputs,
        )
        keep_wheel(space, ready.libraries_entry, published.wheel, record)
    return published


def carry_out(request: Request, cache: Cache, work: Callable[[Planned], Outcome]) -> Outcome:
    """Do the work on a plan. Where a unit that we merged or split fails, plan without it and do the work again."""
    if request.externals == "none":
        raise InputError("vLLM does not import without flash-attention.", "Use --externals none with `plan` only.")
    has_parted_groups = False
    while True:
        with planning(request, cache) as ready:
            try:
                return work(ready)
            except MergeError as error:
                if ready.inputs.repeated_lock:
                    raise
                for unit, reason in error.reasons.items():
                    get_reporter().warn(
                        f"The sources of {unit} do not compile together, and so compile apart: {reason}"
                    )
                    (ready.workspace.source / unit).unlink()
                has_parted_groups = True
            except PieceError as error:
                if ready.inputs.repeated_lock or error.patch in request.skip_patches:
                    raise
                get_reporter().warn(f"The patch '{error.patch}' is left out, since {error.message}")
                request = replace(request, skip_patches=(*request.skip_patches, error.patch))
            except BuildError:
                # It fails apart too, as on a full disk, so nothing speaks against the groups.
                if has_parted_groups:
                    forget_failed_groups(ready.workspace)
                raise


def build_wheel(request: Request, cache: Cache, out: Path) -> Published:
    require_writable(out)
    memory_mib = request.measure_capacity().memory_mib if request.memory else None
    setting = Setting(request.profile, choose_driver(request.profile), memory_mib=memory_mib)
    gate3 = prepare_gate_3(cache, setting, request.for_model) if request.rehearse else None
    return carry_out(request, cache, partial(_publish, out=out, gate3=gate3))
