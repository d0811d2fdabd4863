"""Adding wheels to an index, in an order that leaves it whole at every step: files, pages, then deletions."""

import re
from collections import Counter
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.findings import Finding
from vllm_kiln.base.redaction import redact
from vllm_kiln.workflows.index import store
from vllm_kiln.workflows.index.catalogue import FILES, HASH, Build, IndexCatalogue, WheelFacts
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
    # Those whose stored files were not as published. Each was stored again or dropped.
    damaged: tuple[Build, ...]
    # Wheels that were passed over, since they have no manifest.
    skipped: tuple[Path, ...]
    # The files that were deleted.
    removed: tuple[Path, ...]

    def list_warnings(self) -> Iterator[Finding]:
        for build in self.damaged:
            message = f"The stored {self.out / build.folder / build.name} or its metadata was cut short or changed."
            if build.sha256 in self.catalogue.listed:
                yield Finding.warning("damaged-wheel", f"{message} It is stored again.", "Check the disk.")
            else:
                remedy = "Give `index` that wheel's result folder to list it again."
                yield Finding.warning("damaged-wheel", f"{message} It is no longer listed.", remedy)


def _parse_url(url: str, what: str) -> str:
    # A secret in it would be published on the front page.
    if redact(url) != url or not re.fullmatch(r"(?i:https?://[^/@?#\s]+|file://)(/[^?#\s]*)?", url):
        raise InputError(
            f"The {what} '{url}' must be an http, https or file address with no password, token, query or space.",
            "Give the address that will serve the folder, such as https://example.org/wheels.",
        )
    return url.removesuffix("/") + "/"


def _parse_wheel_url(url: str) -> str:
    folder = _parse_url(url, "wheel URL")
    if re.search("[{}]", folder.replace(HASH, "")):
        raise InputError(f"The wheel URL '{url}' has braces that are not those of {HASH}.", "Correct it.")
    return folder.removesuffix("/") if HASH in folder else folder + HASH


def _find_gone(names: Collection[str], catalogue: IndexCatalogue) -> set[str]:
    gone = set()
    for name in names:
        start = name.strip().lower()
        named = {build.sha256 for build in catalogue.history if start in (build.sha256, Path(build.folder).name)}
        if not named:
            remedy = "Give its SHA-256 from the front page, or the first 16 digits of that."
            raise InputError(f"--gone is '{name}', and the index has had no wheel with that hash.", remedy)
        gone |= named
    return gone


def _make_build(result: Result, history: Sequence[Build], known: Mapping[str, WheelFacts], now: datetime) -> Build:
    name = result.wheel.name
    earlier = [build for build in history if build.profile == result.profile]
    if namesakes := sum(build.built_as == name for build in earlier):
        # Installers cache by file name too. A build tag makes it another file, and the higher one wins.
        project, version, *tags = name.split("-")
        name = "-".join([project, version, str(namesakes + 1), *tags[-3:]])
    new = Build(
        profile=result.profile,
        sha256=result.sha256,
        built_as=result.wheel.name,
        name=name,
        published=now,
        nightly=result.is_nightly,
    )
    alike = (known[build.sha256] for build in reversed(earlier) if build.sha256 in known and build.index == new.index)
    previous = next(alike, None)
    return new.model_copy(update={"changes": previous and list_changes(previous, result.facts)})


def _keep_newest(builds: Sequence[Build], keep: int, profiles: Container[str], current: Container[str]) -> list[Build]:
    """Keep the newest `keep` of each of `profiles`, the `current` wheels, and those of other profiles.

    Releases, nightlies and each kind of partial wheel count apart.
    """
    counts: Counter[tuple[str, str]] = Counter()
    kept = []
    for build in reversed(builds):
        counts[build.index, build.partial] += 1
        if counts[build.index, build.partial] <= keep or build.sha256 in current or build.profile not in profiles:
            kept.append(build)
    return kept[::-1]


def publish_index(
    results: Sequence[Path],
    out: Path,
    keep: int = 5,
    base_url: str | None = None,
    grace_minutes: int = GRACE_MINUTES,
    wheel_url: str | None = None,
    gone: Collection[str] = (),
) -> IndexUpdate:
    """Add the wheels in `results` to the index in `out`. A refusal leaves it as it was.

    Wheels that are served from `wheel_url` are taken to be there until they are named as `gone`. An empty `wheel_url`
    links to the index's own files again.
    """
    if keep < 1:
        raise InputError(f"An index cannot keep {keep} builds a profile.", "Keep 1 or more.")
    base_url = None if base_url is None else _parse_url(base_url, "base URL")
    wheel_url = wheel_url and _parse_wheel_url(wheel_url)
    found, skipped = read_results(results)
    offered = {result.sha256: result for result in found}
    with store.holding(out) as before:
        now = datetime.now(UTC).replace(microsecond=0)
        history = list(before.history)
        known = {digest: result.facts for digest, result in offered.items()} | before.listed
        for result in found:
            if all(build.sha256 != result.sha256 for build in history):
                history.append(_make_build(result, history, known, now))
        wheel_url = before.wheel_url if wheel_url is None else wheel_url or None
        withdrawn = _find_gone(gone, before)
        states = {
            build.sha256: store.examine(out, build, known[build.sha256]) for build in history if build.sha256 in known
        }
        at_hand = offered.keys() | {digest for digest, state in states.items() if state == "sound"} - withdrawn
        absent = {digest for digest, state in states.items() if state == "absent"}
        elsewhere = absent - at_hand - withdrawn if before.wheel_url else set()
        if elsewhere and not wheel_url:
            raise InputError(
                f"{len(elsewhere)} of the listed wheels are only at {before.wheel_url}, and would be lost.",
                f"Copy their folders into {out / FILES} first, or name each with --gone.",
            )
        available = [build for build in history if build.sha256 in at_hand or build.sha256 in elsewhere]
        current = {result.sha256 for result in found if result.is_current}
        kept = _keep_newest(available, keep, {result.profile for result in found}, current)
        listed = {build.sha256: known[build.sha256] for build in kept}
        leaving = {
            digest: since
            for digest, since in (before.leaving | dict.fromkeys(before.listed, now)).items()
            if digest not in listed and now - since < timedelta(minutes=grace_minutes)
        }
        base_url = base_url or before.base_url
        after = IndexCatalogue(
            base_url=base_url, wheel_url=wheel_url, history=tuple(history), listed=listed, leaving=leaving
        )
        texts = dict(render_pages(after))
        store.require_our_pages(out, texts)
        for build in kept:
            if build.sha256 in offered and not (states[build.sha256] == "sound" and store.has_records(out, build)):
                store.store(out, build, offered[build.sha256])
        store.write_catalogue(out, after)
        for path, text in texts.items():
            store.write_page(out / path, text)
        removed = store.sweep(out, after)
    added = tuple(build for build in kept if build.sha256 not in before.listed)
    dropped = tuple(build for build in history if build.sha256 in before.listed and build.sha256 not in listed)
    damaged = tuple(build for build in history if states.get(build.sha256) == "damaged")
    return IndexUpdate(out, after, added, dropped, damaged, tuple(skipped), tuple(removed))
