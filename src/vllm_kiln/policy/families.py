"""Kernel families: how each is recognised, and what it means to a user."""

import re
from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

from packaging.specifiers import SpecifierSet
from pydantic import AfterValidator, Field

from vllm_kiln.base.documents import read_builtin
from vllm_kiln.base.values import Frozen, is_unset
from vllm_kiln.policy.arch import Arch, ArchField
from vllm_kiln.policy.known import read_known, unmangle

CORE = "core"
MOE = "moe"
HELPERS = "helpers"
UNKNOWN = "unknown"

Releases = Annotated[str, AfterValidator(lambda text: str(SpecifierSet(text)))]


def covers(releases: str, vllm: str) -> bool:
    return SpecifierSet(releases).contains(vllm, prereleases=True)


class Refusal(Frozen):
    """vLLM's host code will not use a family on these GPUs, although the kernels are there."""

    gpus: tuple[ArchField, ...]
    vllm: Releases = ""
    reason: str
    unless_patch: str | None = None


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
    formats: tuple[str, ...] = Field((), exclude_if=is_unset)
    fallback_formats: tuple[str, ...] = Field((), exclude_if=is_unset)
    experts_only: bool = Field(False, exclude_if=is_unset)
    kept_with: tuple[str, ...] = Field((), exclude_if=is_unset)
    # The compute capabilities for which vLLM's dispatch picks it, whatever a profile lists.
    called_on: Releases = Field("", exclude_if=is_unset)

    def knows_kernel(self, name: str) -> bool:
        """Say no only for a kernel that is in this family just because it lies in its library."""
        return self.name not in (CORE, MOE) or unmangle(name) in read_known().kernels or _is_found(self.kernel, name)

    def find_refusal(self, gpu: Arch, vllm: str | None, patches: Collection[str] = ()) -> str | None:
        on_gpu = (rule for rule in self.refused if gpu.capability in {arch.capability for arch in rule.gpus})
        rules = (rule for rule in on_gpu if rule.unless_patch not in patches)
        return next((rule.reason for rule in rules if vllm and covers(rule.vllm, vllm)), None)


class Feature(Frozen):
    """This is what a user asks for. `fallback` serves it on a GPU that has none of `families`."""

    name: str
    families: tuple[str, ...]
    fallback: tuple[str, ...] = ()


class Project(Frozen):
    """This is an external project with no kernel library of its own, and the GPUs on which vLLM uses it."""

    name: str
    gpu_majors: tuple[int, ...]
    releases: Releases = ""


class Families(Frozen):
    """These are in order: the first family that matches wins, and what nothing matches goes with its library."""

    format: Literal[1] = 1
    family: tuple[Family, ...]
    feature: tuple[Feature, ...]
    project: tuple[Project, ...] = ()

    def __getitem__(self, name: str) -> Family:
        return next(family for family in self.family if family.name == name)

    def names(self) -> list[str]:
        return [family.name for family in self.family]

    def classify_library(self, library: str) -> Family:
        return next((family for family in self.family if _is_found(family.library, library)), self[CORE])

    def classify_kernels(self, library: str, kernels: Sequence[str]) -> list[Family]:
        """Find the family of each kernel of one unit."""
        owner = self.classify_library(library)
        candidates = [self[HELPERS]] if owner.external else self.family
        found = [next((family for family in candidates if _is_found(family.kernel, name)), owner) for name in kernels]
        whole = next((family for family in found if family.whole_unit), None)
        return [whole] * len(kernels) if whole else found

    def classify_source(self, library: str, source: str, wanted: Collection[str]) -> Family:
        """Find a source's family. It may hold one for each of several GPUs, and then the wanted one counts."""
        found = [family for family in self.family if _is_found(family.source, source)]
        return min(found, key=lambda family: family.name not in wanted, default=self.classify_library(library))

    def knows_source(self, library: str, source: str) -> bool:
        in_family = any(_is_found(family.source, source) for family in self.family)
        return in_family or Path(source).name in read_known().sources or self.classify_library(library).external


def _is_found(pattern: re.Pattern[str] | None, text: str) -> bool:
    return pattern is not None and pattern.search(text) is not None


@cache
def read_families() -> Families:
    return read_builtin(Families, Path(__file__).with_name("families.toml"))
