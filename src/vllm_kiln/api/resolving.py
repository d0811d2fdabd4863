"""`resolve`."""

from vllm_kiln.api.arguments import ProfileLike, as_profile
from vllm_kiln.documents import minor
from vllm_kiln.targets import resolve as targets
from vllm_kiln.targets.resolve import Target


def resolve(
    profile: ProfileLike, *, vllm: str | None = None, cuda: str | None = None, python: str | None = None
) -> Target:
    """A profile's versions, arch sets and build variables. Nothing is fetched."""
    return targets.resolve(as_profile(profile), vllm, minor("--cuda", cuda), minor("--python", python))
