"""`smoke`, with no GPU: the real torch and vLLM's real host code run against a stand-in for CUDA."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile

import psutil
import pytest
from support import kiln, write_files

from vllm_kiln.base.files import PACKAGE
from vllm_kiln.base.process import make_environment
from vllm_kiln.gpus.profile import read_profiles
from vllm_kiln.policy.families import read_families
from vllm_kiln.policy.known import unmangle
from vllm_kiln.smoke.child import Reply
from vllm_kiln.smoke.host import TorchGpu, choose_profile
from vllm_kiln.smoke.suite import judge
from vllm_kiln.sources.index import Index
from vllm_kiln.wheels.archive import is_binary

# Device memory is host memory, and a launch is printed and does nothing, except for one kernel.
STAND_IN = r"""
#include <driver_types.h>
#include <dlfcn.h>
#include <signal.h>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <unordered_map>

static auto& names() { static auto* map = new std::unordered_map<const void*, const char*>; return *map; }
static bool named(const char* variable, const char* text) { return getenv(variable) && strstr(text, getenv(variable)); }
static int sm() { return atoi(getenv("SM")); }
static int shared_bytes() { return sm() == 90 || sm() / 10 == 10 || sm() == 110 ? 232448 : 101376; }
static int pending;
static int nothing() { return 0; }

// fp32_router_gemm(float* out, bfloat16* a, float* b) for 4 tokens, 256 experts and 3072 channels.
static void router(float* out, const unsigned short* a, const float* b) {
  for (int i = 0; i < 4 * 256; i++) {
    out[i] = 0;
    for (int k = 0; k < 3072; k++) {
      unsigned bits = a[i / 256 * 3072 + k] << 16;
      out[i] += *(float*)&bits * b[i % 256 * 3072 + k];
    }
  }
}

static int launch(const void* function, void** arguments) {
  const char* name = names()[function];
  Dl_info owner;
  dladdr(name, &owner);
  printf("launch %s %s\n", owner.dli_fname, name);
  fflush(stdout);
  if (named("SEGFAULT_IN", name)) raise(SIGSEGV);
  if (named("NO_IMAGE_FOR", name)) return pending = cudaErrorNoKernelImageForDevice;
  if (strstr(name, "fp32_router_gemm"))
    router(*(float**)arguments[0], *(unsigned short**)arguments[1], *(float**)arguments[2]);
  return 0;
}

