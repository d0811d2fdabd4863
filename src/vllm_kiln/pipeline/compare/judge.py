"""The fate of each kernel of one library, held against the official library of that name on one GPU."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum

from vllm_kiln.base.errors import BuildError
from vllm_kiln.kernels.code import Code, make_comparable_name, read_codes
from vllm_kiln.kernels.coverage import Kernel
from vllm_kiln.kernels.cubin import read_cubin_options, read_ptxas_version
from vllm_kiln.kernels.elf import Library
from vllm_kiln.kernels.fatbin import Image
from vllm_kiln.pipeline.compare.reference import Reference, read_cubin
from vllm_kiln.pipeline.compare.units import CubinSource
from vllm_kiln.policy.arch import Arch


class Fate(Enum):
    """A kernel that several units or GPUs have gets the last of its fates in this order."""

    SAME = "the same"
    SLOTS = "they load the same addresses from other slots of their unit's table"
    CROSS = "NVIDIA's compiler indexes with other integer instructions when it runs on Arm, as upstream's did"
    ONLY_PTX = "upstream ships them only as PTX for this GPU"
    NO_CODE = "upstream has no code of them for this GPU"
    OTHER_COMPILER = "upstream's compiler is of another CUDA series"
    OTHER_ARCH = "upstream compiles them for another arch"
    OTHER_CUTLASS = "they are built with another CUTLASS than upstream's"
    DIFFERENT = "different"

    def __lt__(self, other: "Fate") -> bool:
        return list(Fate).index(self) < list(Fate).index(other)


EXPLAINED = (Fate.SLOTS, Fate.CROSS)


@dataclass(frozen=True)
class OfficialKernel:
    arch: Arch
    compiler: str | None
    code: Code


def group_by_cubin(kernels: Iterable[Kernel]) -> dict[Image, list[Kernel]]:
    groups: defaultdict[Image, list[Kernel]] = defaultdict(list)
    for kernel in kernels:
        if kernel.image and kernel.image.kind == "cubin" and not kernel.is_stub:
            groups[kernel.image].append(kernel)
    return groups


def _match(code: Code | None, official: OfficialKernel, may_index_otherwise: bool) -> Fate:
    if code is None:
        return Fate.DIFFERENT
    if code.is_same(official.code):
        return Fate.SAME
    if code.differs_only_in_slots(official.code):
        return Fate.SLOTS
    return Fate.CROSS if may_index_otherwise and code.differs_only_in_indexing(official.code) else Fate.DIFFERENT


class Judge:
    def __init__(self, reference: Reference, origins: Mapping[str, CubinSource]) -> None:
        self._reference = reference
        self._origins = origins
        # Several units can each have a kernel of one name.
        self._official: dict[str, list[OfficialKernel]] = {}
        self._without_code: dict[str, Fate] = {}

    def read_official(self, library: Library, kernels: list[Kernel]) -> None:
        """Read the official library's kernels, as this GPU finds them."""
        for image, held in group_by_cubin(kernels).items():
            for name, code in read_codes(read_cubin(library, image)).items():
                official = OfficialKernel(image.arch, held[0].compiler, code)
                self._official.setdefault(make_comparable_name(name), []).append(official)
        self._without_code = {make_comparable_name(kernel.name): Fate.NO_CODE for kernel in kernels}
        self._without_code |= {make_comparable_name(kernel.name): Fate.ONLY_PTX for kernel in kernels if kernel.image}

    def _assemble_as_upstream(self, cubin: bytes, origin: CubinSource, arch: Arch, compiler: str) -> dict[str, Code]:
        ptx = re.sub(rb"(?m)^\.target sm_\w+", f".target {arch.sm}".encode(), origin.read_ptx(), count=1)
        try:
            return read_codes(self._reference.assemblers[compiler].assemble_cubin(ptx, arch, read_cubin_options(cubin)))
        except BuildError:
            if f"-arch {arch.sm} ".encode() in cubin:
                raise
            return {}  # Our arch has an instruction that upstream's lacks.

    def _is_edited(self, origin: CubinSource | None) -> bool:
        return self._reference.changes_every_unit or bool(origin and origin.sources & self._reference.changed)

    def _find_doubt(self, image: Image, origin: CubinSource | None, candidates: list[OfficialKernel]) -> Fate:
        """Name what else than the source may be behind a difference."""
        compilers = {official.compiler for official in candidates} or self._reference.assemblers.keys()
        if compilers.isdisjoint(self._reference.assemblers):
            return Fate.OTHER_COMPILER
        if self._is_edited(origin):
            return Fate.DIFFERENT
        if origin and origin.reads_cutlass and self._reference.other_cutlass:
            return Fate.OTHER_CUTLASS
        is_other_arch = candidates and all(official.arch != image.arch for official in candidates)
        return Fate.OTHER_ARCH if is_other_arch else Fate.DIFFERENT

    def judge_cubin(self, library: Library, image: Image, kernels: Iterable[Kernel]) -> dict[str, Fate]:
        """Judge the kernels of one cubin of ours."""
        cubin = read_cubin(library, image)
        origin = self._origins.get(hashlib.sha256(cubin).hexdigest())
        # The kernels as each ptxas makes them for each arch.
        made = {(image.arch, read_ptxas_version(cubin)): (ours := read_codes(cubin))}
        is_cross = self._reference.is_cross and not self._is_edited(origin)

        def compare_with(name: str, official: OfficialKernel) -> Fate:
            way = (official.arch, official.compiler)
            if way not in made and origin and official.compiler in self._reference.assemblers:
                made[way] = self._assemble_as_upstream(cubin, origin, official.arch, official.compiler)
            like_for_like = _match(made.get(way, {}).get(name), official, is_cross and image.arch == official.arch)
            return min(like_for_like, _match(ours[name], official, False))

        def judge_kernel(name: str) -> Fate:
            if not (candidates := self._official.get(make_comparable_name(name), [])):
                return self._without_code.get(make_comparable_name(name)) or self._find_doubt(image, origin, [])
            if any(ours[name].is_same(official.code) for official in candidates):
                return Fate.SAME
            found = min(compare_with(name, official) for official in candidates)
            if found in (Fate.SAME, Fate.SLOTS):
                return found
            doubt = self._find_doubt(image, origin, candidates)
            return found if doubt == Fate.DIFFERENT else doubt

        return {kernel.name: judge_kernel(kernel.name) for kernel in kernels}
