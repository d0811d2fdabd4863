"""The whole pipeline, with real nvcc, on the toy."""

import json
import os
import re
import shutil
import subprocess
import zipfile
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
from conftest import KEPT, private_cache
from support import CUTLASS_FILES, ROOT, TOY, Warnings, commit, dumped_images, git, kiln, make_wheel, write_files
from uv import find_uv_bin

from vllm_kiln.base.errors import BuildError, GateError
from vllm_kiln.base.files import hash_file
from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.base.progress import reporting_to
from vllm_kiln.base.values import Minor
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.host.trees import hash_tree
from vllm_kiln.kernels.fatbin import pack
from vllm_kiln.kernels.subject import read_wheel
from vllm_kiln.kernels.verify import Check
from vllm_kiln.pipeline.finish.gate2 import check_wheel
from vllm_kiln.pipeline.inputs.gathering import gather_inputs
from vllm_kiln.pipeline.plan.cmake import read_plan
from vllm_kiln.pipeline.request import Request
from vllm_kiln.pipeline.workspace.probe import make_providers
from vllm_kiln.records.code import hash_code
from vllm_kiln.records.lock import LAST_COMMIT_OF_0_1
from vllm_kiln.records.manifest import Manifest
from vllm_kiln.records.stored import read_lock
from vllm_kiln.wheels.pack import write_wheel

WHEEL = "vllm-0.35.0+thor.cu130-cp311-abi3-manylinux_2_28_aarch64.whl"
OPT_IN = "thor-cutlass-moe"
SKIPPED = "split-large-gemms"


@pytest.fixture(scope="module")
def thor(profiles, arm_wheel):
    return ["--profile", profiles["thor"], "--release-wheel", arm_wheel, "--cutlass", "bundled", "--json"]


def remote_cache(folder):
    return {"CCACHE_REMOTE_STORAGE": f"file:{folder}/remote"}


@pytest.fixture(scope="module")
def built(thor, cache, tmp_path_factory):
    """One build for Thor, under an environment that would wreck a stock one."""
    folder = tmp_path_factory.mktemp("built")
    before = hash_tree(TOY)
    for name in ("work", "ccache", "libraries", "costs"):
        shutil.rmtree(cache.root / name, ignore_errors=True)
    stray = {"TORCH_CUDA_ARCH_LIST": "12.0+PTX", "CUDA_HOME": "/nowhere", "CXX": "false"}
    result = kiln("build", *thor, "--vllm", TOY, env=stray | remote_cache(folder), cwd=folder)
    assert result.code == 0, result.err
    assert hash_tree(TOY) == before
    result.remote = remote_cache(folder)
    result.dist = folder / "dist/thor"
    result.plan = read_plan(cache.root / "work/thor-0.35.0/build/.cmake/api/v1/reply", find_profile(str(thor[1])))
    result.timeline = json.loads((cache.root / "work/thor-0.35.0/timeline.json").read_text())
    return result


def test_publishes_wheel_lock_and_manifest(built):
    assert sorted(path.name for path in built.dist.iterdir()) == ["kiln.lock", "manifest.json", WHEEL]
    manifest = Manifest.model_validate_json((built.dist / "manifest.json").read_text())
    lock = read_lock(built.dist / "kiln.lock")
    assert manifest.wheel.sha256 == hash_file(built.dist / WHEEL)
    assert manifest.lock_sha256 == hash_file(built.dist / "kiln.lock")
    assert manifest.origins == {
        "vllm/_C.abi3.so": "compiled",
        "vllm/_moe_C.abi3.so": "compiled",
        "vllm/vllm-rs": "release",
        "vllm/vllm_flash_attn/_vllm_fa2_C.abi3.so": "release, assembled",
    }
    assert (lock.kind, lock.externals_route, lock.code.sha256) == ("build", "release", hash_code())
    assert lock.compilation.source.sha256 == hash_tree(TOY)
    assert (
        zipfile.ZipFile(built.dist / WHEEL).read("vllm-0.35.0+thor.cu130.dist-info/kiln.lock").decode() == lock.text()
    )


def test_reports_progress_and_stray_variables(built):
    assert "Ignoring CUDA_HOME, CXX, TORCH_CUDA_ARCH_LIST" in built.err
    assert "6/6 units" in built.err
    assert "\x1b" not in built.err


