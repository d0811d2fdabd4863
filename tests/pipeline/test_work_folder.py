"""A damaged work folder is made again, so that the wheel matches its lock."""

import shutil
from types import SimpleNamespace

import pytest
from support import TOY, kiln, write_files

from vllm_kiln.base.errors import BuildError
from vllm_kiln.base.files import hash_file
from vllm_kiln.pipeline.workspace.seal import Seal, sealing

FILES = ("src/vllm/__init__.py", "src/csrc/a.cu", "src/setup.py", "launcher.py", "build/a.o", "build/_C.abi3.so")
FILES += ("supplied/files/vllm/vllm-rs", "packaging/bare.whl", "whole/csrc/b.cu")


@pytest.fixture
def space(tmp_path):
    """A work folder as a run has left it. Its stamp says whether the next run would keep it."""
    stamp = tmp_path / "inputs"
    folders = {name: tmp_path / name for name in ("build", "supplied")}
    space = SimpleNamespace(root=tmp_path, forget=lambda: stamp.unlink(missing_ok=True), **folders)
    with sealing(space) as seal:
        write_files(tmp_path, dict.fromkeys(("inputs", *FILES), "sound"))
        (tmp_path / "cutlass").symlink_to("/headers")
        seal.settle()
        write_files(tmp_path, {"src/vllm/_version.py": "", "src/vllm.egg-info/PKG-INFO": "", "build/b.o": ""})
        seal.require_unchanged()
    return space


def is_kept(space):
    with sealing(space):
        return (space.root / "inputs").exists()


@pytest.mark.parametrize("name", [*FILES, "src/vllm/extra.py", "seal.json"])
def test_a_changed_file_is_noticed(space, name):
    assert is_kept(space)
    write_files(space.root, {name: "wound"})
    assert not is_kept(space)


@pytest.mark.parametrize("name", ["src", "src/vllm", "build", "cutlass"])
def test_a_deleted_part_is_noticed(space, name):
    (space.root / name).rename(space.root / "staging")
    assert not is_kept(space)


def test_after_a_kill_objects_stay_and_libraries_are_linked_again(space):
    Seal(space).check()
    write_files(space.root, {"build/c.o": ""})
    assert (is_kept(space), sorted(path.name for path in space.build.iterdir())) == (True, ["a.o", "b.o", "c.o"])
    assert not space.supplied.exists()


def test_after_a_kill_a_script_makes_its_library_again(space, arm):
    rules = "rule run\n  command = touch $out $also && echo $out >>ran\n"
    rules += "build a.o: run\nbuild .built: run\n  also = own.so\n"
    Seal(space).check()
    write_files(space.build, {"build.ninja": rules})
    arm.run("ninja", "-C", space.build)
    (space.build / "ran").unlink()
    assert is_kept(space)
    arm.run("ninja", "-C", space.build)
    assert ((space.build / "own.so").exists(), (space.build / "ran").read_text()) == (True, ".built\n")


def test_an_edit_during_the_build_stops_it_and_is_not_kept(space):
    with sealing(space) as seal:
        seal.settle()
        write_files(space.root, {"src/vllm/__init__.py": ""})
        with pytest.raises(BuildError, match=r"changed during the build \(src/vllm/__init__\.py\)"):
            seal.require_unchanged()
    assert not is_kept(space)


def test_a_build_from_a_damaged_cache_gives_the_same_wheel_and_keeps_no_secret(profiles, arm_wheel, cache, tmp_path):
    secret = "https://me:hunter2@example.org/simple"
    profile = tmp_path / "thor.toml"
    profile.write_text(profiles["thor"].read_text().replace("[platform]", f'[platform]\ntorch_index = "{secret}"'))
    source = shutil.copytree(TOY, tmp_path / "toy")
    write_files(source, {"CMakeLists.txt": f'message("{secret}")\n' + (TOY / "CMakeLists.txt").read_text()})
    options = ["--profile", profile, "--vllm", source, "--release-wheel", arm_wheel, "--cutlass", "bundled"]
    out = tmp_path / "out"
    work = cache.root / "work/thor-0.35.0"

    def build():
        result = kiln("build", *options, "--out", out, "--json")
        assert result.code == 0, result.err
        return hash_file(next(out.glob("*.whl"))), result

    write_files(out, {"notes.txt": "mine"})
    first, result = build()
    kept = [file.read_text() for file in (out / "kiln.lock", out / "manifest.json", work / "build.log")]
    assert "https://example.org/simple" in kept[0] and "https://example.org/simple" in kept[2]
    assert "hunter2" not in "".join((*kept, result.out, result.err))
    for file in (work / "src/vllm/__init__.py", work / "cutlass/include/cutlass/cutlass.h"):
        file.write_text("")
    for cubin in cache.root.glob("cubins/*.fatbin"):
        cubin.write_bytes(cubin.read_bytes()[:-64] + bytes(64 * [1]))
    second, result = build()
    assert (second, (out / "notes.txt").read_text()) == (first, "mine")
    assert "since its last use (src/vllm/__init__.py)" in result.err
