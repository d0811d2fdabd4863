"""What a lock keeps of each tool and source."""

import hashlib
import os
from collections.abc import Iterable
from typing import Literal, Self

from pydantic import Field

from vllm_kiln.base.values import Frozen, Minor, MinorField, is_unset
from vllm_kiln.wheels.package import PythonPackage

CutlassRoute = Literal["pinned", "bundled"]
# "none" serves a plan or a benchmark of vLLM's own sources. No wheel is made that way.
ExternalsChoice = Literal["release", "source", "none"]
# "mixed" has some projects from official wheels, and compiles others.
ExternalsRoute = Literal[ExternalsChoice, "mixed"]

OwnTool = Literal["torch", "python", "nvcc"]


class CondaPackage(Frozen):
    name: str
    version: str
    build: str
    subdir: str
    file: str
    sha256: str


class OwnPin(Frozen):
    """This pins a tool of the user's. It has no path, since another machine may have the tool elsewhere."""

    name: OwnTool
    version: str
    sha256: str

    @classmethod
    def of(cls, name: OwnTool, version: str, facts: Iterable[str]) -> Self:
        return cls(name=name, version=version, sha256=hashlib.sha256(os.fsencode("\n".join(facts))).hexdigest())

    def __str__(self) -> str:
        return f"{self.name} {self.version} (files {self.sha256[:12]})"


class ToolchainPins(Frozen):
    host_cpu: str
    target_cpu: str
    python: MinorField
    # The CUDA in the wheel's name: torch's, unless the user chose the compiler's.
    cuda: MinorField
    compilers: tuple[CondaPackage, ...]
    build_packages: tuple[PythonPackage, ...]
    cuda_compiler: tuple[PythonPackage, ...]
    target_packages: tuple[PythonPackage, ...]
    target_python: tuple[CondaPackage, ...]
    # What the user brought, in place of packages above. Written only if any: the digest names the toolchain's folder.
    own: tuple[OwnPin, ...] = Field((), exclude_if=is_unset)

    @property
    def cross(self) -> bool:
        return self.host_cpu != self.target_cpu

    @property
    def nvcc_series(self) -> Minor:
        return Minor.parse(self.versions()["nvcc"])

    def hash_compilers(self) -> str:
        """Hash the programs that make an object. ccache hashes the headers itself."""
        gnu = [pin.sha256 for pin in self.compilers if pin.name.startswith(("gcc_impl", "gxx_impl", "binutils_impl"))]
        others = [*(pin.format_requirement() for pin in self.cuda_compiler), *(pin.sha256 for pin in self.own)]
        return hashlib.sha256(repr((gnu, others)).encode()).hexdigest()

    def versions(self) -> dict[str, str]:
        found = {package.name.partition("_impl_")[0]: package.version for package in self.compilers}
        found |= {package.name: package.version for package in (*self.build_packages, *self.cuda_compiler)}
        found = {name.removeprefix("nvidia-cuda-"): version for name, version in found.items()}
        found |= {pin.name: pin.version for pin in self.own}
        return {name: found[name] for name in ("python", "torch", "nvcc", "gxx", "cmake", "ninja", "ccache")}


class CutlassPin(Frozen):
    route: CutlassRoute
    origin: str
    revision: str


class ExternalPin(Frozen):
    """`origin` is URL@REF and `revision` its commit; or "folder", and the SHA-256 of its files."""

    name: str
    origin: str
    revision: str
