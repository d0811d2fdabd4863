"""Profiles: a GPU, its CPU and platform, and the kernel families that it must have."""

import re
from functools import cache
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from vllm_kiln.base.documents import read_versioned_toml, validate
from vllm_kiln.base.errors import suggest_closest
from vllm_kiln.base.files import find_shipped
from vllm_kiln.base.findings import Finding
from vllm_kiln.base.values import Frozen, MinorField, is_unset
from vllm_kiln.policy.arch import Arch, ArchField, Status
from vllm_kiln.policy.families import CORE, Families, Family, covers, read_families

FORMAT = 1
_CPU_NAMES = {"arm64": "aarch64", "amd64": "x86_64", "x86-64": "x86_64"}


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


ANY_CASE = BeforeValidator(_lower)
Word = Annotated[str, ANY_CASE]
_Cpu = Annotated[Literal["aarch64", "x86_64"], BeforeValidator(lambda name: _CPU_NAMES.get(str(name), name)), ANY_CASE]


class ArchSets(Frozen):
    """These are the archs to compile for, from one CUDA version on."""

    since_cuda: MinorField
    core: ArchField
    cutlass: tuple[ArchField, ...]
    fa2: tuple[ArchField, ...] = Field(min_length=1)
    fa3: tuple[ArchField, ...] = ()
    marlin: tuple[ArchField, ...] = Field(min_length=1)

    def named(self, name: str) -> tuple[Arch, ...]:
        return (self.core,) if name == "core" else tuple(getattr(self, name))

    def list_archs(self) -> set[Arch]:
        return {self.core, *self.cutlass, *self.fa2, *self.fa3, *self.marlin}


class Platform(Frozen):
    """This is what the target machine runs."""

    driver_cuda: MinorField
    python: MinorField
    glibc: MinorField
    glibcxx: str = Field(pattern=r"^3\.4\.\d+$")
    cuda: MinorField | None = None
    shared_memory: bool = False
    torch_index: str | None = None


class Device(Frozen):
    """This is what the GPU tells a program about itself, for `rehearse`."""

    name: str = Field(pattern=r"^[ -~]{1,63}$")
    memory_gib: int = Field(gt=0, le=4096)
    multiprocessors: int = Field(gt=0, le=4096)
    threads_per_multiprocessor: int = Field(gt=0, le=4096)
    # The most that one block may ask for.
    shared_memory_kib: int = Field(ge=48, le=4096)


class CardSize(Frozen):
    """This is what `setup` must know of a card that is named and not at hand."""

    name: re.Pattern[str]
    # Of the largest card that has this name.
    memory_gib: int = Field(gt=0, le=4096)
    in_recipes: str = Field("", exclude_if=is_unset)


