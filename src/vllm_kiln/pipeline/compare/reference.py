"""The official wheel that a build is compared with, and the ptxas that made it."""

from dataclasses import dataclass
from pathlib import Path

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.base.values import Minor
from vllm_kiln.cache.store import Cache
from vllm_kiln.kernels.cubin import read_ptxas_version
from vllm_kiln.kernels.elf import Library, refusing_damage
from vllm_kiln.kernels.fatbin import Image
from vllm_kiln.kernels.subject import read_wheel, require_sound_files
from vllm_kiln.native.assembler import Assembler, pin_exact_assembler, provision_assembler
from vllm_kiln.pipeline.inputs.gathering import Inputs
from vllm_kiln.pipeline.libraries.official import fetch_release_wheel, find_changes

_READ_BY_UNITS = (".cu", ".cuh", ".c", ".cc", ".cpp", ".h", ".hpp", ".inl", ".inc")


@dataclass(frozen=True)
class Reference:
    wheel: Path
    # The compiled inputs in which our source differs from that wheel's.
    changed: frozenset[str]
    # A unit reads only sources and headers. Any other input, such as a CMake file, may change its flags.
    changes_every_unit: bool
    # Everything is known to be as upstream built it, so a kernel that differs is a fault of the build.
    must_match: bool
    other_cutlass: bool
    # Upstream compiles on the wheel's own CPU.
    is_cross: bool
    # By version: upstream's ptxas, where it is of our compiler's series.
    assemblers: dict[str, Assembler]


def read_cubin(library: Library, image: Image) -> bytes:
    with refusing_damage(library.name), library.file.open("rb") as stream:
        return image.code(stream)


def _find_compiler(library: Library) -> str | None:
    cubins = (image for container in library.containers for image in container.images if image.kind == "cubin")
    with refusing_damage(library.name):
        return next((read_ptxas_version(read_cubin(library, image)) for image in cubins), None)


def fetch_reference(cache: Cache, inputs: Inputs) -> Reference:
    """Get all that the comparison needs, before anything is compiled."""
    request = inputs.request
    try:
        wheel = inputs.externals.wheel or fetch_release_wheel(
            cache, request.release_wheel, inputs.source, inputs.target
        )
    except InputError as error:
        raise InputError(error.message, "Name the wheel to compare with by --release-wheel.") from None
    with cache.scratch() as scratch:
        require_sound_files(official := read_wheel(wheel, scratch))
        versions = sorted(set(filter(None, map(_find_compiler, official.libraries))))
    pins = inputs.compilation.toolchain
    ours = [version for version in versions if Minor.parse(version) == pins.nvcc_series]
    if versions and not ours:
        get_reporter().warn(
            f"{wheel.name} was compiled by nvcc {versions[0]}, and this build has {pins.versions()['nvcc']}, "
            f"so few kernels can be compared. To compare them all, pass --cuda {Minor.parse(versions[0])}."
        )
    changes = inputs.externals.changes or find_changes(cache, request.release_wheel, inputs.source, inputs.target)
    changed = changes.files.union(*(patch.find_edited_inputs() for patch in inputs.our_patches if patch.stated.opt_in))
    as_upstream = changes.knows_release and not (changed or request.external or request.own.python)
    return Reference(
        wheel=wheel,
        changed=changed,
        changes_every_unit=any(not name.endswith(_READ_BY_UNITS) for name in changed),
        must_match=as_upstream,
        other_cutlass=inputs.cutlass.pin.route == "bundled",
        is_cross=pins.cross,
        assemblers={version: provision_assembler(cache, pin_exact_assembler(cache, version)) for version in ours},
    )