def test_cuobjdump_finds_only_thor_sass(built, cuobjdump, tmp_path):
    zipfile.ZipFile(built.dist / WHEEL).extractall(tmp_path)
    assert {path.name: dumped_images(cuobjdump, path) for path in tmp_path.rglob("*.so")} == {
        "_C.abi3.so": {"cubin": {"sm_110": 3, "sm_110f": 1}, "ptx": {}},
        "_moe_C.abi3.so": {"cubin": {"sm_110": 1}, "ptx": {}},
        "_vllm_fa2_C.abi3.so": {"cubin": {"sm_110": 1}, "ptx": {}},
    }


def test_wheel_installs_whole_for_aarch64(built, tmp_path):
    platform = ["--python-platform", "aarch64-manylinux_2_28", "--python-version", "3.12"]
    subprocess.run(
        [find_uv_bin(), "pip", "install", "--no-deps", "--target", tmp_path, *platform, built.dist / WHEEL], check=True
    )
    assert (tmp_path / "vllm/vllm-rs").stat().st_mode & 0o111
    assert (tmp_path / "vllm/third_party/triton_kernels/__init__.py").exists()
    assert (tmp_path / "vllm/tuning.json").exists()


def test_libraries_name_no_build_folder(built, cache):
    wheel = zipfile.ZipFile(built.dist / WHEEL)
    own = [name for name in wheel.namelist() if name.count("/") == 1]
    assert [name for name in own if str(cache.root).encode() in wheel.read(name)] == []


def test_writes_a_timeline_with_the_longest_expected_unit_first(built):
    spans = built.timeline["traceEvents"]
    assert {span["name"] for span in spans} == {unit.source for unit in built.plan.units}
    assert any(span["name"].endswith("scaled_mm_sm100.cu") for span in spans[:2])
    for slot in {span["tid"] for span in spans}:
        row = [span for span in spans if span["tid"] == slot]
        assert all(one["ts"] + one["dur"] <= other["ts"] + 1 for one, other in pairwise(row))


@pytest.fixture(scope="module")
def with_debug_info(built, thor, tmp_path_factory):
    folder = tmp_path_factory.mktemp("debug")
    result = kiln("build", *thor, "--vllm", TOY, "--debug-info", "--out", folder, env=built.remote)
    assert result.code == 0, result.err
    return folder / WHEEL


def test_debug_info_is_kept_on_request_and_names_no_folder(built, with_debug_info):
    plain, debug = (zipfile.ZipFile(wheel).read("vllm/_C.abi3.so") for wheel in (built.dist / WHEEL, with_debug_info))
    assert (b".debug_info" in plain, b".debug_info" in debug) == (False, True)
    assert re.findall(re.escape(bytes(KEPT.resolve())) + rb"[^\0]*", debug) == []


def test_reproduces_in_another_folder_umask_locale_and_job_count(built, with_debug_info, arm_wheel, tmp_path):
    """Debug information is the hardest case. The test of `bench` makes a plain wheel again in another cache."""
    elsewhere = tmp_path / "a-cache-folder-of-quite-another-length"
    elsewhere.mkdir()
    umask = os.umask(0o077)
    try:
        source = shutil.copytree(TOY, tmp_path / "moved", copy_function=shutil.copyfile)
        options = ["--vllm", source, "--release-wheel", arm_wheel, "--jobs", 1, "--cache-dir", private_cache(elsewhere)]
        env = built.remote | {"LC_ALL": "C", "TZ": "Asia/Tokyo", "USER": "another", "SOURCE_DATE_EPOCH": "1"}
        result = kiln("reproduce", with_debug_info, *options, "--json", env=env, cwd=tmp_path)
    finally:
        os.umask(umask)
    assert (result.code, result.json["findings"]) == (0, []), result.err
    again = tmp_path / "dist/thor-reproduced"
    assert hash_file(again / WHEEL) == hash_file(with_debug_info)
    assert {unit["cached"] for unit in json.loads((again / "manifest.json").read_text())["units"]} == {False}
    assert "vllm-0.35.0+thor.cu130.dist-info/sboms/" in " ".join(zipfile.ZipFile(again / WHEEL).namelist())


