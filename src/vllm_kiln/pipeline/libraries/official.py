"""The release that goes with a source, and how the source differs from it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.files import hash_file
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.target import Target
from vllm_kiln.sources.compiled import find_changed_inputs
from vllm_kiln.sources.index import Index
from vllm_kiln.sources.vllm import Source, open_source
from vllm_kiln.wheels.archive import open_wheel, read_headers


def _find_release(cache: Cache, source: Source, target: Target) -> str:
    """Find the release whose wheel goes with a source. A checkout's newest tag is often a candidate that has none."""
    return target.vllm if source.is_release else Index(cache).find_newest_wheel("vllm", target.vllm, target.profile.cpu)


def fetch_official_wheel(cache: Cache, source: Source, target: Target) -> Path:
    return Index(cache).fetch_wheel("vllm", _find_release(cache, source, target), target.profile.cpu)


def read_wheel_release(path: Path) -> str:
    with open_wheel(path) as wheel:
        return str(read_headers(wheel, "METADATA")["Version"]).partition("+")[0]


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
    # If the user names the wheel, `release` is only our own source without its patches.
    is_assumed: bool

    @cached_property
    def files(self) -> frozenset[str]:
        """These are the compiled inputs that differ."""
        return frozenset(find_changed_inputs(self.source, self.release))

    @property
    def knows_release(self) -> bool:
        """An archive of a release is taken for the source of the wheel that comes with it. A folder may be edited."""
        return not self.is_assumed or (self.source.is_release and not self.source.is_folder)


def find_changes(cache: Cache, given: Path | None, source: Source, target: Target) -> Changes:
    """Hold the source against the newest release up to it that has a wheel, unless a wheel is `given`."""
    if given:
        return Changes(source, source.unpatched, is_assumed=True)
    sdist = Index(cache).fetch_sdist("vllm", _find_release(cache, source, target))
    release = source.unpatched if hash_file(sdist) == source.sha256 else open_source(sdist, cache)
    return Changes(source, release, is_assumed=False)
