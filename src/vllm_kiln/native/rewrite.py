"""Making libraries native for one GPU, in place: assemble its PTX, and drop what it cannot run.

Host code points at each container's start, so a container may shrink or use its padding. `relocate` moves those that
must hold several archs.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from operator import or_
from typing import Literal

from vllm_kiln.base.values import Minor
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.gpus.target import choose_arch_sets
from vllm_kiln.kernels.coverage import Kernel, choose_image, list_kernels, mark_orin_images
from vllm_kiln.kernels.elf import Library, refusing_damage
from vllm_kiln.kernels.fatbin import ZSTD_SINCE, Container, Image, pack
from vllm_kiln.native.assembler import choose_assembler_series
from vllm_kiln.policy.arch import Arch, find_cuda_for_ptx
from vllm_kiln.policy.families import HELPERS
from vllm_kiln.policy.parts import NOTHING_LEFT_OUT, LeftOut
from vllm_kiln.wheels.package import Pins

# ptxas's pace on FA2, for a first estimate of the time.
_PTX_BYTES_A_SECOND = 500_000


@dataclass(frozen=True)
class Edit:
    """This says what one container becomes. A placeholder is an image left only so that the container is not empty."""

    library: Library
    container: Container
    room: int
    image: Image
    action: Literal["keep", "assemble", "placeholder"]
    # The arch of the code that it gives the container. A container has an edit for each arch that it is to hold.
    arch: Arch
    # Those whose kernels the GPU gets from it.
    families: frozenset[str] = frozenset()
    # That for whose sake a stand-in is assembled, and not its PTX.
    left_out: LeftOut = NOTHING_LEFT_OUT

    @property
    def ptx_bytes(self) -> int:
        """This is what ptxas has to work through."""
        return 0 if self.left_out else self.image.raw_size

    @property
    def cpu_seconds(self) -> float:
        return self.ptx_bytes / _PTX_BYTES_A_SECOND

    def pack_unchanged(self) -> bytes:
        """Make a container with the image as it is."""
        with self.library.file.open("rb") as stream:
            return pack([self.image.entry(stream)])

    def write(self, container: bytes) -> None:
        with self.library.file.open("r+b") as stream:
            stream.seek(self.container.offset)
            stream.write(container.ljust(self.room, b"\0"))


@dataclass(frozen=True)
class Rewrite:
    edits: tuple[Edit, ...] = ()
    assembler: Pins = ()
    driver: Minor = ZSTD_SINCE

    @property
    def assemblies(self) -> list[Edit]:
        return sorted((edit for edit in self.edits if edit.action == "assemble"), key=lambda edit: -edit.ptx_bytes)

    @property
    def assembled_for(self) -> list[Arch]:
        return sorted({edit.arch for edit in self.assemblies})

    @cached_property
    def is_in_place(self) -> bool:
        """Say whether each container has one edit, in which case none outgrows its room."""
        return len({(edit.library.name, edit.container.offset) for edit in self.edits}) == len(self.edits)

    @property
    def cpu_seconds(self) -> float:
        return sum(edit.cpu_seconds for edit in self.assemblies)

    @property
    def left_out(self) -> LeftOut:
        return reduce(or_, {edit.left_out for edit in self.edits}, NOTHING_LEFT_OUT)


def is_wanted(library: Library, profile: Profile) -> bool:
    """Say whether the GPU has a use for the library. Only Hopper has one for FA3, for example."""
    return profile.has_use_for(profile.catalogue.classify_library(library.name))


def _choose_image(library: Library, container: Container, gpu: Arch, driver: Minor) -> Image | None:
    """Choose the best. Orin is left with an earlier Ampere's code only where it has no PTX to make its own from."""
    if image := choose_image(container, gpu):
        return image
    with refusing_damage(library.name), library.file.open("rb") as stream:
        return choose_image(mark_orin_images(stream, container, gpu, driver), gpu)


def _narrow_to_container(left_out: LeftOut, kernels: Iterable[Kernel]) -> LeftOut:
    """Keep only what these kernels belong to, which is nothing if one of them is wanted."""
    each = {left_out.narrow_to_kernel(kernel.family, kernel.name) for kernel in kernels}
    return reduce(or_, each, NOTHING_LEFT_OUT) if all(each) else NOTHING_LEFT_OUT


def _choose_archs(image: Image, families: Collection[str], profile: Profile, driver: Minor) -> Sequence[Arch]:
    """Take the profile's arch set for these families. PTX with an `a` or `f` needs the same on its SASS."""
    sets = choose_arch_sets(profile, choose_assembler_series(find_cuda_for_ptx(image.isa), driver))
    if image.arch.suffix:
        return [replace(sets.core, suffix=image.arch.suffix)]
    names = {profile.catalogue[family].arch_set for family in families}
    archs = sets.named(names.pop()) if len(names) == 1 else ()
    # ptxas refuses an arch that is older than the PTX's.
    return [arch for arch in archs if arch.capability >= image.arch.capability] or [sets.core]


def plan_edits(library: Library, profile: Profile, driver: Minor, left_out: LeftOut) -> Iterator[Edit]:
    """Say what each container of a library becomes for one GPU."""
    kernels: dict[int, list[Kernel]] = {}
    for kernel in list_kernels(library, profile):
        if kernel.container and kernel.family != HELPERS:
            kernels.setdefault(kernel.container.offset, []).append(kernel)
    ends = [*(container.offset for container in library.containers[1:]), library.device_code_end]
    for container, end in zip(library.containers, ends, strict=False):
        edit = partial(Edit, library, container, end - container.offset)
        image = _choose_image(library, container, profile.gpu, driver)
        inside = kernels.get(container.offset, [])
        held = frozenset(kernel.family for kernel in inside)
        if image and image.kind != "ptx":
            yield edit(image, "keep", image.arch, held)
        elif image and (not held or not held.isdisjoint(profile.reachable)):
            for arch in _choose_archs(image, held, profile, driver):
                yield edit(image, "assemble", arch, held, _narrow_to_container(left_out, inside))
        elif container.images:
            # No driver has been seen to accept an empty container, so each keeps one real image.
            smallest = min(container.images, key=lambda other: (other.kind != "cubin", other.size))
            yield edit(smallest, "placeholder", smallest.arch)