def test_a_locked_build_stops_at_an_input_that_differs(built, arm_wheel, unseen_toy, tmp_path):
    def locked(*options, lock=built.dist / "kiln.lock"):
        return kiln("build", "--locked", lock, "--release-wheel", arm_wheel, "--json", *options, cwd=tmp_path)

    [refusal] = locked("--vllm", unseen_toy).errors("differs-from-lock")
    assert refusal["message"].startswith("The source is")
    (tmp_path / "extra.patch").write_text("--- a/x\n")
    assert "'extra'" in locked("--vllm", TOY, "--patch", "extra.patch").errors("differs-from-lock")[0]["message"]
    for result, cause in (
        (locked(), "--vllm"),
        (locked("--vllm", TOY, "--families", "none"), "The lock decides --families"),
        (locked("--vllm", TOY, "--skip-patch", "lean-cub"), "The lock decides --skip-patch"),
        (locked(lock=built.dist / "manifest.json"), "is not a lock"),
    ):
        assert (result.code, cause in result.err) == (2, True)
    assert not (tmp_path / "dist").exists()


def write_files_that_a_patch_edits(source, name):
    """Give the toy the lines that one of our diffs looks for."""
    for part in re.split(r"(?m)^--- a/", (ROOT / "patches" / name / "upstream.diff").read_text())[1:]:
        path, *lines = part.splitlines(keepends=True)
        write_files(source, {path.strip(): "".join(line[1:] for line in lines if line[0] in " -")})


@pytest.fixture(scope="module")
def patched(thor, arm_wheel, tmp_path_factory):
    """A build with a pinned CUTLASS, a user's patch saved with CRLF, an opt-in patch and a skipped one."""
    folder = tmp_path_factory.mktemp("patched")
    revision = commit(folder / "cutlass", CUTLASS_FILES | {"CMakeLists.txt": "message(FATAL_ERROR slow)\n"})
    git(folder / "cutlass", "tag", "v1.0")
    source = shutil.copytree(TOY, folder / "toy")
    write_files_that_a_patch_edits(source, OPT_IN)
    hunk = '@@ -5 +5,2 @@\n __all__ = ["LLM", "SamplingParams"]\n+FIXED = 1\n'
    diff = "--- a/vllm/__init__.py\n+++ b/vllm/__init__.py\n" + hunk
    (patch := folder / "my fix.patch").write_bytes(diff.replace("\n", "\r\n").encode())
    inputs = ["--vllm", source, "--patch", patch, "--release-wheel", arm_wheel]
    cutlass = ["--cutlass", "pinned", "--cutlass-url", (folder / "cutlass").as_uri()]
    result = kiln("build", *thor, *inputs, *cutlass, "--with-patch", OPT_IN, "--skip-patch", SKIPPED, "--out", folder)
    assert result.code == 0, result.err
    [wheel] = folder.glob("vllm-0.35.0+thor.cu130.p*.whl")
    return SimpleNamespace(wheel=wheel, lock=folder / "kiln.lock", inputs=inputs, cutlass=revision)


def test_pinned_cutlass_and_a_patch_saved_with_crlf(patched):
    compilation = read_lock(patched.lock).compilation
    assert (compilation.cutlass.route, compilation.cutlass.revision) == ("pinned", patched.cutlass)
    assert zipfile.ZipFile(patched.wheel).read("vllm/__init__.py").endswith(b"\nFIXED = 1\n")
    users, *ours = compilation.patches
    assert (users.name, users.shipped, {pin.shipped for pin in ours}) == ("my fix", False, {True})
    assert ({pin.name for pin in ours} & {OPT_IN, SKIPPED}, compilation.skipped_patches) == ({OPT_IN}, (SKIPPED,))


def test_a_lock_of_this_code_gives_the_same_bytes(patched, tmp_path):
    result = kiln("build", "--locked", patched.lock, *patched.inputs, "--out", tmp_path, "--json")
    assert result.code == 0, result.err
    assert (len(result.json["manifest"]["units"]), "may differ" in result.err) == (6, False)
    assert hash_file(tmp_path / patched.wheel.name) == hash_file(patched.wheel)


def test_a_lock_of_this_code_holds_our_patches_to_their_hashes(patched, tmp_path):
    lock = json.loads(patched.lock.read_text())
    lock["compilation"]["patches"][1]["sha256"] = "0" * 64
    (tmp_path / "kiln.lock").write_text(json.dumps(lock))
    [refusal] = kiln("plan", "--locked", tmp_path / "kiln.lock", *patched.inputs, "--json").errors("differs-from-lock")
    assert refusal["message"].startswith(f"The patch {lock['compilation']['patches'][1]['name']} is ")


