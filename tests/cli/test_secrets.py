"""No secret of a URL reaches a message or a record."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, Warnings, kiln

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.findings import Finding, sample
from vllm_kiln.base.progress import get_reporter, reporting_to
from vllm_kiln.base.redaction import quote_login, redact
from vllm_kiln.records.lock import BuildLock
from vllm_kiln.records.stored import read_lock
from vllm_kiln.sources.urls import split_url

SECRET = "hunter2"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://me:hunter2@example.org/a", "https://example.org/a"),
        ("'https://me:a/hunter2@example.org'", "'https://example.org'"),
        ("https://me:12/hunter2@example.org/a", "https://example.org/a"),
        ("https://me:a@b/hunter2@example.org/vllm.git@fix/a", "https://example.org/vllm.git@fix/a"),
        ("http://me:a/hunter2@mirror/simple", "http://mirror/simple"),
        ("https://example.org/simple?user=a@b.org&token=hunter2 failed", "https://example.org/simple failed"),
        ("https://example.org/vllm.git?token=hunter2@main", "https://example.org/vllm.git@main"),
        ("https://example.org/a.whl#token=hunter2", "https://example.org/a.whl"),
        ("https://example.org/t/hunter2/simple", "https://example.org/t/***/simple"),
        ("https://dl.cloudsmith.io/hunter2/org/python/", "https://dl.cloudsmith.io/***/org/python/"),
        ("https://example.org/hunter2hunter2hunter2/simple/vllm/", "https://example.org/***/simple/vllm/"),
        ("/home/me/https:/me:hunter2@example.org/a.whl", "/home/me/https:/example.org/a.whl"),
        ("exceeded with url: /t/hunter2/simple/?k=hunter2 (Caused", "exceeded with url: /t/***/simple/ (Caused"),
        ("'me:hunter2@example.org/a' and a.whl?token=hunter2", "'example.org/a' and a.whl"),
        ("https://a:hunter2@a.org/,https://b:hunter2@b.org/", "https://a.org/,https://b.org/"),
    ],
)
def test_a_secret_goes_wherever_it_stands(text, shown):
    assert (redact(text), redact(shown)) == (shown, shown)


@pytest.mark.parametrize(
    "text",
    [
        f"https://github.com/SomeUser2024WithALongName/vllm@{'1a' * 20}",
        "https://github.com/t/vllm.git@release/v0.35.0",
        "https://example.org:8443/vllm@fix.thor/a",
        "http://mirror:8080/vllm.git@v0.35.0",
        "git@example.org:me/vllm.git@fix.thor",
        "file:///srv/t/a/vllm@fix.thor/a",
        "https://example.org/pypi-proxy-cuda13/simple/",
        "thor@0.35.0: is /tmp/t/a/b there? See https://example.org/docs#top",
    ],
)
def test_what_a_lock_or_a_reader_needs_stays(text):
    assert redact(text) == text


@given(st.text("ab1/@:?#%=+-", max_size=8), st.sampled_from(["example.org", "10.0.0.1:8080", "localhost"]))
def test_any_password_is_hidden_and_reaches_git_whole(start, host):
    url = f"https://me:{start}{SECRET}@{host}/vllm.git"
    assert redact(f"from {url}@main, again") == f"from https://{host}/vllm.git@main, again"
    assert split_url(f"{url}@main") == (url, "main")
    assert quote_login(url).split("/")[2].split("@")[1:] == [host]


def test_errors_findings_and_progress_redact_by_themselves():
    url = f"https://me:{SECRET * 40}@example.org/"
    with reporting_to(heard := Warnings()):
        get_reporter().warn(url)
    error = InputError(url, url, [Finding.error("id", url, url, [url, *sample([url])])])
    assert SECRET not in repr((heard.said, error, error.list_findings()))


def test_a_new_lock_holds_no_secret_and_a_stored_one_keeps_its_bytes():
    stored = json.loads(read_lock(ROOT / "tests/data/formats/1/kiln.lock").text())
    stored["profile"]["platform"]["torch_index"] = f"https://example.org/t/{SECRET}/simple"
    lock = BuildLock.model_validate(stored)
    assert lock.text() == json.dumps(stored, indent=1) + "\n"
    assert BuildLock(**dict(lock)).profile.platform.torch_index == "https://example.org/t/***/simple"


@pytest.mark.parametrize(
    "arguments",
    [
        "verify https://me:hunter2@127.0.0.1:1/a.whl --profile thor --json",
        "verify vllm==0.35.0 --profile thor --json",
        "plan --profile thor --vllm http://me:a/b@hunter2@127.0.0.1:1/vllm.git@main --json",
        "index --base-url https://me:a/hunter2@example.org/",
        "profiles https://me:hunter2@example.org/",
    ],
)
def test_the_command_line_tells_none(arguments, tmp_path):
    env = {"UV_DEFAULT_INDEX": f"http://127.0.0.1:1/t/{SECRET}/simple?token={SECRET}", "no_proxy": "127.0.0.1"}
    result = kiln(*arguments.split(), env=env | {"VLLM_KILN_CACHE": str(tmp_path / "cache")}, cwd=tmp_path)
    assert (result.code in (1, 2), SECRET in result.out + result.err) == (True, False), result.err
    assert "127.0.0.1" in result.err or "example.org" in result.err
