"""What is being verified: a wheel, an installed environment, one library or a release on the index."""

import json
import os
import re
import tempfile
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from email.message import Message
from email.parser import BytesHeaderParser
from fnmatch import fnmatch
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote, urlparse

from packaging.requirements import Requirement
from packaging.version import Version

from vllm_kiln.base.errors import InputError, refusing
from vllm_kiln.base.files import MIB
from vllm_kiln.base.values import Minor
from vllm_kiln.kernels.elf import Library, is_elf, read_library
from vllm_kiln.policy.known import read_module_policy
from vllm_kiln.policy.parts import NOTHING_LEFT_OUT, LeftOut
from vllm_kiln.records.lock import LOCK
from vllm_kiln.records.stored import read_lock
from vllm_kiln.wheels.archive import is_binary, open_wheel, read_headers, unpack
from vllm_kiln.wheels.contents import Files
from vllm_kiln.wheels.imports import Package, read_package
from vllm_kiln.wheels.record import Fault, find_record_faults
from vllm_kiln.wheels.tags import Labels, read_labels

_LOCK = f"vllm-*.dist-info/{LOCK}"
# In site-packages. Its second line puts the checkout of `install --editable` on Python's path.
CHECKOUT_LINK = "vllm-checkout.pth"
# A release has about 70 MB of Python.
_MAX_KEPT_BYTES = 256 * MIB


@dataclass(frozen=True)
class Contents:
    """This is what a whole wheel or an installed one says of itself, beside its libraries."""

    record: tuple[Fault, ...]
    # None once it is installed.
    labels: Labels | None
    pythons: tuple[Minor, ...]
    package: Package
    # The modules that its commands start in.
    scripts: tuple[str, ...]

    @cached_property
    def imported(self) -> frozenset[str]:
        """These are the names that any of its Python files imports, or imports from."""
        imports = chain.from_iterable(self.package.imports.values())
        return frozenset(name for statement in imports for name in (statement.module, statement.whole))


@dataclass(frozen=True)
class Subject:
    name: str
    libraries: tuple[Library, ...]
    # None for a lone library, which is then judged only on what it holds.
    vllm: str | None = None
    torch: Requirement | None = None
    site_packages: Path | None = None
    # The patches named in the lock that our own wheels carry.
    patches: tuple[str, ...] = ()
    # What the same lock says was left out on purpose.
    left_out: LeftOut = NOTHING_LEFT_OUT
    contents: Contents | None = None


@dataclass(frozen=True, kw_only=True)
class Distribution(Subject):
    """A distribution is a whole vLLM, packed or installed."""

    vllm: str = field()
    contents: Contents = field()


AnySubject = TypeVar("AnySubject", bound=Subject)


def _read_versions(name: str, metadata: Message) -> tuple[str, Requirement | None]:
    """Read vLLM's version, and the torch that it requires."""
    with refusing(ValueError, f"The METADATA of {name} is damaged:", "Download or build it again."):
        lines = [line for line in map(str, metadata.get_all("Requires-Dist", [])) if re.match(r"torch\b(?!-)", line)]
        return Version(str(metadata["Version"])).public, Requirement(lines[0]) if lines else None


def _apply_lock(whole: AnySubject, root: Path) -> AnySubject:
    # A lock that cannot be read excuses nothing.
    with suppress(InputError):
        for lock in map(read_lock, root.glob(_LOCK)):
            patches = lock.compilation.patches if lock.kind == "build" else ()
            return replace(whole, patches=tuple(patch.name for patch in patches), left_out=lock.left_out)
    return whole


def _keep_python_files(files: Files) -> Files:
    """Inflate each Python file once, although it is hashed, searched for imports and searched for names."""
    kept: dict[str, list[bytes]] = {}
    room = _MAX_KEPT_BYTES

    def read_and_keep(name: str) -> Iterator[bytes]:
        nonlocal room
        blocks = []
        for block in files.blocks(name):
            if (room := room - len(block)) >= 0:
                blocks.append(block)
            yield block
        if room >= 0:
            kept[name] = blocks

    def read(name: str) -> Iterable[bytes]:
        return kept.get(name) or (read_and_keep if name.endswith(".py") else files.blocks)(name)

    return replace(files, blocks=read)


def _read_contents(files: Files, labels: Labels | None, pythons: Iterable[Minor]) -> Contents:
    entry_points = files.text(f"{files.info}/entry_points.txt").decode(errors="replace")
    scripts = tuple(re.findall(r"(?m)^vllm *= *(vllm\.[\w.]+)", entry_points))
    package = read_package(files, read_module_policy().required)
    return Contents(tuple(find_record_faults(files)), labels, tuple(pythons), package, scripts)


def _read_libraries(root: Path, folder: Path) -> tuple[Library, ...]:
    """Read the libraries below `folder`, and name them by their path from `root`."""
    named = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names if is_binary(name))
    files = sorted(filter(Path.is_file, named))
    return tuple(read_library(file.relative_to(root).as_posix(), file) for file in files)


