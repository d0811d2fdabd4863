"""The external projects from the very places that a lock names."""

from contextlib import suppress
from pathlib import Path

from vllm_kiln.base.errors import InputError, KilnError
from vllm_kiln.base.files import hash_file
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.target import Target
from vllm_kiln.pipeline.libraries.externals import Decision, Externals
from vllm_kiln.pipeline.libraries.official import Changes, find_changes, read_wheel_release
from vllm_kiln.pipeline.libraries.release import RUST, Share
from vllm_kiln.pipeline.request import Request
from vllm_kiln.records.lock import BuildLock, TakenWheel
from vllm_kiln.sources.externals import fetch_external, list_project_names, parse_overrides, read_declarations
from vllm_kiln.sources.official import fetch_named_wheel
from vllm_kiln.sources.remote import fetch_source
from vllm_kiln.sources.urls import VLLM_REPOSITORY
from vllm_kiln.sources.vllm import Source

_REASON = "the lock says so"


def _fetch_pinned(request: Request, cache: Cache, pin: TakenWheel, is_base: bool) -> Path:
    if (given := request.release_wheel) and (is_base or hash_file(given) == pin.sha256):
        return given
    name = f"vllm@{pin.commit}" if pin.commit else f"vllm=={pin.name.partition('-')[2].partition('-')[0]}"
    try:
        return fetch_named_wheel(cache, name, request.profile.cpu, request.commit_wheels)
    except InputError as error:
        remedy = "Name a copy of it with --release-wheel or --commit-wheels, or build without --locked."
        raise InputError(f"The lock takes libraries from {pin.name}. {error.message}", remedy) from None


def _find_changes(request: Request, cache: Cache, source: Source, target: Target, base: Share) -> Changes | None:
    """Hold the source against that of the lock's wheel, though a newer release may have come out since."""
    with suppress(KilnError):  # The lock has chosen, so what cannot be fetched only goes unchecked.
        if not base.commit:
            return find_changes(cache, request.release_wheel, source, target, read_wheel_release(base.wheel))
        return Changes(source, fetch_source(cache, VLLM_REPOSITORY, base.commit), is_assumed=False)
    return None


def find_locked_externals(request: Request, lock: BuildLock, cache: Cache, source: Source, target: Target) -> Externals:
    taken = lock.compilation.taken
    if lock.release_wheel and not taken:
        # Version 0.1.0 took every project from the one wheel.
        taken = (TakenWheel(**dict(lock.release_wheel), projects=(*list_project_names(source), RUST)),)
    shares = []
    for pin in taken:
        is_base = lock.release_wheel is not None and pin.sha256 == lock.release_wheel.sha256
        shares.append(Share(_fetch_pinned(request, cache, pin, is_base), pin.projects, pin.commit, is_base))
    declared = read_declarations(source)
    overrides = parse_overrides(request.external, declared)
    names = {pin.name for pin in lock.compilation.externals}
    projects = tuple(fetch_external(cache, project, overrides) for project in declared if project.name in names)
    decisions = {
        name: Decision(origin="wheel", where=pin.name, reason=_REASON) for pin in taken for name in pin.projects
    }
    decisions |= {
        project.pin.name: Decision(origin="compiled", where=project.pin.origin, reason=_REASON) for project in projects
    }
    base = next((share for share in shares if share.is_base), None)
    changes = _find_changes(request, cache, source, target, base) if base else None
    known = list_project_names(source, *([changes.release] if changes else []))
    return Externals(tuple(shares), projects, tuple(sorted(decisions.items())), changes, known)
