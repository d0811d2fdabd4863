"""The entries of `vllm = [...]`: what each means, and what it stands for during one run."""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar
from urllib.parse import unquote, urlsplit

from vllm_kiln.base.errors import InputError, refusing, suggest_closest
from vllm_kiln.base.files import expand_user
from vllm_kiln.base.network import OFFLINE
from vllm_kiln.base.redaction import redact
from vllm_kiln.cache.store import Cache
from vllm_kiln.policy.releases import parse_release
from vllm_kiln.sources.index import Index
from vllm_kiln.sources.mirror import fetch_ref, retry_if_damaged
from vllm_kiln.sources.official import fetch_named_wheel, read_named_commit
from vllm_kiln.sources.remote import fetch_source
from vllm_kiln.sources.urls import split_url
from vllm_kiln.sources.vllm import open_source

LATEST = "latest"
NIGHTLY = "vllm@nightly"
Answer = TypeVar("Answer")


@dataclass(frozen=True)
class VllmEntry:
    kind: Literal["release", "latest", "git", "path", "wheel"]
    # As `build --vllm` or `retarget` takes it, so it may hold a password.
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
    name = re.sub(r"^refs/pull/(\d+)/head$", r"pr-\1", ref)
    return VllmEntry("git", f"{url}@{ref}", redact(text), _make_label(f"{repository}-{name}"))


def _parse_wheel_entry(text: str, folder: Path) -> VllmEntry | None:
    if commit := read_named_commit(text):
        return VllmEntry("wheel", f"vllm@{commit}", f"vllm@{commit}", _make_label(f"vllm@{commit[:12]}"))
    if not (file := re.search(r"([^/]+)\.whl$", redact(text))):
        return None
    value = text if re.match(r"(?i)https?://", text) else str((folder / expand_user(text)).resolve())
    return VllmEntry("wheel", value, redact(text), _make_label("-".join(unquote(file[1]).split("-")[:2])))


def parse_entry(text: str, folder: Path) -> VllmEntry:
    if text.lower() == LATEST:
        return VllmEntry("latest", LATEST, LATEST, LATEST)
    if entry := _parse_wheel_entry(text, folder) or _parse_git_entry(text):
        return entry
    path = (folder / expand_user(text)).resolve()
    try:
        version = parse_release(text)
    except InputError as error:
        if "/" in text or text.startswith((".", "~")) or text.endswith(".tar.gz") or path.is_dir():
            return VllmEntry("path", str(path), text, _make_label(path.name.removesuffix(".tar.gz")))
        choices = f"Give a release such as 0.35.0, latest, GIT_URL@REF, a path such as ./vllm, or {NIGHTLY}."
        raise InputError(error.message, suggest_closest(text.lower(), [LATEST, NIGHTLY]) + choices) from None
    release = f"{version}.0" if re.fullmatch(r"\d+\.\d+", str(version)) else str(version)
    return VllmEntry("release", release, release, _make_label(release))


class Resolver:
    """Ask once for each entry, so that all its cells get the same source or the same error."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._answers: dict[Hashable, Any] = {}

    def resolve(self, wanted: VllmEntry, version: str | None = None) -> CellSource:
        return self._ask_once((wanted, version), lambda: self._ask(wanted, version))

    def fetch_wheel(self, wanted: VllmEntry, cpu: str, commit_wheels: str) -> Path:
        """Fetch the official wheel of the release or the commit that an entry stands for."""
        if wanted.kind == "wheel":
            name = wanted.value
        elif remote := split_url(wanted.value):
            name = f"vllm@{self._find_commit(*remote)}"
        else:
            name = f"vllm=={self._find_release(wanted)}"
        key = (name, cpu, commit_wheels)
        return self._ask_once(key, lambda: fetch_named_wheel(self._cache, *key))

    def _ask_once(self, key: Hashable, ask: Callable[[], Answer]) -> Answer:
        if key not in self._answers:
            try:
                self._answers[key] = ask()
            except Exception as error:
                self._answers[key] = error
        answer: Answer | Exception = self._answers[key]
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _find_commit(self, url: str, ref: str) -> str:
        fetch = partial(fetch_ref, self._cache, url, ref)
        return self._ask_once((url, ref), lambda: retry_if_damaged(self._cache, url, fetch)[1])

    def _find_release(self, wanted: VllmEntry) -> str:
        if wanted.kind == "release":
            return wanted.value
        return self._ask_once(LATEST, lambda: Index(self._cache).find_latest("vllm"))

    def _ask(self, wanted: VllmEntry, version: str | None) -> CellSource:
        if wanted.kind == "path":
            source = open_source(Path(wanted.value), self._cache, version)
            return CellSource(wanted.value, source.version, None, source.requires_python)
        if remote := split_url(wanted.value):
            url, ref = remote
            commit = self._find_commit(url, ref)
            # Offline, a ref stays where it was last seen.
            fixed = ref if OFFLINE.get() else commit
            source = fetch_source(self._cache, url, fixed, version)
            return CellSource(f"{url}@{fixed}", source.version, commit, source.requires_python)
        release = self._find_release(wanted)
        # Even if no cell can use it: 0.3.5 must fail as a typo, and not be skipped as too old.
        Index(self._cache).fetch_sdist("vllm", release)
        return CellSource(release, release)
