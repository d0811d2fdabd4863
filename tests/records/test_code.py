"""The `code` of a lock, which names what wrote it."""

import json
import shutil

import pytest
from support import ROOT, commit, write_files

from vllm_kiln.base import files
from vllm_kiln.records import code
from vllm_kiln.records.lock import RetargetLock
from vllm_kiln.records.stored import read_lock

STORED = read_lock(ROOT / "tests/data/formats/retarget/kiln.lock")
SOURCE = "src/vllm_kiln/build.py"
CHECKOUT = {
    SOURCE: "one = 1\ntwo = 2\n",
    "src/vllm_kiln/policy/parts.toml": "format = 1\n",
    "patches/lean/rules.cmake": "set(A 1)\nset(B 2)\n",
    "patches/lean/files/lean.h": "#pragma once\n",
    "profiles/thor.toml": "format = 1\n",
}


def forget_code():
    code.hash_code.cache_clear()
    code.pin_code.cache_clear()


@pytest.fixture
def make_lock(tmp_path, monkeypatch):
    """Make a lock as a new process would whose package is that of a small checkout, or another."""

    def make(package=tmp_path / "src/vllm_kiln"):
        for module in (files, code):
            monkeypatch.setattr(module, "PACKAGE", package)
        forget_code()
        return RetargetLock(**{key: value for key, value in STORED if key != "code"})

    write_files(tmp_path, CHECKOUT)
    yield make
    forget_code()


@pytest.mark.parametrize(
    ("name", "text", "counts"),
    [
        (SOURCE, "one = 1\n", True),
        ("src/vllm_kiln/new.py", "", True),
        ("src/vllm_kiln/policy/parts.toml", "format = 2\n", True),
        ("patches/lean/rules.cmake", "set(A 2)\n", True),
        ("patches/lean/files/lean.h", "", True),
        ("patches/lean/upstream.diff", "", True),
        ("profiles/thor.toml", "format = 2\n", False),
        ("profiles/new.toml", "format = 1\n", False),
        (SOURCE, "one = 1\r\ntwo = 2\r\n", False),
        ("patches/lean/rules.cmake", "set(A 1)\r\nset(B 2)\r\n", False),
        ("src/vllm_kiln/__pycache__/build.cpython-312.pyc", "bytecode", False),
        ("src/vllm_kiln/.#build.py", "an editor's", False),
        ("patches/lean/rules.cmake~", "an editor's", False),
    ],
)
def test_only_the_package_and_its_patches_count(make_lock, tmp_path, name, text, counts):
    before = make_lock()
    write_files(tmp_path, {name: text})
    after = make_lock()
    assert (after.code != before.code, before.is_by_this_code, after.is_by_this_code) == (counts, not counts, True)


def test_a_checkout_names_the_last_commit_that_changed_the_code(make_lock, tmp_path):
    first = commit(tmp_path)
    commit(tmp_path, {"profiles/new.toml": "", "README.md": ""})
    assert make_lock().describe_writer().endswith(f"(commit {first[:12]})")
    write_files(tmp_path, {SOURCE: ""})
    assert make_lock().describe_writer().endswith(f"(commit {first[:12]}, with edits that were not committed)")


def test_an_installed_package_has_its_checkouts_code_and_no_commit_of_the_users(make_lock, tmp_path):
    package = shutil.copytree(tmp_path / "src/vllm_kiln", tmp_path / "vendor/vllm_kiln")
    for name in ("patches", "profiles"):
        shutil.copytree(tmp_path / name, package / name)
    commit(tmp_path)
    checksum = make_lock().code.sha256
    assert make_lock(package).describe_writer().endswith(f"(with code {checksum[:12]})")


def test_a_tool_that_was_installed_from_a_checkout_names_its_commit_while_that_has_the_same_code(make_lock, tmp_path):
    first = commit(tmp_path)
    package = shutil.copytree(tmp_path / "src/vllm_kiln", tmp_path / "site/vllm_kiln")
    shutil.copytree(tmp_path / "patches", package / "patches")
    origin = json.dumps({"url": tmp_path.as_uri(), "dir_info": {}})
    write_files(package.parent, {"vllm_kiln-0.2.0.dist-info/direct_url.json": origin})
    assert make_lock(package).code.commit == first
    assert make_lock(package).text() == make_lock().text()
    commit(tmp_path, {SOURCE: "three = 3\n"})
    assert make_lock(package).code.commit == ""


@pytest.mark.parametrize("folder", [ROOT / "src/vllm_kiln", ROOT / "patches"], ids=["package", "patches"])
def test_every_kind_of_file_that_is_shipped_counts(folder):
    found = (path for path in folder.rglob("[!.]*") if path.is_file() and path.suffix != ".pyc")
    assert {path.relative_to(folder).as_posix() for path in found} == code.read_shipped_files(folder).keys()
