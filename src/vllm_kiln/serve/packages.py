"""The packages of an environment: what each needs, which are the user's own, and which files belong to none."""

import csv
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import Distribution
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from vllm_kiln.base.values import Minor
from vllm_kiln.host.environment import Environment, read_or_empty
from vllm_kiln.serve.moving import is_same_file
from vllm_kiln.toolchain.edits import find_installed_records

# What an installer or `install` makes again in any environment.
_GENERATED = re.compile(r"bin/(de)?activate.*|bin/pydoc\.bat|.*/_virtualenv\.(py|pth)|.*/stubs/libcuda\.so")
_OF_ONE_INSTALL = re.compile(r"\.dist-info/(?!METADATA$)|/__pycache__/")


def name_of(requirement: Requirement) -> str:
    return canonicalize_name(requirement.name)


def select_needed(requires: Iterable[Requirement], python: Minor, extras: Collection[str] = ()) -> list[Requirement]:
    """Select the requirements that apply with this Python and these extras, and drop their markers."""
    facts = {"python_version": str(python), "python_full_version": f"{python}.99"}
    needed = []
    for need in requires:
        if not need.marker or any(need.marker.evaluate(facts | {"extra": extra}) for extra in ("", *extras)):
            needed.append(plain := Requirement(str(need)))
            plain.marker = None
    return needed


def parse_record(text: str) -> list[list[str]]:
    return [row for row in csv.reader(text.splitlines()) if row]


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    info: Path
    requires: tuple[Requirement, ...]

    @cached_property
    def rows(self) -> list[list[str]]:
        return parse_record(read_or_empty(self.info / "RECORD"))

    @property
    def direct_url(self) -> dict[str, Any]:
        """This says where it came from, unless that was an index."""
        return dict(json.loads(read_or_empty(self.info / "direct_url.json") or "{}"))

    def has_files_of(self, rows: Iterable[list[str]]) -> bool:
        """Say whether it was installed from the wheel that has this RECORD. Installers rewrite only the scripts."""
        hashes = {row[1].rstrip("=") for row in self.rows if row[1:]}
        kept = (row for row in rows if row[1:] and not re.search(r"^\.\./|\.data/scripts/|\.dist-info/[A-Z]+$", row[0]))
        return all(row[1].rstrip("=") in hashes for row in kept if row[1])


def _read_package(info: Path) -> Package | None:
    distribution = Distribution.at(info)
    if not (distribution.read_text("METADATA") or distribution.read_text("PKG-INFO")):
        return None
    metadata = distribution.metadata
    if "Name" not in metadata or "Version" not in metadata:
        return None
    requires = []
    for line in distribution.requires or ():
        with suppress(InvalidRequirement):
            requires.append(Requirement(line))
    return Package(canonicalize_name(metadata["Name"]), metadata["Version"], info, tuple(requires))


def read_folder(site: Path) -> dict[str, Package]:
    return {package.name: package for package in filter(None, map(_read_package, sorted(site.glob("*.*-info"))))}


def read_packages(environment: Environment) -> dict[str, Package]:
    """Read those in the environment itself, and not those that PYTHONPATH or the system adds."""
    return read_folder(environment.purelib)


def find_closure(packages: Mapping[str, Package], roots: Iterable[Requirement], python: Minor) -> set[str]:
    """Name the installed packages that these requirements lead to."""
    seen: set[tuple[str, str]] = set()
    waiting = list(roots)
    while waiting:
        need = waiting.pop()
        for extra in ("", *need.extras):
            if (name := name_of(need)) in packages and (name, extra) not in seen:
                seen.add((name, extra))
                waiting += select_needed(packages[name].requires, python, [extra])
    return {name for name, _ in seen}


def is_met(need: Requirement, packages: Mapping[str, Package]) -> bool:
    package = packages.get(name_of(need))
    return package is not None and need.specifier.contains(package.version, prereleases=True)


def list_pins(packages: Mapping[str, Package], owners: Iterable[str], python: Minor) -> list[tuple[str, Requirement]]:
    """List the limits that these packages set on others, and that hold at present, each with its owner."""
    needs = ((owner, need) for owner in sorted(owners) for need in select_needed(packages[owner].requires, python))
    return [
        (owner, Requirement(f"{need.name}{need.specifier}"))
        for owner, need in needs
        if need.specifier and is_met(need, packages)
    ]


def list_owned_files(prefix: Path) -> set[str]:
    """List the whole paths of the files that belong to a package."""
    return {
        os.path.normpath(f"{record.parent.parent}/{row[0]}")
        for record in find_installed_records(prefix)
        for row in parse_record(read_or_empty(record))
    }


def has_packages_of(prefix: Path, other: Path) -> bool:
    """Say whether it has every file of the other's packages, edits too. Scripts and notes name their environment."""
    files = (Path(file) for file in list_owned_files(other) if not _OF_ONE_INSTALL.search(file))
    sites = (file for file in files if file.is_relative_to(other / "lib") and file.is_file())
    return all(is_same_file(file, prefix / file.relative_to(other)) for file in sites)


def list_loose_files(prefix: Path, folders: Iterable[str]) -> Iterator[Path]:
    """List the files that the user has put among the packages, by their paths below the environment's folder."""
    owned = list_owned_files(prefix)
    for top in folders:
        for folder, subfolders, files in os.walk(prefix / top):
            subfolders[:] = [name for name in subfolders if name != "__pycache__" and not name.endswith(".dist-info")]
            for file in (Path(path) for name in files if (path := f"{folder}/{name}") not in owned):
                if not file.is_symlink() and not _GENERATED.fullmatch(str(relative := file.relative_to(prefix))):
                    yield relative
