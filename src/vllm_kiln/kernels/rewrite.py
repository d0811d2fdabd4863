"""Making libraries native for one GPU, in place: assemble its PTX, and drop what it cannot run.

Host code points at each container's start, so a container may shrink or use its padding, but not move.
"""

import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import Literal

from vllm_kiln.cache import Cache
from vllm_kiln.errors import BuildError
from vllm_kiln.kernels.coverage import best_image, library_kernels
from vllm_kiln.kernels.elf import Library, refusing_damage
from vllm_kiln.kernels.fatbin import Container, Image, entries_of, pack
from vllm_kiln.machine import Capacity
from vllm_kiln.model import Minor
from vllm_kiln.targets.arch import Arch, cuda_of_ptx
from vllm_kiln.targets.family import HELPERS
from vllm_kiln.targets.profile import Profile
from vllm_kiln.targets.resolve import arch_sets
from vllm_kiln.toolchain.assembler import Assembler, Pins, assembler_cuda, pin_assembler, provision_assembler

# The findings that assembling takes away.
MENDED = ("ptx-too-new", "ptx-jit")
_PTXAS_MIB = 1024
# ptxas's pace on FA2, for a first estimate of the time.
_PTX_BYTES_A_SECOND = 190_000


@dataclass(frozen=True)
class Edit:
    """What one container becomes. A placeholder is an image left only so that the container is not empty."""

    library: Library
    container: Container
    room: int
    image: Image
    action: Literal["keep", "assemble", "placeholder"]
    # Those whose kernels the GPU gets from it.
    families: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Rewrite:
    edits: tuple[Edit, ...]
    arch: Arch
    assembler: Pins

    @property
    def assemblies(self) -> list[Edit]:
        return sorted((edit for edit in self.edits if edit.action == "assemble"), key=lambda it: -it.image.raw_size)

    def result(self, edit: Edit) -> Arch:
        """The arch that a container ends with. PTX with an `a` or `f` needs the same on its SASS."""
        source = edit.image.arch
        return Arch(self.arch.major, self.arch.minor, source.suffix) if edit.action == "assemble" else source

    @property
    def cpu_seconds(self) -> float:
        return sum(edit.image.raw_size for edit in self.assemblies) / _PTX_BYTES_A_SECOND


def is_wanted(library: Library, profile: Profile) -> bool:
    """False for a whole library that is for other GPUs, such as FA3 off Hopper."""
    return profile.has_use_for(profile.catalogue.of_library(library.name))


def _edits(library: Library, profile: Profile) -> Iterable[Edit]:
    families: dict[int, set[str]] = {}
    for kernel in library_kernels(library, profile):
        if kernel.container and kernel.family != HELPERS:
            families.setdefault(kernel.container.offset, set()).add(kernel.family)
    ends = [*(container.offset for container in library.containers[1:]), library.device_code_end]
    for container, end in zip(library.containers, ends, strict=False):
        image, room = best_image(container, profile.gpu), end - container.offset
        held = frozenset(families.get(container.offset, ()))
        reached = not held or not held.isdisjoint(profile.families)
        if image and image.kind != "ptx":
            yield Edit(library, container, room, image, "keep", held)
        elif image and reached:
            yield Edit(library, container, room, image, "assemble", held)
        elif container.images:
            # No driver has been seen to accept an empty container, so each keeps one real image.
            smallest = min(container.images, key=lambda other: (other.kind != "cubin", other.size))
            yield Edit(library, container, room, smallest, "placeholder")


def plan_rewrite(cache: Cache, libraries: Sequence[Library], profile: Profile, driver: Minor) -> Rewrite:
    edits = tuple(edit for library in libraries for edit in _edits(library, profile))
    ptx = [cuda_of_ptx(edit.image.isa) for edit in edits if edit.action == "assemble"]
    if not ptx:
        return Rewrite(edits, profile.gpu, ())
    cuda = assembler_cuda(max(ptx), driver)
    return Rewrite(edits, arch_sets(profile, cuda).core, pin_assembler(cache, cuda))


def _stored(edit: Edit) -> bytes:
    with edit.library.file.open("rb") as stream:
        return pack([edit.image.entry(stream)])


def _assembled(edit: Edit, arch: Arch, assembler: Assembler) -> bytes:
    with refusing_damage(edit.library.name), edit.library.file.open("rb") as stream:
        ptx, options = edit.image.code(stream), edit.image.ptxas_options(stream)
    for tight in (False, True):
        container = pack(entries_of(assembler.assemble(ptx.rstrip(b"\0"), arch, options, tight)))
        if len(container) <= edit.room:
            return container
    raise BuildError(
        f"A unit of {edit.library.name} takes {len(container)} bytes as {arch.sm} code, "
        f"and its container has room for {edit.room}.",
        "This wheel cannot be made native in place. Build from source instead, with `vllm-kiln build`.",
    )


def _write(edit: Edit, container: bytes) -> None:
    with edit.library.file.open("r+b") as stream:
        stream.seek(edit.container.offset)
        stream.write(container.ljust(edit.room, b"\0"))


def apply_rewrite(cache: Cache, rewrite: Rewrite, capacity: Capacity) -> None:
    """Change the libraries' files, which must be private copies."""
    for edit in rewrite.edits:
        if edit.action != "assemble":
            _write(edit, _stored(edit))
    if not (assemblies := rewrite.assemblies):
        return
    assembler = provision_assembler(cache, rewrite.assembler)
    cache.reporter.step(f"Assembling {len(assemblies)} PTX units for {rewrite.arch.sm}")
    total, finished, started = sum(edit.image.raw_size for edit in assemblies), 0, time.monotonic()
    pool = ThreadPoolExecutor(max(1, min(capacity.cores, capacity.memory_mib // _PTXAS_MIB)))
    try:
        jobs = {pool.submit(_assembled, edit, rewrite.result(edit), assembler): edit for edit in assemblies}
        for done, job in enumerate(as_completed(jobs), 1):
            _write(jobs[job], job.result())
            finished += jobs[job].image.raw_size
            left = (time.monotonic() - started) * (total - finished) / max(1, finished)
            cache.reporter.advance("PTX units", done, len(assemblies), left)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
