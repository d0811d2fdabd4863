"""The fate of each kernel of one library, held against the official library of that name on one GPU."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

from vllm_kiln.base.errors import BuildError
from vllm_kiln.kernels.code import Code, comparable_name, read_codes
from vllm_kiln.kernels.coverage import Kernel
from vllm_kiln.kernels.cubin import cubin_compiler, cubin_options
from vllm_kiln.kernels.elf import Library, refusing_damage
from vllm_kiln.kernels.fatbin import Image
from vllm_kiln.pipeline.compare.reference import Reference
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


EXPLAINED = (Fate.SLOTS, Fate.CROSS)


def best(fates: Iterable[Fate]) -> Fate:
    return min(fates, key=list(Fate).index)


def worst(fates: Iterable[Fate]) -> Fate:
    return max(fates, key=list(Fate).index)


@dataclass(frozen=True)
class Official:
    arch: Arch
    compiler: str | None
    code: Code


def _read(library: Library, image: Image) -> bytes:
    with refusing_damage(library.name), library.file.open("rb") as stream:
        return image.code(stream)


def by_cubin(kernels: Iterable[Kernel]) -> dict[Image, list[Kernel]]:
    groups: defaultdict[Image, list[Kernel]] = defaultdict(list)
    for kernel in kernels:
        if kernel.image and kernel.image.kind == "cubin" and not kernel.stand_in:
            groups[kernel.image].append(kernel)
    return groups


def _match(code: Code | None, official: Official, may_index_otherwise: bool) -> Fate:
    if code is None:
        return Fate.DIFFERENT
    if code.is_same(official.code):
        return Fate.SAME
    if code.differs_only_in_slots(official.code):
        return Fate.SLOTS
    return Fate.CROSS if may_index_otherwise and code.differs_only_in_indexing(official.code) else Fate.DIFFERENT


@dataclass(frozen=True)
class Judge:
    reference: Reference
    origins: Mapping[str, CubinSource]
    library: Library | None
    # The official library's kernels, as this GPU finds them.
    kernels: list[Kernel]

    @cached_property
    def _official(self) -> dict[str, list[Official]]:
        """Several units can each have a kernel of one name."""
        found: defaultdict[str, list[Official]] = defaultdict(list)
        for image, kernels in by_cubin(self.kernels).items():
            assert self.library
            for name, code in read_codes(_read(self.library, image)).items():
                found[comparable_name(name)].append(Official(image.arch, kernels[0].compiler, code))
        return dict(found)

    @cached_property
    def _without_code(self) -> dict[str, Fate]:
        with_ptx = {comparable_name(kernel.name) for kernel in self.kernels if kernel.image}
        names = (comparable_name(kernel.name) for kernel in self.kernels)
        return {name: Fate.ONLY_PTX if name in with_ptx else Fate.NO_CODE for name in names}

    def _as_upstream_assembles(self, cubin: bytes, origin: CubinSource, arch: Arch, compiler: str) -> dict[str, Code]:
        ptx = re.sub(rb"(?m)^\.target sm_\w+", f".target {arch.sm}".encode(), origin.ptx(), count=1)
        try:
            return read_codes(self.reference.assemblers[compiler].assemble_cubin(ptx, arch, cubin_options(cubin)))
        except BuildError:
            if f"-arch {arch.sm} ".encode() in cubin:
                raise
            return {}  # Our arch has an instruction that upstream's lacks.

    def _is_edited(self, origin: CubinSource | None) -> bool:
        return self.reference.changes_every_unit or bool(origin and origin.sources & self.reference.changed)

    def _doubt(self, image: Image, origin: CubinSource | None, candidates: list[Official]) -> Fate:
        """Name what else than the source may be behind a difference."""
        compilers = {official.compiler for official in candidates} or self.reference.assemblers.keys()
        if compilers.isdisjoint(self.reference.assemblers):
            return Fate.OTHER_COMPILER
        if self._is_edited(origin):
            return Fate.DIFFERENT
        if origin and origin.reads_cutlass and self.reference.other_cutlass:
            return Fate.OTHER_CUTLASS
        is_other_arch = candidates and all(official.arch != image.arch for official in candidates)
        return Fate.OTHER_ARCH if is_other_arch else Fate.DIFFERENT

    def fates(self, library: Library, image: Image, kernels: Iterable[Kernel]) -> dict[str, Fate]:
        """Judge the kernels of one cubin of ours."""
        cubin = _read(library, image)
        origin = self.origins.get(hashlib.sha256(cubin).hexdigest())
        # The kernels as each ptxas makes them for each arch.
        made = {(image.arch, cubin_compiler(cubin)): (ours := read_codes(cubin))}
        is_cross = self.reference.is_cross and not self._is_edited(origin)

        def held_against(name: str, official: Official) -> Fate:
            way = (official.arch, official.compiler)
            if way not in made and origin and official.compiler in self.reference.assemblers:
                made[way] = self._as_upstream_assembles(cubin, origin, official.arch, official.compiler)
            like_for_like = _match(made.get(way, {}).get(name), official, is_cross and image.arch == official.arch)
            return best([like_for_like, _match(ours[name], official, False)])

        def fate(name: str) -> Fate:
            if not (candidates := self._official.get(comparable_name(name), [])):
                return self._without_code.get(comparable_name(name)) or self._doubt(image, origin, [])
            if any(ours[name].is_same(official.code) for official in candidates):
                return Fate.SAME
            found = best(held_against(name, official) for official in candidates)
            if found in (Fate.SAME, Fate.SLOTS):
                return found
            doubt = self._doubt(image, origin, candidates)
            return found if doubt == Fate.DIFFERENT else doubt

        return {kernel.name: fate(kernel.name) for kernel in kernels}
