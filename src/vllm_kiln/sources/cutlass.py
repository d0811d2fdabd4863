"""CUTLASS's headers: the tag that vLLM pins, or the copy that a release carries."""

import re
import tarfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from vllm_kiln.base.errors import BuildError, InputError
from vllm_kiln.base.files import sha256
from vllm_kiln.base.progress import reporter
from vllm_kiln.base.redaction import redact
from vllm_kiln.cache.store import Cache
from vllm_kiln.records.pins import CutlassPin, CutlassRoute
from vllm_kiln.sources.index import Index
from vllm_kiln.sources.remote import clone_once, is_out_of_reach
from vllm_kiln.sources.vllm import Source
from vllm_kiln.wheels.archive import open_wheel

UPSTREAM = "https://github.com/nvidia/cutlass.git"

# vLLM uses only the headers, so CUTLASS's own slow configure step is replaced.
_CMAKELISTS = """\
set(CUTLASS_DIR "${CMAKE_CURRENT_SOURCE_DIR}" CACHE PATH "" FORCE)
set(CUTLASS_INCLUDE_DIR "${CUTLASS_DIR}/include" CACHE PATH "" FORCE)
set(CUTLASS_TOOLS_UTIL_INCLUDE_DIR "${CUTLASS_DIR}/tools/util/include" CACHE PATH "" FORCE)
"""
_PARTS = r"(include|tools/util/include|python/cutlass_library)/.+"
# Two headers from CUTLASS's examples, which vLLM's MLA kernel includes.
_EXAMPLES = {"gather_tensor.hpp": "examples/common", "pow_2.hpp": "examples/77_blackwell_fmha/common"}


@dataclass(frozen=True)
class Cutlass:
    pin: CutlassPin
    tree: Path


def _pinned(cache: Cache, url: str, tag: str) -> Cutlass:
    def complete(tree: Path) -> None:
        (tree / "CMakeLists.txt").write_text(_CMAKELISTS)

    pin = CutlassPin(route="pinned", origin=f"{redact(url)}@{tag}", revision="")
    # git runs in the clone, where a relative path would name another folder.
    place = str(Path(url).absolute()) if Path(url).exists() else url
    tree, commit = clone_once(cache, f"cutlass/{pin.digest()[:16]}", "CUTLASS", place, tag, complete)
    return Cutlass(pin.model_copy(update={"revision": commit}), tree)


def _members(archive: Path) -> Iterator[tuple[str, Callable[[], bytes]]]:
    if archive.suffix == ".whl":
        with open_wheel(archive) as wheel:
            for name in wheel.namelist():
                yield name, lambda name=name: wheel.read(name)  # type: ignore[misc]
        return
    with tarfile.open(archive) as tar:
        for member in tar:
            if member.isfile() and ".." not in member.name and (stream := tar.extractfile(member)):
                yield member.name, stream.read


def _whole_copy(names: list[str]) -> str | None:
    """The folder of a copy that has the utility headers too; DeepGEMM's copy does not."""
    found = (re.match(r"(.*/cutlass/)tools/util/include/cutlass/util/", name) for name in names)
    return next((match[1] for match in found if match), None)


def _bundled(cache: Cache, archive: Path) -> Cutlass | None:
    def extract(folder: Path) -> None:
        prefix = _whole_copy([name for name, _ in _members(archive)])
        for name, read in _members(archive) if prefix else ():
            leaf = PurePosixPath(name).name
            if match := re.fullmatch(f"{re.escape(prefix or '')}({_PARTS})", name):
                path = folder / match[1]
            elif leaf in _EXAMPLES:
                path = folder / _EXAMPLES[leaf] / leaf
            else:
                continue
            if not name.endswith("/") and not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(read())
        (folder / "CMakeLists.txt").write_text(_CMAKELISTS)

    pin = CutlassPin(route="bundled", origin=archive.name, revision=sha256(archive))
    tree = cache.checked_folder(f"cutlass/{pin.revision[:16]}", extract)
    return Cutlass(pin, tree) if (tree / "include").is_dir() else None


def fetch_bundled(cache: Cache, source: Source, wheel: Path | None, needs_generator: bool) -> Cutlass:
    """From the release wheel or, where that has too little, from the FlashInfer that vLLM pins."""
    cutlass = _bundled(cache, wheel) if wheel else None
    if cutlass and (not needs_generator or (cutlass.tree / "python/cutlass_library").is_dir()):
        return cutlass
    version = source.flashinfer_version
    if version and (cutlass := _bundled(cache, Index(cache).sdist("flashinfer-python", version))):
        return cutlass
    raise BuildError(
        f"Neither the wheel of vLLM {source.version} nor its FlashInfer carries CUTLASS.",
        "Pass --cutlass pinned, with --cutlass-url if GitHub is out of reach.",
    )


def fetch_cutlass(
    cache: Cache,
    source: Source,
    wheel: Path | Callable[[], Path | None],
    route: CutlassRoute | None,
    url: str,
    needs_generator: bool,
    is_moved: bool = False,
) -> Cutlass:
    """`wheel` may be a function, so that it is downloaded only if its headers are needed.

    Where the source `is_moved` off its release's CUTLASS, that release's headers do not stand in unasked.
    """
    tag = source.cutlass_tag
    if route == "pinned" and not tag:
        raise InputError(f"{source.name} sets no CUTLASS_REVISION.", "Pass --cutlass bundled.")
    if route != "bundled" and tag:
        try:
            return _pinned(cache, url, tag)
        except BuildError as error:
            if route == "pinned" or is_moved or not is_out_of_reach(error):
                raise BuildError(
                    f"Could not fetch CUTLASS {tag} from {redact(url)}. {error.message}",
                    "Name a mirror that has it with --cutlass-url, or take another version with --cutlass bundled.",
                ) from None
            reporter().warn(
                f"git cannot fetch CUTLASS {tag} from {redact(url)}. Using the bundled headers, "
                "which are not the version that vLLM tested."
            )
    return fetch_bundled(cache, source, wheel() if callable(wheel) else wheel, needs_generator)