struct Dim { unsigned x, y, z; };
#define SUCCEEDS(name) int name() { return 0; }
#define GIVES(name, value) int name(int* out) { *out = value; return 0; }
extern "C" {
void** __cudaRegisterFatBinary() { static void* handle; return &handle; }
void __cudaRegisterFunction(void**, const void* function, char*, const char* name) { names()[function] = name; }
int __cudaGetKernel(const void** kernel, const void* function) { *kernel = function; return 0; }
int __cudaLaunchKernel(const void* function, Dim, Dim, void** arguments) { return launch(function, arguments); }
int cudaLaunchKernel(const void* function, Dim, Dim, void** arguments) { return launch(function, arguments); }
int cudaLaunchKernelExC(void*, const void* function, void** arguments) { return launch(function, arguments); }
int cudaGetLastError() { int error = pending; pending = 0; return error; }
int cudaMalloc(void** out, size_t size) { return posix_memalign(out, 512, size); }
int cudaMemcpy(void* to, void* from, size_t size) { memmove(to, from, size); return 0; }
int cudaMemcpyAsync(void* to, void* from, size_t size) { return cudaMemcpy(to, from, size); }
int cudaMemsetAsync(void* to, int byte, size_t size) { memset(to, byte, size); return 0; }
int cudaGetDeviceProperties(cudaDeviceProp* out) {
  *out = {.name = "Stand-in"};
  out->major = sm() / 10, out->minor = sm() % 10, out->multiProcessorCount = 48, out->warpSize = 32;
  out->maxThreadsPerBlock = 1024, out->maxThreadsPerMultiProcessor = 1536, out->totalGlobalMem = 1L << 34;
  out->sharedMemPerBlock = 49152, out->sharedMemPerBlockOptin = out->sharedMemPerMultiprocessor = shared_bytes();
  for (int i = 0; i < 3; i++) out->maxGridSize[i] = 65535, out->maxThreadsDim[i] = 1024;
  return 0;
}
int cudaDeviceGetAttribute(int* out, cudaDeviceAttr which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: *out = sm() / 10; break;
    case cudaDevAttrComputeCapabilityMinor: *out = sm() % 10; break;
    case cudaDevAttrMultiProcessorCount: *out = 48; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *out = shared_bytes(); break;
    default: *out = 1024;
  }
  return 0;
}
int cudaFuncSetAttribute(void*, cudaFuncAttribute which, int value) {
  return which == cudaFuncAttributeMaxDynamicSharedMemorySize && value > shared_bytes() ? pending = 1 : 0;
}
int cudaFuncGetAttributes(cudaFuncAttributes* out) {
  *out = {};
  out->numRegs = 128, out->maxThreadsPerBlock = 1024, out->ptxVersion = out->binaryVersion = sm();
  return 0;
}
int cudaGetDriverEntryPointByVersion(const char* name, void** out, int, long, int* status) {
  if (!(*out = dlsym(RTLD_DEFAULT, name))) *out = (void*)nothing;
  if (status) *status = 0;
  return 0;
}
int cudaStreamIsCapturing(void*, int* out) { return *out = 0; }
int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return *least = *greatest = 0; }
int cuDevicePrimaryCtxGetState(int, unsigned*, int* active) { *active = 1; return 0; }
int cuModuleLoadData(void**, const unsigned* image) {
  if (*image != 0xBA55ED50 || !named("CUDA_MODULE_LOADING", "EAGER")) return 200;
  return getenv("MODULE_STATUS") ? atoi(getenv("MODULE_STATUS")) : 0;
}
int cuGetErrorName(int, const char** name) { *name = "CUDA_ERROR"; return 0; }
GIVES(cudaGetDeviceCount, 1) GIVES(cudaGetDevice, 0) GIVES(cudaDriverGetVersion, 13000)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessor, 1) GIVES(cudaOccupancyMaxActiveClusters, 8)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 1) GIVES(cuDriverGetVersion, 13000)
SUCCEEDS(__cudaRegisterFatBinaryEnd) SUCCEEDS(__cudaUnregisterFatBinary) SUCCEEDS(__cudaRegisterVar)
SUCCEEDS(__cudaPushCallConfiguration) SUCCEEDS(__cudaPopCallConfiguration)
}
"""

# torch is imported once, and a fork takes the part of each GPU.
REHEARSAL = """
import json, os, sys
from pathlib import Path
sys.path.insert(0, sys.argv[1])
from ongpu.cases import CASES, run_case
from ongpu.harness import NotRunError, bind, measure_error, torch
site = Path(sys.argv[2])
libraries = [{"name": str(file.relative_to(site)), "file": str(file)} for file in site.rglob("*.so")]
for sm, cases in json.loads(sys.argv[3]).items():
    if not os.fork():
        os.environ["SM"] = sm
        for case in cases:
            print("case", case, flush=True)
            print("answer", json.dumps(run_case(case, libraries=libraries, required_ops=[], whole=True)), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0

def bound(schema, given):
    try:
        return bind(torch._C.parse_schema(f"x::op({schema}) -> ()"), given, {"old": 1})
    except NotRunError as error:
        return str(error)
ones = torch.ones(100, 100)
spoilt = ones.clone()
spoilt[0, 0] = 2
print("facts", json.dumps({
    "cases": list(CASES),
    "bound": [
        bound("int n, Tensor? bias, int old, int other=3", {"n": 2}),
        bound("int n", {"n": 2}),
        bound("int n, int new", {"n": 2}),
        bound("int m", {"n": 2}),
        bound("Tensor n", {"n": 2}),
    ],
    "errors": [measure_error(it, ones) for it in (ones, ones * 1.25, spoilt, ones * torch.nan, ones[0])],
}))
"""
FAMILIES_BY_GPU = {
    "86": "core moe marlin marlin_moe hadacore fa2 gdn_decode cutlass_int8_sm80",
    "89": "cutlass_sm89",
    "90": "sm90_fused cutlass_moe_data fa3 flashmla machete w4a8 cutlass_sm90 cutlass_moe_sm90",
    "100": "cutlass_fp8_sm100 cutlass_moe_sm100 cutlass_mla fp4_quant_sm100 nvfp4_sm100 fp4_moe_sm100",
    "121": "kda_decode flashkda cutlass_fp8_sm120 fp4_quant nvfp4_sm120 fp4_moe_sm120",
}
REHEARSED = " ".join(FAMILIES_BY_GPU.values()).split()
# docs/rehearsing.md says why.
WITHOUT_A_CASE = {"multicast", "deepselect", "sm100_fused"}
GONE_FROM_THE_RELEASE = ["marlin_fp8", "allspark"]

# Enough of torch to reach the start of a case.
HOLLOW_TORCH = """
import os, subprocess, types
__version__, version = "2.14.0", types.SimpleNamespace(cuda=os.environ.get("TORCH_CUDA"))
cuda = types.SimpleNamespace(get_device_properties=lambda _: types.SimpleNamespace(name="Card", major=MAJOR, minor=0))
bfloat16, nn = None, types.SimpleNamespace(functional=None)
def manual_seed(_):
    subprocess.run(["sleep", os.environ["NAP"]])
"""
METADATA = "Metadata-Version: 2.1\nName: vllm\nVersion: 0.35.0\n"


@pytest.fixture(scope="module")
def stand_in(x86, tmp_path_factory):
    """The variables that put the stand-in in place of the driver and the runtime."""
    folder = tmp_path_factory.mktemp("cuda")
    include = x86.toolchain.cuda_target / "include"
    headers = (include / "cuda_runtime_api.h").read_text() + (include / "cuda.h").read_text()
    rest = sorted(set(re.findall(r"(?:cudaError_t CUDARTAPI|CUresult CUDAAPI|#define cu\w+) +(cu\w+)", headers)))
    weak = "".join(
        f'int {name}() __attribute__((weak, alias("succeed")));\n' for name in sorted({*rest, "cuGetProcAddress_v2"})
    )
    write_files(folder, {"cuda.cpp": STAND_IN, "rest.cpp": f'extern "C" {{\nint succeed() {{ return 0; }}\n{weak}}}'})
    library = folder / "libcuda.so.1"
    sources = folder.glob("*.cpp")
    flags = ["-shared", "-fPIC", "-std=c++20", f"-I{include}", "-Wl,-soname,libcuda.so.1", "-static-libgcc"]
    x86.run(x86.toolchain.gnu("g++"), *flags, *sources, "-ldl", "-o", library)
    return {"LD_PRELOAD": str(library), "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def site(cache, tmp_path_factory):
    """The official x86-64 wheel's libraries, as if installed."""
    folder = tmp_path_factory.mktemp("site")
    with zipfile.ZipFile(Index(cache).fetch_wheel("vllm", "0.36.0", "x86_64")) as wheel:
        wheel.extractall(folder, [name for name in wheel.namelist() if is_binary(name) or name.endswith("METADATA")])
    yield folder
    shutil.rmtree(folder)


def rehearse_cases(x86, stand_in, site, plan):
    command = [x86.toolchain.python, "-I", "-B", "-c", REHEARSAL, PACKAGE / "smoke", site, json.dumps(plan)]
    done = subprocess.run(command, env=make_environment() | stand_in, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = {}
    for word, _, rest in (line.partition(" ") for line in done.stdout.splitlines()):
        if word == "case":
            case = found[rest] = {"families": set(), "kernels": set()}
        elif word == "launch":
            library, kernel = rest.rsplit(" ", 1)
            case["kernels"].add(unmangle(kernel))
            case["families"].add(read_families().classify_kernels(library, [kernel])[0].name)
        elif word == "answer":
            case["outcome"] = judge(Reply(json.loads(rest), "", ()))
        elif word == "facts":
            found["facts"] = json.loads(rest)
    return found


@pytest.fixture(scope="module")
def rehearsal(x86, stand_in, site):
    plan = {sm: names.split() for sm, names in FAMILIES_BY_GPU.items()}
    plan["121"] += GONE_FROM_THE_RELEASE
    return rehearse_cases(x86, stand_in, site, plan)


@pytest.mark.release
def test_flashmla_on_a_b200_launches_only_what_that_gpu_has(x86, stand_in, site):
    case = rehearse_cases(x86, stand_in, site, {"100": ["flashmla"]})["flashmla"]
    assert [check.name for check in case["outcome"].checks] == ["sparse_prefill_fwd"], case["outcome"]
    assert "flashmla" in case["families"]


@pytest.fixture
def on_stand_in(x86, stand_in):
    def run(*arguments, **variables):
        return kiln("smoke", *arguments, "--python", x86.toolchain.venv, "--json", env=stand_in | variables)

    return run


@pytest.fixture
def on_hollow_torch(tmp_path):
    def run(*arguments, major=9, **variables):
        torch = HOLLOW_TORCH.replace("MAJOR", str(major))
        write_files(tmp_path, {"torch.py": torch, "vllm/__init__.py": "", "vllm-0.35.0.dist-info/METADATA": METADATA})
        env = {"PYTHONPATH": str(tmp_path), "TORCH_CUDA": "13.0", **variables}
        return kiln("smoke", "--python", sys.executable, *arguments, env=env)

    return run


@pytest.mark.release
@pytest.mark.parametrize("family", REHEARSED)
def test_vllm_accepts_the_case_and_launches_a_kernel_of_its_family(rehearsal, family):
    outcome = rehearsal[family]["outcome"]
    assert family in rehearsal[family]["families"], outcome
    assert (outcome.status, outcome.reason) == ("failed", "its result differs from torch's")
    # Kernels that do nothing must fail every comparison.
    assert {check.name for check in outcome.checks if not check.describe_fault()} <= {"fp32_router_gemm"}


@pytest.mark.release
def test_fa2_launches_the_paged_kernel_that_vllm_serves_with(rehearsal):
    assert rehearsal["fa2"]["kernels"] >= {"flash_fwd_kernel", "flash_fwd_splitkv_kernel"}


@pytest.mark.release
def test_both_halves_of_the_fp4_moe_are_run(rehearsal):
    checks = rehearsal["fp4_moe_sm100"]["outcome"].checks
    assert [check.name for check in checks] == ["cutlass_mxfp4_group_mm", "cutlass_fp4_group_mm"]


@pytest.mark.release
def test_every_family_of_every_profile_has_a_rehearsed_case(rehearsal):
    needed = {name for profile in read_profiles() for name in profile.families} - WITHOUT_A_CASE
    assert set(rehearsal["facts"]["cases"]) == {*needed, "load"} == {*REHEARSED, *GONE_FROM_THE_RELEASE, "load"}


@pytest.mark.release
@pytest.mark.parametrize("family", GONE_FROM_THE_RELEASE)
def test_a_case_that_the_release_has_no_op_for_is_not_run(rehearsal, family):
    outcome = rehearsal[family]["outcome"]
    assert outcome.status == "not-run"
    assert "have no op _C::" in outcome.reason


@pytest.mark.release
def test_arguments_bind_by_name_or_the_case_is_not_run(rehearsal):
    assert rehearsal["facts"]["bound"] == [
        {"n": 2, "bias": None, "old": 1},
        {"n": 2},
        "in this release x::op also needs new",
        "in this release x::op has no argument n",
        "in this release x::op takes n as Tensor",
    ]


@pytest.mark.release
def test_one_bad_element_is_enough(rehearsal):
    assert rehearsal["facts"]["errors"] == [0, 0.25, 1, float("inf"), float("inf")]


@pytest.mark.release
def test_a_crash_a_failed_launch_and_a_wrong_answer_do_not_hide_a_pass(on_stand_in, site):
    faults = {"SEGFAULT_IN": "hadamard", "NO_IMAGE_FOR": "marlin_repack"}
    result = on_stand_in(site, "-f", "Hadacore,marlin", "-f", "load", "-f", "sm90-fused", SM="120", **faults)
    assert (result.code, result.json["ok"], result.json["profile"]) == (1, False, "rtx-blackwell")
    assert result.statuses() == {"hadacore": "crashed", "marlin": "failed", "load": "failed", "sm90_fused": "passed"}
    crash, launch, wrong = result.errors()
    assert "SIGSEGV" in crash["message"]
    assert "calling _C::hadacore_transform" in crash["evidence"]
    assert re.match(r"marlin: _C::gptq_marlin_repack: .*no kernel image", launch["message"])
    # The stand-in takes a container only from its first byte and when loading is eager, so `load` got past that.
    assert wrong["message"] == "load: its result differs from torch's."
    checks = result.json["families"]["load"]["checks"]
    assert {"rms_norm", "moe_sum", "varlen_fwd"} <= {check["name"] for check in checks}


@pytest.mark.release
def test_load_allows_no_binary_only_where_a_container_has_none_for_the_gpu(on_stand_in, site):
    [finding] = on_stand_in(site, "-f", "load", SM="120", MODULE_STATUS="209").errors()
    refused, total = re.fullmatch(r"load: the driver refuses (\d+) of (\d+) containers\.", finding["message"]).groups()
    assert 0 < int(refused) < int(total)


def test_no_gpu_is_a_clear_error(x86):
    result = kiln("smoke", "--python", x86.toolchain.python, "--json", env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.code == 2
    assert "finds no GPU" in result.errors("bad-input")[0]["message"]


def test_a_hang_is_stopped_with_all_that_it_started(on_hollow_torch):
    nap = f"600.{os.getpid()}"
    result = on_hollow_torch("-f", "core,multicast", "--timeout", "3", "--json", NAP=nap)
    assert result.code == 1
    assert result.statuses() == {"core": "timed-out", "multicast": "not-run"}
    assert result.json["families"]["multicast"]["reason"] == "there is no case for it"
    assert not [process for process in psutil.process_iter(["cmdline"]) if process.info["cmdline"] == ["sleep", nap]]


def test_a_family_that_vllm_refuses_is_not_run_and_a_run_of_nothing_fails(on_hollow_torch):
    result = on_hollow_torch("-f", "cutlass_mla", major=11)
    assert result.code == 1
    assert re.search(r"cutlass_mla +not-run", result.out)
    assert "accepts compute capability 10.x only" in result.out
    assert "No case ran." in result.out


@pytest.mark.parametrize(
    ("arguments", "setting", "words"),
    [
        ([], {"TORCH_CUDA": ""}, "built without CUDA"),
        ([], {"PYTHONPATH": ""}, "cannot import torch"),
        ([], {"major": 7}, "compute capability 7.0, and no shipped profile"),
        (["--profile", "thor"], {}, "the profile thor is for 11.0"),
        (["--family", "marlim"], {}, "Did you mean 'marlin'?"),
        (["missing.whl"], {}, "missing.whl does not exist"),
        (["--python", "/missing/python"], {}, "is not a Python or an environment"),
        (["--python", "/bin/false"], {}, "ended with status 1"),
    ],
)
def test_bad_input_names_its_cause(on_hollow_torch, arguments, setting, words):
    result = on_hollow_torch(*arguments, **setting)
    assert result.code == 2
    assert words in result.err


@pytest.mark.parametrize(
    ("capability", "cuda", "profile"),
    [("8.7", "12.6", "orin-jp6"), ("8.7", "13.2", "orin"), ("10.1", "12.9", "thor"), ("12.1", "13.0", "spark")],
)
def test_the_gpu_picks_the_profile(capability, cuda, profile):
    assert choose_profile(TorchGpu(name="", capability=capability, torch="", torch_cuda=cuda), None).name == profile


def test_the_child_is_python_3_10_and_imports_only_the_standard_library():
    trees = [ast.parse(file.read_text(), feature_version=(3, 10)) for file in (PACKAGE / "smoke/ongpu").glob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    assert "ctypes" in imported
    assert {name.partition(".")[0] for name in imported} <= sys.stdlib_module_names - {"tomllib"}