def as_written_by_0_1(path):
    """Take out of a lock what that version did not write. Its patches had other hashes, and one was yet to come."""
    lock = json.loads(path.read_text()) | {"kiln": "0.1.0"}
    compilation = lock["compilation"]
    del lock["code"], lock["kind"], lock["externals_route"], compilation["skipped_patches"], compilation["taken"]
    compilation["environment"]["VLLM_VERSION_OVERRIDE"] = "0.35.0+thor.cu130"
    lock["profile"] = {key: value for key, value in lock["profile"].items() if key not in ("cards", "costs")}
    compilation["patches"] = [pin for pin in compilation["patches"] if pin["name"] != "profile-arch-sets"]
    for pin in compilation["patches"]:
        if pin.pop("shipped", False):
            pin["sha256"] = pin["sha256"][::-1]
    compilation["flags"]["compile"] = "-O3"
    return lock


@pytest.fixture
def old_lock(patched, tmp_path):
    (path := tmp_path / "old.lock").write_text(json.dumps(as_written_by_0_1(patched.lock)))
    return path


def test_a_lock_of_0_1_builds_by_todays_rules_and_gets_a_new_lock(patched, old_lock, tmp_path):
    result = kiln("build", "--locked", old_lock, *patched.inputs, "--skip-patch", SKIPPED, "--out", tmp_path, "--json")
    assert result.code == 0, result.err
    warning = " ".join(result.err.split())
    assert f"written by vllm-kiln 0.1.0 (its last commit is {LAST_COMMIT_OF_0_1})" in warning
    assert "built with today's rules, so the bytes may differ" in warning
    assert "The lock lacks profile-arch-sets, which today's rules apply unless --skip-patch is given." in warning
    # The profile stays the old lock's.
    expected = json.loads(patched.lock.read_text()) | {"profile": json.loads(old_lock.read_text())["profile"]}
    assert json.loads((tmp_path / "kiln.lock").read_text()) == expected
    wheels = [zipfile.ZipFile(wheel) for wheel in (patched.wheel, result.json["wheel"])]
    first, second = ({name: wheel.read(name) for name in wheel.namelist() if "-info/" not in name} for wheel in wheels)
    assert first == second


def test_a_lock_of_0_1_recorded_no_skipped_patch_and_still_pins_the_users_inputs(patched, old_lock, arm_wheel, cache):
    _, source, _, patch, *_ = patched.inputs
    request = Request("thor", locked=old_lock, vllm=source, patches=patch, release_wheel=arm_wheel)
    assert {"my fix", OPT_IN, SKIPPED} <= {pin.name for pin in gather_inputs(request, cache).compilation.patches}
    with pytest.raises(GateError) as raised:
        gather_inputs(replace(request, patches=()), cache)
    assert raised.value.findings[0].message.startswith("No patch at hand is 'my fix'")
    (edited := shutil.copytree(source, old_lock.parent / "edited")).joinpath("README.md").write_text("Edited")
    with pytest.raises(GateError) as raised:
        gather_inputs(replace(request, vllm=edited), cache)
    assert raised.value.findings[0].message.startswith("The source is")


@pytest.mark.parametrize(
    ("code", "writer"),
    [
        (None, f"0.1.0 (its last commit is {LAST_COMMIT_OF_0_1})"),
        ({"sha256": "a" * 64}, f"0.2.7 (with code {'a' * 12})"),
        ({"sha256": "a" * 64, "commit": "b" * 40}, f"0.2.7 (commit {'b' * 12})"),
        ({"sha256": "a" * 64, "commit": "b" * 40, "edited": True}, f"0.2.7 (commit {'b' * 12}, with edits"),
    ],
    ids=["0.1.0", "installed", "checkout", "edited"],
)
def test_reproduce_names_the_code_that_would_give_the_same_bytes(patched, tmp_path, code, writer):
    newer = json.loads(patched.lock.read_text()) | {"kiln": "0.2.7", "code": code}
    lock = newer if code else as_written_by_0_1(patched.lock)
    wheel = make_wheel(tmp_path, "aarch64", {"vllm-0.35.0.dist-info/kiln.lock": json.dumps(lock)})
    result = kiln("reproduce", wheel, *patched.inputs, "--json", cwd=tmp_path)
    [refusal] = result.errors()
    assert (result.code, f"was made by vllm-kiln {writer}" in refusal["message"]) == (2, True)
    assert "build --locked" in refusal["remedy"]
    assert not (tmp_path / "dist").exists()


