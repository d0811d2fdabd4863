"""GPU architectures, and which code runs on which."""

import re
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Annotated, Self

from pydantic import PlainSerializer, PlainValidator

from vllm_kiln.base.values import Minor

THOR = Minor(11, 0)
THOR_BEFORE_CUDA_13 = Minor(10, 1)
ORIN = Minor(8, 7)
# Orin runs sm_80 and sm_86 code if both the driver and the toolkit that made the code are this new.
ORIN_JOINS_AMPERE = Minor(13, 2)


class Status(StrEnum):
    """This says how well a kernel serves a GPU, best first."""

    NATIVE = "native"
    COMPATIBLE = "compatible"
    JIT = "jit"
    UNREAD = "unread"
    HOLLOW = "hollow"
    ABSENT = "absent"

    @cached_property
    def rank(self) -> int:
        return list(Status).index(self)


@dataclass(frozen=True, order=True)
class Arch:
    major: int
    minor: int
    suffix: str = ""

    @classmethod
    def parse(cls, text: object) -> Self:
        """Read `11.0f`, `sm_110f` or `compute_110f`."""
        if isinstance(text, cls):
            return text
        spelled = text.strip().lower() if isinstance(text, str) else ""
        match = re.fullmatch(r"(\d{1,2})\.(\d)([af]?)", spelled) or re.fullmatch(
            r"(?:sm|compute)_(\d{1,2})(\d)([af]?)", spelled
        )
        if not match:
            raise ValueError(f'{text!r} is not an architecture in quotes, such as "8.7" or "11.0f"')
        return cls(int(match[1]), int(match[2]), match[3])

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}{self.suffix}"

    @property
    def sm(self) -> str:
        return f"sm_{self.major}{self.minor}{self.suffix}"

    @property
    def gencode(self) -> str:
        """Give nvcc's flag for SASS of this arch."""
        return f"-gencode=arch={self.sm.replace('sm', 'compute')},code={self.sm}"

    @property
    def capability(self) -> Minor:
        """Give the compute capability, with Thor under its present name."""
        written = Minor(self.major, self.minor)
        return THOR if written == THOR_BEFORE_CUDA_13 else written

    def rate_sass_on(self, gpu: "Arch") -> Status:
        code = self.capability
        target = gpu.capability
        if code == target:
            return Status.NATIVE
        # For Orin the archs alone do not tell: see ORIN_JOINS_AMPERE.
        if self.suffix == "a" or target == ORIN:
            return Status.ABSENT
        return Status.COMPATIBLE if code.major == target.major and code < target else Status.ABSENT

    def rate_ptx_on(self, gpu: "Arch") -> Status:
        reaches = self.rate_sass_on(gpu) != Status.ABSENT if self.suffix else self.capability <= gpu.capability
        return Status.JIT if reaches else Status.ABSENT


ArchField = Annotated[Arch, PlainValidator(Arch.parse), PlainSerializer(str)]

_CUDA_OF_ISA_8 = {0: 0, 1: 1, 2: 2, 3: 3, 4: 4, 5: 5, 6: 7, 7: 8, 8: 9}


def find_cuda_for_ptx(isa: Minor) -> Minor:
    """Find the first CUDA release, and so the oldest driver, that reads this PTX ISA."""
    if isa.major == 8:
        return Minor(12, _CUDA_OF_ISA_8.get(isa.minor, 9))
    return Minor(isa.major + 4, isa.minor)
