"""Python packages through uv, pinned by hash, for this CPU or another."""

import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from uv import find_uv_bin

from vllm_kiln.base.errors import BuildError
from vllm_kiln.base.files import hash_text
from vllm_kiln.base.network import get_index_url, require_network
from vllm_kiln.base.process import make_environment, run
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.base.values import Minor
from vllm_kiln.cache.checksums import fingerprint_tree
from vllm_kiln.cache.store import Cache
from vllm_kiln.policy.manylinux import GLIBC
from vllm_kiln.toolchain.edits import find_edited_packages, find_installed_records
from vllm_kiln.wheels.package import PythonPackage

_REMEDY = "Check the network, the index settings and the versions asked for, then run the same command again."
_DISK_FULL = re.compile("No space left on device|Disk quota exceeded|File too large|SIGXFSZ")
# For our own folders in the cache, which nobody is meant to edit. A toolchain then takes almost no disk.
_LINKED = "--link-mode=hardlink"


class DiskFullError(BuildError):
    """A file could not be written for lack of room."""


class UnsatisfiableError(BuildError):
    """The index answered, and has no such packages, or none that fit together."""


def is_disk_full(message: str) -> bool:
    return _DISK_FULL.search(message) is not None


def shorten_disk_full(message: str) -> str:
    """End it with the first write that failed, since a tool may go on to name every other file."""
    return re.sub(rf"({_DISK_FULL.pattern})(.*)\n(?s:.*)", r"\1\2", message, count=1)


def make_uv_environment(cache: Cache) -> dict[str, str]:
    return make_environment() | {
        "UV_CACHE_DIR": str(cache.place("uv")),
        "UV_DEFAULT_INDEX": get_index_url(),
        "UV_PYTHON_DOWNLOADS": "never",
        # Through a hard link, an edit in one environment would reach every other.
        "UV_LINK_MODE": "copy",
        "UV_NO_CONFIG": "1",
    }


def run_uv(cache: Cache, *arguments: str | Path, failure: str) -> str:
    env = make_uv_environment(cache)
    require_network("the Python packages")
    try:
        return run([find_uv_bin(), *arguments], failure, _REMEDY, env)
    except BuildError as error:
        if is_disk_full(error.message):
            remedy = f"Free some space on that disk, or on that of {cache.root}, then run the same command again."
            raise DiskFullError(error.message, remedy) from None
        if "No solution found" in error.message:
            raise UnsatisfiableError(error.message, _REMEDY) from None
        raise


def _name_stamps(cache: Cache, records: Iterable[Path]) -> dict[Path, Path]:
    """Name a stamp for each package, by its hashes and by the sizes and times of the copy that uv unpacked."""
    unpacked = defaultdict(list)
    for info in sorted(cache.root.glob("uv/archive-*/*/*.dist-info")):
        unpacked[info.name].append(info.parent)
    stamps = {}
    for record in (record for record in records if record.parent.name in unpacked):
        # A script holds the path of its environment.
        rows = [
            row for row in record.read_text("utf-8").splitlines() if not row.startswith(("../", record.parent.name))
        ]
        with suppress(FileNotFoundError):
            copies = [fingerprint_tree(folder, read=False) for folder in unpacked[record.parent.name]]
            stamps[record] = cache.root / "uv/kiln-sound" / hash_text(ascii([rows, copies]))
    return stamps


def _find_edited(cache: Cache, records: Collection[Path]) -> list[str]:
    """Hash only what has changed in the cache since it was last found sound. All of vLLM's would take 12 seconds."""
    stamps = _name_stamps(cache, records)
    unknown = [record for record in records if not (record in stamps and stamps[record].exists())]
    # Once more with all, since a file may be that of another package which has it too.
    if find_edited_packages(unknown) and (edited := find_edited_packages(records)):
        return edited
    for stamp in stamps.values():
        stamp.parent.mkdir(exist_ok=True)
        stamp.touch()
    return []


def pip_install(cache: Cache, folder: Path, *arguments: str | Path, failure: str) -> None:
    """Run `uv pip install` into `folder`, and once more if what it took from its cache had been edited there."""
    before = find_installed_records(folder).items()
    run_uv(cache, "pip", "install", *arguments, failure=failure)
    if edited := _find_edited(cache, [record for record, _ in find_installed_records(folder).items() - before]):
        get_reporter().warn(f"Files of {', '.join(edited)} were edited in the cache, so they are fetched again.")
        run_uv(cache, "cache", "clean", "--force", *edited, failure=failure)
        run_uv(
            cache, "pip", "install", *(f"--reinstall-package={name}" for name in edited), *arguments, failure=failure
        )


@contextmanager
def writing_list(lines: Iterable[str]) -> Iterator[str]:
    """Give the name of a file with these requirements, which goes with the block."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".txt") as listing:
        listing.write("\n".join(lines))
        listing.flush()
        yield listing.name


@contextmanager
def _listing(lines: Sequence[str]) -> Iterator[tuple[str, ...]]:
    with writing_list(lines) as name:
        yield name, "--only-binary=:all:"


def _name_platform(python: Minor, cpu: str, glibc: Minor = GLIBC) -> list[str]:
    platform = f"{cpu}-manylinux_{glibc.major}_{glibc.minor}"
    return ["--python", sys.executable, "--python-version", str(python), "--python-platform", platform]


def pin(
    cache: Cache, requirements: Sequence[str], python: Minor, cpu: str, dependencies: bool = True
) -> tuple[PythonPackage, ...]:
    options = ["--generate-hashes", "--no-header", "--no-annotate", *([] if dependencies else ["--no-deps"])]
    failure = f"The index cannot supply {', '.join(requirements)} for {cpu}"
    with _listing(requirements) as listing:
        output = run_uv(cache, "pip", "compile", *_name_platform(python, cpu), *options, *listing, failure=failure)
    return tuple(
        PythonPackage(name=match[1], version=match[2], sha256=tuple(re.findall(r"sha256:(\w+)", match[3])))
        for match in re.finditer(r"^([\w.-]+)==(\S+)(.*)", output.replace("\\\n", ""), re.MULTILINE)
    )


def _install(cache: Cache, packages: Sequence[PythonPackage], folder: Path, *options: str | Path) -> None:
    with _listing([package.format_requirement() for package in packages]) as listing:
        pinned = ("--no-deps", "--require-hashes", "--requirements", *listing)
        pip_install(cache, folder, *options, *pinned, failure="Installing the toolchain failed")


def install_in_venv(cache: Cache, packages: Sequence[PythonPackage], python: Path, venv: Path) -> None:
    run_uv(cache, "venv", "--no-project", "--python", python, venv, failure="Making a virtual environment failed")
    _install(cache, packages, venv, _LINKED, "--python", venv / "bin/python")


def install_in_folder(
    cache: Cache, packages: Sequence[PythonPackage], python: Minor, cpu: str, folder: Path, copied: bool = False
) -> None:
    _install(cache, packages, folder, *([] if copied else [_LINKED]), "--target", folder, *_name_platform(python, cpu))


def resolve_into_folder(
    cache: Cache, requirements: Sequence[str], python: Minor, cpu: str, glibc: Minor, folder: Path, index: str = ""
) -> None:
    """Install packages with their dependencies, as an installer would on that platform. Nothing is pinned."""
    options = [_LINKED, "--target", str(folder), *_name_platform(python, cpu, glibc)]
    options += [f"--index={index}"] if index else []
    with _listing(requirements) as listing:
        failure = "Installing vLLM's dependencies failed"
        pip_install(cache, folder, *options, "--requirements", *listing, failure=failure)
