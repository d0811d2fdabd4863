"""What a wheel's name and its WHEEL file promise about the machines that can use it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from email.parser import BytesHeaderParser

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.tags import Tag, compatible_tags, cpython_tags, parse_tag
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from vllm_kiln.base.values import Minor
from vllm_kiln.wheels.contents import Files

_PYTHONS = [Minor(3, minor) for minor in range(8, 30)]
_LINUX = re.compile(r"(?:linux|manylinux(?:1|2010|2014|_(\d{1,3})_(\d{1,3})))_(\w+)")


@dataclass(frozen=True)
class Labels:
    """`faults` are what would make an installer refuse the wheel, or install it where it cannot load."""

    pythons: tuple[Minor, ...]
    glibc: Minor | None
    faults: tuple[str, ...]


def _can_install(python: Minor, tags: frozenset[Tag]) -> bool:
    platforms = [tag.platform for tag in tags]
    name = f"cp3{python.minor}"
    return not tags.isdisjoint({*cpython_tags(python, [name], platforms), *compatible_tags(python, name, platforms)})


def _check_platforms(where: str, tags: frozenset[Tag], cpus: set[str]) -> Iterator[str]:
    for platform in sorted({tag.platform for tag in tags}):
        linux = _LINUX.fullmatch(platform)
        if cpus and (not linux or {linux[3]} != cpus):
            yield f"{where} says {platform}, and the libraries are for Linux on {' and '.join(sorted(cpus))}"


def _read_tags(files: Files, faults: list[str]) -> frozenset[Tag]:
    if not (text := files.text(f"{files.info}/WHEEL")):
        faults.append("there is no WHEEL file")
        return frozenset()
    headers = BytesHeaderParser().parsebytes(text)
    if not str(headers["Wheel-Version"]).strip().startswith("1."):
        faults.append("the WHEEL file has no Wheel-Version of 1.x")
    lines = [str(line).strip() for line in headers.get_all("Tag", [])]
    if not lines or any(line.count("-") != 2 for line in lines):
        faults.append("the WHEEL file has no sound Tag")
        return frozenset()
    return frozenset().union(*map(parse_tag, lines))


def read_labels(filename: str, files: Files, version: str, requires_python: str, cpus: set[str]) -> Labels:
    faults: list[str] = []
    tags = _read_tags(files, faults)
    faults += _check_platforms("the WHEEL file", tags, cpus)
    try:
        project, named, _, tags = parse_wheel_filename(filename)
    except InvalidWheelFilename:
        faults.append("the file is not named like a wheel, so no installer takes it")
    else:
        faults += _check_platforms("the file's name", tags, cpus)
        if (project, named.public) != ("vllm", Version(version).public):
            faults.append(f"the file's name says {project} {named}, and the METADATA vllm {version}")
    try:
        allowed = SpecifierSet(requires_python)
        pythons = tuple(python for python in _PYTHONS if _can_install(python, tags) and str(python) in allowed)
    except InvalidSpecifier:
        pythons = ()
    if tags and not pythons:
        faults.append(f"no Python fits both {min(map(str, tags))} and the METADATA's Requires-Python {requires_python}")
    linux = filter(None, (_LINUX.fullmatch(tag.platform) for tag in tags))
    glibcs = (Minor(int(match[1] or 2), int(match[2] or 0)) for match in linux)
    return Labels(pythons, min(glibcs, default=None), tuple(faults))
