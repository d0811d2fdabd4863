"""One wheel for an RTX 3090 and an RTX 5090, with real nvcc, on the toy."""

import subprocess
import sys
import zipfile

import pytest
from support import CUTLASS_FILES, TOY, dumped_images, kiln, make_wheel, small_profile, write_files

from vllm_kiln.base.files import hash_file
from vllm_kiln.base.values import Minor
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.gpus.target import resolve
from vllm_kiln.host.machine import measure_capacity
from vllm_kiln.kernels.elf import read_library
from vllm_kiln.native.assembling import apply_rewrite, plan_rewrite
from vllm_kiln.pipeline.compile.costs import estimate
from vllm_kiln.pipeline.plan.gate1 import check_plan
from vllm_kiln.records.plan import Plan, Unit
from vllm_kiln.smoke.host import TorchGpu, choose_profile
from vllm_kiln.workflows.matrix.cells import read_cells

COMMON = ["core", "moe", "marlin", "fa2"]
BOTH = "ampere+rtx-blackwell"


@pytest.fixture(scope="module")
def both(profiles, tmp_path_factory):
    return f"{small_profile(tmp_path_factory.mktemp('profile'), 'rtx-blackwell', COMMON)}+{profiles['ampere']}"


@pytest.fixture(scope="module")
def built(both, x86_wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    options = ["--release-wheel", x86_wheel, "--cutlass", "bundled", "--json"]
    result = kiln("build", "--profile", both, "--vllm", TOY, *options, cwd=folder)
    assert result.code == 0, result.err
    result.wheel = folder / f"dist/{BOTH}/vllm-0.35.0+ampere.rtx.blackwell.cu130-cp311-abi3-manylinux_2_28_x86_64.whl"
    return result


def test_cuobjdump_finds_sass_for_each_gpu_and_nothing_else(built, cuobjdump, tmp_path):
    zipfile.ZipFile(built.wheel).extractall(tmp_path)
    assert {path.name: dumped_images(cuobjdump, path) for path in tmp_path.rglob("*.so")} == {
        # The CUTLASS 2.x unit is for the RTX 3090 alone.
        "_C.abi3.so": {"cubin": {"sm_86": 4, "sm_120": 3}, "ptx": {}},
        "_moe_C.abi3.so": {"cubin": {"sm_86": 1, "sm_120": 1}, "ptx": {}},
        "_vllm_fa2_C.abi3.so": {"cubin": {"sm_80": 1, "sm_120": 1}, "ptx": {}},
    }


def test_the_manifest_has_each_gpus_verdict(built):
    gpus = built.json["manifest"]["verification"]["gpus"]
    assert {
        name: {family: found["status"] for family, found in gpu["families"].items()} for name, gpu in gpus.items()
    } == {
        "ampere": {**dict.fromkeys([*COMMON, "cutlass_int8_sm80"], "native"), "fa2": "compatible"},
        "rtx-blackwell": dict.fromkeys(COMMON, "native"),
    }


def test_a_plan_keeps_machete_on_hopper_and_tells_a_profile_what_it_omits(profiles, x86_wheel, toy):
    write_files(toy, {"csrc/machete/mm.cu": ""})
    with (toy / "CMakeLists.txt").open("a") as lists:
        lists.write('target_sources(_C PRIVATE csrc/machete/mm.cu)\ngencode(csrc/machete/mm.cu "8.6;9.0a")\n')
    options = ["--vllm", toy, "--release-wheel", x86_wheel, "--cutlass", "bundled", "--json"]
    result = kiln("plan", "--profile", f"{profiles['ampere']}+{profiles['hopper']}", *options)
    assert result.code == 0, result.err
    assert result.json["families"]["machete"]["archs"] == ["sm_90a"]
    [told] = [finding["message"] for finding in result.json["findings"] if finding["id"] == "profile-incomplete"]
    assert told == "The profile omits machete, w4a8, cutlass_moe_sm90, cutlass_sm90, which vLLM calls on sm_90."


def test_its_lock_builds_the_same_bytes(built, x86_wheel, tmp_path):
    lock = built.wheel.with_name("kiln.lock")
    again = kiln("build", "--locked", lock, "--vllm", TOY, "--release-wheel", x86_wheel, "--out", tmp_path)
    assert again.code == 0, again.err
    assert hash_file(tmp_path / built.wheel.name) == hash_file(built.wheel)


def test_verify_fails_if_one_gpu_does_and_names_it(both, x86_wheel):
    result = kiln("verify", x86_wheel, "--profile", both, "--strict", "--json")
    assert (result.code, [gpu["ok"] for gpu in result.json["gpus"].values()]) == (1, [True, False])
    assert result.statuses()["marlin"] == "jit"
    assert {error["message"].partition(":")[0] for error in result.errors()} == {"On rtx-blackwell"}
    assert all(error["remedy"].endswith(f"--profile {BOTH}") for error in result.errors())


def test_retarget_makes_a_wheel_for_both(both, x86_wheel, tmp_path):
    result = kiln("retarget", x86_wheel, "--profile", both, "--out", tmp_path)
    assert result.code == 0, result.err
    assert "ampere, driver 13.0" in result.out
    assert "rtx-blackwell, driver 13.0" in result.out
    assert [path.name.split("-")[1] for path in tmp_path.glob("*.whl")] == ["0.35.0+ampere.rtx.blackwell.retargeted"]


@pytest.mark.parametrize(
    ("sass", "complaint"),
    [
        (["8.6", "12.0"], None),
        (["8.6"], "sm_120 SASS alone"),
        (["12.0"], "sm_86 SASS alone"),
        (["8.0", "12.0"], "sm_86 SASS alone"),
        (["8.6", "9.0", "12.0"], "sm_86 SASS alone"),
    ],
)
def test_gate_1_holds_a_unit_to_each_gpu(both, sass, complaint):
    unit = Unit(source="csrc/marlin/marlin.cu", library="_C.abi3.so", family="marlin", cuda=True, sass=sass)
    findings = check_plan(Plan(targets=(), units=(unit,)), resolve(find_profile(both)), [])
    wrong = [finding.message for finding in findings if finding.id == "wrong-arch"]
    assert complaint in wrong[0] if complaint else wrong == []


# Stands in for the CUDA runtime, and prints the container that each unit registers.
LOADER = r"""
#include <dlfcn.h>
#include <stdio.h>
struct Wrapper { long magic; unsigned char* container; };
void* __cudaRegisterFatBinary(struct Wrapper* wrapper) {
  for (long at = 0; at < 16 + *(long*)(wrapper->container + 8); at++) printf("%02x", wrapper->container[at]);
  puts("");
  return wrapper;
}
void __cudaRegisterFunction() {}
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
int main(int count, char** arguments) { return dlopen(arguments[1], RTLD_LAZY) ? 0 : puts(dlerror()); }
"""


@pytest.mark.parametrize("flags", [[], ["-Wl,-z,pack-relative-relocs"]], ids=["plain", "packed"])
def test_code_that_has_outgrown_its_place_is_what_the_library_registers(x86, cache, tmp_path, flags):
    units = [x86.unit(f"__global__ void {name}(int* x) {{ *x = 1; }}", "sm_80 compute_80") for name in ("a", "b")]
    file = tmp_path / "_vllm_fa2_C.abi3.so"
    x86.run(x86.toolchain.gnu("g++"), "-shared", "-Wl,--unresolved-symbols=ignore-all", *flags, *units, "-o", file)
    old = read_library(file.name, file)
    apply_rewrite(
        cache, plan_rewrite(cache, [old], find_profile("a100+hopper+rtx5090"), Minor(13, 0)), measure_capacity(1)
    )
    new = read_library(file.name, file)
    assert new.containers[0].offset > old.device_code_end
    assert [[image.arch.sm for image in box.images] for box in new.containers] == [["sm_80", "sm_90", "sm_120"]] * 2
    write_files(tmp_path, {"loader.c": LOADER})
    x86.run(x86.toolchain.gnu("gcc"), "-rdynamic", tmp_path / "loader.c", "-ldl", "-o", tmp_path / "loader")
    registered = subprocess.run([tmp_path / "loader", file], capture_output=True, text=True).stdout
    assert registered.split() == [file.read_bytes()[box.offset :][: box.size].hex() for box in new.containers]


def test_a_b200_build_finds_deepgemms_headers_in_the_release_wheel(toy, cache, tmp_path):
    (toy / "cmake/external_projects/deepgemm.cmake").write_text("add_custom_target(_deep_gemm_C)\n")
    header = "vllm/third_party/deep_gemm/include/deep_gemm/utils.cuh"
    cutlass = {f"vllm/third_party/fmha/cutlass/{name}": text for name, text in CUTLASS_FILES.items()}
    wheel = make_wheel(tmp_path, "x86_64", {header: "", **cutlass})
    (toy / "CMakeLists.txt").write_text(
        'if(EXISTS "${deepgemm_SOURCE_DIR}/deep_gemm/include/deep_gemm/utils.cuh")\n'
        '  message(FATAL_ERROR "found the header")\nendif()\nmessage(FATAL_ERROR "lacks the header")\n'
    )
    result = kiln("plan", "--profile", "b200", "--vllm", toy, "--release-wheel", wheel, "--cutlass", "bundled")
    assert "found the header" in result.err


def test_env_and_doctor_agree_on_the_archs_of_both(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    options = ["--python", tmp_path, "--profile", BOTH, "--json"]
    archs = {name: value for name, value in kiln("env", *options).json["env"].items() if "ARCH" in name}
    assert archs == {"TORCH_CUDA_ARCH_LIST": "8.6;12.0", "FLASHINFER_CUDA_ARCH_LIST": "8.6 12.0f"}

    def strays(variables):
        findings = kiln("doctor", *options, env=variables).json["findings"]
        return [finding["message"] for finding in findings if finding["id"] == "stray-arch-variable"]

    assert strays(archs) == []
    [message] = strays(archs | {"TORCH_CUDA_ARCH_LIST": "8.6"})
    assert "names no arch that runs on sm_120" in message


def test_a_matrix_joins_a_file_beside_it_with_a_card(tmp_path):
    small_profile(tmp_path, "ampere", COMMON)
    write_files(tmp_path, {"matrix.toml": 'profiles = ["RTX 5090 + ampere.toml"]\nvllm = ["0.36.0"]\n'})
    assert [cell.name for cell in read_cells(tmp_path / "matrix.toml")] == [f"{BOTH}@0.36.0"]


def test_smoke_takes_the_profile_of_the_gpu_at_hand():
    gpu = TorchGpu(name="RTX 5090", capability="12.0", torch="2.14.0", torch_cuda="13.0")
    assert choose_profile(gpu, find_profile(BOTH)).name == "rtx-blackwell"


def test_a_unit_for_both_costs_the_time_of_both_and_the_memory_of_the_larger(tmp_path):
    unit = Unit(source="csrc/layernorm_kernels.cu", library="_C.so", family="core", cuda=True, sass=["8.6", "12.0"])
    names = ("ampere", "rtx-blackwell", BOTH)
    old, new, both = (estimate([unit], find_profile(name), Cache(tmp_path), "none")[unit.source] for name in names)
    assert (both.cpu_seconds, both.peak_mib) == (old.cpu_seconds + new.cpu_seconds, max(old.peak_mib, new.peak_mib))
