"""What vLLM's releases ask for, so that an impossible request is refused before any download."""

from pathlib import Path

from packaging.version import Version

from vllm_kiln.base.documents import read_builtin_list
from vllm_kiln.base.errors import InputError, refusing
from vllm_kiln.base.values import Frozen, MinorField
from vllm_kiln.policy.arch import ArchField

# Releases that our patches fit, and whose torch is for CUDA 13 on PyPI.
BUILDABLE = ">=0.20"


class Release(Frozen):
    since: str
    python: str
    cuda: MinorField
    unknown_gpus: tuple[ArchField, ...] = ()


def parse_release(text: str) -> Version:
    with refusing(ValueError, f"'{text}' is not a vLLM release.", "Write it like 0.35.0."):
        return Version(text.strip().lower().removeprefix("vllm=="))


def find_release(vllm: Version) -> Release:
    releases: tuple[Release, ...] = read_builtin_list(Release, Path(__file__).with_name("releases.toml"), "release")
    known = [release for release in releases if Version(release.since) <= Version(vllm.base_version)]
    if not known:
        raise InputError(f"vLLM {vllm} is too old.", f"Choose {releases[0].since} or newer.")
    return known[-1]
