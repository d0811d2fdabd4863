"""Files that users have stored must open, whole, in every later release. Never edit the samples."""

import json

import pytest
from support import ROOT, make_wheel, write_files

from vllm_kiln.base.documents import read_toml
from vllm_kiln.base.errors import InputError
from vllm_kiln.base.files import hash_file
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.records.lock import BuildLock, RetargetLock
from vllm_kiln.records.stored import read_lock, read_published
from vllm_kiln.sources.shipped import read_shipped_patches
from vllm_kiln.workflows.index.catalogue import read_catalogue
from vllm_kiln.workflows.index.pages import render_pages
from vllm_kiln.workflows.matrix.cells import read_cells

SAMPLES = ROOT / "tests/data/formats"


def find_samples(pattern):
    return [pytest.param(path, id=path.parent.name) for path in sorted(SAMPLES.glob(f"*/{pattern}"))]


def is_whole(loaded, stored):
    if isinstance(stored, dict):
        return all(key in loaded and is_whole(loaded[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(loaded) == len(stored) and all(map(is_whole, loaded, stored))
    return loaded == stored


def read_json(path):
    return json.loads(path.read_text())


def write_lock(folder, content):
    write_files(folder, {"kiln.lock": json.dumps(content)})
    return folder / "kiln.lock"


@pytest.mark.parametrize("path", find_samples("kiln.lock"))
def test_a_stored_lock_opens_whole_alone_in_a_wheel_and_when_written_again(path, tmp_path):
    lock = read_lock(path)
    assert is_whole(json.loads(lock.text()), read_json(path))
    assert read_lock(make_wheel(tmp_path, "aarch64", {"vllm-0.35.0.dist-info/kiln.lock": path})) == lock
    assert read_lock(write_lock(tmp_path, json.loads(lock.text()))) == lock


@pytest.mark.parametrize("name", ["1", "325ccdd", "6d78bf5"])
def test_a_builds_lock_of_0_1_states_what_it_left_to_be_inferred(name):
    lock = read_lock(SAMPLES / name / "kiln.lock")
    assert (type(lock), lock.externals_route, lock.is_by_this_code) == (BuildLock, "release", False)
    assert lock.describe_writer() == "vllm-kiln 0.1.0 (its last commit is a97360a)"
    assert all(patch.shipped and patch.name in read_shipped_patches() for patch in lock.compilation.patches)


def test_a_lock_of_0_1_tells_the_users_patches_from_ours_and_knows_compiled_externals(tmp_path):
    stored = read_json(SAMPLES / "1/kiln.lock") | {"release_wheel": None}
    stored["compilation"]["patches"][:0] = [{"name": name, "sha256": "0" * 64} for name in ("fix.patch", "exact-arch")]
    lock = read_lock(write_lock(tmp_path, stored))
    assert [patch.name for patch in lock.compilation.patches if not patch.shipped] == ["fix.patch", "exact-arch"]
    assert lock.externals_route == "source"


def test_a_retargets_lock_of_0_1_knows_what_its_wheel_lacks(tmp_path):
    lock = read_lock(SAMPLES / "retarget/kiln.lock")
    assert (type(lock), lock.kiln, lock.is_by_this_code) == (RetargetLock, "0.1.0", False)
    assert lock.left_out.label == lock.partial_label == ".k966c12b"
    stored = read_json(SAMPLES / "retarget/kiln.lock") | {"left_out": ["marlin", "fa2_float16"]}
    left_out = read_lock(write_lock(tmp_path, stored)).left_out
    assert (left_out.families, [part.name for part in left_out.parts]) == (("marlin",), ["fa2_float16"])


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"format": 2}, "has format 2"),
        ({"compilation": {"source": None}}, "not a whole lock"),
        ({"compilation": "all"}, "not a whole lock"),
        ({"kind": "build"}, "externals_route: Field required"),
        ({"extra": 1}, "extra: unknown key"),
    ],
)
def test_a_lock_that_cannot_be_read_says_why(tmp_path, changes, reason):
    with pytest.raises(InputError, match=reason):
        read_lock(write_lock(tmp_path, read_json(SAMPLES / "1/kiln.lock") | changes))


@pytest.mark.parametrize("path", find_samples("manifest.json"))
def test_a_stored_manifest_opens_whole_beside_its_lock(path, tmp_path):
    # The wheel is too large to keep, so a stand-in's checksum takes the place of its own.
    stored = read_json(path)
    (wheel := tmp_path / stored["wheel"]["name"]).touch()
    text = path.read_text().replace(stored["wheel"]["sha256"], hash_file(wheel))
    write_files(tmp_path, {"manifest.json": text, "kiln.lock": path.with_name("kiln.lock")})
    manifest, lock = read_published(wheel)
    assert is_whole(manifest.model_dump(mode="json"), json.loads(text))
    assert lock.vllm == manifest.vllm


@pytest.mark.parametrize("name", ["1/profile.toml", "325ccdd/spark.toml", "6d78bf5/thor.toml"])
def test_a_stored_profile_opens_whole(name):
    assert is_whole(find_profile(str(SAMPLES / name)).model_dump(mode="json"), read_toml(SAMPLES / name))


def test_a_stored_matrix_file_opens_whole():
    cells = {cell.name: cell.request for cell in read_cells(SAMPLES / "1/matrix.toml")}
    assert list(cells) == ["thor@0.35.0", "thor@latest", "spark@latest", "thor@vllm-main", "spark@vllm-main"]
    thor = cells["thor@latest"]
    assert (thor.with_patches, cells["spark@latest"].with_patches) == (("thor-cutlass-moe",), ())
    assert (thor.patches, thor.skip_patches, thor.families) == ((SAMPLES / "1/fix.patch",), ("lean-cub",), ("awq",))


def test_the_released_nightly_matrix_opens_whole():
    names = [cell.name for cell in read_cells(SAMPLES / "325ccdd/matrix.toml")]
    assert names == ["thor@latest", "spark@latest", "rtx-blackwell@latest"]


def test_a_stored_index_opens_whole_and_gives_its_pages():
    catalogue = read_catalogue(SAMPLES / "1")
    assert is_whole(catalogue.model_dump(mode="json"), read_json(SAMPLES / "1/kiln-index.json"))
    assert "vllm-0.35.0+thor.cu130" in dict(render_pages(catalogue))["simple/thor/vllm/index.html"]
