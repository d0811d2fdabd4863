"""`--externals source`, against repositories made here."""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import TOY, commit, dumped_images, git, kiln, small_profile, write_files

from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.gpus.target import resolve
from vllm_kiln.kernels.elf import read_library
from vllm_kiln.kernels.portability import check_portability
from vllm_kiln.pipeline.compile.costs import Cost
from vllm_kiln.pipeline.compile.schedule import order_units
from vllm_kiln.pipeline.plan.gate1 import check_plan
from vllm_kiln.records.plan import Plan
from vllm_kiln.sources.externals import read_declarations
from vllm_kiln.sources.index import Index
from vllm_kiln.sources.vllm import open_source

FAMILIES = ["core", "moe", "fa2"]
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


@pytest.fixture(scope="module")
def project(arm_wheel, tmp_path_factory):
    """The toy with only its core and MoE kernels, pinned to a commit of a mirror that has since moved on."""
    folder = tmp_path_factory.mktemp("externals")
    (folder / ".gitconfig").write_text('[protocol "file"]\nallow = always\n')
    commit(folder / "shared", {"from_submodule.h": "#pragma once\n"})
    commit(mirror := folder / "mirror", {"README": ""})
    git(mirror, "-c", "protocol.file.allow=always", "submodule", "add", (folder / "shared").as_uri(), "shared")
    # Like the real project's two for AMD's GPUs. Cloning it would fail.
    for key, value in (("path", "aiter"), ("url", (folder / "ROCm/aiter.git").as_uri())):
        git(mirror, "config", "--file=.gitmodules", f"submodule.aiter.{key}", value)
    (mirror / "aiter").mkdir()
    git(mirror, "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},aiter")
    pin = commit(mirror, FLASH_ATTENTION)
    shutil.copytree(mirror, folder / "checkout")
    commit(mirror, {"csrc/fa2.cu": "#error Later than the pin\n"})
    source = shutil.copytree(TOY, folder / "toy")
    declaration = f"""
        include(FetchContent)
        FetchContent_Declare(vllm-flash-attn GIT_REPOSITORY {(folder / "gone").as_uri()} GIT_TAG {pin})
        FetchContent_MakeAvailable(vllm-flash-attn)
    """
    unwanted = dict.fromkeys(("flashmla.cmake", "fmha_sm100.cmake"), "message(FATAL_ERROR)\n")
    write_files(source / "cmake/external_projects", {"flash_attn.cmake": declaration, **unwanted})
    lists = re.sub(r"add_units.*quantization.*| csrc/entry.cu", "", (source / "CMakeLists.txt").read_text())
    includes = (f"include(cmake/external_projects/{name})\n" for name in unwanted)
    (source / "CMakeLists.txt").write_text(lists.replace("ENABLE_SCALED_MM_C2X", "UNUSED") + "".join(includes))
    common = [
        "--profile",
        small_profile(folder, "thor", FAMILIES),
        "--vllm",
        source,
        "--release-wheel",
        arm_wheel,
        "--cutlass",
        "bundled",
    ]
    return folder, pin, [*common, "--externals", "source", "--json"]


def test_the_bench_estimates_the_whole_wheel_from_a_sample_of_flash_attention(project, tmp_path):
    folder, _, options = project
    checkout = shutil.copytree(folder / "checkout", tmp_path / "checkout")
    lists = FLASH_ATTENTION["CMakeLists.txt"] + "target_sources(_vllm_fa3_C PRIVATE csrc/a.cu csrc/z.cu)\n"
    write_files(
        checkout, {"CMakeLists.txt": lists, "csrc/fa3.cu": "", "csrc/a.cu": "#error\n", "csrc/z.cu": "#error\n"}
    )
    sampling = ["--external", f"flash_attn={checkout}", "--samples", 1, "--json"]
    result = kiln("bench", *options[:8], *sampling, cwd=tmp_path)
    assert result.code == 0, result.err
    found = result.json["attention_estimate"]
    counts = {(side, name): (part["sampled"], part["units"]) for side in found for name, part in found[side].items()}
    assert counts == {("stock", "fa2"): (1, 1), ("stock", "fa3"): (1, 3), ("kiln", "fa2"): (1, 1)}
    added = sum(part["cpu_seconds"] for part in found["stock"].values())
    assert result.json["whole_wheel_estimate"]["stock"] == round(result.json["stock"]["cpu_seconds"] + added)
    assert added > 0
    without_fa3 = round(result.json["stock"]["cpu_seconds"] + found["stock"]["fa2"]["cpu_seconds"])
    assert result.json["whole_wheel_without_fa3_estimate"]["stock"] == without_fa3


