"""Moving a checked wheel and its records into the output folder."""

import os
import shutil
from contextlib import ExitStack
from pathlib import Path

from vllm_kiln.cache import require_disk
from vllm_kiln.errors import InputError
from vllm_kiln.files import replacing
from vllm_kiln.publish.records import LOCK, MANIFEST, Lock, Manifest

_DISK_GIB = 0.5


def require_writable(out: Path) -> None:
    """Asked at the start, and without creating anything."""
    existing = next(folder for folder in (out.absolute(), *out.absolute().parents) if folder.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"Cannot write to {out}: {existing} is not a writable folder.", "Choose another --out.")
    require_disk(existing, _DISK_GIB)


def deliver(wheel: Path, lock: Lock, manifest: Manifest, out: Path) -> Path:
    # All three are written before any is renamed, and the wheel is renamed last.
    with ExitStack() as stack:
        shutil.copyfile(wheel, stack.enter_context(replacing(out / wheel.name)))
        stack.enter_context(replacing(out / LOCK)).write_text(lock.text(), encoding="utf-8")
        stack.enter_context(replacing(out / MANIFEST)).write_text(manifest.model_dump_json(indent=1) + "\n", "utf-8")
    return out / wheel.name
