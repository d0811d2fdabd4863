"""Kernel families: how each is recognised, and what it means to a user."""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

from packaging.specifiers import SpecifierSet
from pydantic import AfterValidator, Field

from vllm_kiln.base.documents import read_builtin
from vllm_kiln.base.values import Frozen, unset
from vllm_kiln.policy.arch import Arch, ArchField
from vllm_kiln.policy.known import known

CORE = "core"
MOE = "moe"
HELPERS = "helpers"
UNKNOWN = "unknown"

Releases = Annotated[str, AfterValidator(lambda text: str(SpecifierSet(text)))]


def covers(releases: str, vllm: str) -> bool:
    return SpecifierSet(releases).contains(vllm, prereleases=True)


class Refusal(Frozen):
    """Host code that will not use a family on a GPU, although the kernels are there."""

    gpus: tuple[ArchField, ...]
    vllm: Releases = ""
    reason: str
    unless_patch: str | None = None

    def applies(self, gpu: Arch, vllm: str) -> bool:
        return gpu.capability in {arch.capability for arch in self.gpus} and covers(self.vllm, vllm)


class Family(Frozen):
    name: str
    title: str
    kernel: re.Pattern[str] | None = None
    library: re.Pattern[str] | None = None
    source: re.Pattern[str] | None = None
    gemm: re.Pattern[str] | None = None
    arch_set: Literal["core", "cutlass", "fa2", "fa3", "marlin"] = "core"
    external: bool = False
    whole_unit: bool = False
    releases: Releases = ""
    ops: tuple[str, ...] = ()
    refused: tuple[Refusal, ...] = ()
    # The quantisation formats that it computes. A family with none is always built.
    formats: tuple[str, ...] = Field((), exclude_if=unset)
    fallback_formats: tuple[str, ...] = Field((), exclude_if=unset)
    experts_only: bool = Field(False, exclude_if=unset)
    kept_with: tuple[str, ...] = Field((), exclude_if=unset)
    # The compute capabilities for which vLLM's dispatch picks it, whatever a profile lists.
    called_on: Releases = Field("", exclude_if=unset)

    def knows_kernel(self, name: str) -> bool:
        """False for a kernel that is in this family only because it lies in its library."""
        return self.name not in (CORE, MOE) or known().has_kernel(name) or _found(self.kernel, name)

    def refusal(self, gpu: Arch, vllm: str | None, patches: Collection[str] = ()) -> str | None:
        rules = (rule for rule in self.refused if rule.unless_patch not in patches)
        return next((rule.reason for rule in rules if vllm and rule.applies(gpu, vllm)), None)


class Feature(Frozen):
    """What a user asks for. `fallback` serves it on a GPU that has none of `families`."""

    name: str
    families: tuple[str, ...]
    fallback: tuple[str, ...] = ()


class Project(Frozen):
    """An external project with no kernel library of its own, and the GPUs on which vLLM uses it."""

    name: str
    gpu_majors: tuple[int, ...]
    releases: Releases = ""


class Families(Frozen):
    """An ordered list: the first family that matches wins, and what nothing matches goes with its library."""

    format: Literal[1] = 1
    family: tuple[Family, ...]
    feature: tuple[Feature, ...]
    project: tuple[Project, ...] = ()

    def __getitem__(self, name: str) -> Family:
        return next(family for family in self.family if family.name == name)

    def names(self) -> list[str]:
        return [family.name for family in self.family]

    def extended(self, extra: Iterable[Family]) -> "Families":
        return Families(family=(*extra, *self.family), feature=self.feature, project=self.project)

    def of_library(self, library: str) -> Family:
        return next((family for family in self.family if _found(family.library, library)), self[CORE])

    def of_kernels(self, library: str, kernels: Sequence[str]) -> list[Family]:
        """The family of each kernel of one unit."""
        owner = self.of_library(library)
        candidates = [self[HELPERS]] if owner.external else self.family
        found = [next((it for it in candidates if _found(it.kernel, name)), owner) for name in kernels]
        whole = next((family for family in found if family.whole_unit), None)
        return [whole] * len(kernels) if whole else found

    def of_source(self, library: str, source: str, wanted: Collection[str]) -> Family:
        """One source may hold a family for each of several GPUs; then the wanted one counts."""
        found = [family for family in self.family if _found(family.source, source)]
        return min(found, key=lambda family: family.name not in wanted, default=self.of_library(library))

    def knows_source(self, library: str, source: str) -> bool:
        named = known().has_source(source) or any(_found(family.source, source) for family in self.family)
        return named or self.of_library(library).external


def _found(pattern: re.Pattern[str] | None, text: str) -> bool:
    return pattern is not None and pattern.search(text) is not None


@cache
def builtin_families() -> Families:
    return read_builtin(Families, Path(__file__).with_name("families.toml"))
