"""Adding wheels to an index, in an order that leaves it whole at every step: files, pages, then deletions."""

import re
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.redaction import redact
from vllm_kiln.workflows.index import store
from vllm_kiln.workflows.index.catalogue import Build, IndexCatalogue, WheelFacts
from vllm_kiln.workflows.index.changes import list_changes
from vllm_kiln.workflows.index.pages import render_pages
from vllm_kiln.workflows.index.results import Result, read_results

# Someone who has just read a page, or got it from a cache, still finds its files.
GRACE_MINUTES = 60


@dataclass(frozen=True)
class IndexUpdate:
    out: Path
    catalogue: IndexCatalogue
    added: tuple[Build, ...]
    dropped: tuple[Build, ...]
    # Wheels that were passed over, since they have no manifest.
    skipped: tuple[Path, ...]
    # The files that were deleted.
    removed: tuple[Path, ...]


def _parse_base_url(url: str) -> str:
    # A secret in it would be published on the front page.
    if redact(url) != url or not re.fullmatch(r"(?i:https?://[^/@?#\s]+|file://)(/[^?#\s]*)?", url):
        raise InputError(
            f"The base URL '{url}' must be an http, https or file address with no password, token, query or space.",
            "Give the address that will serve the folder, such as https://example.org/wheels.",
        )
    return url.removesuffix("/") + "/"


def _make_build(result: Result, history: Sequence[Build], known: Mapping[str, WheelFacts], now: datetime) -> Build:
    name = result.wheel.name
    earlier = [build for build in history if build.profile == result.profile]
    if namesakes := sum(build.built_as == name for build in earlier):
        # Installers cache by file name too. A build tag makes it another file, and the higher one wins.
        project, version, *tags = name.split("-")
        name = "-".join([project, version, str(namesakes + 1), *tags[-3:]])
    new = Build(profile=result.profile, sha256=result.sha256, built_as=result.wheel.name, name=name, published=now)
    alike = (known[build.sha256] for build in reversed(earlier) if build.sha256 in known and build.index == new.index)
    previous = next(alike, None)
    return new.model_copy(update={"changes": previous and list_changes(previous, result.facts)})


def _keep_newest(builds: Sequence[Build], keep: int, profiles: Container[str]) -> list[Build]:
    """Keep the newest `keep` of each of `profiles`, and all others. Each kind of partial wheel counts apart."""
    counts: Counter[tuple[str, str]] = Counter()
    kept = []
    for build in reversed(builds):
        counts[build.profile, build.partial] += 1
        if counts[build.profile, build.partial] <= keep or build.profile not in profiles:
            kept.append(build)
    return kept[::-1]


def publish_index(
    results: Sequence[Path], out: Path, keep: int = 5, base_url: str | None = None, grace_minutes: int = GRACE_MINUTES
) -> IndexUpdate:
    """Add the wheels in `results` to the index in `out`. A refusal leaves it as it was."""
    if keep < 1:
        raise InputError(f"An index cannot keep {keep} builds a profile.", "Keep 1 or more.")
    base_url = None if base_url is None else _parse_base_url(base_url)
    found, skipped = read_results(results)
    offered = {result.sha256: result for result in found}
    with store.holding(out) as before:
        now = datetime.now(UTC).replace(microsecond=0)
        history = list(before.history)
        known = {digest: result.facts for digest, result in offered.items()} | before.listed
        for result in found:
            if all(build.sha256 != result.sha256 for build in history):
                history.append(_make_build(result, history, known, now))
        stored = {build.sha256 for build in history if build.sha256 in known and store.is_stored(out, build)}
        at_hand = [build for build in history if build.sha256 in offered or build.sha256 in stored]
        kept = _keep_newest(at_hand, keep, {result.profile for result in found})
        listed = {build.sha256: known[build.sha256] for build in kept}
        leaving = {
            digest: since
            for digest, since in (before.leaving | dict.fromkeys(before.listed, now)).items()
            if digest not in listed and now - since < timedelta(minutes=grace_minutes)
        }
        base_url = base_url or before.base_url
        after = IndexCatalogue(base_url=base_url, history=tuple(history), listed=listed, leaving=leaving)
        texts = dict(render_pages(after))
        store.require_our_pages(out, texts)
        for build in kept:
            if build.sha256 not in stored:
                store.store(out, build, offered[build.sha256])
        store.write_catalogue(out, after)
        for path, text in texts.items():
            store.write_page(out / path, text)
        removed = store.sweep(out, after)
    added = tuple(build for build in kept if build.sha256 not in before.listed)
    dropped = tuple(build for build in history if build.sha256 in before.listed and build.sha256 not in listed)
    return IndexUpdate(out, after, added, dropped, tuple(skipped), tuple(removed))
