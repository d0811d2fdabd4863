"""The entries of `vllm = [...]`: what each means, and what it stands for during one run."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from vllm_kiln.base.errors import InputError, refusing, suggest_closest
from vllm_kiln.base.files import expand_user
from vllm_kiln.base.network import OFFLINE
from vllm_kiln.base.redaction import redact
from vllm_kiln.cache.store import Cache
from vllm_kiln.policy.releases import parse_release
from vllm_kiln.sources.index import Index
from vllm_kiln.sources.remote import fetch_source
from vllm_kiln.sources.urls import split_url
from vllm_kiln.sources.vllm import open_source

LATEST = "latest"


@dataclass(frozen=True)
class VllmEntry:
    kind: Literal["release", "latest", "git", "path"]
    # As `build --vllm` takes it, so it may hold a password.
    value: str = field(repr=False)
    shown: str = field(compare=False)
    label: str = field(compare=False)


@dataclass(frozen=True)
class CellSource:
    # For `Request.vllm`. A release or a commit, which cannot move between one cell and the next.
    value: str = field(repr=False)
    version: str
    commit: str | None = None
    requires_python: str = ""


def _make_label(text: str) -> str:
    """Make text safe as the name of a folder, a CI artifact or a cache key."""
    return re.sub(r"[^a-z0-9._]+", "-", text.lower())[:60].strip("-.") or "source"


def _parse_git_entry(text: str) -> VllmEntry | None:
    remote = split_url(text)
    # Not quoted, since nothing tells where the password of a broken URL ends.
    message = "An entry of vllm is not a URL such as https://HOST/vllm.git@REF."
    with refusing(ValueError, message, "Correct it. A / in a password is written %2F."):
        if "://" in text and (not remote or urlsplit(remote[0]).port == 0):
            raise ValueError
    if not remote:
        return None
    url, ref = remote
    repository = re.split(r"[/:]", redact(url).rstrip("/"))[-1].removesuffix(".git")
    return VllmEntry("git", f"{url}@{ref}", redact(text), _make_label(f"{repository}-{ref}"))


def parse_entry(text: str, folder: Path) -> VllmEntry:
    if text.lower() == LATEST:
        return VllmEntry("latest", LATEST, LATEST, LATEST)
    if entry := _parse_git_entry(text):
        return entry
    path = (folder / expand_user(text)).resolve()
    try:
        version = parse_release(text)
    except InputError as error:
        if "/" in text or text.startswith((".", "~")) or text.endswith(".tar.gz") or path.is_dir():
            return VllmEntry("path", str(path), text, _make_label(path.name.removesuffix(".tar.gz")))
        choices = "Give a release such as 0.35.0, latest, GIT_URL@REF, or a path such as ./vllm."
        raise InputError(error.message, suggest_closest(text.lower(), [LATEST]) + choices) from None
    release = f"{version}.0" if re.fullmatch(r"\d+\.\d+", str(version)) else str(version)
    return VllmEntry("release", release, release, _make_label(release))


class Resolver:
    """Ask once for each entry, so that all its cells get the same source or the same error."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._answers: dict[VllmEntry, CellSource | Exception] = {}

    def resolve(self, wanted: VllmEntry) -> CellSource:
        if wanted not in self._answers:
            try:
                self._answers[wanted] = self._ask(wanted)
            except Exception as error:
                self._answers[wanted] = error
        if isinstance(answer := self._answers[wanted], Exception):
            raise answer
        return answer

    def _ask(self, wanted: VllmEntry) -> CellSource:
        if wanted.kind == "path":
            source = open_source(Path(wanted.value), self._cache)
            return CellSource(wanted.value, source.version, None, source.requires_python)
        if remote := split_url(wanted.value):
            source = fetch_source(self._cache, *remote)
            commit = source.name.rpartition("@")[2]
            # Offline, a ref stays where it was last seen.
            value = wanted.value if OFFLINE.get() else f"{remote[0]}@{commit}"
            return CellSource(value, source.version, commit, source.requires_python)
        index = Index(self._cache)
        release = index.find_latest("vllm") if wanted.kind == "latest" else wanted.value
        # Even if no cell can use it: 0.3.5 must fail as a typo, and not be skipped as too old.
        index.fetch_sdist("vllm", release)
        return CellSource(release, release)
