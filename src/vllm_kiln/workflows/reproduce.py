"""Making a wheel again from the lock that it carries, with nothing compiled taken from a cache."""

import shutil
from pathlib import Path

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.files import hash_file
from vllm_kiln.base.findings import Finding
from vllm_kiln.cache.store import Cache, ColdCache
from vllm_kiln.pipeline.build import build_wheel
from vllm_kiln.pipeline.inputs.locked import require_as_locked
from vllm_kiln.pipeline.request import Request
from vllm_kiln.pipeline.retarget import retarget_wheel
from vllm_kiln.records.lock import Lock, Pinned
from vllm_kiln.sources.official import fetch_named_wheel
from vllm_kiln.workflows.difference import find_wheel_differences


def _rebuild(lock: Lock, request: Request, cache: Cache, out: Path) -> Path:
    if lock.kind == "build":
        return build_wheel(request, cache, out).wheel
    name = f"vllm@{lock.commit}" if lock.commit else f"vllm=={lock.vllm}"
    official = request.release_wheel or fetch_named_wheel(cache, name, lock.profile.cpu, request.commit_wheels)
    require_as_locked(lock, None, Pinned.of(official))
    return retarget_wheel(official, lock.profile, lock.driver_cuda, request.measure_capacity(), cache, out, lock).wheel


def reproduce_wheel(wheel: Path, lock: Lock, request: Request, cache: Cache, out: Path) -> tuple[Path, list[Finding]]:
    """Make the second wheel, and say how it differs from the first."""
    if not lock.is_by_this_code:
        other = "build --locked" if lock.kind == "build" else "retarget"
        raise InputError(
            f"{wheel.name} was made by {lock.describe_writer()}, and only that code is sure to give the same bytes.",
            f"Run `reproduce` with that version or commit. For a wheel by today's rules, use `{other}`.",
        )
    if out.resolve() == wheel.resolve().parent:
        raise InputError(f"The second wheel would replace {wheel}.", "Choose another --out.")
    with cache.locked(f"reproduce/{hash_file(wheel)[:16]}") as cold:
        # A run that was stopped goes on from its own objects. One that ended leaves none.
        cold.mkdir(exist_ok=True)
        again = _rebuild(lock, request, ColdCache(cache.root, cold), out)
        shutil.rmtree(cold)
    with cache.scratch() as scratch:
        scratch.mkdir(parents=True)
        return again, find_wheel_differences(wheel, again, scratch)
