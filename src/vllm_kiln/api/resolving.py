"""`resolve`."""

from vllm_kiln.api.arguments import Models, ProfileLike
from vllm_kiln.base.documents import parse_minor
from vllm_kiln.base.findings import Finding
from vllm_kiln.base.values import ensure_list
from vllm_kiln.gpus import target as targets
from vllm_kiln.gpus.target import Target
from vllm_kiln.host.gpu import find_target
from vllm_kiln.models.fit import choose_left_out
from vllm_kiln.models.hub import read_models


class Resolved(Target):
    """This is a target, with what a build for certain models leaves out and what was assumed about them."""

    # Whole families, and the parts of others that need no look at the source.
    left_out: tuple[str, ...] = ()
    left_out_parts: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()


def resolve(
    profile: ProfileLike,
    *,
    vllm: str | None = None,
    cuda: str | None = None,
    python: str | None = None,
    for_model: Models = (),
) -> Resolved:
    """Work out a profile's versions, arch sets and build variables. Only a named model's config is fetched."""
    target = targets.resolve(find_target(profile), vllm, parse_minor("--cuda", cuda), parse_minor("--python", python))
    models = read_models(ensure_list(for_model))
    left_out, findings = choose_left_out(models, target.profile, target.vllm)
    parts = tuple(part.name for part in left_out.parts)
    return Resolved(**dict(target), left_out=left_out.families, left_out_parts=parts, findings=tuple(findings))
