"""A build costs what its change costs, and gives the bytes of a cold build."""

import os
import shutil
import uuid
import zipfile
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support import TOY, commit, git, write_files

from vllm_kiln.base.progress import Reporter, reporting_to
from vllm_kiln.pipeline.build import build_wheel, carry_out, compile_and_stage
from vllm_kiln.pipeline.follow.configuration import Reading
from vllm_kiln.pipeline.planning import planning
from vllm_kiln.pipeline.request import Request
from vllm_kiln.pipeline.workspace.tree import Changes, read_tree
from vllm_kiln.pipeline.workspace.watch import watching
from vllm_kiln.sources.vllm import open_source
from vllm_kiln.wheels.pack import list_files, pack_files

# CMake reads a header, and its generator reads a module that setup.py has imported before.
GENERATING = """\
file(STRINGS csrc/table.h ROWS)
execute_process(COMMAND ${Python_EXECUTABLE} -c "import sizes" WORKING_DIRECTORY ${CMAKE_SOURCE_DIR}/vllm)
"""
IMPORTING = 'sys.path.append("vllm")\nimport sizes\nNAMES = '


class Steps(Reporter):
    def __init__(self):
        self.said = []

    def step(self, text):
        self.said.append(text)

    warn = step


def append(file, text):
    file.write_text(file.read_text() + text)


@pytest.fixture(scope="module")
def loop(profiles, arm_wheel, cache, tmp_path_factory):
    """A checkout that has been built once, and a way to commit to it and build it again."""
    folder = tmp_path_factory.mktemp("loop")
    checkout = shutil.copytree(TOY, folder / "checkout")
    (checkout / "PKG-INFO").unlink()
    append(checkout / "CMakeLists.txt", GENERATING)
    setup = (TOY / "setup.py").read_text().replace("NAMES = ", IMPORTING)
    write_files(checkout, {"tests/mark.h": ""})
    append(checkout / "csrc/moe/topk.cu", '#include "../../tests/mark.h"\n')
    commit(checkout, {"setup.py": setup, "csrc/table.h": "", "vllm/sizes.py": "", "vllm/old/gone.py": ""})
    git(checkout, "tag", "v0.35.0")
    request = Request(profiles["thor"], vllm=checkout, release_wheel=arm_wheel, cutlass="bundled")

    def build(message=None):
        if message:
            commit(checkout)
        with reporting_to(steps := Steps()):
            published = build_wheel(request, cache, folder / "out")
        said = "\n".join(steps.said)
        compiled = sorted(unit.source for unit in published.manifest.units if not unit.cached)
        return SimpleNamespace(**published._asdict(), said=said, configured="Configuring" in said, compiled=compiled)

    return SimpleNamespace(checkout=checkout, request=request, build=build, first=build())


def test_the_same_inputs_get_the_same_wheel_with_no_tool_run(loop, cache):
    before = (log := cache.root / "work/thor-0.35.0/build.log").read_bytes()
    again = loop.build()
    assert ("published again" in again.said, log.read_bytes()) == (True, before)
    assert again.manifest.wheel == again.manifest.reused.wheel == loop.first.manifest.wheel
    assert (again.manifest.origins["vllm/_C.abi3.so"], again.manifest.units) == ("reused", ())


def test_a_damaged_record_of_a_wheel_is_not_believed(loop, cache):
    with planning(loop.request, cache) as ready:
        record = cache.root / ready.libraries_entry / "record.json"
    sound = record.read_text()
    record.write_text(sound.replace("vllm/_C.abi3.so", "vllm/_B.abi3.so", 1))
    with planning(loop.request, cache) as ready:
        record.write_text(sound)
        assert (ready.reused, ready.is_supply_kept) == (None, True)
        assert ready.describe_families()["fa2"].archs == ["sm_110"]


def test_a_header_counts_wherever_it_lies(loop):
    append(loop.checkout / "tests/mark.h", f'const char* mark = "{(mark := uuid.uuid4())}";\n')
    assert str(mark).encode() in zipfile.ZipFile(loop.build("Header").wheel).read("vllm/_moe_C.abi3.so")


def test_edits_of_python_and_of_a_kernel_need_no_cmake_and_give_a_cold_builds_bytes(loop, cache):
    write_files(loop.checkout, {"vllm/new/added.py": "", "docs/new.md": ""})
    append(loop.checkout / "vllm/engine.py", "FIXED = 1\n")
    (loop.checkout / "vllm/tuning.json").chmod(0o755)
    shutil.rmtree(loop.checkout / "vllm/old")
    python = loop.build("Python")
    assert (python.configured, python.manifest.reused.origin, "Assembling" in python.said) == (False, "build", False)

    # Objects from the future are what a clock that was set back leaves.
    with planning(loop.request, cache) as ready:
        for object_ in ready.workspace.build.rglob("*.o"):
            os.utime(object_, (2**32, 2**32))
    append(loop.checkout / "csrc/moe/topk.cu", f'const char* edit = "{(mark := uuid.uuid4())}";\n')
    # So is a library that is newer than an object which a stopped build has made.
    with planning(loop.request, cache) as ready:
        assert [library.name for library in ready.workspace.build.glob("*.so")] == ["_C.abi3.so"]
    git(loop.checkout, "tag", "v0.35.1rc0")
    kernel = loop.build("Kernel")
    assert (kernel.configured, kernel.compiled, len(kernel.manifest.units)) == (False, ["csrc/moe/topk.cu"], 6)
    assert str(mark).encode() in zipfile.ZipFile(kernel.wheel).read("vllm/_moe_C.abi3.so")

    for kind in ("work", "libraries"):
        shutil.rmtree(cache.root / kind)
    cold = loop.build()
    assert (cold.configured, cold.manifest.wheel) == (True, kernel.manifest.wheel)


