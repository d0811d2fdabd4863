"""The lock stage: every input of a build, fetched and pinned by hash. Nothing is installed or configured."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from vllm_kiln.build import workspace
from vllm_kiln.build.locked import locked_patches, locked_request, require_as_locked
from vllm_kiln.build.request import Request, holding_patches, open_request, request_left_out, request_patches
from vllm_kiln.build.routes import Supply, supply_externals
from vllm_kiln.cache import Cache, require_disk
from vllm_kiln.errors import InputError
from vllm_kiln.publish.records import Compilation, Pinned
from vllm_kiln.sources.cutlass import Cutlass, Route, fetch_cutlass
from vllm_kiln.sources.index import Index
from vllm_kiln.sources.patches import Patch, for_source_externals
from vllm_kiln.sources.vllm import Source
from vllm_kiln.targets.resolve import Target
from vllm_kiln.toolchain import provision
from vllm_kiln.toolchain.pins import pin_toolchain


@dataclass(frozen=True)
class Inputs:
    target: Target
    source: Source
    patches: tuple[Patch, ...]
    cutlass: Cutlass
    externals: Supply
    release_wheel: Pinned | None
    compilation: Compilation

    def digest(self) -> str:
        """The same for two requests that would end in the same wheel."""
        parts = (version("vllm-kiln"), self.target.digest(), self.compilation.digest(), self.release_wheel)
        return hashlib.sha256(repr(parts).encode()).hexdigest()


def _cutlass(request: Request, cache: Cache, source: Source, target: Target, externals: Supply) -> Cutlass:
    def carrier() -> Path | None:
        with suppress(InputError):
            return Index(cache).wheel("vllm", target.vllm, target.profile.cpu)
        return None

    # A build that fell back to the bundled CUTLASS resumes with it, whatever the network does now.
    marker = cache.root / workspace.entry_name(target, cache) / workspace.UNFINISHED
    resumed: Route | None = "bundled" if marker.exists() and marker.read_text() == "bundled" else None
    wheel, generator = externals.wheel or request.release_wheel or carrier, "machete" in target.profile.families
    return fetch_cutlass(cache, source, wheel, request.cutlass or resumed, request.cutlass_url, generator)


def _environment(target: Target, left_out: tuple[str, ...]) -> dict[str, str]:
    """A partial wheel has a version of its own, so that it never passes for the whole one, or replaces it."""
    return target.environment() | ({"VLLM_VERSION_OVERRIDE": f"{target.wheel_version}.partial"} if left_out else {})


def gather(request: Request, cache: Cache) -> Inputs:
    workspace.require_plain_path(cache)
    lock = request.locked
    request = locked_request(request, cache) if lock else request
    pinned = lock.compilation if lock else None
    left_out = pinned.left_out if pinned else request_left_out(request)
    target, source = open_request(request, cache)
    # Before the long downloads, so that a wrong patch is refused at once.
    if pinned:
        patches = locked_patches(request, pinned.patches, cache)
    else:
        patches = holding_patches(request_patches(request, target.vllm, cache), source, target.profile)
    pins = pinned.toolchain if pinned else pin_toolchain(cache, target, source.build_requires, request.own)
    require_disk(
        cache.root,
        workspace.DISK_GIB + (0 if cache.has(provision.entry_name(pins, request.own)) else provision.DISK_GIB),
    )
    externals = supply_externals(request, cache, source, target)
    if externals.route == "source" and not pinned:
        patches = for_source_externals(patches)
    cutlass = _cutlass(request, cache, source, target, externals)
    wheel = Pinned.of(externals.wheel) if externals.wheel else None
    compilation = Compilation(
        source=Pinned(name=source.origin, sha256=source.sha256),
        patches=tuple(Pinned(name=patch.name, sha256=patch.sha256) for patch in patches),
        cutlass=cutlass.pin,
        toolchain=pins,
        environment=_environment(target, left_out),
        flags=workspace.DEBUG_FLAGS if request.debug_info else workspace.FLAGS,
        externals=tuple(project.pin for project in externals.projects),
        left_out=left_out,
    )
    if lock and pinned:
        require_as_locked(lock, compilation, wheel)
        # The lock's own record, since an input may have been found under another name.
        compilation, wheel = pinned, lock.release_wheel
    return Inputs(target, source, tuple(patches), cutlass, externals, wheel, compilation)
