"""A change that touches nothing compiled takes its libraries from an earlier build or, if asked, from the release."""

import json
import re
import shutil
import tarfile
import zipfile
from dataclasses import replace

import pytest
from support import TOY, appending, commit, git, kiln, make_wheel, write_files

from vllm_kiln.base.errors import BuildError, InputError
from vllm_kiln.base.network import using_network
from vllm_kiln.cache.checksums import record_checksum
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.gpus.target import resolve
from vllm_kiln.pipeline.libraries.choice import choose_externals
from vllm_kiln.pipeline.libraries.whole_wheel import choose_whole_wheel
from vllm_kiln.pipeline.request import Request
from vllm_kiln.sources.compiled import is_compiled_input
from vllm_kiln.sources.index import Index
from vllm_kiln.sources.patches import Patch, list_touched_paths
from vllm_kiln.sources.patching import patch_source
from vllm_kiln.sources.vllm import open_source

COMPILED = {"csrc/ops.h": "// A comment", "CMakeLists.txt": "# A comment"}


@pytest.fixture(scope="module")
def thor(profiles, arm_wheel):
    return ["--profile", profiles["thor"], "--release-wheel", arm_wheel, "--cutlass", "bundled", "--json"]


@pytest.fixture(scope="module")
def first(thor, cache, tmp_path_factory):
    shutil.rmtree(cache.root / "libraries", ignore_errors=True)
    result = kiln("build", *thor, "--vllm", TOY, "--out", tmp_path_factory.mktemp("first"))
    assert result.code == 0, result.err
    assert "reused" not in result.json["manifest"]
    return result.json


@pytest.fixture
def python_patch(tmp_path):
    return appending(tmp_path, TOY, "vllm/__init__.py", "FIXED = 1")


def test_a_python_patch_reuses_our_libraries_and_gives_the_wheel_that_a_compile_gives(
    first, thor, arm_wheel, python_patch, tmp_path
):
    result = kiln("build", *thor, "--vllm", TOY, "--patch", python_patch, "--out", tmp_path)
    assert result.code == 0, result.err
    manifest = result.json["manifest"]
    assert (manifest["reused"], manifest["units"]) == ({"origin": "build", "wheel": first["manifest"]["wheel"]}, [])
    assert manifest["origins"]["vllm/_C.abi3.so"] == "reused"
    assert manifest["verification"] == first["manifest"]["verification"] | {"subject": manifest["wheel"]["name"]}
    assert zipfile.ZipFile(result.json["wheel"]).read("vllm/__init__.py").endswith(b"\nFIXED = 1\n")
    inputs = ["--vllm", TOY, "--patch", python_patch, "--release-wheel", arm_wheel]
    compiled = kiln("build", "--locked", tmp_path / "kiln.lock", *inputs, "--out", tmp_path / "again", "--json").json
    assert (compiled["manifest"]["wheel"], len(compiled["manifest"]["units"])) == (manifest["wheel"], 6)


def test_a_ref_that_changes_python_reuses_them_and_the_plan_says_so(first, thor, tmp_path):
    checkout = shutil.copytree(TOY, tmp_path / "checkout")
    (checkout / "PKG-INFO").unlink()
    commit(checkout, {"vllm/new.py": "", "tests/test_new.py": "", "docs/new.md": ""})
    git(checkout, "tag", "v0.35.1rc0")
    plan = kiln("plan", *thor, "--vllm", f"{checkout.as_uri()}@HEAD").json
    # The last wheel that they were compiled for may be a patched one.
    assert (plan["reused"]["origin"], plan["reused"]["wheel"]["name"][:22]) == ("build", "vllm-0.35.0+thor.cu130")
    assert (plan["families"]["marlin"]["origin"], plan["expected_seconds"]) == ("reused", 0)


@pytest.mark.parametrize("name", COMPILED)
def test_a_patch_to_a_header_or_to_cmake_takes_neither_route(first, thor, tmp_path, name):
    options = [*thor, "--vllm", TOY, "--patch", appending(tmp_path, TOY, name, COMPILED[name])]
    plan = kiln("plan", *options).json
    assert (plan["reused"], plan["families"]["marlin"]["origin"]) == (None, "compiled")
    refused = kiln("plan", *options, "--reuse-release")
    assert (refused.code, f"compiled inputs differ: {name}." in refused.err) == (2, True)


def test_other_flags_are_not_reused(first, thor):
    assert kiln("plan", *thor, "--vllm", TOY, "--debug-info").json["reused"] is None


