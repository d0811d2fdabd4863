"""`--externals source`, against repositories made here."""

import json
import shutil
import zipfile

import pytest
from support import TOY, dumped_images, git, kiln, write_files

from vllm_kiln.sources.externals import declared_externals
from vllm_kiln.sources.index import Index
from vllm_kiln.sources.vllm import open_source

# Like the real project, it picks its own archs and always defines FA3.
FLASH_ATTENTION = {
    "CMakeLists.txt": """
        foreach(version 2 3)
          Python_add_library(_vllm_fa${version}_C MODULE USE_SABI 3.11 WITH_SOABI csrc/fa${version}.cu)
          target_include_directories(_vllm_fa${version}_C PRIVATE shared ${CMAKE_SOURCE_DIR}/csrc ${TORCH}/include)
          target_link_directories(_vllm_fa${version}_C PRIVATE ${TORCH}/lib)
          target_link_libraries(_vllm_fa${version}_C PRIVATE torch torch_cpu cudart)
          install(TARGETS _vllm_fa${version}_C LIBRARY DESTINATION vllm/vllm_flash_attn OPTIONAL)
        endforeach()
        foreach(code sm_80 compute_80)
          set(flag -gencode arch=compute_80,code=${code})
          set_property(SOURCE csrc/fa2.cu APPEND PROPERTY COMPILE_OPTIONS "$<$<COMPILE_LANGUAGE:CUDA>:${flag}>")
        endforeach()
    """,
    "csrc/fa2.cu": '#include "from_submodule.h"\n' + (TOY / "externals/flash_attention.cu").read_text(),
    "csrc/fa3.cu": "#error FA3 is for Hopper\n",
}


def commit(folder, files):
    write_files(folder, files)
    for command in (["init"], ["add", "."], ["commit", "-m", "Change"]):
        git(folder, *command)
    return git(folder, "rev-parse", "HEAD")


@pytest.fixture(scope="module")
def project(profiles, arm_wheel, tmp_path_factory):
    """The toy, pinned to a commit of a mirror that has since moved on."""
    folder = tmp_path_factory.mktemp("externals")
    (folder / ".gitconfig").write_text('[protocol "file"]\nallow = always\n')
    commit(folder / "shared", {"from_submodule.h": "#pragma once\n"})
    commit(mirror := folder / "mirror", {"README": ""})
    git(mirror, "-c", "protocol.file.allow=always", "submodule", "add", (folder / "shared").as_uri(), "shared")
    pin = commit(mirror, FLASH_ATTENTION)
    shutil.copytree(mirror, folder / "checkout")
    commit(mirror, {"csrc/fa2.cu": "#error Later than the pin\n"})
    source = shutil.copytree(TOY, folder / "toy")
    declaration = f"""
        include(FetchContent)
        FetchContent_Declare(vllm-flash-attn GIT_REPOSITORY {(folder / "gone").as_uri()} GIT_TAG {pin})
        FetchContent_MakeAvailable(vllm-flash-attn)
    """
    unwanted = "message(FATAL_ERROR)\n"
    write_files(source / "cmake/external_projects", {"flash_attn.cmake": declaration, "flashmla.cmake": unwanted})
    with (source / "CMakeLists.txt").open("a") as lists:
        lists.write("include(cmake/external_projects/flashmla.cmake)\n")
    common = ["--profile", profiles["thor"], "--vllm", source, "--release-wheel", arm_wheel, "--cutlass", "bundled"]
    return folder, pin, [*common, "--externals", "source", "--json"]


def test_builds_fa2_native_at_the_pin_and_no_fa3(project, cuobjdump, tmp_path):
    folder, pin, options = project
    mirror = f"flash-attn={(folder / 'mirror').as_uri()}"
    result = kiln("build", *options, "--external", mirror, "--out", tmp_path, env={"HOME": str(folder)})
    assert result.code == 0, result.err
    name = "vllm/vllm_flash_attn/_vllm_fa2_C.abi3.so"
    origins = result.json["manifest"]["origins"]
    assert origins == dict.fromkeys(["vllm/_C.abi3.so", "vllm/_moe_C.abi3.so", name], "compiled")
    wheel = zipfile.ZipFile(result.json["wheel"])
    assert dumped_images(cuobjdump, wheel.extract(name, tmp_path)) == {"cubin": {"sm_110": 1}, "ptx": {}}
    assert "vllm/tuning.json" in wheel.namelist()
    lock = json.loads((tmp_path / "kiln.lock").read_text())
    assert lock["release_wheel"] is None
    assert [(it["name"], it["revision"]) for it in lock["compilation"]["externals"]] == [("flash_attn", pin)]

    # A folder is pinned by its files, and so is not what this lock asks for.
    again = ["plan", "--locked", tmp_path / "kiln.lock", *options[2:6], "--json"]
    other = kiln(*again, "--external", f"flash_attn={folder / 'checkout'}")
    assert ["The external flash_attn" in it["message"] for it in other.errors("differs-from-lock")] == [True]


def test_an_unreachable_or_misspelt_external_names_the_way_out(project):
    result = kiln("plan", *project[2])
    assert (result.code, "--external flash_attn=WHERE" in result.err) == (1, True)
    result = kiln("plan", *project[2], "--external", "flash_atn=x")
    assert (result.code, "Did you mean 'flash_attn'" in result.err) == (2, True)


@pytest.mark.release
def test_reads_the_pins_of_a_real_release(cache):
    declared = {it.name: it for it in declared_externals(open_source(Index(cache).sdist("vllm", "0.35.0"), cache))}
    assert all(it.url.startswith("https://github.com/") and it.ref and it.cmake_variable for it in declared.values())
    assert declared["vllm_flash_attn"].ref == "1b32c5caf71f5183248bdeda0855d4669b1d8744"
    assert declared["vllm_flash_attn"].cmake_variable == "FETCHCONTENT_SOURCE_DIR_VLLM-FLASH-ATTN"
    triton = declared["triton_kernels"]
    assert (triton.url, triton.ref) == ("https://github.com/triton-lang/triton.git", "v3.5.1")
    assert declared["deepgemm"].cmake_variable == "DEEPGEMM_SRC_DIR"
    assert declared["deepgemm"].submodules == ("third-party/cutlass", "third-party/deep_jit")
