"""A vLLM source: a release from the index, a source archive, or a folder that is never changed."""

import os
import re
import shutil
import tarfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from email.parser import HeaderParser
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from vllm_kiln.base.documents import decode_text, parse_toml, read_text
from vllm_kiln.base.errors import InputError, refusing
from vllm_kiln.base.files import hash_file
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.cache.store import Cache
from vllm_kiln.host.trees import hash_tree, list_tree_files, require_inner_links
from vllm_kiln.sources.history import Lineage, trace_checkout

MAX_UNPACKED_BYTES = 8 << 30
PACKAGE = "vllm"
# Upstream tags main every few hundred commits, so a tag that lies further back is not the source's version.
_MOST_COMMITS_PAST_A_TAG = 1500


@dataclass(frozen=True)
class Source:
    """This is a pristine tree, to be read and copied only, and what the user's patches make of its files."""

    name: str
    sha256: str
    tree: Path
    version: str
    is_folder: bool = False
    lineage: Lineage | None = None
    is_from_index: bool = False
    # None for a file that a patch deletes.
    edits: Mapping[str, bytes | None] = field(default_factory=dict)

    @property
    def origin(self) -> str:
        """Give its name in a lock. A folder's own name would make the wheel depend on where the source lies."""
        return "folder" if self.is_folder else self.name

    @property
    def unpatched(self) -> "Source":
        return replace(self, edits={})

    def has(self, relative: str) -> bool:
        if relative in self.edits:
            return self.edits[relative] is not None
        return (self.tree / relative).exists() or any(name.startswith(f"{relative}/") for name in self.edits)

    def content(self, relative: str) -> bytes | None:
        if relative in self.edits:
            return self.edits[relative]
        return path.read_bytes() if (path := self.tree / relative).is_file() else None

    def text(self, relative: str) -> str:
        return decode_text(self.content(relative) or b"", self.tree / relative)

    def files(self, folder: str = "") -> list[str]:
        names = {*list_tree_files(self.tree), *self.edits}
        return sorted(name for name in names if name.startswith(folder) and self.edits.get(name, b"") is not None)

    @property
    def is_release(self) -> bool:
        """Say whether it states a release's version, as that release's archive does, edited or not."""
        is_stated = (self.tree / "PKG-INFO").is_file() and not (self.lineage and self.lineage.tag)
        return is_stated and not Version(self.version).is_devrelease

    @contextmanager
    def _reading_pyproject(self, table: str) -> Iterator[dict[str, Any]]:
        message = f"The pyproject.toml of {self.name} is wrong:"
        with refusing((ValueError, TypeError, AttributeError), message, "Correct that line."):
            yield parse_toml(self.content("pyproject.toml") or b"", self.tree / "pyproject.toml").get(table, {})

    @property
    def requires_python(self) -> str:
        with self._reading_pyproject("project") as project:
            stated = str(project.get("requires-python", ""))
            SpecifierSet(stated).contains("3")
            return stated

    @property
    def build_requires(self) -> list[Requirement]:
        with self._reading_pyproject("build-system") as system:
            return [Requirement(line) for line in system.get("requires", [])]

    @property
    def cutlass_tag(self) -> str | None:
        match = re.search(r'set\(CUTLASS_REVISION "([^"]+)"', self.text("CMakeLists.txt"))
        return match[1] if match else None

    def list_package_files(self) -> list[str]:
        return self.files(f"{PACKAGE}/")