def test_a_commit_that_edits_one_source_and_adds_another_compiles_those_two(loop):
    lists = loop.checkout / "CMakeLists.txt"
    lists.write_text(lists.read_text().replace("csrc/entry.cu", "csrc/added.cu csrc/entry.cu", 1))
    write_files(loop.checkout, {"csrc/added.cu": f"// {uuid.uuid4()}\n"})
    append(loop.checkout / "csrc/entry.cu", f"// {uuid.uuid4()}\n")
    built = loop.build("Add a source")
    assert (built.configured, built.compiled) == (True, ["csrc/added.cu", "csrc/entry.cu"])


@pytest.mark.parametrize(
    ("name", "text"),
    [("csrc/table.h", "// Read\n"), ("vllm/sizes.py", "TILE = 2\n"), ("csrc/entry.cu", "// cub::DeviceScan\n")],
)
def test_cmake_runs_again_for_what_it_or_a_generator_or_a_rule_of_ours_has_read(loop, cache, name, text):
    append(loop.checkout / name, text)
    with reporting_to(steps := Steps()), planning(loop.request, cache) as ready:
        assert ready.reused is None
    assert f"CMake has to run again, for {name}" in steps.said


def test_libraries_and_metadata_can_be_had_with_no_wheel(loop, cache):
    names = carry_out(loop.request, cache, lambda ready: {*list_files(compile_and_stage(ready)[0].folder)})
    assert {"vllm/_C.abi3.so", "vllm/vllm-rs", "vllm/third_party/triton_kernels/__init__.py"} <= names
    assert ("vllm/engine.py" in names, sum(name.endswith(".dist-info/METADATA") for name in names)) == (False, 1)


def test_a_file_whose_name_is_not_utf_8_is_followed(loop, toy, cache):
    (toy / os.fsdecode(b"caf\xe9.md")).touch()
    for _ in range(2):
        with reporting_to(steps := Steps()), planning(replace(loop.request, vllm=toy), cache):
            pass
    assert not [text for text in steps.said if "Configuring" in text]


def test_a_file_and_a_folder_take_each_others_place(toy, tmp_path):
    write_files(toy, {"vllm/a": "", "vllm/b/c.py": ""})
    first = read_tree(open_source(toy, None), [])
    first.write(copy := tmp_path / "copy", first.fingerprints)
    write_files(copy, {"vllm/b/__pycache__/c.pyc": ""})
    (toy / "vllm/a").unlink()
    shutil.rmtree(toy / "vllm/b")
    write_files(toy, {"vllm/a/c.py": "", "vllm/b": ""})
    second = read_tree(open_source(toy, None), [])
    second.write(copy, second.find_changes(first.fingerprints).names)
    assert list_files(copy).keys() == list_files(toy).keys()


def test_where_reading_cannot_be_observed_any_change_needs_cmake(tmp_path):
    write_files(tmp_path, {"setup.py": "", "a/b/c.py": ""})
    for files, is_complete in ((["a/b/c.py"], True), (["a/b/c.py", "not/there.py"], False)):
        with watching(tmp_path, files) as opened:
            for name in ("setup.py", "a/b/c.py", "a/b/c.py"):
                (tmp_path / name).read_bytes()
        assert (opened.names, opened.is_complete) == (["setup.py", "a/b/c.py", "a/b/c.py"], is_complete)
    changes = Changes(frozenset(["vllm/a.py"]), frozenset())
    assert [Reading(opened=read).find_upsetting(tmp_path, changes) for read in (None, ())] == [["vllm/a.py"], []]


def test_members_that_are_copied_from_an_earlier_wheel_give_the_same_bytes(tmp_path):
    tree = tmp_path / "tree"
    write_files(tree, {"vllm/é,.py": "a" * 999, "vllm/empty": "", "vllm/b.py": "b", "vllm-1.dist-info/METADATA": ""})
    pack_files(list_files(tree), "vllm-1.dist-info", earlier := tmp_path / "earlier.whl")
    write_files(tree, {"vllm/b.py": "c", "vllm/added.py": ""})
    (tree / "vllm/é,.py").chmod(0o755)
    pack_files(list_files(tree), "vllm-1.dist-info", cold := tmp_path / "cold.whl")
    pack_files(list_files(tree), "vllm-1.dist-info", warm := tmp_path / "warm.whl", earlier)
    assert warm.read_bytes() == cold.read_bytes()
