"""The C++ compiler that nvcc will be given, and what each CUDA release accepts."""

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from vllm_kiln.base.values import Minor
from vllm_kiln.host.environment import Environment, ask, summarise_output

_NEWEST_GCC = ((Minor(13, 0), 15), (Minor(12, 8), 14), (Minor(12, 4), 13), (Minor(0, 0), 12))
_PRINT_MACROS = ("-x", "c++", "-dM", "-E", "-include", "cstddef", "-include", "features.h", os.devnull)
_SETTINGS = ("PATH", "LIBRARY_PATH", "LD_LIBRARY_PATH")


@dataclass(frozen=True)
class HostCompiler:
    command: tuple[str, ...]
    settings: Mapping[str, str]
    # None for clang.
    gcc: int | None = None
    # Of the headers that it reads, which a sysroot can make older than the machine's.
    glibc: Minor | None = None
    trouble: str = ""

    def has_library(self, library: str) -> bool:
        return ask([*self.command, f"-print-file-name={library}"], self.settings).stdout.startswith("/")

    def __str__(self) -> str:
        return shlex.join(self.command)


def probe_compiler(variables: Mapping[str, str]) -> HostCompiler:
    # FlashInfer and torch pass CC as nvcc's -ccbin, which outranks NVCC_CCBIN.
    chosen = variables.get("CC", "").strip() or variables.get("NVCC_CCBIN", "").strip() or "gcc"
    if Path(chosen).is_absolute() and Path(chosen).is_dir():
        chosen = f"{chosen}/gcc"
    command = (chosen,) if Path(chosen).is_file() else tuple(chosen.split())
    settings = {name: variables[name] for name in _SETTINGS if name in variables}
    result = ask([*command, *_PRINT_MACROS], settings)
    if result.returncode:
        return HostCompiler(command, settings, trouble=summarise_output(result))
    macros = {name: int(value) for name, value in re.findall(r"^#define (\w+) (\d+)$", result.stdout, re.MULTILINE)}
    glibc = Minor(2, macros["__GLIBC_MINOR__"]) if "__GLIBC_MINOR__" in macros else None
    return HostCompiler(command, settings, None if "__clang__" in macros else macros.get("__GNUC__"), glibc)


def find_own_compilers(environment: Environment) -> dict[str, str]:
    """Give the variables that select the GCC that `install` put in the environment, if it did."""
    gxx = next(environment.extras.glob("base/bin/*-conda-linux-gnu-g++"), None)
    return {"CC": str(gxx).removesuffix("g++") + "gcc", "CXX": str(gxx), "NVCC_CCBIN": str(gxx)} if gxx else {}


def find_newest_gcc(cuda: Minor) -> int:
    """Find the newest GCC that this CUDA accepts, for when no toolkit is at hand to say so itself."""
    return next(gcc for since, gcc in _NEWEST_GCC if cuda >= since)


def has_glibc_clash(glibc: Minor | None, cuda: Minor) -> bool:
    """Say whether CUDA's headers contradict the math functions that glibc 2.41 and 2.42 added."""
    return glibc is not None and cuda < Minor(13, 2) and glibc >= Minor(2, 42 if cuda.major >= 13 else 41)
