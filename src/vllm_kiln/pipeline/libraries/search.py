"""Looking for an official wheel whose source asks for what ours does, among releases and the commits of main."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from pathlib import Path

from packaging.version import Version

from vllm_kiln.base.errors import BuildError, KilnError
from vllm_kiln.base.network import OFFLINE
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.cache.store import Cache
from vllm_kiln.kernels.elf import read_library
from vllm_kiln.kernels.linkage import uses_cpp_abi
from vllm_kiln.pipeline.libraries.release import find_owner
from vllm_kiln.sources.commits import CommitWheels
from vllm_kiln.sources.externals import Declaration, parse_declaration
from vllm_kiln.sources.history import NEAR_COMMITS, Upstream, open_upstream
from vllm_kiln.sources.index import Index
from vllm_kiln.sources.vllm import Source, open_source
from vllm_kiln.wheels.archive import is_binary, open_wheel, read_headers, unpack

# Each costs the download of its source. A pin seldom outlives this many.
_NEAR_RELEASES = 4


@dataclass(frozen=True)
class Offer:
    """This is an official wheel that may exist, and its source."""

    title: str
    read: Callable[[str], str]
    fetch: Callable[[], Path | None]
    commit: str = ""


@dataclass(frozen=True)
class Found:
    offer: Offer
    wheel: Path


@lru_cache
def _read_torch_pin(path: Path, _changed_ns: int) -> tuple[int, ...] | None:
    """Read it once for all the projects, since a wheel has thousands of files to list."""
    with open_wheel(path) as wheel:
        requirements = "\n".join(map(str, read_headers(wheel, "METADATA").get_all("Requires-Dist", [])))
    return Version(pin[1]).release if (pin := re.search(r"(?m)^torch ?==(\d+\.\d+)", requirements)) else None


def is_bound_to_other_torch(cache: Cache, path: Path, torch: str, project: str | None = None) -> bool:
    """Say whether the wheel is for another torch, and its libraries, or the project's, load only with that one."""
    if (pin := _read_torch_pin(path, path.stat().st_ctime_ns)) is None or pin == Version(torch).release[:2]:
        return False
    with open_wheel(path) as wheel, cache.scratch() as scratch:
        libraries = filter(is_binary, wheel.namelist())
        names = [name for name in libraries if not project or find_owner(name, [project]) == project]
        unpack(wheel, names, scratch)
        return any(uses_cpp_abi(read_library(name, scratch / name)) for name in names)


@dataclass
class Search:
    cache: Cache
    source: Source
    wheels: CommitWheels
    # False where the user has named the one wheel to look at.
    is_open: bool = True
    # Each commit that was asked for, and its wheel if it has one.
    _asked: dict[str, Path | None] = field(default_factory=dict)
    _is_index_down: bool = False

    @cached_property
    def upstream(self) -> Upstream | None:
        # For a git source it was brought up to date when that was traced.
        return open_upstream(self.cache, refresh=not self.source.lineage) if self.is_open else None

    def _fetch_commit(self, commit: str) -> Path | None:
        can_ask = not (OFFLINE.get() or self._is_index_down) or self.wheels.is_at_hand(commit)
        if commit not in self._asked and can_ask:
            try:
                self._asked[commit] = self.wheels.fetch(commit)
            except BuildError as error:
                self._is_index_down = True
                get_reporter().warn(f"No more wheels of main's commits are asked for. {error.message}")
        return self._asked.get(commit)

    def _offer_commits(self, upstream: Upstream, commits: list[str], most: int) -> Iterator[Offer]:
        """Offer those that are downloaded already before the nearest, so that a nightly keeps its wheel."""
        for commit in dict.fromkeys([*filter(self.wheels.is_at_hand, commits), *commits[:most]]):
            yield Offer(
                f"commit {commit[:9]}", partial(upstream.read, commit), partial(self._fetch_commit, commit), commit
            )

    def _offer_releases(self) -> Iterator[Offer]:
        index = Index(self.cache)
        own = Version(self.source.version)
        with suppress(KilnError):
            releases = [
                release for release in index.list_wheel_releases("vllm", self.wheels.cpu) if not release.is_prerelease
            ]
            later = [release for release in releases if release > own][: _NEAR_RELEASES // 2]
            earlier = [release for release in reversed(releases) if release < own]
            for version in map(str, [*later, *earlier][:_NEAR_RELEASES]):
                theirs = open_source(index.fetch_sdist("vllm", version), self.cache)
                yield Offer(
                    f"release {version}", theirs.text, partial(index.fetch_wheel, "vllm", version, self.wheels.cpu)
                )

    def list_states(self, project: Declaration) -> Iterator[tuple[str, Iterable[Offer]]]:
        """Give the texts that the project's file has on main and in the nearest releases, each with its wheels."""
        if upstream := self.upstream:
            lineage = self.source.lineage
            base = (lineage and lineage.base) or upstream.find_base(self.source.version)
            for text, commits in upstream.list_states(base, project.file):
                yield text, self._offer_commits(upstream, commits, NEAR_COMMITS)
        for offer in self._offer_releases() if self.is_open else ():
            yield offer.read(project.file), [offer]

    def find_commit(self, matters: Callable[[str], bool]) -> Found | None:
        """Find the wheel of a commit near the merge base that differs from that base in no file that `matters`."""
        if not (self.source.lineage and (base := self.source.lineage.base) and (upstream := self.upstream)):
            return None
        near = upstream.list_near(base)
        for offer in self._offer_commits(upstream, near, len(near)):
            if not any(map(matters, upstream.list_changes(base, offer.commit))) and (wheel := offer.fetch()):
                return Found(offer, wheel)
        return None


def list_other_helpers(project: Declaration, source: Source, read: Callable[[str], str]) -> list[str]:
    """List the project's helpers that differ between this source and the one that `read` reads."""
    return [name for name in project.helpers if read(name).splitlines() != source.text(name).splitlines()]


def find_fitting(
    project: Declaration,
    source: Source,
    states: Iterable[tuple[str, Iterable[Offer]]],
    is_edited: Callable[[], object],
    is_usable: Callable[[Path], bool],
) -> Found | None:
    """Find a wheel with the project's pin, and best one that upstream built by the very same files.

    Upstream's edits to those files come with the pin that needs them. The user's own must reach the project.
    """

    def fetch(offer: Offer) -> Found | None:
        return Found(offer, wheel) if (wheel := offer.fetch()) and is_usable(wheel) else None

    alike = []
    for text, offers in states:
        if not text or not project.has_pin_of(theirs := parse_declaration(project.name, text)):
            continue
        for offer in offers:
            if theirs.rules != project.rules or list_other_helpers(project, source, offer.read):
                alike.append(offer)
            elif found := fetch(offer):
                return found
    return next(filter(None, map(fetch, alike)), None) if alike and not is_edited() else None
