"""Clones of CUTLASS and the external projects: the revision that was asked for, however slow the server."""

import http.server
import os
import re
import shutil
import subprocess
import threading
import time
from functools import partial

import pytest
from support import CUTLASS_FILES, TOY, commit, git, write_files

from vllm_kiln.base.errors import BuildError
from vllm_kiln.base.network import using_network
from vllm_kiln.cache.store import Cache
from vllm_kiln.sources.cutlass import fetch_cutlass
from vllm_kiln.sources.externals import Declaration, fetch_external
from vllm_kiln.sources.vllm import open_source


@pytest.fixture
def empty(tmp_path):
    return Cache(tmp_path / "cache")


def test_an_external_follows_its_branch_and_offline_stays_where_it_was(empty, tmp_path):
    first = commit(mirror := tmp_path / "mirror", {"kernel.cu": "1"})
    git(mirror, "branch", "--move", "topic")
    project = Declaration("flash_attn", None, None, (".",), None)

    def fetched():
        external = fetch_external(empty, project, {"flash_attn": f"{mirror.as_uri()}@topic"})
        return external.pin.revision, (external.tree / "kernel.cu").read_text()

    assert fetched() == (first, "1")
    second = commit(mirror, {"kernel.cu": "2"})
    with using_network(False):
        assert fetched() == (first, "1")
    assert fetched() == (second, "2")


def test_cutlass_is_not_replaced_where_its_repository_answers_or_the_source_has_moved_it(empty, tmp_path):
    commit(mirror := tmp_path / "mirror", CUTLASS_FILES)
    fetch = partial(fetch_cutlass, empty, open_source(TOY, empty), None, None)
    with pytest.raises(BuildError, match=r"(?s)Could not fetch CUTLASS v1\.0.*couldn't find remote ref"):
        fetch(mirror.as_uri(), False)
    with pytest.raises(BuildError, match=r"Could not fetch CUTLASS v1\.0") as raised:
        fetch((tmp_path / "gone").as_uri(), False, is_moved=True)
    assert "--cutlass bundled" in raised.value.remedy


def test_a_server_that_is_long_silent_is_waited_for(empty, tmp_path, monkeypatch):
    revision = commit(mirror := tmp_path / "mirror", CUTLASS_FILES)
    git(mirror, "tag", "v1.0")
    silences = [1.2]
    # That is 20 minutes by our clock. git's cannot be hurried, so the test reads whether git was given a limit.
    monkeypatch.setattr(time, "monotonic", lambda: 1000 * time.perf_counter())
    calls = tmp_path / "calls"
    write_files(tmp_path, {"bin/git": f'#!/bin/sh\necho "$@" $(env) >> {calls}\nexec {shutil.which("git")} "$@"\n'})
    (tmp_path / "bin/git").chmod(0o755)
    original = dict(os.environ)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)

    class Slow(http.server.BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            path, _, query = self.path.partition("?")
            variables = {
                "GIT_PROJECT_ROOT": str(tmp_path),
                "GIT_HTTP_EXPORT_ALL": "1",
                "REQUEST_METHOD": self.command,
                "PATH_INFO": path,
                "QUERY_STRING": query,
                "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            }
            done = subprocess.run(["git", "http-backend"], input=body, env=original | variables, capture_output=True)
            time.sleep(silences.pop() if body and silences else 0)
            self.wfile.write(b"HTTP/1.0 200 OK\r\n" + done.stdout)

        do_GET = do_POST = answer

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Slow) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/mirror"
        cutlass = fetch_cutlass(empty, open_source(TOY, empty), None, None, url, False)
        server.shutdown()
    assert (cutlass.pin.route, cutlass.pin.revision, silences) == ("pinned", revision, [])
    assert re.findall(r"(?im)^fetch|low_?speed", calls.read_text()) == ["fetch"]
