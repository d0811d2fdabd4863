"""The wheel has the files of its patched source, and its libraries are compiled as that source says."""

import os
import shutil
import tarfile
import zipfile
from types import SimpleNamespace

import pytest
from support import TOY, commit, git, kiln, make_wheel, write_files

from vllm_kiln.base.errors import InputError
from vllm_kiln.cache.store import Cache
from vllm_kiln.pipeline.finish.gate2 import SourceFiles, check_source_files
from vllm_kiln.sources.remote import fetch_source
from vllm_kiln.sources.vllm import open_source


@pytest.fixture(scope="module")
def built(profiles, arm_wheel, tmp_path_factory):
    """A build of a toy with added, renamed and linked files, whose setup.py reads its build type from vllm/envs.py."""
    folder = tmp_path_factory.mktemp("files")
    toy = shutil.copytree(TOY, folder / "toy")
    commit(checkout := shutil.copytree(toy, folder / "checkout"))
    write_files(checkout, {"vllm/configs/E=8.json": "{}\n"})
    git(checkout, "mv", "vllm/tuning.json", "vllm/tuned.json")
    git(checkout, "add", ".")
    git(checkout, "diff", "--cached", f"--output={folder / 'data.patch'}")
    write_files(folder / "elsewhere", {"__init__.py": "LINKED = 1\n"})
    (toy / "vllm/plugin").symlink_to(folder / "elsewhere")
    (toy / "vllm/loop").symlink_to("..")
    (toy / "vllm/engine.py").rename(toy / "vllm/core.py")
    (toy / "vllm/__init__.py").write_text((TOY / "vllm/__init__.py").read_text().replace("engine", "core"))
    read = '"-DCMAKE_BUILD_TYPE=" + (Path(__file__).parent / "vllm/envs.py").read_text().split()[1]'
    setup = (TOY / "setup.py").read_text().replace('"-DCMAKE_BUILD_TYPE=RelWithDebInfo"', read)
    write_files(toy, {"setup.py": setup, "vllm/envs.py": "# RelWithDebInfo\n"})
    options = ["-p", profiles["thor"], "--release-wheel", arm_wheel, "--cutlass", "bundled", "--json"]
    options += ["--vllm", toy, "--patch", folder / "data.patch"]
    result = kiln("build", *options, "--out", folder)
    assert result.code == 0, result.err
    return SimpleNamespace(wheel=result.json["wheel"], toy=toy, options=options)


def test_added_renamed_deleted_and_linked_files_are_as_the_source_has_them(built):
    names = zipfile.ZipFile(built.wheel).namelist()
    assert {name for name in names if name.startswith("vllm/") and name.endswith((".py", ".json"))} == {
        *("vllm/__init__.py", "vllm/core.py", "vllm/plugin/__init__.py", "vllm/tuned.json", "vllm/configs/E=8.json"),
        *("vllm/entrypoints.py", "vllm/model_executor.py", "vllm/v1.py"),
        *("vllm/envs.py", "vllm/third_party/triton_kernels/__init__.py"),
    }


def test_gate_2_names_what_is_lost_and_what_has_come_back(tmp_path):
    wheel = make_wheel(tmp_path, "aarch64", {"vllm/old.py": ""})
    files = SourceFiles({"vllm/engine.py": TOY / "vllm/engine.py"}, frozenset(["vllm/old.py"]))
    assert [finding.evidence for finding in check_source_files(wheel, files)] == [("vllm/engine.py",), ("vllm/old.py",)]


def test_a_python_file_that_sets_the_build_type_has_the_libraries_compiled_again(built):
    reused = []
    for text in ("# RelWithDebInfo\nOTHER = 1\n", "# Release\n"):
        write_files(built.toy, {"vllm/envs.py": text})
        reused.append(kiln("plan", *built.options).json["reused"] is not None)
    assert reused == [True, False]


def packed(tree, path):
    with tarfile.open(path, "w:gz") as tar:
        tar.add(tree, "vllm-0.35.0")
    return path


def test_a_link_in_an_archive_or_a_ref_is_followed_only_within_it(toy, tmp_path):
    cache = Cache(tmp_path / "cache")
    write_files(toy, {"shared/table.json": "{}"})
    (toy / "vllm/tables").symlink_to("../shared")
    os.link(toy / "vllm/engine.py", toy / "vllm/twin.py")
    commit(toy)
    for source in (
        open_source(packed(toy, tmp_path / "inner.tar.gz"), cache),
        fetch_source(cache, toy.as_uri(), "HEAD"),
    ):
        assert {"vllm/tables/table.json", "vllm/twin.py"} <= {*source.list_package_files()}
    write_files(tmp_path, {"private/key": "secret"})
    (toy / "vllm/keys").symlink_to(tmp_path / "private")
    commit(toy)
    with pytest.raises(InputError, match="vllm/keys, which leads out of it"):
        open_source(packed(toy, tmp_path / "outer.tar.gz"), cache)
    with pytest.raises(InputError, match="vllm/keys, which leads out of it"):
        fetch_source(cache, toy.as_uri(), "HEAD")
