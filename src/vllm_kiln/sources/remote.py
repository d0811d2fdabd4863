"""A ref, a pull request or a pinned tree from a git repository, fetched into the cache."""

import re
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from vllm_kiln.base.network import OFFLINE, require_network
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.base.redaction import quote_login, redact
from vllm_kiln.cache.kinds import COMPLETE
from vllm_kiln.cache.store import Cache
from vllm_kiln.host.git import run_git
from vllm_kiln.host.trees import require_inner_links
from vllm_kiln.sources.history import Lineage, Upstream, hold_against, trace_commit
from vllm_kiln.sources.mirror import WHOLE_HASH, check_out, fetch_ref, git_fetch, retry_if_damaged
from vllm_kiln.sources.patches import Patch
from vllm_kiln.sources.urls import VLLM_REPOSITORY
from vllm_kiln.sources.vllm import Source, open_tree


def _open_commit(cache: Cache, url: str, mirror: Path, lineage: Lineage, version: str | None = None) -> Source:
    tree = check_out(cache, mirror, lineage.commit, redact(url))
    return replace(open_tree(tree, f"{redact(url)}@{lineage.commit}", lineage, version), is_folder=False)


def fetch_source(cache: Cache, url: str, ref: str, version: str | None = None) -> Source:
    def fetch() -> Source:
        mirror, commit = fetch_ref(cache, url, ref)
        return _open_commit(cache, url, mirror, trace_commit(cache, mirror, commit), version)

    return retry_if_damaged(cache, url, fetch)


def open_upstream_commit(cache: Cache, upstream: Upstream, commit: str) -> Source:
    return _open_commit(cache, VLLM_REPOSITORY, upstream.folder, hold_against(upstream, upstream.folder, commit))


def fetch_pull_request(cache: Cache, url: str, number: int) -> Patch:
    """Fetch what the pull request has changed since it left the default branch."""

    def make_diff() -> str:
        mirror, head = fetch_ref(cache, url, f"refs/pull/{number}/head")
        base = run_git("merge-base", fetch_ref(cache, url, "HEAD")[1], head, cwd=mirror).strip()
        return run_git("diff-tree", "--patch", "--binary", base, head, cwd=mirror)

    return Patch(f"pr-{number}", retry_if_damaged(cache, url, make_diff).encode())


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
            git_fetch(tree, url, f"{ref}:refs/kiln", "--depth=1")
            run_git("-c", "core.autocrlf=false", "checkout", "--quiet", "--detach", "refs/kiln", cwd=tree)
            complete(tree)
            require_inner_links(tree, what)
            (folder / "commit").write_text(run_git("rev-parse", "HEAD", cwd=tree).strip())
        finally:
            shutil.rmtree(tree / ".git")
        for link in list(tree.rglob(".git")):
            link.unlink()

    is_fixed = WHOLE_HASH.fullmatch(ref) or (pinned and re.fullmatch(r"v\d+(\.\d+)+", ref))
    with cache.locked(entry) as folder:
        is_followed = not is_fixed and not OFFLINE.get() and cache.has(entry) and (folder / "commit").is_file()
        if is_followed and _has_moved(url, ref, (folder / "commit").read_text(errors="replace")):
            (folder / COMPLETE).unlink()
    folder = cache.ensure_checked(entry, clone)
    return folder / "tree", (folder / "commit").read_text()
