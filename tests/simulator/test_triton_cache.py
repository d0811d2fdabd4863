"""Triton's cache in a rehearsal, with the real Triton of the x86-64 toolchain."""

import subprocess

import pytest
from support import write_files

from vllm_kiln.base.process import get_host_cpu, make_environment
from vllm_kiln.simulator import inside

pytestmark = pytest.mark.skipif(get_host_cpu() != "x86_64", reason="runs an x86-64 Triton")
CODE = """
import runpy, sys
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.build import compile_module_from_src

@triton.jit
def clear(start):
    triton.language.store(start, 0)

runpy.run_path(sys.argv[1])["share_triton_kernels"](sys.argv[2])
triton.knobs.compilation.listener = lambda **facts: print("hit" if facts["cache_hit"] else "miss")
triton.compile(triton.compiler.ASTSource(clear, {"start": "*i32"}), GPUTarget("cuda", 86, 32))
source = 'static PyModuleDef m = {PyModuleDef_HEAD_INIT, "m"}; PyMODINIT_FUNC PyInit_m() {return PyModule_Create(&m);}'
print(compile_module_from_src("#include <Python.h>\\n" + source, "m").__name__)
"""


def test_environments_share_kernels_and_each_must_compile_its_own_c(x86, tmp_path):
    write_files(tmp_path, {"start.py": CODE})

    def start(home, compiler):
        command = [x86.toolchain.python, tmp_path / "start.py", f"{inside.__path__[0]}/stand_ins.py", tmp_path / "all"]
        variables = make_environment() | {"HOME": str(tmp_path / home), "CC": str(compiler)}
        return subprocess.run(command, env=variables, capture_output=True, text=True, check=False).stdout.split()

    assert start("sound", x86.toolchain.gnu("gcc")) == ["miss", "m"]
    assert start("broken", "/bin/false") == ["hit"]
    assert start("sound", "/bin/false") == ["hit", "m"]
