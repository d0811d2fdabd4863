"""Linking a library whose kernels were left out."""

import subprocess
import sys

import pytest

from vllm_kiln.kernels.elf import read_library
from vllm_kiln.pipeline.workspace import stub_linker

# As Marlin does, it picks among kernels that other units instantiate.
PICKER = """
    template <int> __global__ void kernel(int*);
    void absent();
    extern "C" void* pick(int number) {
      if (number < 0) absent();
      return (void*)(number == 0 ? kernel<0> : number == 1 ? kernel<1> : kernel<2>);
    }
"""
KEPT = "template <int N> __global__ void kernel(int* out) { *out = N; } template __global__ void kernel<0>(int*);"


@pytest.mark.parametrize("cpu", ["arm", "x86"])
def test_kernels_that_a_kept_unit_points_at_become_stubs(cache, request, tmp_path, cpu):
    compiler = request.getfixturevalue(cpu)
    objects = [compiler.unit(source, "sm_80", "-static-global-template-stub=false") for source in (PICKER, KEPT)]
    folders = [f"-L{folder}" for folder in compiler.toolchain.list_library_folders()[:2]]
    link = [compiler.toolchain.gnu("g++"), "-shared", *objects, *folders, "-lcudart", "-o", tmp_path / "a.so"]
    subprocess.run([sys.executable, stub_linker.__file__, "marlin", *link], check=True)
    stubbed = (tmp_path / "a.so.left-out.cpp").read_text()
    assert [f"kernelILi{number}E" in stubbed for number in range(3)] == [False, True, True]
    imports = [symbol.name for symbol in read_library("a.so", tmp_path / "a.so").imports]
    assert not [name for name in imports if "kernel" in name or "absent" in name]
