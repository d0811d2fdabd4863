"""Kernel by kernel: which image of each container a GPU would get, and what that image holds."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

from vllm_kiln.base.values import Minor
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.kernels.cubin import is_blank, make_bare_container, read_image_kernels, read_ptxas_version
from vllm_kiln.kernels.elf import Library, refusing_damage
from vllm_kiln.kernels.fatbin import MAGIC, Container, Image, UnreadError, read_container
from vllm_kiln.kernels.stub import MARK
from vllm_kiln.policy.arch import ORIN, ORIN_JOINS_AMPERE, Arch, Status
from vllm_kiln.policy.families import Families
from vllm_kiln.policy.known import may_be_kernel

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
    is_stub: bool = False
    # The version of the ptxas that made its machine code, if the cubin says.
    compiler: str | None = None


def _judge_image(image: Image, gpu: Arch) -> Status:
    if image.kind == "cubin":
        return Status.COMPATIBLE if image.serves_orin else image.arch.rate_sass_on(gpu)
    if image.kind == "ptx":
        return image.arch.rate_ptx_on(gpu)
    return Status.ABSENT if image.arch.rate_ptx_on(gpu) == Status.ABSENT else Status.UNREAD


def mark_orin_images(stream: BinaryIO, container: Container, gpu: Arch, driver: Minor | None) -> Container:
    """Mark the images that an Orin takes although they are for an earlier Ampere."""
    if gpu.capability != ORIN or not driver or driver < ORIN_JOINS_AMPERE:
        return container
    if any(_judge_image(image, gpu) == Status.NATIVE for image in container.images):
        return container

    def mark(image: Image) -> Image:
        with suppress(UnreadError):
            if image.kind == "cubin" and image.arch in (Arch(8, 0), Arch(8, 6)):
                version = read_ptxas_version(image.code(stream))
                return replace(image, serves_orin=version is not None and Minor.parse(version) >= ORIN_JOINS_AMPERE)
        return image

    return replace(container, images=tuple(map(mark, container.images)))


def choose_image(container: Container, gpu: Arch, driver: Minor | None = None) -> Image | None:
    """Pick as the driver does: SASS before PTX, then the newest arch, then the most specific."""

    def rank(image: Image) -> tuple[int, bool, Minor, int]:
        loadable = driver is None or image.needs_driver <= driver
        specific = ("", "f", "a").index(image.arch.suffix)
        return -_judge_image(image, gpu).rank, loadable, image.arch.capability, specific

    usable = [image for image in container.images if _judge_image(image, gpu) != Status.ABSENT]
    return max(usable, key=rank, default=None)


class _Reading(NamedTuple):
    # Each kernel's name and family, whether it has no body, and whether the policy has never seen it.
    kernels: list[tuple[str, str, bool, bool]]
    is_stub: bool
    compiler: str | None


class _Reader:
    """This unpacks each image of a library once, however many GPUs and stages ask about it."""

    def __init__(self, library: str, catalogue: Families) -> None:
        self._library = library
        self._readings: dict[tuple[int, bool], _Reading] = {}
        # A unit's images for different archs mostly hold the same names.
        self._classify = cache(partial(catalogue.classify_kernels, library))

    def _read_image(self, stream: BinaryIO, image: Image, is_chosen: bool) -> _Reading:
        bodies, has_mma = read_image_kernels(image, code := image.code(stream))
        is_sass = is_chosen and image.kind == "cubin"
        is_stub = is_sass and MARK in code
        kernels = []
        for (name, body), family in zip(bodies.items(), self._classify(tuple(bodies)), strict=True):
            needs_mma = is_chosen and family.gemm is not None and family.gemm.search(name) is not None
            is_hollow = is_stub or (is_sass and is_blank(body)) or (needs_mma and not has_mma(body))
            kernels.append((name, family.name, is_hollow, not family.knows_kernel(name)))
        return _Reading(kernels, is_stub, read_ptxas_version(code) if is_sass else None)

    def list_kernels(self, stream: BinaryIO, container: Container, image: Image | None, gpu: Arch) -> list[Kernel]:
        status = _judge_image(image, gpu) if image else Status.ABSENT
        readable = [other for other in container.images if other.kind != "unknown"]
        # With nothing for this GPU, the names come from whichever image is cheapest to read.
        for source in sorted(readable, key=lambda other: (other is not image, other.kind == "ptx", other.size)):
            try:
                if (key := (source.offset, source is image)) not in self._readings:
                    self._readings[key] = self._read_image(stream, source, source is image)
            except UnreadError:
                status = Status.UNREAD if source is image else status
                continue
            kernels, is_stub, compiler = self._readings[key]
            make = partial(Kernel, image=image, container=container, is_stub=is_stub, compiler=compiler)
            return [
                make(name, self._library, family, Status.HOLLOW if is_hollow else status, unknown=unknown)
                for name, family, is_hollow, unknown in kernels
            ]
        raise UnreadError(status)


def list_kernels(library: Library, profile: Profile, driver: Minor | None = None) -> list[Kernel]:
    """List every kernel in the library, as the profile's GPU would find it."""
    if not profile.has_use_for(profile.catalogue.classify_library(library.name)):
        return []
    reader: _Reader = library.readers.setdefault(profile.catalogue, _Reader(library.name, profile.catalogue))
    kernels: list[Kernel] = []
    nameless = [Status.UNREAD] if library.unread else []
    with refusing_damage(library.name), library.file.open("rb") as stream:
        for stored in library.containers:
            container = mark_orin_images(stream, stored, profile.gpu, driver)
            image = choose_image(container, profile.gpu, driver)
            try:
                kernels += reader.list_kernels(stream, container, image, profile.gpu)
            except UnreadError:
                nameless.append(Status.UNREAD if image else Status.ABSENT)
    # The host code can launch these, and no image that the GPU would get names them.
    orphans = sorted(filter(may_be_kernel, library.mangled_strings - {kernel.name for kernel in kernels}))
    status = min(nameless, key=lambda status: status.rank, default=Status.ABSENT)
    if not orphans and status == Status.UNREAD:
        orphans = [NAMELESS]
    for name in orphans:
        family = profile.catalogue.classify_kernels(library.name, [name])[0]
        unknown = status == Status.ABSENT and not family.knows_kernel(name)
        kernels.append(Kernel(name, library.name, family.name, status, None, None, unknown))
    return kernels


def list_kernels_at(library: str, file: Path, offset: int, profile: Profile, driver: Minor) -> list[Kernel]:
    """List the kernels of one container in a library, or of a cubin or PTX file that a run-time compiler made."""
    with refusing_damage(library), file.open("rb") as stream:
        is_packed = offset or stream.read(4) == MAGIC.to_bytes(4, "little")
        stored = read_container(stream, offset) if is_packed else make_bare_container(file.read_bytes())
        container = mark_orin_images(stream, stored, profile.gpu, driver)
        image = choose_image(container, profile.gpu, driver)
        return _Reader(library, profile.catalogue).list_kernels(stream, container, image, profile.gpu)
