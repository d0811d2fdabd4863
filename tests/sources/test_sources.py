"""Source trees, git refs, pull requests, patches and the index."""

import hashlib
import http.server
import io
import tarfile
import threading
from functools import partial

import pytest
from support import TOY, commit, git, write_files

from vllm_kiln.base.errors import BuildError, InputError
from vllm_kiln.base.network import using_network
from vllm_kiln.cache.store import Cache
from vllm_kiln.host.trees import copy_tree
from vllm_kiln.sources.index import Index
from vllm_kiln.sources.patches import read_patch
from vllm_kiln.sources.patching import apply_patch
from vllm_kiln.sources.remote import fetch_pull_request, fetch_source
from vllm_kiln.sources.urls import split_url
from vllm_kiln.sources.vllm import open_source


@pytest.fixture
def empty(tmp_path):
    return Cache(tmp_path / "cache")


@pytest.fixture
def repository(toy):
    (toy / "PKG-INFO").unlink()
    git(toy, "init", "--initial-branch=main")
    commit(toy, {".gitignore": "*.so\n"})
    for tag in ("v0.9.0", "v0.35.0rc2", "v0.35.0", "v1-not-a-version"):
        git(toy, "tag", tag)
    return toy


def test_a_checkout_is_copied_with_its_uncommitted_work_and_left_alone(repository, empty, tmp_path):
    write_files(repository, {"csrc/new.cu": "", "vllm/stale.so": ""})
    (repository / "README.md").unlink()
    status = git(repository, "status", "--porcelain")
    source = open_source(repository, empty)
    copy_tree(source.tree, tmp_path / "copy")
    copied = {path.name for path in (tmp_path / "copy").rglob("*")}
    assert source.version == "0.35.0"
    assert copied & {"new.cu", "stale.so", "README.md", ".git"} == {"new.cu"}
    assert git(repository, "status", "--porcelain") == status


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("https://example.org/vllm.git", ("https://example.org/vllm.git", "HEAD")),
        ("git+https://me:pw@example.org/vllm.git@fix/thor", ("https://me:pw@example.org/vllm.git", "fix/thor")),
        ("git@example.org:me/vllm.git@v0.35.0", ("git@example.org:me/vllm.git", "v0.35.0")),
        ("../vllm@2", None),
        ("https://example.org/me/vllm?tab=readme-ov-file#about", ("https://example.org/me/vllm", "HEAD")),
        ("https://example.org/me/vllm/tree/fix-%2312", ("https://example.org/me/vllm.git", "fix-#12")),
        (
            "https://example.org/me/vllm/pull/12/files?w=1#diff-a",
            ("https://example.org/me/vllm.git", "refs/pull/12/head"),
        ),
        ("https://example.org/me/vllm/pull/12/commits/abc1234", ("https://example.org/me/vllm.git", "abc1234")),
        ("https://me:p#w@example.org/me/vllm/tree/fix/thor/", ("https://me:p#w@example.org/me/vllm.git", "fix/thor")),
        ("https://example.org/me/vllm/commit/abc1234", ("https://example.org/me/vllm.git", "abc1234")),
        ("https://example.org/me/vllm/releases/tag/v0.36.0", ("https://example.org/me/vllm.git", "v0.36.0")),
        ("https://example.org/me/vllm.git@a/tree/b", ("https://example.org/me/vllm.git", "a/tree/b")),
    ],
)
def test_a_url_and_its_ref(text, parts):
    assert split_url(text) == parts


def test_a_ref_follows_its_branch_and_offline_stays_where_it_was(repository, empty):
    first = commit(repository, {"vllm/a.py": "1"})
    assert fetch_source(empty, repository.as_uri(), "main").name == f"{repository.as_uri()}@{first}"
    commit(repository, {"vllm/a.py": "2"})
    with using_network(False):
        assert fetch_source(empty, repository.as_uri(), "main").text("vllm/a.py") == "1"
    assert fetch_source(empty, repository.as_uri(), "main").text("vllm/a.py") == "2"
    assert fetch_source(empty, repository.as_uri(), "v0.35.0").text("vllm/a.py") == ""
    with using_network(False), pytest.raises(BuildError, match="the cache lacks other"):
        fetch_source(empty, repository.as_uri(), "other")


