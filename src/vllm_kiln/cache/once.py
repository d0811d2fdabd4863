"""Pins are chosen once and remembered, so that a resumed build never meets a newer tool."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from vllm_kiln.base.files import write_atomically
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.cache.checksums import is_sound, record_checksum
from vllm_kiln.cache.store import Cache

Pinned = TypeVar("Pinned")


def pin_once(cache: Cache, name: str, shape: TypeAdapter[Pinned], choose: Callable[[], Pinned]) -> Pinned:
    with cache.locked(f"pins/{name}.json") as path:
        if is_sound(path):
            with suppress(ValidationError):
                return shape.validate_json(path.read_bytes())
        if path.exists():
            get_reporter().warn(f"{path} is damaged, so the versions are chosen again.")
        text = shape.dump_json(choose()).decode()
        write_atomically(path, text)
        record_checksum(path)
        return shape.validate_json(text)
