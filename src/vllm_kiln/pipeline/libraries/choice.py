"""Choosing where the external projects come from, and fetching them."""

from contextlib import suppress
from dataclasses import replace

from packaging.version import Version

from vllm_kiln.base.errors import BuildError, InputError, KilnError
from vllm_kiln.base.findings import sample
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.target import Target
from vllm_kiln.pipeline.libraries.official import Changes, fetch_release_wheel, find_changes, read_wheel_release
from vllm_kiln.pipeline.libraries.place import Place
from vllm_kiln.pipeline.libraries.release import FromRelease
from vllm_kiln.pipeline.libraries.source import fetch_projects
from vllm_kiln.pipeline.request import Request
from vllm_kiln.policy.releases import find_release
from vllm_kiln.sources.externals import DECLARATIONS, read_declarations
from vllm_kiln.sources.vllm import Source

_RUST = "the Rust programs"
_RUST_FILES = ("rust/", "rust-toolchain.toml")


def _list_torch_pins(source: Source) -> list[str]:
    return [str(requirement.specifier) for requirement in source.build_requires if requirement.name == "torch"]


def _list_moved(changes: Changes, target: Target) -> list[str]:
    """Name what the official wheel has in another revision than this source asks for."""
    projects = {project.name: project for project in read_declarations(changes.source)}
    released = {project.name: project for project in read_declarations(changes.release)}
    moved = []
    for name, project in projects.items():
        file = f"{DECLARATIONS}/{name}.cmake"
        # Upstream's edits come with the pin that needs them. The user's own must reach the project.
        is_edited = file in changes.files and (changes.source.is_release or file in changes.source.edits)
        if target.profile.uses_project(name, target.vllm) and (is_edited or project != released.get(name)):
            moved.append(name)
    return moved + ([_RUST] if any(name.startswith(_RUST_FILES) for name in changes.files) else [])


def _require_no_rust_edits(changes: Changes) -> None:
    """Refuse the user's own edits. A checkout that is only newer is built without the optional Rust programs."""
    edited = changes.files if changes.source.is_release else changes.source.edits
    if rust := sorted(name for name in edited if name.startswith(_RUST_FILES) and name in changes.files):
        raise InputError(
            f"The source changes {', '.join(sample(rust))}, and vllm-kiln does not build {_RUST}.",
            "Pass --externals source for a wheel without them, or --externals release for the release's.",
        )


def _take_from_release(
    request: Request, cache: Cache, source: Source, target: Target, changes: Changes | None
) -> Place:
    wheel = fetch_release_wheel(cache, request.release_wheel, source, target)
    if changes and (moved := _list_moved(changes, target)):
        get_reporter().warn(f"As asked, {', '.join(moved)} will be those of {wheel.name}, and not this source's.")
    elif not source.is_release and not request.reuse_release and (not changes or changes.is_assumed):
        get_reporter().warn(
            f"The externals come from release {read_wheel_release(wheel)}, and this source may pin others."
        )
    return FromRelease(wheel=wheel, changes=changes)


def _choose_unasked(request: Request, cache: Cache, source: Source, target: Target) -> Place:
    """Take the release's where they are this source's too, and compile them where they are not."""
    changes = None
    unreleased = ""
    try:
        changes = find_changes(cache, request.release_wheel, source, target)
    except KilnError as error:
        if source.is_release:
            fetch_release_wheel(cache, None, source, target)  # For its advice, if that is missing too.
            raise
        unreleased = error.message
    moved = _list_moved(changes, target) if changes else []
    if changes:
        _require_no_rust_edits(changes)
        may_not_fit = not (source.is_release or changes.is_assumed) and (changes.files or request.own.python)
        if not (moved or may_not_fit or _list_torch_pins(source) != _list_torch_pins(changes.release)):
            return _take_from_release(request, cache, source, target, changes)
    try:
        return replace(fetch_projects(request, cache, source, target), changes=changes)
    except BuildError as error:
        if not changes:
            remedy = f"{error.remedy} Or give a wheel to take the externals from with --release-wheel."
            raise BuildError(f"{error.message}\nNo release can stand in: {unreleased}", remedy) from None
        release = changes.release.version
        if moved:
            cause = f"Release {release} cannot stand in, since this source has another revision of {', '.join(moved)}."
            remedy = f"{error.remedy} Or take that release's all the same, with --externals release."
            raise BuildError(f"{error.message}\n{cause}", remedy) from None
        reason = error.message.splitlines()[0].rstrip(":")
        get_reporter().warn(f"{reason}. Using those of release {release}, which has the same pins.")
    return _take_from_release(request, cache, source, target, changes)


def choose_place(request: Request, cache: Cache, source: Source, target: Target) -> Place:
    route = request.externals
    if request.external and route not in (None, "source"):
        raise InputError(f"--external has no use with --externals {route}.", "Leave one of the two out.")
    if route == "none":
        return Place()
    is_unasked = route is None and not request.reuse_release
    has_wheel = request.release_wheel or find_release(Version(target.vllm)).cuda.major == target.cuda.major
    if route == "source" or request.external or (is_unasked and not has_wheel):
        return fetch_projects(request, cache, source, target)
    if is_unasked:
        return _choose_unasked(request, cache, source, target)
    changes = None
    with suppress(KilnError):  # The user has chosen, so what cannot be fetched only goes unchecked.
        changes = find_changes(cache, request.release_wheel, source, target)
    return _take_from_release(request, cache, source, target, changes)
