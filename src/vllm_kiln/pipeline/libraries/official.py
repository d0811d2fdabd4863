"""The release that goes with a source, and how the source differs from it."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.files import hash_file
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.target import Target
from vllm_kiln.sources.compiled import find_changed_inputs
from vllm_kiln.sources.history import open_upstream
from vllm_kiln.sources.index import Index
from vllm_kiln.sources.remote import open_upstream_commit
from vllm_kiln.sources.vllm import Source, open_source
from vllm_kiln.wheels.archive import open_wheel, read_headers


def _find_release(cache: Cache, source: Source, target: Target) -> str:
    """Find the release whose wheel goes with a source. A checkout's newest tag is often a candidate that has none."""
    return target.vllm if source.is_release else Index(cache).find_newest_wheel("vllm", target.vllm, target.profile.cpu)


def fetch_official_wheel(cache: Cache, source: Source, target: Target) -> Path:
    return Index(cache).fetch_wheel("vllm", _find_release(cache, source, target), target.profile.cpu)


def _read_wheel_version(path: Path) -> str:
    with open_wheel(path) as wheel:
        return str(read_headers(wheel, "METADATA")["Version"])


def read_wheel_release(path: Path) -> str:
    return _read_wheel_version(path).partition("+")[0]


def fetch_release_wheel(cache: Cache, given: Path | None, source: Source, target: Target) -> Path:
    try:
        path = given or fetch_official_wheel(cache, source, target)
    except InputError as error:
        remedy = "Pass --externals source, or a wheel to take them from with --release-wheel."
        raise InputError(error.message, remedy) from None
    version = read_wheel_release(path)
    if source.is_release and version != target.vllm.partition("+")[0]:
        remedy = "Give the wheel of the same release to --release-wheel."
        raise InputError(f"{path.name} is vLLM {version}, and the source is {target.vllm}.", remedy)
    return path


@dataclass(frozen=True)
class Changes:
    """This says how a patched source differs from that of the official wheel."""

    source: Source
    release: Source
    # If the user names a wheel whose source is unknown, `release` is only our own source without its patches.
    is_assumed: bool

    @cached_property
    def files(self) -> frozenset[str]:
        """These are the compiled inputs that differ."""
        return frozenset(find_changed_inputs(self.source, self.release))

    @property
    def knows_release(self) -> bool:
        """An archive of a release is taken for the source of the wheel that comes with it. A folder may be edited."""
        return not self.is_assumed or (self.source.is_release and not self.source.is_folder)


def _open_wheels_source(cache: Cache, wheel: Path) -> Source | None:
    """Open the tag or the commit that an official wheel's version names. Another label is of someone's own build."""
    official = re.fullmatch(r"([^+]+)(?:\+cu\d+|\+g([0-9a-f]{7,40})(?:\.cu\d+)?)?", _read_wheel_version(wheel))
    if not official or not (upstream := open_upstream(cache, refresh=False)):
        return None
    commit = upstream.find_commit(official[2] or f"refs/tags/v{official[1]}")
    return open_upstream_commit(cache, upstream, commit) if commit else None


def find_changes(cache: Cache, given: Path | None, source: Source, target: Target, version: str = "") -> Changes:
    """Hold the source against that of the `given` wheel, of `version`, or of the newest release up to it."""
    if given:
        known = _open_wheels_source(cache, given) if source.lineage and source.lineage.tag else None
        return Changes(source, known or source.unpatched, is_assumed=not known)
    sdist = Index(cache).fetch_sdist("vllm", version or _find_release(cache, source, target))
    release = source.unpatched if hash_file(sdist) == source.sha256 else open_source(sdist, cache)
    return Changes(source, release, is_assumed=False)
