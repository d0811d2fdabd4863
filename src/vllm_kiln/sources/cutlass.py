"""CUTLASS's headers: the tag that vLLM pins, or the copy that a release carries."""

import re
import tarfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from vllm_kiln.base.errors import BuildError, InputError
from vllm_kiln.base.files import hash_file
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.base.redaction import redact
from vllm_kiln.cache.store import Cache
from vllm_kiln.records.pins import CutlassPin, CutlassRoute
from vllm_kiln.sources.index import Index
from vllm_kiln.sources.mirror import OUT_OF_REACH
from vllm_kiln.sources.remote import clone_once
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


def _write_cmakelists(tree: Path) -> None:
    (tree / "CMakeLists.txt").write_text(_CMAKELISTS)


def _clone_pinned(cache: Cache, url: str, tag: str) -> Cutlass:
    pin = CutlassPin(route="pinned", origin=f"{redact(url)}@{tag}", revision="")
    # git runs in the clone, where a relative path would name another folder.
    place = str(Path(url).absolute()) if Path(url).exists() else url
    tree, commit = clone_once(cache, f"cutlass/{pin.digest()[:16]}", "CUTLASS", place, tag, _write_cmakelists)
    return Cutlass(pin.model_copy(update={"revision": commit}), tree)


def _list_members(archive: Path) -> Iterator[tuple[str, Callable[[], bytes]]]:
    if archive.suffix == ".whl":
        with open_wheel(archive) as wheel:
            yield from ((name, partial(wheel.read, name)) for name in wheel.namelist())
        return
    with tarfile.open(archive) as tar:
        for member in tar:
            if member.isfile() and ".." not in member.name and (stream := tar.extractfile(member)):
                yield member.name, stream.read


def _extract_bundled(cache: Cache, archive: Path) -> Cutlass | None:
    def extract(folder: Path) -> None:
        # Only a whole copy has the utility headers. DeepGEMM's does not.
        found = [re.match(r"(.*/cutlass/)tools/util/include/cutlass/util/", name) for name, _ in _list_members(archive)]
        prefix = next((match[1] for match in found if match), "")
        for name, read in _list_members(archive) if prefix else ():
            leaf = PurePosixPath(name).name
            if match := re.fullmatch(f"{re.escape(prefix)}({_PARTS})", name):
                path = folder / match[1]
            elif leaf in _EXAMPLES:
                path = folder / _EXAMPLES[leaf] / leaf
            else:
                continue
            if not name.endswith("/") and not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(read())
        _write_cmakelists(folder)

    pin = CutlassPin(route="bundled", origin=archive.name, revision=hash_file(archive))
    tree = cache.ensure_checked(f"cutlass/{pin.revision[:16]}", extract)
    return Cutlass(pin, tree) if (tree / "include").is_dir() else None


def _fetch_bundled(cache: Cache, source: Source, wheel: Path | None, needs_generator: bool) -> Cutlass:
    """Take the headers from the release wheel or, where that has too little, from the FlashInfer that vLLM pins."""
    cutlass = _extract_bundled(cache, wheel) if wheel else None
    if cutlass and (not needs_generator or (cutlass.tree / "python/cutlass_library").is_dir()):
        return cutlass
    pinned = re.search(r"flashinfer-python\s*==\s*([\w.]+)", source.text("requirements/cuda.txt"))
    if pinned and (cutlass := _extract_bundled(cache, Index(cache).fetch_sdist("flashinfer-python", pinned[1]))):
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
    """Fetch the headers. `wheel` may be a function, so that it is downloaded only if they are taken from it.

    Where the source `is_moved` off its release's CUTLASS, that release's headers do not stand in unasked.
    """
    tag = source.cutlass_tag
    if route == "pinned" and not tag:
        raise InputError(f"{source.name} sets no CUTLASS_REVISION.", "Pass --cutlass bundled.")
    if route != "bundled" and tag:
        try:
            return _clone_pinned(cache, url, tag)
        except BuildError as error:
            if route == "pinned" or is_moved or not OUT_OF_REACH.search(error.message):
                raise BuildError(
                    f"Could not fetch CUTLASS {tag} from {redact(url)}. {error.message}",
                    "Name a mirror that has it with --cutlass-url, or take another version with --cutlass bundled.",
                ) from None
            get_reporter().warn(
                f"git cannot fetch CUTLASS {tag} from {redact(url)}. Using the bundled headers, "
                "which are not the version that vLLM tested."
            )
    return _fetch_bundled(cache, source, wheel() if callable(wheel) else wheel, needs_generator)
