"""The lock stage: every input of a build, fetched and pinned by hash. Nothing is installed or configured."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.files import has_pattern, hash_file, hash_text, require_disk
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.target import Target, require_python
from vllm_kiln.pipeline.inputs.locked import accept_lock, fill_request, find_locked_patches, require_as_locked
from vllm_kiln.pipeline.inputs.opening import leave_out_families, leave_out_parts, open_request, read_user_patches
from vllm_kiln.pipeline.libraries.choice import choose_place
from vllm_kiln.pipeline.libraries.official import fetch_official_wheel, require_release_kernels
from vllm_kiln.pipeline.libraries.place import Place
from vllm_kiln.pipeline.options import Trait
from vllm_kiln.pipeline.request import Request
from vllm_kiln.pipeline.workspace.folder import (
    DEBUG_FLAGS,
    DISK_GIB,
    FLAGS,
    UNFINISHED,
    name_work_folder,
    require_plain_path,
)
from vllm_kiln.policy.parts import LeftOut
from vllm_kiln.records.code import hash_code
from vllm_kiln.records.lock import BuildLock, Compilation, PatchPin, Pinned
from vllm_kiln.records.pins import CutlassPin, CutlassRoute
from vllm_kiln.sources.cutlass import Cutlass, fetch_cutlass
from vllm_kiln.sources.patches import Patch
from vllm_kiln.sources.patching import patch_source
from vllm_kiln.sources.shipped import ShippedPatch, choose_patches
from vllm_kiln.sources.vllm import Source
from vllm_kiln.toolchain import provision
from vllm_kiln.toolchain.pins import pin_toolchain, warn_of_faults


@dataclass(frozen=True)
class Inputs:
    # With all that a lock decides filled in.
    request: Request
    target: Target
    source: Source
    # The user's are applied first, since they are written against upstream's files.
    patches: Sequence[Patch | ShippedPatch]
    cutlass: Cutlass
    externals: Place
    release_wheel: Pinned | None
    compilation: Compilation
    # The lock that was given, if this very code wrote it. The wheel then carries it as it is.
    repeated_lock: BuildLock | None

    @property
    def our_patches(self) -> list[ShippedPatch]:
        return [patch for patch in self.patches if isinstance(patch, ShippedPatch)]

    def digest(self) -> str:
        """Give the same text for two requests that would end in the same wheel."""
        return hash_text(repr((hash_code(), self.target.digest(), self.compilation.digest(), self.release_wheel)))


def _require_useful_options(request: Request) -> None:
    useless = [] if request.locked else request.list_given(Trait.SHAPES_COMPILE, externals="release", cutlass="bundled")
    useless += ["--compare"] if request.compare else []
    remedy = "Leave one of the two out."
    if request.reuse_release and useless:
        raise InputError(f"--reuse-release compiles nothing, so {useless[0]} has no use.", remedy)
    if request.compare and request.distribute:
        raise InputError("--compare needs each unit's PTX, which workers do not send back.", remedy)


def _fetch_cutlass(request: Request, cache: Cache, source: Source, target: Target, externals: Place) -> Cutlass:
    def fetch_official() -> Path | None:
        with suppress(InputError):
            return fetch_official_wheel(cache, source, target)
        return None

    if request.reuse_release and externals.wheel:
        # It is compiled into that wheel's libraries, and no header is read.
        pin = CutlassPin(route="bundled", origin=externals.wheel.name, revision=hash_file(externals.wheel))
        return Cutlass(pin, Path())
    # A build that fell back to the bundled CUTLASS resumes with it, whatever the network does now.
    marker = cache.root / name_work_folder(target, cache) / UNFINISHED
    resumed: CutlassRoute | None = "bundled" if has_pattern(marker, "bundled") else None
    is_moved = source.cutlass_tag != externals.get_baseline(source).cutlass_tag
    route = request.cutlass or (None if is_moved else resumed)
    wheel = externals.wheel or request.release_wheel or fetch_official
    has_machete = "machete" in target.profile.families
    return fetch_cutlass(cache, source, wheel, route, request.cutlass_url, has_machete, is_moved)


def _make_environment(target: Target, left_out: LeftOut, reuse_release: bool) -> dict[str, str]:
    """Give a partial wheel, or one of official libraries, its own version, so that it never passes for a whole one."""
    ending = f".partial{left_out.label}" if left_out else ".retargeted" if reuse_release else ""
    return target.environment() | {"VLLM_VERSION_OVERRIDE": target.wheel_version + ending}


def gather_inputs(request: Request, cache: Cache) -> Inputs:
    require_plain_path(cache)
    lock = accept_lock(request.locked, request) if request.locked else None
    request = fill_request(request, lock) if lock else request
    _require_useful_options(request)
    left_out = leave_out_families(request)
    target, source = open_request(request, cache)
    left_out = lock.left_out if lock else leave_out_parts(request, source, left_out)

    # Before the long downloads, so that a wrong patch is refused at once.
    ours = choose_patches(target.vllm, request.skip_patches, request.with_patches)
    given = find_locked_patches(request, lock, cache) if lock else read_user_patches(request, cache)
    source, user_patches = patch_source(source, given)
    require_python(target.vllm, source.requires_python, target.python)
    if request.reuse_release:
        ours = [patch for patch in ours if patch.stated.packaging or patch.stated.opt_in]
    if request.reuse_release and not lock:
        require_release_kernels(request, cache, source, target, ours)
    if lock:
        pins = lock.compilation.toolchain
    else:
        pins = pin_toolchain(cache, target, source.build_requires, request.own, request.cuda, source.text)
        target = target.model_copy(update={"cuda": pins.cuda})
    if not request.reuse_release:
        warn_of_faults(pins, target)
    has_toolchain = cache.has(provision.name_toolchain_entry(pins, request.own))
    require_disk(cache.root, DISK_GIB + (0 if has_toolchain else provision.DISK_GIB))

    externals = choose_place(request, cache, source, target)
    circumstances = (None, externals.circumstance, "several-gpus" if target.profile.combines else None)
    ours = [patch for patch in ours if patch.stated.when in circumstances]
    cutlass = _fetch_cutlass(request, cache, source, target, externals)
    wheel = Pinned.of(externals.wheel) if externals.wheel else None
    patches: list[Patch | ShippedPatch] = [*user_patches, *ours]
    compilation = Compilation(
        source=Pinned(name=source.origin, sha256=source.sha256),
        patches=tuple(PatchPin(name=patch.name, sha256=patch.sha256, shipped=patch in ours) for patch in patches),
        skipped_patches=tuple(sorted({*request.skip_patches})),
        cutlass=cutlass.pin,
        toolchain=pins,
        environment=_make_environment(target, left_out, request.reuse_release),
        flags=DEBUG_FLAGS if request.debug_info else FLAGS,
        externals=tuple(project.pin for project in externals.projects),
        left_out=left_out,
        reuse_release=request.reuse_release,
    )
    if lock:
        require_as_locked(lock, compilation, wheel)
        # Version 0.1.0 did not record what was skipped, so that cannot be told from a patch that is new.
        if added := sorted({pin.name for pin in compilation.patches} - {pin.name for pin in lock.compilation.patches}):
            get_reporter().warn(
                f"The lock lacks {', '.join(added)}, which today's rules apply unless --skip-patch is given."
            )
        # The lock's own names, since an input may have been found under another.
        named = {key: getattr(lock.compilation, key) for key in ("source", "cutlass", "externals")}
        compilation = compilation.model_copy(update=named)
        wheel = lock.release_wheel
    repeated = lock if lock and lock.is_by_this_code else None
    return Inputs(request, target, source, patches, cutlass, externals, wheel, compilation, repeated)
