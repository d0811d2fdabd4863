"""One profile for several GPUs."""

from collections.abc import Iterable
from itertools import pairwise

from packaging.version import Version

from vllm_kiln.base.errors import InputError
from vllm_kiln.gpus.profile import Profile

_VERSIONS = ("driver_cuda", "python", "glibc")


def combine_profiles(profiles: Iterable[Profile]) -> Profile:
    """Make one profile for all these GPUs. It has the same name in whatever order they come."""
    distinct = dict.fromkeys(member for profile in profiles for member in profile.members)
    members = sorted(distinct, key=lambda member: member.gpu.capability)
    if len(members) == 1:
        return members[0]
    for one, other in pairwise(members):
        if clash := _find_clash(one, other):
            raise InputError(f"One wheel cannot serve {one.name} and {other.name}: {clash}.", "Build a wheel for each.")
    # One machine runs them all, so it has the newest that any of them assumes.
    platform = {
        **{key: max(getattr(member.platform, key) for member in members) for key in _VERSIONS},
        "glibcxx": max((member.platform.glibcxx for member in members), key=Version),
        "shared_memory": any(member.platform.shared_memory for member in members),
    }
    return members[0].model_copy(
        update={
            "name": "+".join(member.name for member in members),
            "title": "; ".join(member.title for member in members),
            "aliases": (),
            "cards": (),
            "costs": "",
            "families": tuple(dict.fromkeys(name for member in members for name in member.families)),
            "platform": members[0].platform.model_copy(update=platform),
            "family": tuple(dict.fromkeys(family for member in members for family in member.family)),
            "device": None,
            "combines": tuple(members),
        }
    )


def _find_clash(one: Profile, other: Profile) -> str | None:
    if one.cpu != other.cpu:
        return f"their CPUs are {one.cpu} and {other.cpu}"
    if one.gpu.capability == other.gpu.capability:
        return f"they are different profiles for the same GPU, {one.gpu.sm}"
    if (one.platform.cuda, one.platform.torch_index) != (other.platform.cuda, other.platform.torch_index):
        return "they need different builds of torch or CUDA"
    return None