def test_a_sample_that_fails_leaves_the_other_estimates_and_the_log_that_the_bench_names(project, cache, tmp_path):
    folder, _, options = project
    sampling = ["--external", f"flash_attn={folder / 'checkout'}", "--samples", 1, "--json"]
    result = kiln("bench", *options[:8], *sampling, cwd=tmp_path)
    log = cache.root / "bench/thor/attention/build.log"
    assert (result.code, result.json["whole_wheel_estimate"]) == (0, None)
    assert {side: [*libraries] for side, libraries in result.json["attention_estimate"].items()} == {
        "stock": ["fa2"],
        "kiln": ["fa2"],
    }
    assert "FA3, and a whole wheel with it, are not estimated" in result.err
    assert result.json["whole_wheel_without_fa3_estimate"]["stock"] > result.json["stock"]["cpu_seconds"]
    assert f"The full log is {log}" in result.err
    assert "FA3 is for Hopper" in log.read_text()
    assert list((cache.root / "bench/thor").rglob("*")) == [log.parent, log]


def test_builds_fa2_native_at_the_pin_and_no_fa3(project, cuobjdump, tmp_path):
    folder, pin, options = project
    mirror = f"flash-attn={(folder / 'mirror').as_uri()}"
    result = kiln(
        "build",
        *options,
        "--external",
        mirror,
        "--external",
        "fmha_sm100=/nowhere",
        "--out",
        tmp_path,
        env={"HOME": str(folder)},
    )
    assert result.code == 0, result.err
    assert "--external fmha_sm100 is ignored" in result.err
    name = "vllm/vllm_flash_attn/_vllm_fa2_C.abi3.so"
    origins = result.json["manifest"]["origins"]
    assert origins == dict.fromkeys(["vllm/_C.abi3.so", "vllm/_moe_C.abi3.so", name], "compiled")
    wheel = zipfile.ZipFile(result.json["wheel"])
    assert dumped_images(cuobjdump, wheel.extract(name, tmp_path)) == {"cubin": {"sm_110": 1}, "ptx": {}}
    assert "vllm/tuning.json" in wheel.namelist()
    lock = json.loads((tmp_path / "kiln.lock").read_text())
    assert lock["release_wheel"] is None
    assert [(entry["name"], entry["revision"]) for entry in lock["compilation"]["externals"]] == [("flash_attn", pin)]

    # A folder is pinned by its files, and so is not what this lock asks for.
    again = ["plan", "--locked", tmp_path / "kiln.lock", *options[2:6], "--json"]
    other = kiln(*again, "--external", f"flash_attn={folder / 'checkout'}")
    assert ["The external flash_attn" in finding["message"] for finding in other.errors("differs-from-lock")] == [True]


def test_an_unreachable_or_misspelt_external_names_the_way_out(project):
    result = kiln("plan", *project[2])
    assert (result.code, "--external flash_attn=WHERE" in result.err) == (1, True)
    result = kiln("plan", *project[2], "--external", "flash_atn=x")
    assert (result.code, "Did you mean 'flash_attn'" in result.err) == (2, True)


# Like the real project, it is host code that its own setup.py builds, and it calls what an old libstdc++ lacks.
DEEPGEMM = {
    "csrc/python_api.cpp": """
        #include <format>
        #include <iostream>
        extern "C" void describe(double x) { std::cout << std::format("{:.2f}", x) << std::endl; }
        extern "C" void* PyInit__C() { return nullptr; }
    """,
    "setup.py": """if True:
        from setuptools import Extension, setup
        made = Extension("_C", ["csrc/python_api.cpp"], extra_compile_args=["-std=c++20"], py_limited_api=True)
        setup(name="deep_gemm", packages=[], ext_modules=[made])
    """,
}
DEEPGEMM_CMAKE = """
    set(DEEPGEMM_SRC_DIR $ENV{DEEPGEMM_SRC_DIR} CACHE PATH "")
    add_custom_command(OUTPUT deepgemm_C/.built COMMAND %s COMMAND touch ${CMAKE_BINARY_DIR}/deepgemm_C/.built
      WORKING_DIRECTORY ${DEEPGEMM_SRC_DIR}
      DEPENDS ${DEEPGEMM_SRC_DIR}/setup.py ${DEEPGEMM_SRC_DIR}/csrc/python_api.cpp)
    add_custom_target(_deep_gemm_C DEPENDS deepgemm_C/.built)
    install(FILES ${DEEPGEMM_SRC_DIR}/_C.abi3.so DESTINATION vllm/third_party/deep_gemm)
"""
# From vLLM 0.35 on, and before it.
DEEPGEMM_COMMANDS = {
    "setup.py": "${Python_EXECUTABLE} setup.py build_ext --inplace",
    "one step": "$ENV{CXX} -shared -fPIC -std=c++20 csrc/python_api.cpp -o _C.abi3.so",
}


@pytest.fixture
def with_deepgemm(project, x86_wheel, tmp_path):
    """Gives the options for a build on which vLLM uses DeepGEMM, declared by this CMake code."""
    folder, _, _ = project
    source = shutil.copytree(folder / "toy", tmp_path / "toy")
    setup = source / "setup.py"
    setup.write_text(setup.read_text().replace('NAMES = ["_C",', 'NAMES = ["_deep_gemm_C", "_C",'))
    with (source / "CMakeLists.txt").open("a") as lists:
        lists.write("include(cmake/external_projects/deepgemm.cmake)\n")
    write_files(tmp_path / "deepgemm", DEEPGEMM)
    profile = small_profile(tmp_path, "rtx-blackwell", FAMILIES)
    externals = ["--external", f"flash_attn={folder / 'checkout'}", "--external", f"deepgemm={tmp_path / 'deepgemm'}"]

    def options(cmake):
        (source / "cmake/external_projects/deepgemm.cmake").write_text(cmake)
        return ["-p", profile, "--vllm", source, "--release-wheel", x86_wheel, "--cutlass", "bundled", *externals]

    return options


