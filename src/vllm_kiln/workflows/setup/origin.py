"""The vLLM that the user asks for: its files to read, and the ways to a wheel of it."""

import re
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from packaging.version import VERSION_PATTERN, Version

from vllm_kiln.base.errors import GateError, InputError
from vllm_kiln.base.findings import Finding
from vllm_kiln.base.values import Minor
from vllm_kiln.cache.store import Cache
from vllm_kiln.pipeline.inputs.opening import open_request, read_user_patches
from vllm_kiln.pipeline.request import OPTIONS, Request
from vllm_kiln.policy.releases import find_release, parse_release
from vllm_kiln.sources.commits import NIGHTLY
from vllm_kiln.sources.index import Index
from vllm_kiln.sources.official import fetch_named_wheel, read_named_commit
from vllm_kiln.sources.patching import patch_source
from vllm_kiln.sources.urls import VLLM_REPOSITORY
from vllm_kiln.sources.vllm import Source, open_source
from vllm_kiln.wheels.archive import open_wheel, read_headers
from vllm_kiln.workflows.setup.machine import Machine
from vllm_kiln.workflows.setup.published import fetch_published_wheel

# The options of `build` that `setup` takes: those that ask for another wheel than upstream's, and the rest.
_CHANGING = (
    *("patches", "pr", "with_patches", "skip_patches", "vllm_version", "torch"),
    *("cuda", "cutlass", "externals", "external", "release_wheel", "reuse_release"),
)
BUILD_OPTIONS = (*_CHANGING, "pr_repo", "cutlass_url", "commit_wheels", "memory")
_WHEEL = re.compile(r"vllm\s*@[^/:]+|.*\.whl([?#].*)?", re.IGNORECASE)
# The last release whose page on GitHub has wheels for CUDA 12.
_LAST_FOR_CUDA_12 = "0.32.0"


@dataclass(frozen=True)
class Origin:
    version: str
    # It gives the text of a file by its path in the source, or nothing.
    read: Callable[[str], str]
    # The source that holds the recipes.
    tree: Path | None
    # What to build, unless only a wheel was named.
    request: Request | None
    # It fetches the wheel that exists already, unless the source was changed.
    fetch_wheel: Callable[[], Path] | None


def _require_driver(cuda: Minor, version: str, machine: Machine) -> None:
    if cuda.major <= machine.driver.major:
        return
    message = f"vLLM {version} needs a driver for CUDA {cuda.major}, and this one is for CUDA {machine.driver}."
    system = "JetPack or the system" if machine.shares_memory else "the driver"
    remedy = (
        f"Upgrade {system} until `nvidia-smi` shows CUDA {cuda.major}.0 or newer. Or give --vllm the address of a "
        f"wheel for CUDA 12 from a release's page on GitHub; {_LAST_FOR_CUDA_12} is the last release that has one."
    )
    raise GateError(
        "The driver is too old.", "Nothing was changed.", [Finding.error("driver-too-old", message, remedy)]
    )


def _open_release(cache: Cache, version: str) -> Source:
    return open_source(Index(cache).fetch_sdist("vllm", version), cache)


def _read_from_wheel(wheel: Path, name: str) -> str:
    with zipfile.ZipFile(wheel) as archive:
        return archive.read(name).decode(errors="replace") if name in archive.NameToInfo else ""


def _open_wheel(cache: Cache, wheel: Path) -> Origin:
    """Open a wheel. It has no recipes, so they are those of the release with its version, if there is one."""
    with open_wheel(wheel) as archive:
        version = parse_release(str(read_headers(archive, "METADATA").get("Version"))).public
    tree = None
    if not Version(version).is_prerelease:
        with suppress(InputError):
            tree = _open_release(cache, version).tree
    return Origin(version, partial(_read_from_wheel, wheel), tree, None, lambda: wheel)


def _find_release(cache: Cache, wanted: str) -> str | None:
    if wanted.lower() == "latest":
        return Index(cache).find_latest("vllm")
    is_version = re.fullmatch(rf"(vllm==)?{VERSION_PATTERN}", wanted, re.VERBOSE | re.IGNORECASE)
    return str(parse_release(wanted)) if is_version and not Path(wanted).is_dir() else None


def list_changes(request: Request) -> list[str]:
    """List the options that ask for another wheel than upstream's."""
    return [OPTIONS[name].flags[0] for name in _CHANGING if getattr(request, name)]


def open_origin(cache: Cache, request: Request, machine: Machine, index: str | None) -> Origin:
    """Open what --vllm and --index name. A driver that is too old for a release is refused before any download."""
    wanted = (request.vllm or request.profile.vllm).strip()
    changes = list_changes(request)
    if index or _WHEEL.fullmatch(wanted):
        if changes:
            raise InputError(
                f"{changes[0]} needs a source, and a wheel was named.", "Give --vllm a release or a git URL."
            )
        if not index:
            wheel = fetch_named_wheel(cache, wanted, request.profile.cpu, request.commit_wheels)
            commit = read_named_commit(wanted)
            buildable = None if commit in (None, NIGHTLY) else replace(request, vllm=f"{VLLM_REPOSITORY}@{commit}")
            return replace(_open_wheel(cache, wheel), request=buildable)
        version = str(parse_release(wanted)) if request.vllm and wanted.lower() != "latest" else None
        return _open_wheel(cache, fetch_published_wheel(cache, index, request.profile, version))
    if release := _find_release(cache, wanted):
        _require_driver(find_release(Version(release)).cuda, release, machine)
        request = replace(request, vllm=release)
    if release and not changes:
        source = _open_release(cache, release)
        fetch_wheel = partial(Index(cache).fetch_wheel, "vllm", release, request.profile.cpu)
        return Origin(release, source.text, source.tree, request, fetch_wheel)
    target, source = open_request(request, cache)
    source, _ = patch_source(source, read_user_patches(request, cache))
    return Origin(target.vllm, source.text, source.tree, request, None)
