"""The lock stage: every input of a build, fetched and pinned by hash. Nothing is installed or configured."""

import hashlib
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from vllm_kiln.build import workspace
from vllm_kiln.build.externals import release_wheel
from vllm_kiln.build.request import Request, open_request, request_patches
from vllm_kiln.cache import Cache, require_disk
from vllm_kiln.publish.records import Compilation, Pinned
from vllm_kiln.sources.cutlass import Cutlass, Route, fetch_cutlass
from vllm_kiln.sources.patches import Patch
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
    release_wheel: Path
    compilation: Compilation

    def digest(self) -> str:
        """The same for two requests that would end in the same wheel."""
        parts = (version("vllm-kiln"), self.target.digest(), self.compilation.digest(), Pinned.of(self.release_wheel))
        return hashlib.sha256(repr(parts).encode()).hexdigest()


def _unfinished_route(work: Path) -> Route | None:
    """A build that fell back to the bundled CUTLASS resumes with it, whatever the network does now."""
    marker = work / workspace.UNFINISHED
    return "bundled" if marker.exists() and marker.read_text() == "bundled" else None


def gather(request: Request, cache: Cache) -> Inputs:
    workspace.require_plain_path(cache)
    target, source = open_request(request, cache)
    patches = request_patches(request, target.vllm, cache)
    pins = pin_toolchain(cache, target, source.build_requires, request.own)
    require_disk(cache.root, workspace.DISK_GIB + (0 if cache.has(provision.entry_name(pins)) else provision.DISK_GIB))
    wheel = release_wheel(cache, request.release_wheel, source, target)
    route = request.cutlass or _unfinished_route(cache.root / workspace.entry_name(target))
    cutlass = fetch_cutlass(cache, source, wheel, route, request.cutlass_url, "machete" in target.profile.families)
    compilation = Compilation(
        source=Pinned(name=source.name, sha256=source.sha256),
        patches=tuple(Pinned(name=patch.name, sha256=patch.sha256) for patch in patches),
        cutlass=cutlass.pin,
        toolchain=pins,
        environment=target.environment(),
        flags=workspace.FLAGS,
    )
    return Inputs(target, source, tuple(patches), cutlass, wheel, compilation)
