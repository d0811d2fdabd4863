"""Files as people save them give the clean result or a cause, and nothing ends in a traceback."""

import json
import os
import subprocess
from codecs import BOM_UTF8
from dataclasses import replace

import pytest
from support import KILN, ROOT, TOY
from test_index import built

from vllm_kiln.base.errors import InputError, convert_error
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.profile import read_profile
from vllm_kiln.host.machine import read_requested_jobs
from vllm_kiln.models.config import find_needs, read_model_files
from vllm_kiln.pipeline.inputs.locked import find_locked_patches
from vllm_kiln.pipeline.inputs.opening import read_user_patches
from vllm_kiln.pipeline.request import Request
from vllm_kiln.policy.releases import parse_release
from vllm_kiln.records.lock import PatchPin
from vllm_kiln.records.stored import read_lock, read_published
from vllm_kiln.sources.patches import read_patch
from vllm_kiln.sources.patching import apply_patch
from vllm_kiln.sources.remote import fetch_source
from vllm_kiln.sources.vllm import open_source

RENAME = (
    "diff --git a/vllm/tuning.json b/vllm/renamed.json\nsimilarity index 100%\n"
    "rename from vllm/tuning.json\nrename to vllm/renamed.json\n"
)
LAST_LINE = '__all__ = ["LLM", "SamplingParams"]'
EDIT = f"--- a/vllm/__init__.py\n+++ b/vllm/__init__.py\n@@ -5 +5,2 @@\n {LAST_LINE}\n+FIXED = 1\n"
HUGE = "9" * 5000


def from_notepad(text):
    return BOM_UTF8 + text.replace("\n", "\r\n").encode()


def patch_file(folder, content):
    (path := folder / "fix.patch").write_bytes(content)
    return path


def test_patches_with_a_bom_and_crlf_are_the_clean_one(toy, tmp_path):
    parts = (RENAME, "diff --git a/vllm/__init__.py b/vllm/__init__.py\n" + EDIT)
    patch = read_patch(patch_file(tmp_path, b"".join(map(from_notepad, parts))))
    assert (patch.content, apply_patch(patch, toy, "0.35.0")) == ("".join(parts).encode(), "applied")
    assert (toy / "vllm/renamed.json").exists()


def test_a_patch_that_a_terminal_padded_is_the_clean_one(tmp_path):
    padded = "".join(f"{line:80}\n" for line in EDIT.splitlines())
    assert read_patch(patch_file(tmp_path, padded.encode())).content == EDIT.encode()


