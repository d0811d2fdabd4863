"""Profiles: a GPU, its CPU and platform, and the kernel families that it must have."""

import re
from functools import cache
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from vllm_kiln.base.documents import read_versioned_toml, validate
from vllm_kiln.base.errors import did_you_mean
from vllm_kiln.base.files import shipped
from vllm_kiln.base.findings import Finding
from vllm_kiln.base.values import Frozen, MinorField, unset
from vllm_kiln.policy.arch import Arch, ArchField, Status
from vllm_kiln.policy.families import CORE, Families, Family, builtin_families, covers

FORMAT = 1
_CPU_NAMES = {"arm64": "aarch64", "amd64": "x86_64", "x86-64": "x86_64"}


def _lowered(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


ANY_CASE = BeforeValidator(_lowered)
Word = Annotated[str, ANY_CASE]


class ArchSets(Frozen):
    """What to compile for, from one CUDA version on."""

    since_cuda: MinorField
    core: ArchField
    cutlass: tuple[ArchField, ...]
    fa2: tuple[ArchField, ...] = Field(min_length=1)
    fa3: tuple[ArchField, ...] = ()
    marlin: tuple[ArchField, ...] = Field(min_length=1)

    def named(self, name: str) -> tuple[Arch, ...]:
        return (self.core,) if name == "core" else tuple(getattr(self, name))

    def every(self) -> set[Arch]:
        return {self.core, *self.cutlass, *self.fa2, *self.fa3, *self.marlin}


class Platform(Frozen):
    """What the target machine runs."""

    driver_cuda: MinorField
    python: MinorField
    glibc: MinorField
    glibcxx: str = Field(pattern=r"^3\.4\.\d+$")
    cuda: MinorField | None = None
    shared_memory: bool = False
    torch_index: str | None = None


class Device(Frozen):
    """What the GPU tells a program about itself, for `rehearse`."""

    name: str = Field(pattern=r"^[ -~]{1,63}$")
    memory_gib: int = Field(gt=0, le=4096)
    multiprocessors: int = Field(gt=0, le=4096)
    threads_per_multiprocessor: int = Field(gt=0, le=4096)
    # The most that one block may ask for.
    shared_memory_kib: int = Field(ge=48, le=4096)


class Profile(Frozen):
    """With several GPUs, `gpu` and `archs` are the oldest's and `families` those of any: go through `members`."""

    format: Literal[1]
    name: Word = Field(pattern=r"^[a-z0-9]+([-_.+][a-z0-9]+)*$")
    title: str
    aliases: tuple[str, ...] = ()
    # Patterns for the names of its cards, as `spell_card` writes them.
    cards: tuple[re.Pattern[str], ...] = Field((), exclude_if=unset)
    gpu: ArchField
    cpu: Literal["aarch64", "x86_64"]
    vllm: str
    families: tuple[Word, ...]
    platform: Platform
    archs: tuple[ArchSets, ...] = Field(min_length=1)
    family: tuple[Family, ...] = ()
    # The table in profiles/costs that has its units' times and memory.
    costs: Word = Field("", pattern=r"^[a-z0-9_-]*$", exclude_if=unset)
    device: Device | None = Field(None, exclude_if=unset)
    combines: tuple["Profile", ...] = Field((), exclude_if=unset)

    @property
    def members(self) -> tuple["Profile", ...]:
        """A profile for each GPU, oldest first, on this profile's machine. For one GPU, that is itself."""
        shared = {"cpu": self.cpu, "vllm": self.vllm, "platform": self.platform, "family": self.family}
        return tuple(member.model_copy(update=shared) for member in self.combines) or (self,)

    @property
    def gpus(self) -> list[Arch]:
        return [member.gpu for member in self.members]

    @property
    def version_label(self) -> str:
        """The name as a wheel's version can hold it."""
        return self.name.replace("+", ".")

    @property
    def catalogue(self) -> Families:
        return builtin_families().extended(self.family)

    @property
    def reachable(self) -> tuple[str, ...]:
        """The listed families, as corrected by what vLLM's dispatch is known to pick on this GPU."""
        if self.combines:
            return tuple(dict.fromkeys(name for member in self.members for name in member.reachable))
        gpu = str(self.gpu.capability)
        picks = {it.name: covers(it.called_on, gpu) for it in self.catalogue.family if it.called_on}
        return tuple(name for name in dict.fromkeys((*self.families, *picks)) if picks.get(name, True))

    def needs(self, vllm: str | None) -> list[Family]:
        """The families that this release must have; all that are listed, if the release is unknown."""
        listed = (self.catalogue[name] for name in self.reachable if name in self.families)
        return [family for family in listed if vllm is None or covers(family.releases, vllm)]

    def omits(self, vllm: str) -> list[Family]:
        """The families that this release calls on this GPU, and that are not listed."""
        if self.combines:
            return list(dict.fromkeys(family for member in self.members for family in member.omits(vllm)))
        unlisted = (self.catalogue[name] for name in self.reachable if name not in self.families)
        return [it for it in unlisted if covers(it.releases, vllm) and not it.refusal(self.gpu, vllm)]

    def omission_findings(self, vllm: str) -> list[Finding]:
        """A warning for each GPU that `omits` something."""
        remedy = "Add them to the profile's `families`, so that a wheel without them is refused."
        omitted = {it.gpu.sm: ", ".join(family.name for family in it.omits(vllm)) for it in self.members}
        return [
            Finding.warning("profile-incomplete", f"The profile omits {names}, which vLLM calls on {gpu}.", remedy)
            for gpu, names in omitted.items()
            if names
        ]

    def find_member(self, gpu: Arch) -> "Profile | None":
        """Find the profile that this one has for a GPU."""
        return next((member for member in self.members if member.gpu.capability == gpu.capability), None)

    def has_use_for(self, family: Family) -> bool:
        """False for an external project that is for other GPUs, such as FA3 off Hopper."""
        return not family.external or family.name in self.families

    def uses_project(self, name: str, vllm: str) -> bool:
        """Whether to fetch this file of cmake/external_projects. A project that the policy does not know is."""
        if rules := [project for project in self.catalogue.project if project.name == name]:
            majors = {member.gpu.capability.major for member in self.members}
            return any(majors.intersection(it.gpu_majors) and covers(it.releases, vllm) for it in rules)
        return name not in self.catalogue.names() or self.has_use_for(self.catalogue[name])

    @field_validator("cpu", mode="before")
    @classmethod
    def _usual_cpu_name(cls, value: object) -> object:
        name = _lowered(value)
        return _CPU_NAMES.get(name, name) if isinstance(name, str) else name

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.combines and ("+" in self.name or len(self.name) > 64):
            raise ValueError("name: it may have at most 64 characters, and no +, which joins profiles")
        known = self.catalogue.names()
        for name in self.families:
            if name not in known:
                raise ValueError(f"families: '{name}' is unknown. {did_you_mean(name, known)}".rstrip(". "))
        if CORE not in self.families:
            raise ValueError("families: 'core' must be listed")
        for arch in sorted(arch for sets in self.archs for arch in sets.every()):
            if arch.sass_on(self.gpu) == Status.ABSENT:
                raise ValueError(f"archs: code for {arch} does not run on a {self.gpu} GPU")
        return self


def read_profile(path: Path) -> Profile:
    data = read_versioned_toml(path, FORMAT)
    return validate(Profile, data, path, "Correct the file; docs/profiles.md lists the keys.")


@cache
def builtin_profiles() -> tuple[Profile, ...]:
    return tuple(read_profile(path) for path in sorted(shipped("profiles").glob("*.toml")))
