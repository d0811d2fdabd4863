"""Where a git source stands in upstream's history: its version, and the commit at which it left main."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path

from packaging.version import VERSION_PATTERN, Version

from vllm_kiln.base.errors import BuildError
from vllm_kiln.base.files import write_atomically
from vllm_kiln.base.network import OFFLINE, using_network
from vllm_kiln.cache.store import Cache
from vllm_kiln.host.git import ask_git, run_git
from vllm_kiln.sources.mirror import fetch_ref, retry_if_damaged
from vllm_kiln.sources.urls import VLLM_REPOSITORY

# A commit's wheel comes five to ten commits late, and upstream's own search gives up after this many.
NEAR_COMMITS = 20
# How many earlier and later states of a file are read in the search for one that fits.
_MOST_STATES = 30
# For this long, a commit that was held against upstream is built again without asking upstream.
_FRESH_SECONDS = 3600
_TRACED = "kiln-traced"


@dataclass(frozen=True)
class Tag:
    """This is the newest version among a commit's ancestors, and how many commits have come since."""

    version: Version
    distance: int

    def name_version(self) -> str:
        """Name the commit as upstream does, so that it sorts after this tag and before the next."""
        if not self.distance:
            return str(self.version)
        if pre := self.version.pre:
            return f"{self.version.base_version}{pre[0]}{pre[1] + 1}.dev{self.distance}"
        *series, last = self.version.release
        return f"{'.'.join(map(str, (*series, last + 1)))}.dev{self.distance}"


@dataclass(frozen=True)
class Lineage:
    """This is what git says of a source."""

    commit: str
    # The newest of upstream's tags, or else the newest of the repository's own.
    tag: Tag | None = None
    own_tag: Tag | None = None
    # The last commit that it shares with upstream's main, if that is known.
    base: str = ""
    # The files that differ from `base` in its commits, and those that differ from its commit.
    committed: frozenset[str] = frozenset()
    uncommitted: frozenset[str] = frozenset()
    # Upstream was out of reach, so our copy of it may lack a newer tag.
    is_stale: bool = False


def _split_names(listing: str | None) -> frozenset[str]:
    return frozenset(filter(None, (listing or "").split("\0")))


def _find_tag(ask: Callable[..., str | None], commit: str) -> Tag | None:
    def list_tags(*options: str) -> list[str]:
        names = (ask("tag", "--merged", commit, *options, "--list", "v[0-9]*") or "").split()
        return sorted(filter(re.compile(VERSION_PATTERN, re.VERBOSE).fullmatch, names), key=Version)

    if not (tags := list_tags()):
        return None
    newest = tags[-1]
    if Version(newest).is_prerelease:
        # Main's tag for the next version may lie where a release's branch starts, and so before that release.
        later = list_tags("--contains", f"refs/tags/{newest}")
        newest = max((name for name in later if not Version(name).is_prerelease), key=Version, default=newest)
    distance = ask("rev-list", "--count", f"refs/tags/{newest}..{commit}")
    return Tag(Version(newest), int(distance)) if distance else None