def _unpack(archive: Path, destination: Path) -> None:
    remedy = "Give a source release (.tar.gz), a folder or a version."
    try:
        with tarfile.open(archive) as tar:
            total = 0
            links = {}
            for member in tar:
                if (total := total + member.size) > MAX_UNPACKED_BYTES:
                    raise InputError(f"{archive} unpacks to more than the limit of 8 GiB.", remedy)
                # By hand, since Debian 12's Python has no extraction filter.
                if member.name.startswith("/") or ".." in Path(member.name).parts:
                    raise InputError(f"{archive} holds '{member.name}', which escapes its folder.", remedy)
                if member.isfile() and (content := tar.extractfile(member)):
                    path = destination / member.name
                    path.parent.mkdir(parents=True, exist_ok=True)
                    with path.open("wb") as file:
                        shutil.copyfileobj(content, file)
                    path.chmod(0o755 if member.mode & 0o100 else 0o644)
                elif member.issym() or member.islnk():
                    # A hard link names its file from the top of the archive.
                    links[member.name] = "../" * (len(Path(member.name).parts) - 1) * member.islnk() + member.linkname
        # Last, so that no file is written through one.
        for name, target in links.items():
            link = destination / name
            if link.parent.resolve().is_relative_to(destination.resolve()) and not os.path.lexists(link):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(target)
        require_inner_links(destination, archive.name)
    except (tarfile.TarError, EOFError, zlib.error) as error:
        reason = str(error).splitlines()[0].rstrip(":")
        raise InputError(f"{archive} is not a sound source archive: {reason}.", remedy) from None


def _read_stated_version(tree: Path) -> str:
    stated = HeaderParser().parsestr(read_text(tree / "PKG-INFO").lstrip()).get("Version", "").strip()
    with refusing(ValueError, f"{tree / 'PKG-INFO'} has no line like 'Version: 0.35.0'.", "Correct it, in UTF-8."):
        Version(stated)
    return stated


def _find_version(tree: Path, name: str, lineage: Lineage | None) -> str:
    """Take upstream's word before the source's own, since a fork has old tags, other tags or none."""
    if lineage and lineage.tag:
        if lineage.is_stale and lineage.tag.distance:
            get_reporter().warn(
                f"Upstream is out of reach, so {name} goes by v{lineage.tag.version}, the newest of its tags that was "
                "last seen there. --vllm-version overrides it."
            )
        return lineage.tag.name_version()
    if (tree / "PKG-INFO").is_file():
        return _read_stated_version(tree)
    remedy = "Give it with --vllm-version, such as 0.36.0."
    if not lineage:
        raise InputError(f"The vLLM version of {name} is unknown: it has no PKG-INFO and no git history.", remedy)
    unknown = "upstream is out of reach or shares no tagged history with it"
    if not (tag := lineage.own_tag) or tag.distance > _MOST_COMMITS_PAST_A_TAG:
        own = (
            f"its own newest tag, v{tag.version}, is {tag.distance} commits old" if tag else "it has no tag of its own"
        )
        remedy += " Or run `git fetch --unshallow` there." if (tree / ".git/shallow").exists() else ""
        raise InputError(f"The vLLM version of {name} is unknown: {unknown}, and {own}.", remedy)
    if tag.distance:
        get_reporter().warn(f"{name} goes by its own tag v{tag.version}, since {unknown}. --vllm-version overrides it.")
    return tag.name_version()


def _require_vllm(tree: Path, name: str) -> None:
    for file in ("setup.py", "CMakeLists.txt", "pyproject.toml"):
        if not (tree / file).is_file():
            raise InputError(f"{name} is not a vLLM source: it has no {file}.", "Check what was given to --vllm.")


def open_tree(tree: Path, name: str, lineage: Lineage | None, version: str | None) -> Source:
    _require_vllm(tree, name)
    return Source(name, hash_tree(tree), tree, version or _find_version(tree, name, lineage), True, lineage)


def open_source(path: Path, cache: Cache, version: str | None = None) -> Source:
    """Open a folder or an archive. `version` is the user's word for it."""
    if not path.exists():
        raise InputError(f"{path} does not exist.", "Give --vllm a release, a git URL, a folder or a .tar.gz.")
    if not path.is_file():
        _require_vllm(tree := path.resolve(), str(path))
        return open_tree(tree, tree.name, trace_checkout(cache, tree), version)
    digest = hash_file(path)
    unpacked = cache.ensure_checked(f"sources/{digest[:16]}", lambda folder: _unpack(path, folder))
    tree = next((file.parent for file in unpacked.glob("*/setup.py")), unpacked)
    _require_vllm(tree, str(path))
    return Source(path.resolve().name, digest, tree, version or _find_version(tree, str(path), None))
