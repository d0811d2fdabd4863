"""Building from a lock: asking for exactly its inputs, and stopping if one differs.

The source, the toolchain and the user's patches are always the lock's. The rules are those of the code at hand, which
are the lock's too only if this very code wrote it.
"""

import re
from codecs import BOM_UTF8
from collections.abc import Sequence
from dataclasses import replace

from vllm_kiln.base.errors import GateError, InputError
from vllm_kiln.base.findings import Finding
from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.cache.store import Cache
from vllm_kiln.pipeline.options import Trait
from vllm_kiln.pipeline.request import Request
from vllm_kiln.records.lock import BuildLock, Compilation, Lock, Pinned
from vllm_kiln.sources.cutlass import UPSTREAM
from vllm_kiln.sources.externals import FOLDER
from vllm_kiln.sources.patches import Patch, read_patch
from vllm_kiln.sources.remote import fetch_pull_request
from vllm_kiln.sources.shipped import read_shipped_patches
from vllm_kiln.sources.urls import split_url


def accept_lock(lock: Lock, request: Request) -> BuildLock:
    """Refuse a lock that this request cannot build on this machine."""
    if lock.kind == "retarget":
        remedy = "Use `reproduce`." if lock.is_by_this_code else f"Use `retarget` on {lock.release_wheel.name}."
        raise InputError("This lock is of a retargeted wheel, so there is nothing to compile.", remedy)
    # A newer rule of ours may not fit an older source, so it can be skipped.
    skipped = () if lock.is_by_this_code else request.skip_patches
    if given := request.list_given(Trait.DECIDED_BY_LOCK, python=request.own.python, skip_patches=skipped):
        raise InputError(f"The lock decides {', '.join(given)}.", "Leave that out, or build without --locked.")
    if request.profile.name != lock.profile.name:
        raise InputError(f"The lock is for {lock.profile.name}, not {request.profile.name}.", "Leave --profile out.")
    if (cpu := lock.compilation.toolchain.host_cpu) != get_host_cpu():
        raise InputError(f"The lock's compilers run on {cpu}.", "Build on such a machine.")
    if not lock.is_by_this_code:
        get_reporter().warn(
            f"This lock was written by {lock.describe_writer()}, which is not the code that runs now. Its source, "
            "toolchain and your patches are built with today's rules, so the bytes may differ."
        )
    return lock


def _find_source(lock: BuildLock) -> str:
    name = lock.compilation.source.name
    if name == f"vllm-{lock.vllm}.tar.gz":
        return lock.vllm
    if split_url(name):
        return name
    raise InputError(f"The lock's source is a local one ({name}).", "Say where it is, with --vllm.")


def fill_request(request: Request, lock: BuildLock) -> Request:
    """Make the request that finds the lock's inputs. What the user gave says where they are now."""
    pinned = lock.compilation
    cloned = (pin for pin in pinned.externals if pin.origin != FOLDER)
    is_mirrored = pinned.cutlass.route == "bundled" or request.cutlass_url != UPSTREAM
    ours = read_shipped_patches()
    applied = (pin.name for pin in pinned.patches if pin.shipped and pin.name in ours)
    return replace(
        request,
        profile=lock.profile,
        vllm=request.vllm or _find_source(lock),
        cuda=pinned.toolchain.cuda,
        python=request.own.python or pinned.toolchain.python,
        cutlass=pinned.cutlass.route,
        cutlass_url=request.cutlass_url if is_mirrored else pinned.cutlass.origin.rpartition("@")[0],
        skip_patches=(*(name for name in pinned.skipped_patches if name in ours), *request.skip_patches),
        with_patches=tuple(name for name in applied if ours[name].stated.opt_in),
        vllm_version=lock.vllm,
        torch=pinned.torch or None,
        external=(*(f"{pin.name}={pin.origin.rpartition('@')[0]}@{pin.revision}" for pin in cloned), *request.external),
        debug_info="-g" in pinned.flags.get("compile", "").split(),
        line_info="-lineinfo" in pinned.flags.get("compile_cuda", "").split(),
        reuse_release=pinned.reuse_release,
    )


def _require_no_differences(differences: Sequence[str]) -> None:
    if differences:
        raise GateError(
            "An input differs from the lock. Nothing was compiled.",
            "Give the very input (--vllm, --patch, --pr-repo, --release-wheel, --commit-wheels, --external, "
            "--cutlass-url), or build without --locked.",
            (Finding.error("differs-from-lock", text) for text in differences),
        )


def find_locked_patches(request: Request, lock: BuildLock, cache: Cache) -> list[Patch]:
    """Find the user's patches that the lock pins, among those that were given and the pull requests."""
    pins = [pin for pin in lock.compilation.patches if not pin.shipped]
    wanted = {pin.sha256 for pin in pins}
    known: dict[str, Patch] = {}
    unwanted = []
    for patch in map(read_patch, request.patches):
        # A stored lock may have the hash of a patch with its BOM.
        forms = {form.sha256: form for form in (patch, replace(patch, content=BOM_UTF8 + patch.content))}
        known |= forms
        if wanted.isdisjoint(forms):
            unwanted.append(f"The patch '{patch.name}' ({patch.sha256}) is not in the lock.")
    for pin in pins:
        if pin.sha256 not in known and (number := re.fullmatch(r"pr-(\d+)", pin.name)):
            pulled = fetch_pull_request(cache, request.pr_repo, int(number[1]))
            known[pulled.sha256] = pulled
    missing = [f"No patch at hand is '{pin.name}' ({pin.sha256})." for pin in pins if pin.sha256 not in known]
    _require_no_differences([*missing, *unwanted])
    return [replace(known[pin.sha256], name=pin.name) for pin in pins]


def _list_inputs(compilation: Compilation | None, wheel: Pinned | None, with_rules: bool) -> dict[str, str]:
    found = {"The release wheel": wheel.sha256} if wheel else {}
    if compilation:
        found |= {"The source": compilation.source.sha256, "CUTLASS": compilation.cutlass.revision}
        found |= {f"The external {pin.name}": pin.revision for pin in compilation.externals}
    if compilation and with_rules:
        found |= {f"The patch {pin.name}": pin.sha256 for pin in compilation.patches if pin.shipped}
        found |= {f"The variable {name}": value for name, value in compilation.environment.items()}
        found |= {f"The flags for {name}": value for name, value in compilation.flags.items()}
    return found


def require_as_locked(lock: Lock, compilation: Compilation | None, wheel: Pinned | None) -> None:
    """Compare all but the toolchain, which is installed by the lock's own hashes."""
    pinned = _list_inputs(lock.compilation, lock.release_wheel, lock.is_by_this_code)
    found = _list_inputs(compilation, wheel, lock.is_by_this_code)
    # By their place, since one may have been found under another name.
    if lock.compilation and compilation:
        for theirs, ours in zip(lock.compilation.taken, compilation.taken, strict=False):
            if not lock.release_wheel or theirs.sha256 != lock.release_wheel.sha256:
                pinned[f"The wheel {theirs.name}"] = theirs.sha256
                found[f"The wheel {theirs.name}"] = ours.sha256
    changed = (name for name in pinned | found if found.get(name) != pinned.get(name))
    _require_no_differences(
        [f"{name} is {found.get(name, 'missing')}, and the lock has {pinned.get(name, 'none')}." for name in changed]
    )
