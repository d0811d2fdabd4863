"""The manifest, which says what came out of a build."""

from enum import StrEnum
from typing import Literal

from pydantic import Field

from vllm_kiln.base.values import Frozen, is_unset
from vllm_kiln.records.comparison import Comparison
from vllm_kiln.records.lock import Pinned
from vllm_kiln.records.rehearsal import Rehearsal
from vllm_kiln.records.report import Report

MANIFEST = "manifest.json"


class Origin(StrEnum):
    """This says where a library of a wheel came from."""

    COMPILED = "compiled"
    EARLIER_BUILD = "reused"
    RELEASE = "release"
    RELEASE_ASSEMBLED = "release, assembled"


class UnitCost(Frozen):
    source: str
    cpu_seconds: float
    peak_mib: int
    cached: bool
    # Its cost then shows only what this machine spent.
    distributed: bool = Field(False, exclude_if=is_unset)


class Reused(Frozen):
    """This is the wheel whose libraries took the place of a compile: one of our builds, or the official one."""

    origin: Literal["build", "release"]
    wheel: Pinned


class Manifest(Frozen):
    format: Literal[1] = 1
    wheel: Pinned
    size: int
    lock_sha256: str
    profile: str
    vllm: str
    origins: dict[str, Origin]
    # The official wheel's libraries that are for other GPUs.
    left_out: tuple[str, ...]
    verification: Report
    units: tuple[UnitCost, ...] = ()
    reused: Reused | None = Field(None, exclude_if=is_unset)
    comparison: Comparison | None = Field(None, exclude_if=is_unset)
    rehearsal: Rehearsal | None = Field(None, exclude_if=is_unset)
