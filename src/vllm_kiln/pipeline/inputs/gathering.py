"""The lock stage: every input of a build, fetched and pinned by hash. Nothing is installed or configured."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.files import has_pattern, hash_file, hash_text, require_disk
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.target import VERSION_VARIABLE, Target, require_python
from vllm_kiln.pipeline.inputs.locked import accept_lock, fill_request, find_locked_patches, require_as_locked
from vllm_kiln.pipeline.inputs.opening import (
    leave_out_families,
    leave_out_parts,
    list_build_requirements,
    open_request,
    read_user_patches,
)
from vllm_kiln.pipeline.inputs.version import find_commit, name_version
from vllm_kiln.pipeline.libraries.as_locked import find_locked_externals
from vllm_kiln.pipeline.libraries.choice import choose_externals
from vllm_kiln.pipeline.libraries.externals import Externals
from vllm_kiln.pipeline.libraries.official import fetch_official_wheel
from vllm_kiln.pipeline.libraries.whole_wheel import choose_whole_wheel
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
from vllm_kiln.records.pins import CutlassPin, CutlassRoute, ToolchainPins
from vllm_kiln.sources.cutlass import Cutlass, fetch_cutlass
from vllm_kiln.sources.externals import read_declarations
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
    externals: Externals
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


def _fetch_cutlass(request: Request, cache: Cache, source: Source, target: Target, externals: Externals) -> Cutlass:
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


def _choose_flags(request: Request) -> dict[str, str]:
    flags = DEBUG_FLAGS if request.debug_info else FLAGS
    with_lines = {"compile_cuda": f"{flags.get('compile_cuda', flags['compile'])} -lineinfo"}
    return flags | with_lines if request.line_info else flags


def _require_disk(request: Request, cache: Cache, pins: ToolchainPins) -> None:
    has_toolchain = cache.has(provision.name_toolchain_entry(pins, request.own))
    require_disk(cache.root, DISK_GIB + (0 if has_toolchain else provision.DISK_GIB))


def _choose_our_patches(request: Request, target: Target) -> list[ShippedPatch]:
    ours = choose_patches(target.vllm, request.skip_patches, request.with_patches)
    return [patch for patch in ours if not request.reuse_release or patch.stated.packaging or patch.stated.opt_in]


def _pin_inputs(
    request: Request,
    cache: Cache,
    target: Target,
    source: Source,
    user_patches: Sequence[Patch],
    pins: ToolchainPins,
    externals: Externals,
    left_out: LeftOut,
) -> Inputs:
    if not request.reuse_release:
        warn_of_faults(pins, target)
    circumstances = (None, externals.circumstance, "several-gpus" if target.profile.combines else None)
    ours = [patch for patch in _choose_our_patches(request, target) if patch.stated.when in circumstances]
    patches: list[Patch | ShippedPatch] = [*user_patches, *ours]
    cutlass = _fetch_cutlass(request, cache, source, target, externals)
    compiled = tuple(project.pin for project in externals.projects)
    pinned = {project.name: project.ref for project in read_declarations(source)}
    # A lock's are fetched by their hashes, and only the lock still has the tags that they were asked for by.
    asked = request.locked.compilation.externals if request.locked and request.locked.compilation else compiled
    replaced = [pin for pin in asked if pinned.get(pin.name) not in (pin.revision, pin.origin.rpartition("@")[2])]
    version = name_version(request, target, source, patches, replaced, left_out)
    taken = {share: share.pin() for share in externals.shares}
    compilation = Compilation(
        source=Pinned(name=source.origin, sha256=source.sha256),
        commit=find_commit(source),
        torch=request.torch or "",
        patches=tuple(PatchPin(name=patch.name, sha256=patch.sha256, shipped=patch in ours) for patch in patches),
        skipped_patches=tuple(sorted({*request.skip_patches})),
        cutlass=cutlass.pin,
        toolchain=pins,
        environment=target.environment() | {VERSION_VARIABLE: version},
        flags=_choose_flags(request),
        externals=compiled,
        taken=tuple(taken.values()),
        left_out=left_out,
        reuse_release=request.reuse_release,
    )
    wheel = next((Pinned(name=pin.name, sha256=pin.sha256) for share, pin in taken.items() if share.is_base), None)
    return Inputs(request, target, source, patches, cutlass, externals, wheel, compilation, repeated_lock=None)


def _gather_as_locked(request: Request, lock: BuildLock, cache: Cache) -> Inputs:
    pinned = lock.compilation
    _require_useful_options(request := fill_request(request, lock))
    target, source = open_request(request, cache)
    source, user_patches = patch_source(source, find_locked_patches(request, lock, cache))
    _require_disk(request, cache, pinned.toolchain)
    externals = find_locked_externals(request, lock, cache, source, target)
    inputs = _pin_inputs(request, cache, target, source, user_patches, pinned.toolchain, externals, lock.left_out)
    # The lock's own names, since an input may have been found under another, or without its git history.
    named = {key: getattr(pinned, key) for key in ("source", "cutlass", "externals")}
    named |= {"taken": pinned.taken or inputs.compilation.taken, "commit": pinned.commit or inputs.compilation.commit}
    version = (
        {VERSION_VARIABLE: pinned.environment[VERSION_VARIABLE]}
        if lock.is_by_this_code and VERSION_VARIABLE in pinned.environment
        else {}
    )
    compilation = inputs.compilation.model_copy(update={"environment": inputs.compilation.environment | version})
    require_as_locked(lock, compilation, inputs.release_wheel)
    # Version 0.1.0 did not record what was skipped, so that cannot be told from a patch that is new.
    if added := sorted({pin.name for pin in compilation.patches} - {pin.name for pin in pinned.patches}):
        get_reporter().warn(
            f"The lock lacks {', '.join(added)}, which today's rules apply unless --skip-patch is given."
        )
    return replace(
        inputs,
        release_wheel=lock.release_wheel,
        compilation=compilation.model_copy(update=named),
        repeated_lock=lock if lock.is_by_this_code else None,
    )


def gather_inputs(request: Request, cache: Cache) -> Inputs:
    require_plain_path(cache)
    if request.locked:
        return _gather_as_locked(request, accept_lock(request.locked, request), cache)
    _require_useful_options(request)
    left_out = leave_out_families(request)
    target, source = open_request(request, cache)
    left_out = leave_out_parts(request, source, left_out)
    # Before the long downloads, so that a wrong patch is refused at once.
    ours = _choose_our_patches(request, target)
    source, user_patches = patch_source(source, read_user_patches(request, cache))
    require_python(target.vllm, source.requires_python, target.python)
    whole = choose_whole_wheel(request, cache, source, target, ours) if request.reuse_release else None
    requirements = list_build_requirements(request, source)
    pins = pin_toolchain(cache, target, requirements, request.own, request.cuda, source.text)
    target = target.model_copy(update={"cuda": pins.cuda})
    _require_disk(request, cache, pins)
    externals = whole or choose_externals(request, cache, source, target, pins.versions()["torch"])
    return _pin_inputs(request, cache, target, source, user_patches, pins, externals, left_out)
