"""Moving a checked wheel and its records into the output folder."""

import json
import os
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.files import find_existing, has_pattern, replacing, require_disk
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.records.lock import LOCK, Lock
from vllm_kiln.records.manifest import MANIFEST, Manifest
from vllm_kiln.records.stored import read_carried_lock

_DISK_GIB = 0.5
_FORMAT = r'\A\W*"format":\s*\d+,\s*'
_OPENINGS = {
    LOCK: _FORMAT + r'"kiln":',
    MANIFEST: _FORMAT + r'"wheel":\s*\{[^{}]*\},\s*"size":\s*\d+,\s*"lock_sha256":',
}


def is_our_record(path: Path) -> bool:
    """Tell our lock or manifest by the way in which it starts, since it may have been cut short or saved again."""
    return has_pattern(path, _OPENINGS[LOCK if path.name.endswith(LOCK) else MANIFEST])


def _read_wheel_name(manifest: Path) -> str | None:
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        return Path(json.loads(manifest.read_bytes())["wheel"]["name"]).name
    return None


def _is_our_wheel(wheel: Path) -> bool:
    named = [_read_wheel_name(wheel.with_name(name)) for name in (MANIFEST, f"{wheel.name}.{MANIFEST}")]
    with suppress(InputError):
        return wheel.name in named or read_carried_lock(wheel) is not None
    return False


def _require_ours(out: Path, *names: str) -> None:
    for path in (out / name for name in names):
        is_ours = _is_our_wheel if path.suffix == ".whl" else is_our_record
        if os.path.lexists(path) and not is_ours(path):
            remedy = "Move it away, or choose another --out."
            raise InputError(f"{path} is not vllm-kiln's, and would be replaced.", remedy)


def require_writable(out: Path) -> None:
    """Check the folder before the work starts, without creating anything."""
    existing = find_existing(out.absolute())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"Cannot write to {out}: {existing} is not a writable folder.", "Choose another --out.")
    _require_ours(out, MANIFEST, LOCK)
    require_disk(existing, _DISK_GIB)


def deliver(wheel: Path, lock: Lock, manifest: Manifest, out: Path) -> Path:
    _require_ours(out, MANIFEST, LOCK, wheel.name)
    if os.path.lexists(out / wheel.name):
        get_reporter().step(f"Replacing {out / wheel.name} and its records")
    if (earlier := _read_wheel_name(out / MANIFEST)) and earlier != wheel.name and (out / earlier).exists():
        _require_ours(out, f"{earlier}.{MANIFEST}", f"{earlier}.{LOCK}")
        for record in (LOCK, MANIFEST):
            if (out / record).exists():
                shutil.copyfile(out / record, out / f"{earlier}.{record}")
    # All three are written before any is renamed, and the wheel is renamed last.
    with ExitStack() as stack:
        shutil.copyfile(wheel, stack.enter_context(replacing(out / wheel.name)))
        stack.enter_context(replacing(out / LOCK)).write_text(lock.text(), encoding="utf-8")
        stack.enter_context(replacing(out / MANIFEST)).write_text(manifest.model_dump_json(indent=1) + "\n", "utf-8")
    return out / wheel.name