def test_another_release_in_another_cache_compiles_only_the_edited_unit(built, thor, tmp_path):
    source = shutil.copytree(TOY, tmp_path / "edited")
    unit = source / "csrc/layernorm.cu"
    unit.write_text(unit.read_text().replace("rsqrtf", "sqrtf"))
    (source / "PKG-INFO").unlink()
    for command in (["init"], ["add", "."], ["commit", "-m", "Next"], ["tag", "v0.35.1"]):
        git(source, *command)
    (tmp_path / "cache").mkdir()
    options = ["--vllm", source, "--out", tmp_path, "--cache-dir", private_cache(tmp_path / "cache"), "--offline"]
    secret = {"UV_DEFAULT_INDEX": "http://user:hunter2@127.0.0.1:1/simple"}
    manifest = kiln("build", *thor, *options, env=built.remote | secret).json["manifest"]
    assert manifest["vllm"] == "0.35.1"
    assert [unit["source"] for unit in manifest["units"] if not unit["cached"]] == ["csrc/layernorm.cu"]
    written = [tmp_path / "kiln.lock", tmp_path / "manifest.json", tmp_path / "cache/work/thor-0.35.0/build.log"]
    assert [file for file in written if "hunter2" in file.read_text()] == []


def test_bench_measures_both_ways_and_warms_the_cache(thor, built, tmp_path):
    (tmp_path / "cache").mkdir()
    options = [*thor, "--vllm", TOY, "--cache-dir", private_cache(tmp_path / "cache")]
    chosen = ["csrc/moe/topk.cu", "csrc/quantization/marlin/marlin.cu"]
    result = kiln("bench", *options, "--units", "topk|marlin", "--samples", 1, cwd=tmp_path)
    assert result.code == 0, result.err
    assert "The whole wheel is not estimated" in result.err
    assert not (tmp_path / "cache/bench/thor").exists()
    assert json.loads((tmp_path / "dist/bench.json").read_text()) == result.json
    for side in ("stock", "kiln"):
        assert min(result.json[side][key] for key in ("cpu_seconds", "wall_seconds", "peak_mib")) > 0
        assert sorted(result.json[side]["unit_seconds"]) == chosen
    found = {fate: len(names) for fate, names in result.json["kernels"].items() if names}
    assert found == {"same": 1, "other_arch": 2}
    manifest = kiln("build", *options, cwd=tmp_path).json["manifest"]
    assert sorted(unit["source"] for unit in manifest["units"] if unit["cached"]) == chosen
    assert manifest["wheel"]["sha256"] == hash_file(built.dist / WHEEL)


def test_gate_1_names_each_wrong_arch_and_dropped_family_before_any_unit(thor, toy, cache, tmp_path):
    lists = toy / "CMakeLists.txt"
    lists.write_text(lists.read_text().replace('"11.0f"', '"10.0f"'))
    skipped = ["--skip-patch", "marlin-native", "--skip-patch", "no-foreign-images"]
    result = kiln("build", *thor, "--vllm", toy, *skipped, "--out", tmp_path / "out")
    assert result.code == 1
    wrong = {finding["message"].partition(":")[0]: finding["evidence"][0] for finding in result.errors("wrong-arch")}
    assert "marlin.cu: sm_80, sm_80 PTX" in wrong["Marlin (marlin)"]
    assert "layernorm.cu: sm_103a, sm_110" in wrong["Core kernels (core)"]
    assert [finding["message"] for finding in result.errors("family-dropped")] == [
        "CUTLASS FP8 GEMM (cutlass_fp8_sm100): CMake would compile none of it for sm_110."
    ]
    assert not list((cache.root / "work/thor-0.35.0/build").rglob("csrc/**/*.o"))
    assert not (tmp_path / "out").exists()


