"""Files that users have stored must open, whole, in every later release. Never edit the samples."""

import json

import pytest
from support import ROOT

from vllm_kiln.model import read_toml
from vllm_kiln.publish.records import Lock, Manifest
from vllm_kiln.sources.patches import every_shipped_patch, superseded_patches
from vllm_kiln.targets.profile import read_profile

SAMPLES = ROOT / "tests/data/formats"


def holds(loaded, stored):
    if isinstance(stored, dict):
        return all(key in loaded and holds(loaded[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(loaded) == len(stored) and all(map(holds, loaded, stored))
    return loaded == stored


@pytest.mark.parametrize(("model", "name"), [(Lock, "1/kiln.lock"), (Manifest, "1/manifest.json")])
def test_a_stored_record_opens_whole(model, name):
    text = (SAMPLES / name).read_text()
    assert holds(model.model_validate_json(text).model_dump(mode="json"), json.loads(text))


def test_a_stored_profile_opens_whole():
    path = SAMPLES / "1/profile.toml"
    assert holds(read_profile(path).model_dump(mode="json"), read_toml(path))


def test_the_patches_that_stored_locks_name_are_at_hand():
    at_hand = {f"{patch.sha256} {patch.name}" for patch in (*every_shipped_patch(), *superseded_patches())}
    assert set((SAMPLES / "1/patches.sha256").read_text().splitlines()) <= at_hand