def read_wheel(path: Path, folder: Path, everything: bool = False) -> Distribution:
    """Unpack the wheel's libraries, or all of it, into `folder`."""
    with open_wheel(path) as wheel:
        metadata = read_headers(wheel, "METADATA")
        wanted = {name for name in wheel.namelist() if everything or is_binary(name) or fnmatch(name, _LOCK)}
        unpack(wheel, wanted, folder)
        version, torch = _read_versions(path.name, metadata)
        libraries = _read_libraries(folder, folder)
        files = Files.packed(wheel, wanted, folder)
        pythons = str(metadata.get("Requires-Python", ""))
        labels = read_labels(path.name, files, version, pythons, {library.cpu for library in libraries})
        contents = _read_contents(_keep_python_files(files), labels, labels.pythons)
    return _apply_lock(Distribution(path.name, libraries, vllm=version, torch=torch, contents=contents), folder)


def read_wheel_libraries(path: Path, folder: Path, is_wanted: Callable[[str], bool]) -> Subject:
    """Unpack only some libraries of a wheel, without following its imports. It is refused if any file is damaged."""
    with open_wheel(path) as wheel:
        _, torch = _read_versions(path.name, read_headers(wheel, "METADATA"))
        wanted = {name for name in wheel.namelist() if (is_binary(name) and is_wanted(name)) or fnmatch(name, _LOCK)}
        unpack(wheel, wanted, folder)
        _refuse_faults(path.name, find_record_faults(Files.packed(wheel, wanted, folder)))
    return _apply_lock(Subject(path.name, _read_libraries(folder, folder), torch=torch), folder)


def find_site_packages(path: Path, project: str) -> Path | None:
    """Find where `project` is installed, given an environment's folder, its python or its site-packages."""
    prefix = path.absolute().parent.parent if path.is_file() else path
    version = path.name if re.fullmatch(r"python3\.\d+", path.name) else "python3*"
    nested = [found for lib in ("lib", "local/lib") for found in sorted(prefix.glob(f"{lib}/{version}/*-packages"))]
    return next((site for site in (prefix, *nested) if any(site.glob(f"{project}-*.dist-info"))), None)


def find_checkout(site: Path) -> Path | None:
    """Find the checkout of an editable install, ours or vLLM's own. Its libraries lie there too."""
    if (site / "vllm").is_dir():
        return None
    with suppress(OSError, ValueError, LookupError):
        return Path((site / CHECKOUT_LINK).read_text(encoding="utf-8").split("\n")[1])
    for origin in site.glob("vllm-*.dist-info/direct_url.json"):
        with suppress(ValueError, LookupError, TypeError):
            return Path(unquote(urlparse(json.loads(origin.read_bytes())["url"]).path))
    return None


def _refuse_faults(name: str, faults: Iterable[Fault]) -> None:
    for fault in faults:
        raise InputError(f"{name} is damaged: {fault.text}.", "Download it again.")


def require_sound_files(wheel: Subject) -> None:
    """Refuse damaged files before they go into another wheel, whose new RECORD would vouch for them."""
    _refuse_faults(wheel.name, wheel.contents.record if wheel.contents else ())


def read_environment(path: Path) -> Distribution:
    site = find_site_packages(path, "vllm")
    if site is None:
        raise InputError(
            f"vLLM is not installed in {path}.", "Give a wheel, a library, or the folder or python of an environment."
        )
    info = next(site.glob("vllm-*.dist-info"))
    root = find_checkout(site) or site
    if not os.access(root / "vllm", os.R_OK | os.X_OK):
        raise InputError(f"vLLM's folder {root / 'vllm'} is missing or cannot be read.", "Install vLLM there again.")
    metadata = BytesHeaderParser().parsebytes((info / "METADATA").read_bytes().removeprefix(BOM_UTF8))
    pythons = map(Minor.parse, re.findall(r"^python(3\.\d{1,2})$", site.parent.name))
    contents = _read_contents(Files.installed(info, root), None, pythons)
    libraries = _read_libraries(root, root / "vllm")
    version, torch = _read_versions(str(path), metadata)
    whole = Distribution(str(path), libraries, vllm=version, torch=torch, site_packages=site, contents=contents)
    return _apply_lock(whole, site)


@contextmanager
def open_subject(path: Path, scratch: Path) -> Iterator[Subject]:
    """Read a wheel, a library or an environment. It is unpacked in `scratch`, since /tmp is often in memory."""
    if not path.exists():
        raise InputError(f"{path} does not exist.", "Give a wheel, a library, an environment or vllm==VERSION.")
    if path.is_dir() or re.fullmatch(r"python[\d.]*", path.name):
        yield read_environment(path)
    elif path.is_file() and is_elf(path):
        yield Subject(path.name, (read_library(path.name, path),))
    else:
        scratch.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            yield read_wheel(path, Path(folder))
