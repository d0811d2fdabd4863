"""The user's CUDA toolkit, in NVIDIA's, conda's or pip's layout: read, checked, and linked into a toolchain."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.files import Subpath, hash_file
from vllm_kiln.base.values import Minor
from vllm_kiln.gpus.target import Target
from vllm_kiln.host.environment import ask, summarise_output
from vllm_kiln.host.toolkits import Toolkit
from vllm_kiln.kernels.elf import read_library
from vllm_kiln.records.pins import OwnPin
from vllm_kiln.toolchain.layout import Toolchain

# By name, since a conda environment's bin/ also holds a Python and compilers that must not outrank ours.
_PROGRAMS = ("nvcc", "cudafe++", "ptxas", "fatbinary", "nvlink", "crt/link.stub")
_NVVM = ("bin/cicc", "libdevice/libdevice.10.bc")
# What torch's and vLLM's sources ask for, and the conda-forge package that has each.
_PARTS = {
    "include/cuda.h": "cuda-cudart-dev",
    "include/crt/host_config.h": "cuda-crt",
    "include/**/nv/target": "cuda-cccl",
    "include/cublas_v2.h": "libcublas-dev",
    "include/cusparse.h": "libcusparse-dev",
    "include/cusolverDn.h": "libcusolver-dev",
    "lib*/libcublas.so.*": "libcublas-dev",
    "lib*/libnvrtc.so.*": "cuda-nvrtc-dev",
}
_GET_TOOLKIT = "Give --cuda-home a whole toolkit. On JetPack, `sudo apt install cuda-toolkit` fills /usr/local/cuda."


@dataclass(frozen=True)
class OwnToolkit:
    home: Path
    version: str
    # Where nvcc really is: a folder of conda's targets/ only links to it.
    programs: Path
    _pins: dict[str, OwnPin] = field(default_factory=dict)

    nvvm = Subpath("programs.parent", "nvvm")

    @property
    def cuda(self) -> Minor:
        return Minor.parse(self.version)

    @property
    def tools(self) -> list[Path]:
        return [*(self.programs / name for name in _PROGRAMS), *(self.nvvm / name for name in _NVVM)]

    def _find_folders(self, cpu: str) -> tuple[Path, Path]:
        """Find the folders of headers and of libraries."""
        found = []
        for folder in (*sorted(self.home.glob("targets/*")), self.home):
            if runtime := min(filter(Path.is_file, folder.glob("lib*/libcudart.so.*")), default=None):
                found.append(read_library(str(runtime), runtime).cpu)
                if found[-1] == cpu:
                    return folder / "include", runtime.parent
        if not found:
            raise InputError(f"{self.home} has no libcudart.", _GET_TOOLKIT)
        raise InputError(
            f"{self.home} has CUDA's libraries for {found[0]}, and the profile's CPU is {cpu}.",
            f"Build on an {cpu} machine, or copy that machine's folder from under targets/ into {self.home}/targets.",
        )

    def require_fit(self, target: Target) -> None:
        include, _ = self._find_folders(target.profile.cpu)
        if (headers := Toolkit(include.parent, "--cuda-home").header_version) != self.cuda:
            has = f"CUDA {headers}'s headers" if headers else "no cuda_runtime_api.h"
            raise InputError(f"nvcc is {self.cuda}, and {include} has {has}.", _GET_TOOLKIT)
        if missing := [part for part in _PARTS if not any(include.parent.glob(part))]:
            packages = " ".join(dict.fromkeys(_PARTS[part] for part in missing))
            names = ", ".join(Path(part).name.removesuffix(".*") for part in missing)
            raise InputError(f"{self.home} lacks {names}.", f"{_GET_TOOLKIT} With conda, install {packages}.")
        known = ask([self.programs / "nvcc", "--list-gpu-code"]).stdout.split()
        for arch in sorted(target.archs.list_archs()):
            if arch.sm.rstrip("af") not in known:
                raise InputError(
                    f"nvcc {self.version} cannot compile for {arch.sm}: it knows {', '.join(known)}.",
                    f"Give --cuda-home a CUDA {target.profile.platform.driver_cuda} toolkit.",
                )

    def pin(self, cpu: str) -> OwnPin:
        if cpu not in self._pins:
            include, libraries = self._find_folders(cpu)
            facts = [*map(hash_file, self.tools), *(library.name for library in _list_libraries(libraries))]
            headers = (Path(folder, name) for folder, _, names in os.walk(include, followlinks=True) for name in names)
            facts += [f"{hash_file(file)} {file.relative_to(include)}" for file in sorted(headers) if file.is_file()]
            self._pins[cpu] = OwnPin.of("nvcc", self.version, facts)
        return self._pins[cpu]

    def lay_out(self, toolchain: Toolchain) -> None:
        """Link it in the shape of our own toolkit. nvcc looks for the rest beside the name that it is run by."""
        include, libraries = self._find_folders(toolchain.pins.target_cpu)
        home = toolchain.cuda
        target = toolchain.cuda_target
        links = {home / "bin" / name: self.programs / name for name in _PROGRAMS} | {home / "nvvm": self.nvvm}
        links |= {target / "include" / entry.name: entry for entry in include.iterdir()}
        links |= {target / "lib" / library.name: library for library in _list_libraries(libraries)}
        for link, source in links.items():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(source)
        top = f"$(TOP)/{target.relative_to(home)}"
        settings = [
            "TOP = $(_HERE_)/..",
            "CICC_PATH = $(TOP)/nvvm/bin",
            "NVVMIR_LIBRARY_DIR = $(TOP)/nvvm/libdevice",
            "PATH += $(CICC_PATH):$(_HERE_):",
            f'INCLUDES += "-I{top}/include" $(_SPACE_)',
            *([f'SYSTEM_INCLUDES += "-isystem" "{top}/include/cccl" $(_SPACE_)'] if self.cuda.major >= 13 else []),
            f'LIBRARIES =+ $(_SPACE_) "-L{top}/lib/stubs" "-L{top}/lib"',
        ]
        (home / "bin/nvcc.profile").write_text("\n".join(settings) + "\n")


def _list_libraries(folder: Path) -> list[Path]:
    """List CUDA's libraries alone, since in some conda environments they share a folder with a libstdc++."""
    return sorted(file for file in folder.iterdir() if re.match(r"lib(cu(?!rl)|nv)", file.name) and file.is_file())


def open_toolkit(path: Path) -> OwnToolkit:
    home = path.resolve()
    nvcc = home / "bin/nvcc"
    if not nvcc.is_file():
        raise InputError(f"There is no nvcc at {path / 'bin/nvcc'}.", _GET_TOOLKIT)
    if not (version := Toolkit(home, "--cuda-home").nvcc_version):
        said = summarise_output(ask([nvcc, "--version"]))
        raise InputError(f"{nvcc} does not run here: {said}.", "Give a toolkit for this machine's CPU.")
    toolkit = OwnToolkit(home, version, nvcc.resolve().parent)
    for program in toolkit.tools:
        if not program.is_file():
            raise InputError(f"nvcc needs {program}, which does not exist.", _GET_TOOLKIT)
    return toolkit