@dataclass(frozen=True)
class Upstream:
    """This is our copy of vLLM's own repository, with its tags and its main branch."""

    folder: Path
    head: str
    # It was to be fetched, and that failed.
    is_stale: bool = False

    def find_commit(self, ref: str) -> str:
        """Give the whole hash, or no text if upstream has no such tag or commit."""
        return (ask_git("rev-parse", "--verify", f"{ref}^{{commit}}", cwd=self.folder) or "").strip()

    def read(self, commit: str, name: str) -> str:
        """Read a file of a commit, or give no text if it has no such file."""
        return ask_git("cat-file", "blob", f"{commit}:{name}", cwd=self.folder) or ""

    def list_changes(self, one: str, other: str) -> frozenset[str]:
        return _split_names(run_git("diff-tree", "-r", "-z", "--name-only", one, other, cwd=self.folder))

    def find_base(self, version: str) -> str:
        """Find where a release left main, or give main's head if no tag says."""
        return (ask_git("merge-base", self.head, f"refs/tags/v{version}", cwd=self.folder) or self.head).strip()

    @cached_property
    def _main(self) -> list[str]:
        return run_git("rev-list", "--first-parent", self.head, cwd=self.folder).split()

    def _sort_by_distance(self, base: str, places: Sequence[int]) -> list[int]:
        """Sort places on main, which count back from its head. Those up to `base` come first, the nearest leading."""
        origin = self._main.index(base) if base in self._main else 0
        return sorted(
            places, key=lambda place: (abs(place - origin) // NEAR_COMMITS, place < origin, abs(place - origin))
        )

    def list_near(self, base: str) -> list[str]:
        """List `base`, the commits of main just before it, and those just after it."""
        return [self._main[place] for place in self._sort_by_distance(base, range(len(self._main)))[: 2 * NEAR_COMMITS]]

    def list_states(self, base: str, name: str) -> Iterator[tuple[str, list[str]]]:
        """Give each text that a file has had on main, and the commits that have it. The nearest to `base` lead."""
        changing = {*run_git("rev-list", "--first-parent", self.head, "--", name, cwd=self.folder).split()}
        ends = [place + 1 for place, commit in enumerate(self._main) if commit in changing]
        stretches = (self._sort_by_distance(base, range(start, end)) for start, end in pairwise([0, *ends]))
        by_nearest = {places[0]: places for places in stretches}
        for nearest in self._sort_by_distance(base, list(by_nearest))[:_MOST_STATES]:
            yield self.read(self._main[nearest], name), [self._main[place] for place in by_nearest[nearest]]


def open_upstream(cache: Cache, refresh: bool = True) -> Upstream | None:
    """Open it as it is now or, where it is out of reach, as it was last seen. Give None if it never was."""
    fetch = partial(fetch_ref, cache, VLLM_REPOSITORY, "HEAD")
    with suppress(BuildError):
        if refresh:
            return Upstream(*retry_if_damaged(cache, VLLM_REPOSITORY, fetch))
    with suppress(BuildError), using_network(False):
        return Upstream(*fetch(), is_stale=refresh)
    return None


def _list_uncommitted(checkout: Path) -> frozenset[str]:
    status = run_git("--no-optional-locks", "status", "--porcelain", "-z", "--no-renames", "-uall", cwd=checkout)
    return frozenset(entry[3:] for entry in _split_names(status))


def _open_upstream_for(cache: Cache, commit: str) -> Upstream | None:
    """Open it, and spare the network in a loop of edits to one commit."""
    if seen := open_upstream(cache, refresh=False):
        with suppress(OSError):
            note = seen.folder / _TRACED
            if note.read_bytes() == commit.encode() and 0 <= time.time() - note.stat().st_mtime < _FRESH_SECONDS:
                return seen
    if OFFLINE.get():
        return seen
    if (upstream := open_upstream(cache)) and not upstream.is_stale:
        write_atomically(upstream.folder / _TRACED, commit)
    return upstream


def hold_against(upstream: Upstream, repository: Path, commit: str) -> Lineage:
    """Read only the repository's objects, so that its own tags cannot mislead."""
    objects = repository / run_git("rev-parse", "--git-path", "objects", cwd=repository).strip()
    ask = partial(ask_git, cwd=upstream.folder, borrowed=objects)
    base = (ask("merge-base", upstream.head, commit) or "").strip()
    committed = _split_names(base and ask("diff-tree", "-r", "-z", "--name-only", base, commit))
    return Lineage(commit, _find_tag(ask, commit), base=base, committed=committed, is_stale=upstream.is_stale)


def trace_commit(cache: Cache, repository: Path, commit: str) -> Lineage:
    upstream = _open_upstream_for(cache, commit)
    lineage = hold_against(upstream, repository, commit) if upstream else Lineage(commit)
    return replace(
        lineage,
        own_tag=None if lineage.tag else _find_tag(partial(ask_git, cwd=repository), commit),
        uncommitted=_list_uncommitted(repository) if (repository / ".git").exists() else frozenset(),
    )


def trace_checkout(cache: Cache, checkout: Path) -> Lineage | None:
    """Trace a folder's commit, if it has one."""
    if (checkout / ".git").exists() and (commit := ask_git("rev-parse", "--verify", "HEAD", cwd=checkout)):
        return trace_commit(cache, checkout, commit.strip())
    return None
