"""`--reuse-release`: the one official wheel whose libraries are all that this source describes."""

from collections.abc import Collection, Sequence
from pathlib import Path

from vllm_kiln.base.errors import InputError, KilnError
from vllm_kiln.base.findings import sample
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.target import Target
from vllm_kiln.pipeline.libraries.externals import Decision, Externals
from vllm_kiln.pipeline.libraries.official import Changes, fetch_release_wheel, find_changes
from vllm_kiln.pipeline.libraries.release import RUST, Share
from vllm_kiln.pipeline.libraries.search import Search, is_bound_to_other_torch
from vllm_kiln.pipeline.request import Request
from vllm_kiln.sources.commits import CommitWheels
from vllm_kiln.sources.compiled import is_compiled_input
from vllm_kiln.sources.externals import list_project_names
from vllm_kiln.sources.remote import open_upstream_commit
from vllm_kiln.sources.shipped import ShippedPatch
from vllm_kiln.sources.vllm import Source

_REMEDY = "Leave --reuse-release out, so that they are compiled."


def _require_unchanged(wheel: str, changed: Collection[str]) -> None:
    if changed:
        names = ", ".join(sample(sorted(changed)))
        raise InputError(f"The libraries of {wheel} cannot be reused, since compiled inputs differ: {names}.", _REMEDY)


def _take_all(request: Request, cache: Cache, wheel: Path, changes: Changes, commit: str = "") -> Externals:
    if request.torch and is_bound_to_other_torch(cache, wheel, request.torch):
        raise InputError(f"The libraries of {wheel.name} do not load with torch {request.torch}.", _REMEDY)
    names = list_project_names(changes.source)
    decision = Decision(origin="wheel", where=wheel.name, reason="no compiled input differs")
    whole = Share(wheel, (*names, RUST), commit, is_base=True)
    return Externals((whole,), (), tuple((name, decision) for name in names), changes, names)


def _take_commit(request: Request, cache: Cache, source: Source, target: Target) -> Externals | None:
    """Look on main, unless the source does not come from there."""
    if request.release_wheel or not (lineage := source.lineage) or not lineage.base:
        return None
    own = {*lineage.committed, *lineage.uncommitted, *source.edits}
    _require_unchanged(f"commit {lineage.base[:9]}", set(filter(is_compiled_input, own)))
    search = Search(cache, source, CommitWheels(cache, target.profile.cpu, request.commit_wheels))
    if not (found := search.find_commit(is_compiled_input)) or not search.upstream:
        raise InputError(
            f"Neither a release nor a commit near {lineage.base[:9]} has a wheel with this source's compiled inputs.",
            f"A commit's wheel comes some hours late, so try again then, or take an earlier commit. {_REMEDY}",
        )
    changes = Changes(source, open_upstream_commit(cache, search.upstream, found.offer.commit), is_assumed=False)
    _require_unchanged(found.wheel.name, changes.files)
    return _take_all(request, cache, found.wheel, changes, found.offer.commit)


def choose_whole_wheel(
    request: Request, cache: Cache, source: Source, target: Target, patches: Sequence[ShippedPatch]
) -> Externals:
    """Refuse unless some official wheel's libraries are those that the source and its patches describe."""
    ours = {name for patch in patches if patch.stated.opt_in for name in patch.find_edited_inputs()}
    _require_unchanged("an official wheel", ours)
    try:
        changes = find_changes(cache, request.release_wheel, source, target)
        wheel = (
            request.release_wheel.name if request.release_wheel else f"the official wheel of {changes.release.version}"
        )
        _require_unchanged(wheel, changes.files)
    except KilnError:
        if externals := _take_commit(request, cache, source, target):
            return externals
        raise
    if changes.is_assumed:
        get_reporter().warn(f"{wheel} is taken to be built from this source. Only the patches could be checked.")
    return _take_all(request, cache, fetch_release_wheel(cache, request.release_wheel, source, target), changes)
