"""Files that users have stored must open, whole, in every later release. Never edit the samples."""

import json

import pytest
from support import ROOT

from vllm_kiln.base.documents import read_toml
from vllm_kiln.gpus.profile import read_profile
from vllm_kiln.records.lock import Lock
from vllm_kiln.records.manifest import Manifest
from vllm_kiln.sources.patches import every_shipped_patch, superseded_patches
from vllm_kiln.workflows.index.catalogue import read_catalogue
from vllm_kiln.workflows.index.pages import pages
from vllm_kiln.workflows.matrix.cells import read_cells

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


def test_a_stored_matrix_file_opens_whole():
    cells = {cell.name: cell.request for cell in read_cells(SAMPLES / "1/matrix.toml")}
    assert list(cells) == ["thor@0.35.0", "thor@latest", "spark@latest", "thor@vllm-main", "spark@vllm-main"]
    thor = cells["thor@latest"]
    assert (thor.with_patches, cells["spark@latest"].with_patches) == (("thor-cutlass-moe",), ())
    assert (thor.patches, thor.skip_patches, thor.families) == ((SAMPLES / "1/fix.patch",), ("lean-cub",), ("awq",))


def test_a_stored_index_opens_whole_and_gives_its_pages():
    catalogue = read_catalogue(SAMPLES / "1")
    assert holds(catalogue.model_dump(mode="json"), json.loads((SAMPLES / "1/kiln-index.json").read_text()))
    assert "vllm-0.35.0+thor.cu130" in dict(pages(catalogue))["simple/thor/vllm/index.html"]