def test_an_edited_work_folder_and_damaged_libraries_never_pass_for_sound_ones(first, thor, cache):
    assert kiln("plan", *thor, "--vllm", TOY).json["reused"]
    header = cache.root / "work/thor-0.35.0/src/csrc/ops.h"
    header.write_text("// Mended in place\n")
    [kept] = cache.root.glob("libraries/*/last.whl")
    sound = kept.read_bytes()
    kept.write_bytes(sound[:-1])
    result = kiln("plan", *thor, "--vllm", TOY)
    kept.write_bytes(sound)
    assert "so it is made again" in result.err
    assert header.read_text() == (TOY / "csrc/ops.h").read_text()
    assert (result.json["reused"], "are damaged" in result.err) == (None, True)


def test_reuse_release_compiles_nothing_and_is_made_again_from_its_lock(thor, arm_wheel, cache, python_patch, tmp_path):
    inputs = ["--vllm", TOY, "--patch", python_patch]
    result = kiln("build", *thor, *inputs, "--reuse-release", "--out", tmp_path)
    assert result.code == 0, result.err
    manifest = result.json["manifest"]
    assert re.match(r"vllm-0\.35\.0\+thor\.cu130\.p\w{7}\.retargeted-cp311-abi3-", manifest["wheel"]["name"])
    assert (manifest["reused"]["origin"], manifest["reused"]["wheel"]["name"]) == ("release", arm_wheel.name)
    assert (manifest["units"], list((cache.root / "work/thor-0.35.0/build").iterdir())) == ([], [])
    assert manifest["origins"]["vllm/_C.abi3.so"] == "release, assembled"
    assert {family["status"] for family in manifest["verification"]["families"].values()} == {"native"}
    assert zipfile.ZipFile(result.json["wheel"]).read("vllm/__init__.py").endswith(b"\nFIXED = 1\n")
    assert json.loads((tmp_path / "kiln.lock").read_text())["compilation"]["reuse_release"]
    again = kiln("reproduce", result.json["wheel"], *inputs, "--release-wheel", arm_wheel, "--json", cwd=tmp_path)
    assert (again.code, again.json["findings"]) == (0, []), again.err


def test_reuse_release_stops_where_the_official_wheel_lacks_the_gpu(profiles, arm_wheel):
    options = ["--profile", profiles["orin"], "--vllm", TOY, "--release-wheel", arm_wheel, "--reuse-release", "--json"]
    result = kiln("plan", *options)
    assert (result.code, "Leave --reuse-release out" in result.err) == (1, True)
    assert "Core kernels" in result.errors("kernels-absent")[0]["message"]
    assert "--families has no use" in kiln("plan", *options, "--families", "none").err


@pytest.mark.parametrize(
    ("path", "compiled"),
    [
        ("vllm/envs.py", False),
        ("vllm/model_executor/layers/fused_moe/configs/E=8.json", False),
        ("tests/kernels/helper.cu", False),
        ("requirements/common.txt", False),
        (".github/workflows/a.yml", False),
        ("vllm/models/ops/shared.cuh", True),
        ("csrc/quantization/marlin/generate_kernels.py", True),
        ("cmake/external_projects/vllm_flash_attn.cmake", True),
        ("tools/build_deepgemm_C.py", True),
        ("setup.py", True),
        ("a_folder_that_upstream_adds/generate.py", True),
    ],
)
def test_what_counts_as_a_compiled_input(path, compiled):
    assert is_compiled_input(path) == compiled


def test_a_renamed_file_is_touched_under_both_names():
    diff = b"diff --git a/csrc/a.h b/docs/a b.md\nsimilarity index 100%\nrename from csrc/a.h\nrename to docs/a b.md\n"
    assert list_touched_paths(Patch("moves", diff)) == {"csrc/a.h", "docs/a b.md"}


@pytest.fixture
def released(tmp_path, warnings_offline):
    """An offline cache that has the toy as release 0.35.0, and a later wheel."""
    cache = Cache(tmp_path / "cache")
    downloads = cache.root / "downloads"
    for version in ("0.35.0", "0.36.0"):
        with cache.locked(f"downloads/vllm-{version}") as folder:
            make_wheel(folder, "aarch64", {}, version)
    with tarfile.open(downloads / "vllm-0.35.0/vllm-0.35.0.tar.gz", "w:gz") as tar:
        tar.add(TOY, "vllm-0.35.0")
    for file in list(downloads.glob("*/vllm-*.*")):
        record_checksum(file)
    return cache


def choose_place(*arguments):
    return choose_externals(*arguments, "2.14.0")


def candidate(cache, files, tag="v0.35.1rc0"):
    """A checkout like upstream's main, whose newest tag has no wheel: the arguments that choose its route."""
    checkout = shutil.copytree(TOY, cache.root.parent / "checkout")
    (checkout / "PKG-INFO").unlink()
    commit(checkout, files)
    git(checkout, "tag", tag)
    source = open_source(checkout, cache)
    profile = find_profile("thor")
    return Request(profile), cache, source, resolve(profile, source.version)