@pytest.mark.skipif(get_host_cpu() != "x86_64", reason="DeepGEMM is not cross-compiled")
@pytest.mark.parametrize("way", DEEPGEMM_COMMANDS)
def test_deepgemms_own_script_is_a_scheduled_unit_and_its_library_is_portable(with_deepgemm, cache, tmp_path, way):
    options = with_deepgemm(DEEPGEMM_CMAKE % DEEPGEMM_COMMANDS[way])
    shutil.rmtree(cache.root / "costs", ignore_errors=True)  # So that it is expected to be as heavy as the real one.
    result = kiln("build", *options, "--out", tmp_path, "--json")
    assert result.code == 0, result.err
    unit = "kiln-externals/deepgemm/csrc/python_api.cpp"
    assert unit in [cost["source"] for cost in result.json["manifest"]["units"] if cost["peak_mib"]]
    # The schedule finds the script's statement, and puts it before that of a shorter unit.
    work = cache.root / "work/rtx-blackwell-0.35.0"
    ninja = shutil.copy(work / "build/build.ninja", tmp_path / "build.ninja")
    order_units(ninja, work / "src", {"csrc/moe/topk.cu": Cost(1, 100), unit: Cost(100, 3000)})
    script, shorter = re.findall(r"(?m)^build (\S+?):? ", ninja.read_text())[-2:]
    assert (script, Path(shorter).name) == ("deepgemm_C/.built", "topk.cu.o")
    file = zipfile.ZipFile(result.json["wheel"]).extract("vllm/third_party/deep_gemm/_C.abi3.so", tmp_path)
    library = read_library("DeepGEMM", Path(file))
    assert (library.rpath, list(check_portability([library]))) == ((), [])
    call = f"import ctypes; ctypes.CDLL({file!r}).describe(ctypes.c_double(1.005e3))"
    assert subprocess.run([sys.executable, "-c", call], capture_output=True, text=True).stdout == "1005.00\n"


@pytest.mark.skipif(get_host_cpu() != "x86_64", reason="DeepGEMM is not cross-compiled")
def test_gate_1_stops_where_cmake_would_not_build_deepgemm(with_deepgemm):
    result = kiln("plan", *with_deepgemm("add_custom_target(_deep_gemm_C)\n"), "--json")
    assert [finding["message"] for finding in result.errors("family-dropped")] == [
        "DeepGEMM (deepgemm): CMake would compile none of it for sm_120."
    ]


@pytest.mark.parametrize(
    ("profile", "vllm", "used"),
    [
        ("thor", "0.36.0", {"tml_fa4"}),
        ("spark", "0.36.0", {"deepgemm", "flashkda"}),
        ("spark", "0.22.0", {"flashkda"}),
        ("hopper", "0.36.0", {"deepgemm", "flashkda", "flashmla"}),
        ("orin", "0.36.0", set()),
    ],
)
def test_only_the_projects_that_a_gpu_uses_are_fetched(profile, vllm, used):
    everywhere = {"vllm_flash_attn", "triton_kernels", "one_that_upstream_adds"}
    names = {"deepgemm", "deepselect", "flashkda", "flashmla", "fmha_sm100", "qutlass", "tml_fa4"} | everywhere
    assert {name for name in names if find_profile(profile).uses_project(name, vllm)} == used | everywhere


def test_a_project_that_an_old_lock_pins_and_the_gpu_does_not_use_is_not_required():
    def dropped(profile):
        findings = check_plan(Plan(targets=(), units=()), resolve(find_profile(profile)), [], ["deepgemm"])
        return any("DeepGEMM" in finding.message for finding in findings)

    assert (dropped("hopper"), dropped("ampere")) == (True, False)


@pytest.mark.release
def test_reads_the_pins_of_a_real_release(cache):
    declared = {
        project.name: project
        for project in read_declarations(open_source(Index(cache).fetch_sdist("vllm", "0.35.0"), cache))
    }
    assert all(
        project.url.startswith("https://github.com/") and project.ref and project.cmake_variable
        for project in declared.values()
    )
    assert declared["vllm_flash_attn"].ref == "1b32c5caf71f5183248bdeda0855d4669b1d8744"
    assert declared["vllm_flash_attn"].cmake_variable == "FETCHCONTENT_SOURCE_DIR_VLLM-FLASH-ATTN"
    triton = declared["triton_kernels"]
    assert (triton.url, triton.ref) == ("https://github.com/triton-lang/triton.git", "v3.5.1")
    assert declared["deepgemm"].cmake_variable == "DEEPGEMM_SRC_DIR"
    assert declared["deepgemm"].submodules == ("third-party/cutlass", "third-party/deep_jit")