def test_a_models_bit_width_is_read_from_text_too_and_never_guessed(tmp_path):
    def formats(bits):
        groups = {"a": {"weights": {"num_bits": bits}, "input_activations": {"num_bits": 8}}}
        config = {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": groups}}
        (tmp_path / "config.json").write_bytes(from_notepad(json.dumps(config)))
        return find_needs(read_model_files(tmp_path), "model").formats

    assert formats(8) == formats("8") == {"int8"}
    for bits in (None, "n/a", float("nan"), float("inf")):
        with pytest.raises(InputError, match="this form of quantisation"):
            formats(bits)


def test_a_lock_that_hashed_a_patch_with_its_bom_still_finds_it(tmp_path):
    path = patch_file(tmp_path, from_notepad(EDIT))
    pin = PatchPin(name="fix", sha256=replace(read_patch(path), content=BOM_UTF8 + EDIT.encode()).sha256)
    lock = read_lock(ROOT / "tests/data/formats/1/kiln.lock")
    lock = lock.model_copy(update={"compilation": lock.compilation.model_copy(update={"patches": (pin,)})})
    [found] = find_locked_patches(Request("thor", patch=path), lock, Cache(tmp_path))
    assert found.sha256 == pin.sha256


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (EDIT.encode("utf-16"), "UTF-16"),
        (EDIT.encode("utf-16-be"), "UTF-16"),
        (b"<html>Sign in</html>", "not a diff"),
        (EDIT.replace("\n ", "\n\xa0").encode(), "not a diff"),
        (("\x1b[1m" + RENAME + EDIT).encode(), "colour codes"),
        (RENAME.replace(" ", "\xa0").encode(), "no-break spaces"),
        (EDIT.replace("\n", "\r").encode(), "CR alone"),
    ],
    ids=["utf-16", "no-bom", "html", "pasted", "colour", "nbsp", "cr"],
)
def test_an_unreadable_patch_is_not_blamed_on_vllm(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read_user_patches(Request("thor", patch=patch_file(tmp_path, content)), None)


def test_a_source_with_crlf_is_named_as_the_cause(toy, tmp_path):
    (toy / "vllm/__init__.py").write_bytes(b'"""Stands in for vLLM."""\r\n')
    with pytest.raises(InputError, match=r"__init__\.py, which was saved with CRLF"):
        apply_patch(read_patch(patch_file(tmp_path, EDIT.encode())), toy, "0.35.0")


def test_a_sources_metadata(toy):
    (toy / "PKG-INFO").write_bytes(from_notepad((TOY / "PKG-INFO").read_text()))
    assert open_source(toy, None).version == "0.35.0"
    for content, cause in (
        ("Version: 0.35.0".encode("utf-16"), "PKG-INFO is not UTF-8"),
        (b"Version: 0.35.0\nAuthor: \xe9", "PKG-INFO is not UTF-8"),
        (b"Name: vllm", "PKG-INFO has no line like"),
        (f"Version: {HUGE}".encode(), "PKG-INFO has no line like"),
    ):
        (toy / "PKG-INFO").write_bytes(content)
        with pytest.raises(InputError, match=cause):
            open_source(toy, None)
    for text in ("project = 1", '[project]\nrequires-python = "three"'):
        (toy / "pyproject.toml").write_text(text)
        with pytest.raises(InputError, match=r"pyproject\.toml of toy is wrong"):
            _ = replace(open_source(TOY, None), tree=toy).requires_python


def test_records_saved_again_by_notepad_still_match_and_are_still_ours(tmp_path):
    wheel = built(tmp_path)
    clean = read_published(wheel)
    for record in (tmp_path / "kiln.lock", tmp_path / "manifest.json"):
        record.write_bytes(from_notepad(record.read_text()))
    assert (read_published(wheel), built(tmp_path)) == (clean, wheel)


def test_numbers_of_thousands_of_digits(tmp_path, monkeypatch):
    for old, new in (("= 1\n", f"= {HUGE}\n"), ("= 1\n", f"= 0x{HUGE}\n"), ('"11.0"', f'"{HUGE}.0"')):
        (tmp_path / "a.toml").write_text((ROOT / "profiles/thor.toml").read_text().replace(old, new))
        with pytest.raises(InputError, match=r"a\.toml"):
            read_profile(tmp_path / "a.toml")
    with pytest.raises(InputError, match="not a vLLM release"):
        parse_release(HUGE)
    monkeypatch.setenv("MAX_JOBS", HUGE)
    with pytest.raises(InputError, match="MAX_JOBS"):
        read_requested_jobs(None)


@pytest.mark.parametrize(
    ("line", "status", "said"),
    [
        ("verify nope --profile ampere --json >&$LEFT", 2, "nope does not exist"),
        ("profiles --json >&$LEFT", 1, ""),
        ("profiles --json >/dev/full", 1, "No space left"),
        ("profiles >&- <&-", 0, ""),
        ("resolve --profile nope 2>/dev/full", 2, ""),
        ("resolve --json --profile $'\\xff'", 2, "There is no profile"),
    ],
)
def test_streams_that_are_closed_or_full_and_bytes_that_are_not_text(line, status, said):
    reader, writer = os.pipe()
    os.close(reader)
    command = ["bash", "-c", f'LEFT={writer}; "$@" {line}', "bash", *KILN]
    done = subprocess.run(command, capture_output=True, text=True, pass_fds=[writer])
    os.close(writer)
    assert (done.returncode, said in done.stderr, bool(done.stderr)) == (status, True, bool(said)), done.stderr
    assert not any(word in done.stderr for word in ("Traceback", "Exception ignored", "a bug"))


def test_a_link_loop_and_a_url_that_is_not_text_are_bad_input(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    for work in (lambda: Cache.at(tmp_path / "loop").root.stat(), lambda: fetch_source(None, "a", "\udcff")):
        with pytest.raises((RuntimeError, OSError, UnicodeError)) as raised:
            work()
        assert convert_error(raised.value).id != "internal-error"


def test_an_unforeseen_failure_says_where_it_was_met():
    with pytest.raises(AttributeError) as raised:
        parse_release(1)
    [finding] = convert_error(raised.value).list_findings()
    assert (finding.id, "policy/releases.py:" in finding.remedy) == ("internal-error", True)