def test_gate_2_names_the_family_of_a_missing_image(built, thor, arm, tmp_path):
    subject = read_wheel(built.dist / WHEEL, tmp_path / "tree", everything=True)
    library = subject.libraries[0]
    marlin = library.containers[2]
    with library.file.open("r+b") as stream:
        stream.seek(marlin.offset)
        stream.write(pack([]).ljust(marlin.size, b"\0"))
    write_wheel(tmp_path / "tree", tmp_path / WHEEL)
    check = Check(find_profile(str(thor[1])), Minor(13, 0), True, make_providers(arm.toolchain))
    assert check_wheel(built.dist / WHEEL, check, built.plan).ok
    with pytest.raises(GateError) as raised:
        check_wheel(tmp_path / WHEEL, check, built.plan)
    assert {(finding.id, finding.message.partition(":")[0]) for finding in raised.value.findings} == {
        ("container-lost", "Host code registers device code that is not there."),
        ("kernels-absent", "Marlin (marlin)"),
        ("differs-from-plan", "Marlin (marlin)"),
    }


def test_a_wheel_that_fails_gate_2_is_not_published(thor, tmp_path):
    source = shutil.copytree(TOY, tmp_path / "broken")
    unit = source / "csrc/quantization/cutlass/scaled_mm_sm100.cu"
    text = unit.read_text().replace("__CUDA_ARCH_FAMILY_SPECIFIC__", "NEVER")
    unit.write_text(text + "void gated_out();\nvoid caller() { gated_out(); }\n")
    lists = source / "CMakeLists.txt"
    lists.write_text(lists.read_text() + "target_link_options(_moe_C PRIVATE -Wl,-rpath,/build/lib)\n")
    install = '        self.cmake("--install"'
    spoil = '        Path(self.build_lib, "vllm/tuning.json").write_text("[]")\n'
    (source / "setup.py").write_text((TOY / "setup.py").read_text().replace(install, spoil + install))
    result = kiln("build", *thor, "--vllm", source, "--out", tmp_path / "out")
    assert result.code == 1
    found = {finding["id"] for finding in result.errors()}
    assert found == {"kernels-hollow", "undefined-symbol", "rpath", "differs-from-source", "gate-failed"}
    assert [finding["evidence"] for finding in result.errors("differs-from-source")] == [["vllm/tuning.json"]]
    assert not (tmp_path / "out").exists()


def test_a_compile_error_shows_the_unit_the_error_and_the_log(thor, cache, tmp_path):
    source = shutil.copytree(TOY, tmp_path / "broken")
    (source / "csrc/entry.cu").write_text("int f() { return undeclared; }\n")
    result = kiln("build", *thor, "--vllm", source, "--out", tmp_path / "out")
    log = cache.root / "work/thor-0.35.0/build.log"
    assert result.code == 1
    assert "csrc/entry.cu failed to compile" in result.err
    assert 'identifier "undeclared" is undefined' in result.err
    assert str(log) in result.err
    assert "undeclared" in log.read_text()


def test_unreachable_cutlass_falls_back_with_a_warning(profiles, arm_wheel, cache, tmp_path):
    request = Request(profiles["spark"], vllm=TOY, release_wheel=arm_wheel, cutlass_url=tmp_path / "none")
    with reporting_to(heard := Warnings()):
        assert gather_inputs(request, cache).cutlass.pin.route == "bundled"
    assert "git cannot fetch CUTLASS v1.0" in " ".join(heard.said)
    with pytest.raises(BuildError, match="CUTLASS"):
        gather_inputs(replace(request, cutlass="pinned"), cache)


@pytest.mark.skipif(get_host_cpu() != "x86_64", reason="loads x86-64 libraries")
def test_a_native_build_is_loaded_and_its_ops_are_checked(profiles, x86_wheel, tmp_path):
    source = shutil.copytree(TOY, tmp_path / "toy")
    options = ["--profile", profiles["ampere"], "--vllm", source, "--release-wheel", x86_wheel, "--cutlass", "bundled"]
    good = kiln("build", *options, "--json", "--out", tmp_path / "good")
    assert good.code == 0, good.err
    # FlashAttention's sm_80 code is kept as the official wheel has it.
    assert [(note["id"], note["severity"], note["evidence"]) for note in good.json["findings"]] == [
        ("compiler-fault", "note", ["fa2"])
    ]
    assert good.json["manifest"]["verification"]["libraries"]["vllm/_C.abi3.so"]["cubin"] == {"sm_86": 4}
    marlin = source / "csrc/quantization/marlin/marlin.cu"
    marlin.write_text(marlin.read_text().replace("gptq_marlin_repack", "renamed"))
    bad = kiln("build", *options, "--json", "--out", tmp_path / "bad")
    assert [finding["evidence"] for finding in bad.errors("op-missing")] == [["_C::gptq_marlin_repack"]]
