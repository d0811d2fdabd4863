"""A wheel by the name that a user gives it: a release, a commit, a URL or a path."""

import re
from pathlib import Path

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.files import expand_user
from vllm_kiln.cache.store import Cache
from vllm_kiln.policy.releases import parse_release
from vllm_kiln.sources.commits import NIGHTLY, UPSTREAM, CommitWheels
from vllm_kiln.sources.index import Index
from vllm_kiln.sources.links import fetch_wheel
from vllm_kiln.sources.mirror import fetch_ref
from vllm_kiln.sources.urls import VLLM_REPOSITORY


def read_named_commit(name: str) -> str | None:
    """Give the hash in `vllm@HASH`, or `nightly`."""
    named = re.fullmatch(rf"vllm *@ *([0-9a-f]{{7,40}}|{NIGHTLY})", name.lower())
    return named[1] if named else None


def _fetch_commit_wheel(wheels: CommitWheels, spelled: str) -> Path:
    if not (name := read_named_commit(spelled)):
        message = f"'{spelled.removeprefix('vllm@')}' is not a commit's hash."
        raise InputError(message, f"Write vllm@HASH, vllm@{NIGHTLY} or vllm==VERSION.")
    # The wheels lie under whole hashes, which only git can tell from their start.
    commit = name if len(name) == 40 or name == NIGHTLY else fetch_ref(wheels.cache, VLLM_REPOSITORY, name)[1]
    if not (wheel := wheels.fetch(commit)):
        raise InputError(
            f"{wheels.url} has no {wheels.cpu} wheel of {commit}.",
            f"Only main's commits get one, some hours late. Take an earlier commit or vllm@{NIGHTLY}, or build it.",
        )
    return wheel


def fetch_named_wheel(cache: Cache, name: str | Path, cpu: str, commit_wheels: str = UPSTREAM) -> Path:
    """Fetch the official wheel of `vllm==VERSION` or `vllm@COMMIT` for that CPU, or a URL. A path stays as it is."""
    spelled = str(name).replace(" ", "").lower()
    if spelled.startswith(("http://", "https://")):
        return fetch_wheel(cache, str(name))
    if spelled.startswith("vllm=="):
        return Index(cache).fetch_wheel("vllm", str(parse_release(spelled)), cpu)
    if spelled.startswith("vllm@") and not Path(name).exists():
        return _fetch_commit_wheel(CommitWheels(cache, cpu, commit_wheels), spelled)
    return expand_user(name)
