"""Our bare copy of a git repository, which each fetch brings up to date."""

import re
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TypeVar

from vllm_kiln.base.errors import BuildError
from vllm_kiln.base.files import hash_text
from vllm_kiln.base.network import OFFLINE, require_network
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.base.redaction import quote_login, redact
from vllm_kiln.cache.store import Cache
from vllm_kiln.host.git import ask_git, run_git
from vllm_kiln.host.trees import require_inner_links

# This tells a repository that gave no answer from one that lacks what was asked of it.
OUT_OF_REACH = re.compile(r"unable to (access|connect|look up)|Could not read from remote|--offline was")
_NOT_OUR_COPY = re.compile(rf"{OUT_OF_REACH.pattern}|find remote ref|Authentication")
WHOLE_HASH = re.compile(r"[0-9a-f]{40}")
SHORT_HASH = re.compile(r"[0-9a-fA-F]{7,39}")
Fetched = TypeVar("Fetched")


def git_fetch(repository: Path, url: str, refspec: str, *options: str) -> None:
    # The URL stays out of the clone's files, since it may hold a password.
    run_git("fetch", "--quiet", *options, "--no-write-fetch-head", "--", quote_login(url), refspec, cwd=repository)


def _lock_mirror(cache: Cache, url: str) -> AbstractContextManager[Path]:
    return cache.locked(f"git/{hash_text(redact(url))[:16]}")


def retry_if_damaged(cache: Cache, url: str, use: Callable[[], Fetched]) -> Fetched:
    """Call `use`, and again with a new copy of the repository if it fails because ours is damaged."""
    try:
        return use()
    except BuildError as error:
        with _lock_mirror(cache, url) as mirror:
            # git's check reads the whole history, so it is spared where the fault is plainly elsewhere.
            if _NOT_OUR_COPY.search(error.message) or not mirror.exists():
                raise
            if ask_git("fsck", "--no-dangling", cwd=mirror) is not None:
                raise
            get_reporter().warn(f"{mirror} is damaged, so it is made again.")
            shutil.rmtree(mirror)
    return use()


def _update_ref(mirror: Path, url: str, ref: str, local: str) -> None:
    try:
        git_fetch(mirror, url, f"+{ref}:{local}", "--force", "--tags")
    except BuildError as error:
        if not SHORT_HASH.fullmatch(ref) or OUT_OF_REACH.search(error.message):
            raise
        # No server knows a commit by the start of its hash, so it is looked for on the branches.
        git_fetch(mirror, url, "+refs/heads/*:refs/branches/*", "--force", "--tags")
        if ask_git("update-ref", local, f"{ref}^{{commit}}", cwd=mirror) is None:
            raise BuildError(f"No branch of {url} has the commit {ref}.", "Give all 40 digits of its hash.") from None


def _has_commit(mirror: Path, ref: str) -> bool:
    """Say whether `ref` is a whole hash, and all that it needs is here, by whichever name it was fetched."""
    walk = ("rev-list", "--objects", "--quiet", ref, "--not", "--all")
    return bool(WHOLE_HASH.fullmatch(ref)) and ask_git(*walk, cwd=mirror) is not None


def fetch_ref(cache: Cache, url: str, ref: str) -> tuple[Path, str]:
    """Give our copy of the repository, and the commit that `ref` names: offline, the one that it last named."""
    local = f"refs/kiln/{hash_text(ref)[:16]}"
    with _lock_mirror(cache, url) as mirror:
        if not (mirror / "HEAD").exists():
            run_git("init", "--quiet", "--bare", mirror)
        if _has_commit(mirror, ref):
            # The branch may move, and git would then drop the commit.
            run_git("update-ref", local, ref, cwd=mirror)
        elif not OFFLINE.get():
            get_reporter().step(f"Fetching {ref} from {url}")
            _update_ref(mirror, url, ref, local)
        elif not run_git("for-each-ref", local, cwd=mirror):
            require_network(f"{ref} of {url}")
        return mirror, run_git("rev-parse", f"{local}^{{commit}}", cwd=mirror).strip()


def check_out(cache: Cache, mirror: Path, commit: str, name: str) -> Path:
    def fill(folder: Path) -> None:
        run_git("clone", "--quiet", "--no-checkout", "--config=core.autocrlf=false", mirror, folder / "tree")
        run_git("checkout", "--quiet", "--detach", commit, cwd=folder / "tree")
        require_inner_links(folder / "tree", name)

    return cache.ensure_checked(f"sources/{commit[:16]}", fill) / "tree"
