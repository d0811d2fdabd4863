"""Installed packages that wrote different code to the same files, and whose code is there now."""

import base64
import csv
import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name

from vllm_kiln.host.environment import Environment, read_or_empty

# Folders that many wheels ship by mistake, and that no server imports. Scripts lie below `..`.
_STRAY = {"..", "test", "tests", "docs", "example", "examples", "benchmark", "benchmarks", "scripts", "tools", "build"}


class _Claim(NamedTuple):
    checksum: str
    size: str


@dataclass
class Overlap:
    packages: tuple[str, ...]
    files: list[str] = field(default_factory=list)
    # How many of the files are now each package's.
    winners: Counter[str] = field(default_factory=Counter)


def _read_record(info: Path) -> Iterator[tuple[str, _Claim]]:
    with suppress(csv.Error, OSError):
        for row in csv.reader(read_or_empty(info / "RECORD").splitlines()):
            if len(row) == 3 and row[1] and (row[0].endswith((".py", ".so")) or ".so." in row[0]):
                yield row[0], _Claim(row[1], row[2])


def _is_imported(file: str, claims: Mapping[str, _Claim]) -> bool:
    top, _, rest = file.partition("/")
    if not rest:
        # A module at the top is a leftover, such as a build script, unless a package is named for it.
        return canonicalize_name(top.partition(".")[0]) in claims
    return top not in _STRAY


def _holds(file: Path, claim: _Claim) -> bool:
    algorithm, _, wanted = claim.checksum.partition("=")
    with file.open("rb") as stream:
        return base64.urlsafe_b64encode(hashlib.file_digest(stream, algorithm).digest()).decode().rstrip("=") == wanted


def _find_winners(file: Path, claims: Mapping[str, _Claim]) -> list[str]:
    """Go by size where that is enough, since libraries are large."""
    with suppress(OSError, ValueError):
        fitting = {name: claim for name, claim in claims.items() if claim.size in (str(file.stat().st_size), "")}
        return [name for name, claim in fitting.items() if len(fitting) == 1 or _holds(file, claim)]
    return []


def _find_in_site(site: Path, infos: Mapping[str, Path]) -> list[Overlap]:
    claimed: dict[str, dict[str, _Claim]] = {}
    for name, info in infos.items():
        for file, claim in _read_record(info):
            claimed.setdefault(file, {})[name] = claim
    overlaps: dict[tuple[str, ...], Overlap] = {}
    for file, claims in claimed.items():
        if len(claims) > 1 and len({claim.checksum for claim in claims.values()}) > 1 and _is_imported(file, claims):
            names = tuple(sorted(claims))
            overlap = overlaps.setdefault(names, Overlap(names))
            overlap.files.append(file)
            overlap.winners.update(_find_winners(site / file, claims))
    # The packages of one namespace each bring an __init__.py for it.
    return [
        overlap for overlap in overlaps.values() if not all(file.endswith("/__init__.py") for file in overlap.files)
    ]


def find_overlaps(environment: Environment) -> Iterator[Overlap]:
    infos = {name: package.info for name, package in environment.packages.items()}
    for site in dict.fromkeys(info.parent for info in infos.values()):
        yield from _find_in_site(site, {name: info for name, info in infos.items() if info.parent == site})