class Profile(Frozen):
    """With several GPUs, `gpu` and `archs` are the oldest's and `families` those of any: go through `members`."""

    format: Literal[1]
    name: Word = Field(pattern=r"^[a-z0-9]+([-_.+][a-z0-9]+)*$")
    title: str
    aliases: tuple[str, ...] = ()
    # Patterns for the names of its cards, as `spell_card` writes them.
    cards: tuple[re.Pattern[str], ...] = Field((), exclude_if=is_unset)
    sizes: tuple[CardSize, ...] = Field((), exclude_if=is_unset)
    gpu: ArchField
    cpu: _Cpu
    vllm: str
    families: tuple[Word, ...]
    platform: Platform
    archs: tuple[ArchSets, ...] = Field(min_length=1)
    family: tuple[Family, ...] = ()
    # The table in profiles/costs that has its units' times and memory.
    costs: Word = Field("", pattern=r"^[a-z0-9_-]*$", exclude_if=is_unset)
    device: Device | None = Field(None, exclude_if=is_unset)
    combines: tuple["Profile", ...] = Field((), exclude_if=is_unset)

    @property
    def members(self) -> tuple["Profile", ...]:
        """Give a profile for each GPU, oldest first, on this profile's machine. For one GPU, that is itself."""
        shared = {"cpu": self.cpu, "vllm": self.vllm, "platform": self.platform, "family": self.family}
        return tuple(member.model_copy(update=shared) for member in self.combines) or (self,)

    @property
    def gpus(self) -> list[Arch]:
        return [member.gpu for member in self.members]

    @property
    def version_label(self) -> str:
        """Give the name as a wheel's version can hold it."""
        return self.name.replace("+", ".")

    @property
    def catalogue(self) -> Families:
        return read_families().model_copy(update={"family": (*self.family, *read_families().family)})

    @property
    def reachable(self) -> tuple[str, ...]:
        """Give the listed families, as corrected by what vLLM's dispatch is known to pick on this GPU."""
        if self.combines:
            return tuple(dict.fromkeys(name for member in self.members for name in member.reachable))
        gpu = str(self.gpu.capability)
        picks = {family.name: covers(family.called_on, gpu) for family in self.catalogue.family if family.called_on}
        return tuple(name for name in dict.fromkeys((*self.families, *picks)) if picks.get(name, True))

    def list_needed(self, vllm: str | None) -> list[Family]:
        """List the families that this release must have, or all that are listed if the release is unknown."""
        listed = (self.catalogue[name] for name in self.reachable if name in self.families)
        return [family for family in listed if vllm is None or covers(family.releases, vllm)]

    def list_omitted(self, vllm: str) -> list[Family]:
        """Find the families that this release calls on this GPU, and that are not listed."""
        if self.combines:
            return list(dict.fromkeys(family for member in self.members for family in member.list_omitted(vllm)))
        unlisted = (self.catalogue[name] for name in self.reachable if name not in self.families)
        return [
            family for family in unlisted if covers(family.releases, vllm) and not family.find_refusal(self.gpu, vllm)
        ]

    def check_omissions(self, vllm: str) -> list[Finding]:
        """Make a warning for each GPU whose profile omits something."""
        remedy = "Add them to the profile's `families`, so that a wheel without them is refused."
        return [
            Finding.warning("profile-incomplete", f"The profile omits {names}, which vLLM calls on {gpu.sm}.", remedy)
            for gpu, member in zip(self.gpus, self.members, strict=True)
            if (names := ", ".join(family.name for family in member.list_omitted(vllm)))
        ]

    def find_member(self, gpu: Arch) -> "Profile | None":
        """Find the profile that this one has for a GPU."""
        return next((member for member in self.members if member.gpu.capability == gpu.capability), None)

    def has_use_for(self, family: Family) -> bool:
        """Say no only for an external project that is for other GPUs, such as FA3 off Hopper."""
        return not family.external or family.name in self.families

    def uses_project(self, name: str, vllm: str) -> bool:
        """Say whether to fetch this file of cmake/external_projects, as is done if the policy does not know it."""
        if rules := [project for project in self.catalogue.project if project.name == name]:
            majors = {member.gpu.capability.major for member in self.members}
            return any(majors.intersection(rule.gpu_majors) and covers(rule.releases, vllm) for rule in rules)
        return name not in self.catalogue.names() or self.has_use_for(self.catalogue[name])

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if not self.combines and ("+" in self.name or len(self.name) > 64):
            raise ValueError("name: it may have at most 64 characters, and no +, which joins profiles")
        known = self.catalogue.names()
        for name in self.families:
            if name not in known:
                raise ValueError(f"families: '{name}' is unknown. {suggest_closest(name, known)}".rstrip(". "))
        if CORE not in self.families:
            raise ValueError("families: 'core' must be listed")
        for arch in sorted(arch for sets in self.archs for arch in sets.list_archs()):
            if arch.rate_sass_on(self.gpu) == Status.ABSENT:
                raise ValueError(f"archs: code for {arch} does not run on a {self.gpu} GPU")
        return self


def read_profile(path: Path) -> Profile:
    data = read_versioned_toml(path, FORMAT)
    return validate(Profile, data, path, "Correct the file; docs/profiles.md lists the keys.")


@cache
def read_profiles() -> tuple[Profile, ...]:
    return tuple(read_profile(path) for path in sorted(find_shipped("profiles").glob("*.toml")))
