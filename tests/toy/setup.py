import os
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NAMES = ["_C", "_moe_C", "vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C"]


class CMakeBuild(build_ext):
    def cmake(self, *arguments):
        subprocess.run(["cmake", *arguments], cwd=self.build_temp, check=True)

    def configure(self, ext):
        self.cmake(
            *(Path(__file__).absolute().parent, "-GNinja", "-DCMAKE_BUILD_TYPE=RelWithDebInfo"),
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DCMAKE_CUDA_COMPILER={os.environ['CUDA_HOME']}/bin/nvcc",
            *os.environ["CMAKE_ARGS"].split(),
        )

    def build_extensions(self):
        self.configure(self.extensions[0])
        targets = [ext.name.rpartition(".")[2] for ext in self.extensions]
        self.cmake("--build", ".", "-j", os.environ["MAX_JOBS"], "--target", *targets)
        self.cmake("--install", ".", "--prefix", Path(self.build_lib).absolute())


setup(
    version=os.environ["VLLM_VERSION_OVERRIDE"],
    ext_modules=[Extension(f"vllm.{name}", [], py_limited_api=True) for name in NAMES],
    cmdclass={"build_ext": CMakeBuild},
)
