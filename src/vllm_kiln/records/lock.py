"""The lock, which pins what went into a build."""

import re
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator

from vllm_kiln.base.files import hash_file
from vllm_kiln.base.redaction import redact
from vllm_kiln.base.values import Frozen, MinorField, is_unset
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.policy.parts import NOTHING_LEFT_OUT, LeftOut, LeftOutField
from vllm_kiln.records.code import CodePin, hash_code, pin_code
from vllm_kiln.records.pins import CutlassPin, ExternalPin, ExternalsRoute, ToolchainPins
from vllm_kiln.wheels.package import Pins

LOCK = "kiln.lock"
LAST_COMMIT_OF_0_1 = "a97360a"
MERGEABLE = r"^csrc/([\w-]+/)*[\w.-]+\.cu$"
_MergedSource = Annotated[str, Field(pattern=MERGEABLE)]


def redact_profile(profile: Profile) -> Profile:
    """Copy a profile as a record may hold it, with no login in its index."""
    index = profile.platform.torch_index
    platform = profile.platform.model_copy(update={"torch_index": index and redact(index)})
    return profile.model_copy(update={"platform": platform, "combines": tuple(map(redact_profile, profile.combines))})


def read_commit_label(wheel: str) -> str:
    """Read the start of a commit's hash from a wheel's file name. A release's has none."""
    label = re.search(r"[+.]g([0-9a-f]{7,40})[.-]", wheel)
    return label[1] if label else ""


class Pinned(Frozen):
    name: str
    sha256: str

    @classmethod
    def of(cls, path: Path) -> Self:
        return cls(name=path.name, sha256=hash_file(path))


class PatchPin(Pinned):
    # One of vllm-kiln's own, and not the user's.
    shipped: bool = Field(False, exclude_if=is_unset)


class TakenWheel(Pinned):
    """This is an official wheel, and the external projects that come from it."""

    # Of main. A release's wheel has none.
    commit: str = Field("", pattern=r"^([0-9a-f]{40})?$", exclude_if=is_unset)
    projects: tuple[str, ...]


class Compilation(Frozen):
    """This is all that decides what the compiler makes."""

    source: Pinned
    # Of a git source, unless it is just what upstream has tagged.
    commit: str = Field("", pattern=r"^[0-9a-f]*$", exclude_if=is_unset)
    # What --torch asked for.
    torch: str = Field("", exclude_if=is_unset)
    patches: tuple[PatchPin, ...]
    skipped_patches: tuple[str, ...] = Field((), exclude_if=is_unset)
    cutlass: CutlassPin
    toolchain: ToolchainPins
    environment: dict[str, str]
    flags: dict[str, str]
    externals: tuple[ExternalPin, ...] = Field((), exclude_if=is_unset)
    # The lock's `release_wheel` is one of them. Version 0.1.0 recorded none.
    taken: tuple[TakenWheel, ...] = Field((), exclude_if=is_unset)
    left_out: LeftOutField = Field(NOTHING_LEFT_OUT, exclude_if=is_unset)
    # Nothing is compiled: every library is the release wheel's.
    reuse_release: bool = Field(False, exclude_if=is_unset)


class _CommonLock(Frozen):
    format: Literal[1] = 1
    kiln: str = Field(default_factory=lambda: version("vllm-kiln"))
    # Version 0.1.0 recorded none.
    code: CodePin | None = Field(default_factory=pin_code)
    profile: Profile
    vllm: str
    driver_cuda: MinorField
    assembler: Pins

    @field_validator("profile", mode="before")
    @classmethod
    def _hide_secrets(cls, profile: object) -> object:
        # A stored lock's comes as a dict, and keeps its bytes.
        return redact_profile(profile) if isinstance(profile, Profile) else profile

    @property
    def is_by_this_code(self) -> bool:
        return self.code is not None and self.code.sha256 == hash_code()

    def describe_writer(self) -> str:
        """Name the version, and the commit if it is known, that makes the same bytes from this lock."""
        if not self.code:
            return f"vllm-kiln {self.kiln} (its last commit is {LAST_COMMIT_OF_0_1})"
        if not self.code.commit:
            return f"vllm-kiln {self.kiln} (with code {self.code.sha256[:12]})"
        edits = ", with edits that were not committed" if self.code.edited else ""
        return f"vllm-kiln {self.kiln} (commit {self.code.commit[:12]}{edits})"

    def text(self) -> str:
        return self.model_dump_json(indent=1) + "\n"


class BuildLock(_CommonLock):
    kind: Literal["build"] = "build"
    externals_route: ExternalsRoute
    # The official wheel, on a route that reads one.
    release_wheel: Pinned | None
    compilation: Compilation
    # The sources of each unit that vllm-kiln merged.
    merged: tuple[Annotated[tuple[_MergedSource, ...], Field(min_length=2)], ...] = Field((), exclude_if=is_unset)

    @property
    def left_out(self) -> LeftOut:
        return self.compilation.left_out

    @property
    def commit(self) -> str:
        return self.compilation.commit


class RetargetLock(_CommonLock):
    kind: Literal["retarget"] = "retarget"
    release_wheel: Pinned
    compilation: None = None
    left_out: LeftOutField = Field(NOTHING_LEFT_OUT, exclude_if=is_unset)
    # What follows `.partial` in the wheel's version.
    partial_label: str = Field("", pattern=r"^(\.k[0-9a-f]+)?$", exclude_if=is_unset)

    @property
    def commit(self) -> str:
        """This is only the start of the hash, as the official wheel's name has it."""
        return read_commit_label(self.release_wheel.name)


Lock = BuildLock | RetargetLock
