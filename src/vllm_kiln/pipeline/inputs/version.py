"""The wheel's version, which tells it from a plain release's and from every other build's."""

from collections.abc import Sequence

from packaging.version import Version

from vllm_kiln.base.files import hash_text
from vllm_kiln.gpus.target import Target
from vllm_kiln.pipeline.request import Request
from vllm_kiln.policy.parts import LeftOut
from vllm_kiln.records.pins import ExternalPin
from vllm_kiln.sources.patches import Patch
from vllm_kiln.sources.shipped import ShippedPatch
from vllm_kiln.sources.vllm import Source


def find_commit(source: Source) -> str:
    """Find a git source's commit, unless it is just what a release's tag names."""
    if not (lineage := source.lineage):
        return ""
    return "" if lineage.tag and not (lineage.tag.distance or lineage.uncommitted) else lineage.commit


def _is_unnamed(request: Request, source: Source) -> bool:
    """Say whether only its hash identifies the source. With a wheel named, an archive or folder is taken for its."""
    if source.lineage:
        return bool(source.lineage.uncommitted)
    return not (source.is_from_index or request.release_wheel)


def name_version(
    request: Request,
    target: Target,
    source: Source,
    patches: Sequence[Patch | ShippedPatch],
    replaced: Sequence[ExternalPin],
    left_out: LeftOut,
) -> str:
    """Name it. `replaced` are the projects that the user has given in place of the pinned ones."""
    chosen = (patch for patch in patches if isinstance(patch, Patch) or patch.stated.opt_in)
    changes = [*(patch.sha256 for patch in chosen), *(pin.revision for pin in replaced)]
    commit = find_commit(source)
    origin = (commit and f"g{commit[:9]}", _is_unnamed(request, source) and f"s{source.sha256[:7]}")
    labels = (
        request.torch and f"torch{Version(request.torch).public}",
        # A checkout's Python is whatever it is when it runs.
        *(["editable"] if request.is_editable else origin),
        request.line_info and "lineinfo",
        changes and f"p{hash_text(repr(changes))[:7]}",
        # A partial wheel, or one of official libraries, must never pass for a whole one.
        f"partial{left_out.label}" if left_out else request.reuse_release and "retargeted",
    )
    return ".".join([target.wheel_version, *(label for label in labels if isinstance(label, str) and label)])
