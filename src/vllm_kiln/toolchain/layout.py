"""Where each tool of a provisioned toolchain is, and the settings that select it."""

from dataclasses import dataclass
from pathlib import Path

from vllm_kiln.base.files import Subpath
from vllm_kiln.records.pins import ToolchainPins

_CUDA_TARGETS = {"x86_64": "x86_64-linux", "aarch64": "sbsa-linux"}


def quote_for_cmake(value: object) -> str:
    return f"[==[{value}]==]"


@dataclass(frozen=True)
class Toolchain:
    root: Path
    pins: ToolchainPins

    compilers = Subpath("root", "compilers")
    venv = Subpath("root", "venv")
    python = Subpath("venv", "bin/python")
    target_packages = Subpath("root", "target-packages")
    target_python = Subpath("root", "target-python")
    cuda = Subpath("root", "cuda")
    nvcc = Subpath("cuda", "bin/nvcc")
    torch = Subpath("target_packages", "torch")
    compat_object = Subpath("root", "compat.o")

    @property
    def cuda_target(self) -> Path:
        return self.cuda / "targets" / _CUDA_TARGETS[self.pins.target_cpu]

    @property
    def python_include(self) -> Path:
        return self.target_python / f"include/python{self.pins.python}"

    @property
    def libpython(self) -> Path:
        return self.target_python / f"lib/libpython{self.pins.python}.so"

    @property
    def triple(self) -> str:
        return f"{self.pins.target_cpu}-conda-linux-gnu"

    def gnu(self, tool: str) -> Path:
        return self.compilers / "bin" / f"{self.triple}-{tool}"

    def list_library_folders(self) -> list[Path]:
        """List where the target's torch, CUDA and system libraries are."""
        sysroot = self.compilers / self.triple / "sysroot"
        cuda = self.cuda_target / "lib"
        gcc = self.compilers.glob(f"lib/gcc/{self.triple}/*")
        return [self.torch / "lib", cuda, cuda / "stubs", sysroot / "lib64", *gcc]

    def environment(self) -> dict[str, str]:
        # The program itself, since the package's script starts a Python for each call.
        cmake = self.venv / f"lib/python{self.pins.python}/site-packages/cmake/data/bin"
        folders = (cmake, self.venv / "bin", self.cuda / "bin", self.compilers / "bin", "/usr/bin", "/bin")
        return {
            "PATH": ":".join(map(str, folders)),
            "CUDA_HOME": str(self.cuda),
            "CUDA_TOOLKIT_ROOT": str(self.cuda),
            "NVCC_CCBIN": str(self.gnu("g++")),
            "CC": str(self.gnu("gcc")),
            "CXX": str(self.gnu("g++")),
            # For the launcher: the nvcc of CUDA 12.6 and 12.8 has no --frandom-seed.
            **({"KILN_NVCC_LACKS_SEED": "1"} if self.pins.cuda.major < 13 else {}),
        }

    def cmake_settings(self) -> dict[str, object]:
        settings: dict[str, object] = {
            "CMAKE_C_COMPILER": self.gnu("gcc"),
            "CMAKE_CXX_COMPILER": self.gnu("g++"),
            "CMAKE_CUDA_HOST_COMPILER": self.gnu("g++"),
            "CUDA_TOOLKIT_ROOT_DIR": self.cuda,
            "CUDAToolkit_ROOT": self.cuda,
            "Torch_DIR": self.torch / "share/cmake/Torch",
            "Caffe2_DIR": self.torch / "share/cmake/Caffe2",
            "Python_INCLUDE_DIR": self.python_include,
        }
        if self.pins.own:
            # The user's libraries may need a newer glibc than the sysroot's, which CMake's test programs link with.
            settings["CMAKE_EXE_LINKER_FLAGS"] = "-Wl,--allow-shlib-undefined"
        if self.pins.cross:
            settings |= {"CMAKE_SYSTEM_NAME": "Linux", "CMAKE_SYSTEM_PROCESSOR": self.pins.target_cpu}
        return settings
