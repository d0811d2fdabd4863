"""What an earlier build has left is not taken for a build of other inputs."""

import re
import shutil
import sys
from types import SimpleNamespace

import pytest
from support import CUTLASS_FILES, ROOT, kiln, make_wheel, small_profile, write_files

from vllm_kiln.cache.kinds import KINDS
from vllm_kiln.pipeline.follow.configuration import Configuration, Reading, _may_read
from vllm_kiln.pipeline.follow.packaging import Packaging
from vllm_kiln.pipeline.follow.state import State
from vllm_kiln.pipeline.libraries import kept_supply
from vllm_kiln.pipeline.libraries.kept_supply import SupplyRecord, keep_supply, read_kept_supply
from vllm_kiln.pipeline.workspace import launcher
from vllm_kiln.pipeline.workspace.journal import read_journal
from vllm_kiln.records.plan import Plan
from vllm_kiln.wheels.package import PythonPackage

OLD, NEW = ((PythonPackage(name="nvidia-cuda-nvcc", version=version, sha256=()),) for version in ("13.0.1", "13.0.2"))


@pytest.mark.parametrize("added", ["src/csrc/moe/ops.h", "src/csrc/cutlass/tile.h"])
def test_a_new_header_that_hides_another_is_compiled(arm, tmp_path, monkeypatch, added):
    files = {
        "src/csrc/moe/unit.cpp": '#include "ops.h"\n#include <cutlass/gemm.h>\n',
        "src/csrc/ops.h": "",
        "include/cutlass/gemm.h": '#include "cutlass/tile.h"\n#include "near.h"\n',
        "include/cutlass/tile.h": "",
        # The first is found beside the file that includes it, so the second hides nothing.
        "include/cutlass/near.h": "",
        "src/csrc/cutlass/near.h": "",
    }
    write_files(tmp_path, files)
    monkeypatch.chdir(tmp_path)
    settings = (f"CCACHE_DIR={tmp_path}/ccache", f"CCACHE_BASEDIR={tmp_path}", "CCACHE_DEPEND=1")
    settings += ("CCACHE_SLOPPINESS=include_file_ctime,include_file_mtime",)
    command = [arm.toolchain.gnu("g++"), f"-I{tmp_path}/src/csrc", "-isystem", tmp_path / "include", "-MD"]
    command += ["-MF", "unit.o.d", "-o", "unit.o", "-c", tmp_path / "src/csrc/moe/unit.cpp"]

    def is_cached():
        arm.run("env", *settings, sys.executable, "-I", launcher.__file__, "journal", tmp_path / "src", *command)
        return read_journal(tmp_path / "journal")["csrc/moe/unit.cpp"].cached

    assert [is_cached(), is_cached()] == [False, True]
    write_files(tmp_path, {added: 'const char* mark = "from the new header";\n'})
    assert [is_cached(), is_cached()] == [False, True]
    assert b"from the new header" in (tmp_path / "unit.o").read_bytes()


def test_another_wheel_of_the_same_name_gives_its_own_headers(toy, cache, tmp_path):
    write_files(toy, {"cmake/external_projects/deepgemm.cmake": "add_custom_target(_deep_gemm_C)\n"})
    header = "vllm/third_party/deep_gemm/include/utils.cuh"
    cutlass = {f"vllm/third_party/fmha/cutlass/{name}": text for name, text in CUTLASS_FILES.items()}
    profile = small_profile(tmp_path, "thor", ["core", "sm100_fused"])
    for text in ("first", "second"):
        wheel = make_wheel(tmp_path, "aarch64", {header: text, **cutlass})
        result = kiln("plan", "--profile", profile, "--vllm", toy, "--release-wheel", wheel, "--cutlass", "bundled")
        assert "Gate 1" in result.err
        assert [file.read_text() for file in cache.root.glob(f"work/thor-0.35.0/headers/*/{header}")] == [text]


@pytest.fixture
def supplied(tmp_path, monkeypatch):
    space = SimpleNamespace(supplied=tmp_path / "supplied", staging=tmp_path / "staging", cache=None)
    write_files(space.staging, {"vllm/a.so": ""})
    assembling = {"assembler": OLD, "series": "13.0", "assembled_for": ["11.0"]}
    keep_supply(space, record := SupplyRecord(key="key", origins={}, dropped=(), archs={}, **assembling))
    monkeypatch.setattr(kept_supply, "pin_assembler", lambda *_: OLD)
    assert read_kept_supply(space, "key", ()) == record
    return space, record


def test_libraries_are_assembled_again_once_another_ptxas_is_pinned(supplied, monkeypatch):
    space, record = supplied
    assert read_kept_supply(space, "key", NEW) is None
    monkeypatch.setattr(kept_supply, "pin_assembler", lambda *_: NEW)
    assert (read_kept_supply(space, "key", ()), read_kept_supply(space, "key", OLD)) == (None, record)


def test_libraries_that_ctrl_c_has_left_half_removed_are_not_taken(supplied, monkeypatch):
    space, record = supplied

    def remove_one(*_, **__):
        (space.supplied / "files/vllm/a.so").unlink()
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(shutil, "rmtree", remove_one)
        keep_supply(space, record.model_copy(update={"key": "other"}))
    assert read_kept_supply(space, "key", ()) is None


def test_where_reading_cannot_be_observed_every_file_counts_for_the_libraries():
    plan = Plan(targets=(), units=())
    configuration = Configuration(plan=plan, reading=Reading(opened=None), apart=plan, flags={})
    packaging = Packaging(version="1", opened=None, cmake_command="")
    state = State(setting="", files={"vllm/sizes.py": "1"}, configuration=configuration, packaging=packaging)
    assert state.list_read_by_cmake() == state.files


def test_a_failed_group_is_tried_again_after_an_edit_of_a_source_that_it_includes(tmp_path):
    write_files(tmp_path / "csrc", {"a.cu": '#include "inner.cu"\n', "b.cu": "", "inner.cu": "", "other.cu": ""})
    names = ("csrc/b.cu", "csrc/inner.cu", "csrc/any.h", "csrc/other.cu")
    assert [_may_read(tmp_path, ("csrc/a.cu", "csrc/b.cu"), [name]) for name in names] == [True, True, True, False]


def test_the_manual_lists_every_kind_in_the_cache():
    table = (ROOT / "docs/building.md").read_text().partition("| Kind | Holds |")[2].partition("\n\n")[0]
    assert {*re.findall(r"`(\w+)`", " ".join(re.findall(r"(?m)^\|(.*?)\|", table)))} == KINDS.keys()