def test_a_checkout_with_the_kernels_of_its_release_takes_that_releases_externals(released, warnings_offline):
    arguments = candidate(released, {"vllm/new.py": ""})
    assert choose_place(*arguments).wheel == Index(released).fetch_wheel("vllm", "0.35.0", "aarch64")
    choose_whole_wheel(*arguments, [])
    assert warnings_offline == []


FLASH_ATTENTION = "cmake/external_projects/flash_attn.cmake"
MOVED = {FLASH_ATTENTION: "FetchContent_Declare(fa GIT_REPOSITORY https://example.org/fa.git GIT_TAG 1234)\n"}


def changed(way, cache, files, tmp_path):
    """The arguments that choose the route of a source with these files."""
    if way == "checkout":
        return candidate(cache, files)
    write_files(folder := shutil.copytree(TOY, tmp_path / "unpacked"), files)
    if way == "unpacked":
        source = open_source(folder, cache)
    else:
        commit(folder := shutil.copytree(TOY, tmp_path / "repository"))
        commit(folder, files)
        release = open_source(Index(cache).fetch_sdist("vllm", "0.35.0"), cache)
        source, _ = patch_source(release, [Patch("pr-1", (git(folder, "show") + "\n").encode())])
    thor = find_profile("thor")
    return Request(thor), cache, source, resolve(thor, "0.35.0")


@pytest.mark.parametrize("way", ["patch", "unpacked", "checkout"])
def test_a_project_whose_pin_has_moved_is_built_or_the_build_stops(released, warnings_offline, tmp_path, way):
    request, *rest = changed(way, released, MOVED, tmp_path)
    with pytest.raises(BuildError, match=r"(?s)Could not fetch flash_attn at 1234.*It has to be compiled"):
        choose_place(request, *rest)
    assert choose_place(replace(request, externals="release"), *rest).wheel
    assert warnings_offline[-1].startswith("As asked, flash_attn will be that of vllm-0.35.0-")


def test_a_moved_pin_that_can_be_fetched_is_what_the_build_gets(released, tmp_path):
    pin = commit(mirror := tmp_path / "mirror", {"README": ""})
    files = {FLASH_ATTENTION: f"FetchContent_Declare(fa GIT_REPOSITORY {mirror.as_uri()} GIT_TAG {pin})\n"}
    arguments = changed("patch", released, files, tmp_path)
    with using_network(True):
        place = choose_place(*arguments)
    assert (place.route, [project.pin.revision for project in place.projects]) == ("mixed", [pin])


def test_a_patch_to_an_externals_cmake_is_not_lost(released, tmp_path):
    files = {FLASH_ATTENTION: (TOY / FLASH_ATTENTION).read_text() + "set(FAST ON)\n"}
    with pytest.raises(BuildError, match="It has to be compiled"):
        choose_place(*changed("patch", released, files, tmp_path))


@pytest.mark.parametrize("way", ["patch", "unpacked"])
def test_a_change_to_the_rust_programs_stops_the_build(released, tmp_path, way):
    with pytest.raises(InputError, match=r"changes rust/src/main\.rs, and vllm-kiln does not build the Rust"):
        choose_place(*changed(way, released, {"rust/src/main.rs": "fn main() {}\n", "README.md": ""}, tmp_path))


def test_a_changed_kernel_leaves_the_externals_with_the_release(released, warnings_offline):
    arguments = candidate(released, {"csrc/new.cu": ""})
    assert choose_place(*arguments).wheel.name.startswith("vllm-0.35.0-")
    assert warnings_offline == []
    with pytest.raises(InputError, match=r"wheel of 0\.35\.0 cannot be reused.*differ: csrc/new\.cu\."):
        choose_whole_wheel(*arguments, [])


def test_with_no_release_to_fall_back_to_both_causes_are_named(released):
    with pytest.raises(BuildError, match=r"(?s)Could not fetch flash_attn.*No release can") as raised:
        choose_place(*candidate(released, MOVED, "v0.34.1rc0"))
    assert ("--release-wheel" in raised.value.remedy, "--externals source" in raised.value.remedy) == (True, False)


def test_an_edited_folder_is_held_against_the_indexs_source_although_it_calls_itself_a_release(released, tmp_path):
    write_files(folder := shutil.copytree(TOY, tmp_path / "unpacked"), {"csrc/ops.h": ""})
    thor = find_profile("thor")
    with pytest.raises(InputError, match=r"differ: csrc/ops\.h\."):
        choose_whole_wheel(Request(thor), released, open_source(folder, released), resolve(thor, "0.35.0"), [])