def test_a_pull_request_brings_only_its_own_changes(repository, empty, tmp_path):
    git(repository, "checkout", "-b", "topic")
    git(repository, "update-ref", "refs/pull/7/head", commit(repository, {"vllm/fix.py": "fixed\n"}))
    git(repository, "checkout", "main")
    commit(repository, {"vllm/later.py": ""})
    patch = fetch_pull_request(empty, repository.as_uri(), 7)
    copy_tree(TOY, tree := tmp_path / "tree")
    assert [apply_patch(patch, tree, "0.35.0") for _ in range(2)] == ["applied", "already present"]
    assert (tree / "vllm/fix.py").read_text() == "fixed\n"
    assert b"later.py" not in patch.content


def test_a_patch_that_only_deletes_a_last_line_is_applied(toy, tmp_path):
    (toy / "list.txt").write_text("a\nb\n")
    (tmp_path / "cut.patch").write_text("--- a/list.txt\n+++ b/list.txt\n@@ -1,2 +1 @@\n a\n-b\n")
    assert apply_patch(read_patch(tmp_path / "cut.patch"), toy, "0.35.0") == "applied"
    assert (toy / "list.txt").read_text() == "a\n"


def test_an_archive_that_escapes_or_is_cut_short_is_refused(empty, tmp_path):
    with tarfile.open(archive := tmp_path / "a.tar.gz", "w:gz") as tar:
        tar.addfile(tarfile.TarInfo("../outside"), io.BytesIO())
    with pytest.raises(InputError, match="escapes its folder"):
        open_source(archive, empty)
    archive.write_bytes(archive.read_bytes()[:30])
    with pytest.raises(InputError, match="not a sound source archive"):
        open_source(archive, empty)


@pytest.fixture
def index(tmp_path, monkeypatch):
    """An index on loopback, with a login. The hash of 2.0 is wrong."""
    digest = hashlib.sha256(b"one").hexdigest()
    names = ["vllm-1.0.tar.gz", "vllm-2.0.tar.gz", "vllm-3.0rc1.tar.gz"]
    page = "".join(f'<a href="{name}#sha256={digest}">{name}</a>' for name in names)
    write_files(tmp_path / "index/vllm", {"index.html": page, names[0]: "one", names[1]: "two"})
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "index")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://me:secret@127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield
        server.shutdown()


def test_downloads_are_checked_by_hash_and_then_work_offline(index, empty):
    assert Index(empty).find_latest("vllm") == "2.0"
    assert Index(empty).fetch_sdist("vllm", "1.0").read_text() == "one"
    with pytest.raises(BuildError, match=r"Could not download vllm-2\.0") as raised:
        Index(empty).fetch_sdist("vllm", "2.0")
    assert "secret" not in raised.value.message
    with using_network(False):
        assert Index(empty).fetch_sdist("vllm", "1.0").read_text() == "one"
        with pytest.raises(BuildError, match="--offline was given"):
            Index(empty).fetch_sdist("vllm", "2.0")
    with pytest.raises(InputError, match=r"no source release of vllm 9\.0"):
        Index(empty).fetch_sdist("vllm", "9.0")


def test_the_newest_wheel_is_not_a_yanked_one_and_offline_is_one_in_the_cache(index, empty, tmp_path):
    digest = hashlib.sha256(b"one").hexdigest()
    names = [f"vllm-{version}-py3-none-linux_x86_64.whl" for version in ("1.0", "1.5", "2.0", "3.0")]
    links = (f'<a href="{name}#sha256={digest}"{" data-yanked" * ("2.0" in name)}>{name}</a>' for name in names)
    write_files(tmp_path / "index/vllm", {"index.html": "".join(links), **dict.fromkeys(names, "one")})
    newest = partial(Index(empty).find_newest_wheel, "vllm", cpu="x86_64")
    assert [newest("2.5"), newest("2.0")] == ["1.5", "2.0"]
    with pytest.raises(InputError, match=r"no x86_64 wheel of vllm up to 0\.9"):
        newest("0.9")
    Index(empty).fetch_wheel("vllm", "1.0", "x86_64")
    with using_network(False):
        assert newest("2.5") == "1.0"
