"""A compile and link in seconds that fails wherever the toolchain would fail the long build."""

import tempfile
from pathlib import Path

from vllm_kiln.base.errors import BuildError
from vllm_kiln.base.process import make_environment, run
from vllm_kiln.cache.kinds import NOTES
from vllm_kiln.gpus.target import Target
from vllm_kiln.kernels.elf import read_library
from vllm_kiln.kernels.linkage import Providers
from vllm_kiln.kernels.portability import check_portability
from vllm_kiln.toolchain.layout import Toolchain

_SOURCE = """\
#include <Python.h>
#include <cuda.h>
#include <cuda/std/type_traits>
#include <cuda_bf16.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <iostream>
#include <sstream>

__global__ void probe(__nv_bfloat16* x) { x[threadIdx.x] = __float2bfloat16(rsqrtf(threadIdx.x)); }

extern "C" PyObject* launch(__nv_bfloat16* x) noexcept {
  std::ostringstream text;
  text << aoti_torch_device_type_cuda() << cuInit(0);
  std::cout << text.str();
  probe<<<1, 32>>>(x);
  return PyLong_FromLong(cudaGetLastError());
}
"""


def make_providers(toolchain: Toolchain) -> Providers:
    torch = toolchain.pins.versions()["torch"]
    return Providers(tuple(toolchain.list_library_folders()), torch, (toolchain.libpython,), complete=True)


def probe(toolchain: Toolchain, target: Target) -> None:
    remedy = f"Delete {toolchain.root} and run the same command again; if you passed --cuda, try without it."
    if toolchain.pins.own:
        remedy = "Check what --python and --cuda-home name with `vllm-kiln doctor`, or build without them."
    env = make_environment() | toolchain.environment()
    # The most specific arch: a compiler that knows it knows the plain one too.
    arch = max((target.archs.core, *target.archs.cutlass), key=lambda arch: arch.suffix)
    # A toolchain never changes, and a change in the user's files makes a new one, so one pass holds.
    if (passed := toolchain.root / NOTES / f"probed-{arch.sm}").exists():
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "probe.cu").write_text(_SOURCE)
        compile_: list[str | Path] = [toolchain.nvcc, "-std=c++20", "-O2", "-Xcompiler=-fPIC", "-c", "probe.cu"]
        compile_ += [arch.gencode, "-I", toolchain.python_include, "-I", toolchain.torch / "include"]
        run(compile_, f"The toolchain cannot compile for {arch.sm}", remedy, env, folder)
        link: list[str | Path] = [toolchain.gnu("g++"), "-shared", "probe.o", toolchain.compat_object, "-o", "probe.so"]
        link += [f"-L{path}" for path in toolchain.list_library_folders()[:3]]
        run([*link, "-ltorch", "-ltorch_cpu", "-lcudart", "-lcuda"], "The toolchain cannot link", remedy, env, folder)
        library = read_library("the probe", folder / "probe.so")
    made = (library.cpu, [image.arch for container in library.containers for image in container.images])
    if made != (target.profile.cpu, [arch]):
        raise BuildError(f"Asked for {target.profile.cpu} and {arch.sm}, the toolchain made {made}.", remedy)
    if findings := list(check_portability([library])):
        raise BuildError("The toolchain makes libraries that would not load on the target.", remedy, findings)
    passed.parent.mkdir(exist_ok=True)
    passed.touch()
