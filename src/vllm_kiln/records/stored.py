"""Reading the records that a user stored: a lock by itself or inside a wheel, and those beside a wheel."""

import json
from pathlib import Path
from typing import IO, Any

from vllm_kiln.base.documents import read_text, validate
from vllm_kiln.base.errors import InputError, refusing
from vllm_kiln.base.files import hash_file, hash_text
from vllm_kiln.records.lock import LOCK, BuildLock, Lock, RetargetLock
from vllm_kiln.records.manifest import MANIFEST, Manifest
from vllm_kiln.wheels.archive import find_dist_info, open_wheel

MAX_RECORD_BYTES = 16 << 20
REBUILD = "Copy the result folder again, or build the wheel again."
_LOCK_REMEDY = "Give the kiln.lock that a build wrote, or a wheel that vllm-kiln made."
_PATCHES_OF_0_1 = """cmake-hooks marlin-native exact-arch no-foreign-images externals-from-release setup-stages
thor-cutlass-moe externals-from-source lean-cub quick-compression no-spinloop-before-3.11 merge-small-units several-gpus
split-long-units split-large-gemms split-minimax lean-headers machete-entry-arch"""


def _migrate_from_0_1(lock: dict[str, Any]) -> dict[str, Any]:
    """State what a lock of version 0.1.0 left to be inferred."""
    if not (compilation := lock["compilation"]):
        return lock | {"code": None, "kind": "retarget"}
    # Ours came after the user's, each once.
    unseen = set(_PATCHES_OF_0_1.split())
    for patch in reversed(compilation["patches"]):
        if patch["name"] not in unseen:
            break
        unseen.remove(patch["name"])
        patch["shipped"] = True
    return lock | {"code": None, "kind": "build", "externals_route": "release" if lock["release_wheel"] else "source"}


def _parse_lock(stream: IO[bytes], path: Path) -> Lock:
    if len(content := stream.read(MAX_RECORD_BYTES + 1)) > MAX_RECORD_BYTES:
        raise InputError(f"The lock in {path} is over the limit of 16 MiB.", _LOCK_REMEDY)
    with refusing((ValueError, RecursionError), f"The text in {path} is not a lock:", _LOCK_REMEDY):
        lock = json.loads(content)
    if not isinstance(lock, dict) or "compilation" not in lock:
        raise InputError(f"The text in {path} is not a lock.", _LOCK_REMEDY)
    if lock.get("format") != 1:
        message = f"The lock in {path} has format {lock.get('format')}; this release reads 1."
        raise InputError(message, "Upgrade vllm-kiln.")
    with refusing((LookupError, TypeError), f"The text in {path} is not a whole lock.", _LOCK_REMEDY):
        lock = lock if "kind" in lock else _migrate_from_0_1(lock)
    model: type[Lock] = RetargetLock if lock["kind"] == "retarget" else BuildLock
    return validate(model, lock, path, _LOCK_REMEDY)


def read_carried_lock(wheel: Path) -> Lock | None:
    """Read the lock in a wheel, which has none unless vllm-kiln made it."""
    with open_wheel(wheel) as archive:
        if (name := f"{find_dist_info(archive)}/{LOCK}") not in archive.namelist():
            return None
        with archive.open(name) as stream:
            return _parse_lock(stream, wheel / name)


def read_lock(path: Path) -> Lock:
    """Read a kiln.lock, or the one that a wheel carries."""
    if path.suffix.lower() == ".whl":
        if lock := read_carried_lock(path):
            return lock
        raise InputError(f"{path.name} carries no {LOCK}.", _LOCK_REMEDY)
    if not path.is_file():
        raise InputError(f"{path} is missing, or not a file.", _LOCK_REMEDY)
    with path.open("rb") as stream:
        return _parse_lock(stream, path)


def _read_manifest(path: Path) -> Manifest:
    if not path.is_file() or path.stat().st_size > MAX_RECORD_BYTES:
        raise InputError(f"{path} is missing, or over the limit of 16 MiB.", REBUILD)
    message = f"{path} is damaged, not vllm-kiln's, or from a newer one."
    with refusing(ValueError, message, "Upgrade vllm-kiln, or build the wheel again."):
        return Manifest.model_validate_json(read_text(path))


def find_record_prefix(wheel: Path) -> str | None:
    """Find what the names of this wheel's records start with, which is nothing for a folder's newest wheel."""
    for prefix in ("", f"{wheel.name}."):
        path = wheel.with_name(prefix + MANIFEST)
        if path.exists() and _read_manifest(path).wheel.name == wheel.name:
            return prefix
    return None


def read_published(wheel: Path, prefix: str = "") -> tuple[Manifest, Lock]:
    """Read the records beside a wheel, and check that the three belong together."""
    manifest = _read_manifest(wheel.with_name(prefix + MANIFEST))
    lock_file = wheel.with_name(prefix + LOCK)
    if (digest := hash_file(wheel)) != manifest.wheel.sha256:
        raise InputError(f"{wheel} has SHA-256 {digest}, and its manifest says {manifest.wheel.sha256}.", REBUILD)
    lock = read_lock(lock_file)
    if hash_text(read_text(lock_file)) != manifest.lock_sha256:
        raise InputError(f"{lock_file} is not the lock that the manifest names.", REBUILD)
    return manifest, lock
