"""Pins are chosen once and remembered, so that a resumed build never meets a newer tool."""

from collections.abc import Callable
from typing import TypeVar

from pydantic import TypeAdapter

from vllm_kiln.cache.store import Cache
from vllm_kiln.files import write_atomically

Pinned = TypeVar("Pinned")


def pin_once(cache: Cache, name: str, shape: TypeAdapter[Pinned], choose: Callable[[], Pinned]) -> Pinned:
    with cache.locked(f"pins/{name}.json") as path:
        if not path.exists():
            write_atomically(path, shape.dump_json(choose()).decode())
        return shape.validate_json(path.read_bytes())
