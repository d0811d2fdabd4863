"""A ref, a pull request or a pinned tree from a git repository, fetched into the cache."""

import re
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from vllm_kiln.base.errors import BuildError
from vllm_kiln.base.files import hash_text
from vllm_kiln.base.network import OFFLINE, require_network
from vllm_kiln.base.process import capture
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.base.redaction import find_login, quote_login, redact
from vllm_kiln.cache.kinds import COMPLETE
from vllm_kiln.cache.store import Cache
from vllm_kiln.host.git import make_git_environment, run_git
from vllm_kiln.host.trees import require_inner_links
from vllm_kiln.sources.patches import Patch
from vllm_kiln.sources.vllm import Source, open_source

VLLM_REPOSITORY = "https://github.com/vllm-project/vllm.git"
_URL_AND_REF = re.compile(r"(?:git\+)?(\w+://[^/]*/[^@]*|[\w.-]+@[\w.-]+:[^@]+)(?:@(.+))?")
# This tells a repository that gave no answer from one that lacks what was asked of it.
OUT_OF_REACH = re.compile(r"unable to (access|connect|look up)|Could not read from remote|--offline was")
_NOT_OUR_COPY = re.compile(rf"{OUT_OF_REACH.pattern}|find remote ref|Authentication")
Fetched = TypeVar("Fetched")


def split_url(text: str) -> tuple[str, str] | None:
    login = find_login(text.partition("://")[2])
    match = _URL_AND_REF.fullmatch(text.replace(f"://{login}", "://", 1))
    return (match[1].replace("://", f"://{login}", 1), match[2] or "HEAD") if match else None


def _git_fetch(repository: Path, url: str, refspec: str, *options: str) -> None:
    # The URL stays out of the clone's files, since it may hold a password.
    run_git("fetch", "--quiet", *options, "--no-write-fetch-head", "--", quote_login(url), refspec, cwd=repository)


def _lock_mirror(cache: Cache, url: str) -> AbstractContextManager[Path]:
    return cache.locked(f"git/{hash_text(redact(url))[:16]}")


def _retry_if_damaged(cache: Cache, url: str, use: Callable[[], Fetched]) -> Fetched:
    """Call `use`, and again with a new copy of the repository if it fails because ours is damaged."""
    try:
        return use()
    except BuildError as error:
        with _lock_mirror(cache, url) as mirror:
            # git's check reads the whole history, so it is spared where the fault is plainly elsewhere.
            if _NOT_OUR_COPY.search(error.message) or not mirror.exists():
                raise
            if capture(["git", "fsck", "--no-dangling"], make_git_environment(mirror), mirror).returncode == 0:
                raise
            get_reporter().warn(f"{mirror} is damaged, so it is made again.")
            shutil.rmtree(mirror)
    return use()


def _fetch(cache: Cache, url: str, ref: str) -> tuple[Path, str]:
    """Give our copy of the repository, and the commit that `ref` names: offline, the one that it last named."""
    local = f"refs/kiln/{hash_text(ref)[:16]}"
    with _lock_mirror(cache, url) as mirror:
        run_git("init", "--quiet", "--bare", mirror)
        if not OFFLINE.get():
            get_reporter().step(f"Fetching {ref} from {url}")
            _git_fetch(mirror, url, f"+{ref}:{local}", "--force", "--tags")
        elif not run_git("for-each-ref", local, cwd=mirror):
            require_network(f"{ref} of {url}")
        return mirror, run_git("rev-parse", f"{local}^{{commit}}", cwd=mirror).strip()


def _check_out(cache: Cache, url: str, ref: str) -> tuple[Path, str]:
    mirror, commit = _fetch(cache, url, ref)

    def fill(folder: Path) -> None:
        run_git("clone", "--quiet", "--no-checkout", "--config=core.autocrlf=false", mirror, folder / "tree")
        run_git("checkout", "--quiet", "--detach", commit, cwd=folder / "tree")
        require_inner_links(folder / "tree", redact(url))

    return cache.ensure_checked(f"sources/{commit[:16]}", fill) / "tree", commit


def fetch_source(cache: Cache, url: str, ref: str) -> Source:
    tree, commit = _retry_if_damaged(cache, url, lambda: _check_out(cache, url, ref))
    return replace(open_source(tree, cache), name=f"{redact(url)}@{commit}", is_folder=False)


def fetch_pull_request(cache: Cache, url: str, number: int) -> Patch:
    """Fetch what the pull request has changed since it left the default branch."""

    def make_diff() -> str:
        mirror, head = _fetch(cache, url, f"refs/pull/{number}/head")
        base = run_git("merge-base", _fetch(cache, url, "HEAD")[1], head, cwd=mirror).strip()
        return run_git("diff-tree", "--patch", "--binary", base, head, cwd=mirror)

    return Patch(f"pr-{number}", _retry_if_damaged(cache, url, make_diff).encode())


def _has_moved(url: str, ref: str, commit: str) -> bool:
    listed = run_git("ls-remote", "--", quote_login(url), ref, f"{ref}^{{}}")
    commits = {name: hash_ for hash_, name in (line.split("\t") for line in listed.splitlines())}
    # In the order in which git reads a short name.
    names = (prefix + ref + peeled for prefix in ("", "refs/", "refs/tags/", "refs/heads/") for peeled in ("^{}", ""))
    return next((commits[name] for name in names if name in commits), None) != commit


def clone_once(
    cache: Cache, entry: str, what: str, url: str, ref: str, complete: Callable[[Path], object], pinned: bool = True
) -> tuple[Path, str]:
    """Give the files at `ref`, without git's own, and its commit. `complete` adds to them.

    A commit, or a version that vLLM has `pinned`, is fetched once. Any other ref is followed, unless we are offline.
    """

    def clone(folder: Path) -> None:
        require_network(f"{what} at {ref}")
        get_reporter().step(f"Cloning {what} at {ref} from {url}")
        run_git("init", "--quiet", tree := folder / "tree")
        try:
            _git_fetch(tree, url, f"{ref}:refs/kiln", "--depth=1")
            run_git("-c", "core.autocrlf=false", "checkout", "--quiet", "--detach", "refs/kiln", cwd=tree)
            complete(tree)
            require_inner_links(tree, what)
            (folder / "commit").write_text(run_git("rev-parse", "HEAD", cwd=tree).strip())
        finally:
            shutil.rmtree(tree / ".git")
        for link in list(tree.rglob(".git")):
            link.unlink()

    is_fixed = re.fullmatch(r"[0-9a-f]{40}", ref) or (pinned and re.fullmatch(r"v\d+(\.\d+)+", ref))
    with cache.locked(entry) as folder:
        is_followed = not is_fixed and not OFFLINE.get() and cache.has(entry) and (folder / "commit").is_file()
        if is_followed and _has_moved(url, ref, (folder / "commit").read_text(errors="replace")):
            (folder / COMPLETE).unlink()
    folder = cache.ensure_checked(entry, clone)
    return folder / "tree", (folder / "commit").read_text()
