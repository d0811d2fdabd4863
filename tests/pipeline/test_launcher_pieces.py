"""The instances of a source's launcher, compiled in pieces."""

import subprocess
import zipfile
from dataclasses import replace

from support import kiln, write_files

from vllm_kiln.kernels.elf import read_library
from vllm_kiln.records.stored import read_lock
from vllm_kiln.workflows.bench.sides import digest_kernels

ROUTER = "csrc/fp32_router_gemm.cu"
MINIMAX = "csrc/fused_minimax_m3_qknorm_rope_kv_insert_kernel.cu"
# Each launcher appends a digit that tells which instance ran.
SOURCES = {
    ROUTER: """
template <class T, int N> __global__ void instance(T* x) { for (int i = 0; i < N; ++i) x[i] *= x[N]; }
template <class T, int N> static void launchFp32RouterGemm(long& digits, T* x) {
  digits = digits * 10 + N;
  instance<T, N><<<1, 1>>>(x);
}
extern "C" long route() {
  long digits = 0;
  launchFp32RouterGemm<float, 1>(digits, nullptr);
  launchFp32RouterGemm<float, 2>(digits, nullptr);
  launchFp32RouterGemm<float, 3>(digits, nullptr);
  return digits;
}
""",
    MINIMAX: """
namespace vllm::minimax_m3_fused_ops {
enum class Kind { plain, packed };
template <class T, class U, Kind kind, bool wide> __global__ void instance(T* x, U* y) { *x = y[wide + 2 * int(kind)]; }
template <class T, class U, Kind kind, bool wide = false> void launchFusedMiniMaxM3(long* digits) {
  *digits = *digits * 10 + sizeof(U) + int(kind) + 4 * wide;
  instance<T, U, kind, wide><<<1, 1>>>(nullptr, nullptr);
}
}
extern "C" long fuse() {
  using Kind = vllm::minimax_m3_fused_ops::Kind;
  long digits = 0;
  vllm::minimax_m3_fused_ops::launchFusedMiniMaxM3<float, char, Kind::plain>(&digits);
  vllm::minimax_m3_fused_ops::launchFusedMiniMaxM3<float, short, Kind::packed>(&digits);
  vllm::minimax_m3_fused_ops::launchFusedMiniMaxM3<float, float, Kind::plain, true>(&digits);
  return digits;
}
""",
}
CALL = "import ctypes, sys, torch; library = ctypes.CDLL(sys.argv[1]); print(library.route(), library.fuse())"


def test_each_call_reaches_its_instance_which_has_the_same_code_as_where_pieces_fail(
    profiles, x86, x86_wheel, toy, tmp_path
):
    with (toy / "CMakeLists.txt").open("a") as lists:
        lists.write(f'gencode("{ROUTER};{MINIMAX}" 8.6)\ntarget_sources(_C PRIVATE {ROUTER} {MINIMAX})\n')
        lists.write(f"set_property(SOURCE {ROUTER} {MINIMAX} APPEND PROPERTY COMPILE_OPTIONS -std=c++17)\n")
    options = ["--profile", profiles["ampere"], "--vllm", toy, "--release-wheel", x86_wheel, "--cutlass", "bundled"]

    def built(name, sources):
        write_files(toy, sources)
        result = kiln("build", *options, "--out", tmp_path / name, "--json")
        assert result.code == 0, result.err
        file = tmp_path / name / zipfile.ZipFile(result.json["wheel"]).extract("vllm/_C.abi3.so", tmp_path / name)
        library = read_library("_C", file)
        boxes = (digest_kernels(replace(library, containers=(box,))) for box in library.containers)
        instances = ({kernel for kernel in box if "instance" in kernel.name} for box in boxes)
        return result, file, list(filter(None, instances))

    _, library, pieces = built("pieces", SOURCES)
    called = subprocess.run([x86.toolchain.python, "-c", CALL, library], capture_output=True, text=True)
    assert called.stdout == "123 138\n", called.stderr
    assert (len(pieces) > len(SOURCES), sum(map(len, pieces))) == (True, 6)

    result, _, whole = built("whole", {MINIMAX: SOURCES[MINIMAX].replace("minimax_m3_fused_ops", "moved")})
    assert "The patch 'split-long-units' is left out, since csrc/pieces/" in result.err
    assert "split-large-gemms" in [patch.name for patch in read_lock(tmp_path / "whole/kiln.lock").compilation.patches]
    assert len(whole) == len(SOURCES)
    whole_code, split_code = (sorted(kernel.code for box in boxes for kernel in box) for boxes in (whole, pieces))
    assert whole_code == split_code
