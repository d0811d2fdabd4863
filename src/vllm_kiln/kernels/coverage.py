"""Kernel by kernel: which image of each container a GPU would get, and what that image holds."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from vllm_kiln.base.values import Minor
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.kernels.cubin import (
    PtxModule,
    bare_container,
    cubin_arch,
    cubin_compiler,
    cubin_kernels,
    cubin_toolkit,
    is_blank,
    sass_has_mma,
)
from vllm_kiln.kernels.elf import Library, refusing_damage, registered_kernels
from vllm_kiln.kernels.fatbin import Container, CorruptError, Image, UnreadError, container_at, is_fatbin
from vllm_kiln.kernels.stand_in import MARK
from vllm_kiln.policy.arch import ORIN, ORIN_JOINS_AMPERE, Arch, Status
from vllm_kiln.policy.families import Families

NAMELESS = "(kernels whose names could not be read)"


@dataclass(frozen=True)
class Kernel:
    name: str
    library: str
    family: str
    status: Status
    # The image that the GPU would get, and all that the container offers.
    image: Image | None
    container: Container | None
    # The policy has never seen it, and `family` is only that of its library.
    unknown: bool = False
    # Its code only says that it was left out.
    stand_in: bool = False
    # The version of the ptxas that made its machine code, if the cubin says.
    compiler: str | None = None


def image_status(image: Image, gpu: Arch) -> Status:
    if image.kind == "cubin":
        return Status.COMPATIBLE if image.serves_orin else image.arch.sass_on(gpu)
    if image.kind == "ptx":
        return image.arch.ptx_on(gpu)
    return Status.ABSENT if image.arch.ptx_on(gpu) == Status.ABSENT else Status.UNREAD


def as_driver_sees(stream: BinaryIO, container: Container, gpu: Arch, driver: Minor | None) -> Container:
    """With the images marked that an Orin takes although they are for an earlier Ampere."""
    if gpu.capability != ORIN or not driver or driver < ORIN_JOINS_AMPERE:
        return container
    if any(image_status(image, gpu) == Status.NATIVE for image in container.images):
        return container

    def marked(image: Image) -> Image:
        with suppress(UnreadError):
            if image.kind == "cubin" and image.arch in (Arch(8, 0), Arch(8, 6)):
                toolkit = cubin_toolkit(image.code(stream))
                return replace(image, serves_orin=toolkit is not None and toolkit >= ORIN_JOINS_AMPERE)
        return image

    return replace(container, images=tuple(map(marked, container.images)))


def best_image(container: Container, gpu: Arch, driver: Minor | None = None) -> Image | None:
    """As the driver picks: SASS before PTX, then the newest arch, then the most specific."""

    def preference(image: Image) -> tuple[int, bool, Minor, int]:
        loadable = driver is None or image.needs_driver <= driver
        specific = ("", "f", "a").index(image.arch.suffix)
        return -image_status(image, gpu).rank, loadable, image.arch.capability, specific

    usable = [image for image in container.images if image_status(image, gpu) != Status.ABSENT]
    return max(usable, key=preference, default=None)


def _read_kernels(image: Image, code: bytes) -> tuple[dict[str, memoryview], Callable[[memoryview], bool]]:
    """Each kernel's code, and the way to tell whether it has a matrix instruction."""
    if image.kind == "ptx":
        module = PtxModule(code)
        return module.kernels, module.has_mma
    kernels = dict(cubin_kernels(code))
    if cubin_arch(code).capability != image.arch.capability:
        raise CorruptError(f"the {image.arch.sm} image at {image.offset:#x} holds {cubin_arch(code).sm} code")
    return kernels, sass_has_mma


def _container_kernels(
    stream: BinaryIO, library: str, container: Container, image: Image | None, gpu: Arch, families: Families
) -> Iterator[Kernel]:
    status = image_status(image, gpu) if image else Status.ABSENT
    readable = [other for other in container.images if other.kind != "unknown"]
    # With nothing for this GPU, the names come from whichever image is cheapest to read.
    cheapest = sorted(readable, key=lambda other: (other.kind == "ptx", other.size))
    for source in ([image] if image in readable else []) + cheapest:
        assert source
        try:
            bodies, has_mma = _read_kernels(source, code := source.code(stream))
        except UnreadError:
            status = Status.UNREAD if source is image else status
            continue
        stand_in = source is image and image.kind == "cubin" and MARK in code
        compiler = cubin_compiler(code) if source is image and image.kind == "cubin" else None
        for (name, body), family in zip(bodies.items(), families.of_kernels(library, list(bodies)), strict=True):
            is_gemm = family.gemm and family.gemm.search(name)
            hollow = source is image and ((image.kind == "cubin" and is_blank(body)) or (is_gemm and not has_mma(body)))
            found = Status.HOLLOW if hollow or stand_in else status
            unknown = not family.knows_kernel(name)
            yield Kernel(name, library, family.name, found, image, container, unknown, stand_in, compiler)
        return
    raise UnreadError(status)


def library_kernels(library: Library, profile: Profile, driver: Minor | None = None) -> list[Kernel]:
    """Every kernel in the library, as the profile's GPU would find it."""
    families, gpu = profile.catalogue, profile.gpu
    if not profile.has_use_for(families.of_library(library.name)):
        return []
    kernels: list[Kernel] = []
    nameless = [Status.UNREAD] if library.unread else []
    with refusing_damage(library.name), library.file.open("rb") as stream:
        for stored in library.containers:
            container = as_driver_sees(stream, stored, gpu, driver)
            image = best_image(container, gpu, driver)
            try:
                kernels += _container_kernels(stream, library.name, container, image, gpu, families)
            except UnreadError:
                nameless.append(Status.UNREAD if image else Status.ABSENT)
    # The host code can launch these, and no image that the GPU would get names them.
    orphans = sorted(registered_kernels(library) - {kernel.name for kernel in kernels}) if library.registered else []
    status = min(nameless, key=lambda status: status.rank, default=Status.ABSENT)
    if not orphans and status == Status.UNREAD:
        orphans = [NAMELESS]
    for name in orphans:
        family = families.of_kernels(library.name, [name])[0]
        unknown = status == Status.ABSENT and not family.knows_kernel(name)
        kernels.append(Kernel(name, library.name, family.name, status, None, None, unknown))
    return kernels


def kernels_at(library: str, file: Path, offset: int, profile: Profile, driver: Minor) -> list[Kernel]:
    """Those of one container in a library, or of a cubin or PTX file that a run-time compiler made."""
    with refusing_damage(library), file.open("rb") as stream:
        stored = container_at(stream, offset) if offset or is_fatbin(stream) else bare_container(file.read_bytes())
        container = as_driver_sees(stream, stored, profile.gpu, driver)
        image = best_image(container, profile.gpu, driver)
        return list(_container_kernels(stream, library, container, image, profile.gpu, profile.catalogue))
