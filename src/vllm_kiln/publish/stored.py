"""Reading a lock that a user stored, by itself or inside a wheel."""

import json
from pathlib import Path
from typing import IO

from vllm_kiln.errors import InputError
from vllm_kiln.kernels.archive import MAX_LOCK_BYTES, dist_info, open_wheel
from vllm_kiln.model import validate
from vllm_kiln.publish.records import LOCK, Lock

_REMEDY = "Give the kiln.lock that a build wrote, or a wheel that vllm-kiln made."


def _parse(stream: IO[bytes], path: Path) -> Lock:
    if len(content := stream.read(MAX_LOCK_BYTES + 1)) > MAX_LOCK_BYTES:
        raise InputError(f"The lock in {path} is over the limit of 16 MiB.", _REMEDY)
    try:
        data = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The text in {path} is not a lock: {error}.", _REMEDY) from None
    if not isinstance(data, dict) or "compilation" not in data:
        raise InputError(f"The text in {path} is not a lock.", _REMEDY)
    if data.get("format") != 1:
        message = f"The lock in {path} has format {data.get('format')}; this release reads 1."
        raise InputError(message, "Upgrade vllm-kiln.")
    return validate(Lock, data, path, _REMEDY)


def carried_lock(wheel: Path) -> Lock | None:
    """None for a wheel that vllm-kiln did not make."""
    with open_wheel(wheel) as archive:
        if (name := f"{dist_info(archive)}/{LOCK}") not in archive.namelist():
            return None
        with archive.open(name) as stream:
            return _parse(stream, wheel / name)


def read_lock(path: Path) -> Lock:
    """From a kiln.lock, or from the wheel that carries one."""
    if path.suffix.lower() == ".whl":
        if lock := carried_lock(path):
            return lock
        raise InputError(f"{path.name} carries no {LOCK}.", _REMEDY)
    if not path.is_file():
        raise InputError(f"{path} is not a file.", _REMEDY)
    with path.open("rb") as stream:
        return _parse(stream, path)
