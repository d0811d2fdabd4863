"""Where two wheels that should be the same differ: the file, and the section, kernel or line in it."""

import hashlib
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import IO, NamedTuple

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.files import hash_file
from vllm_kiln.base.findings import Finding, sample
from vllm_kiln.kernels.cubin import read_cubin_kernels, read_ptx_kernels
from vllm_kiln.kernels.elf import is_elf, read_library, read_sections, refusing_damage
from vllm_kiln.kernels.fatbin import Container
from vllm_kiln.wheels.archive import is_binary, open_wheel, unpack

MAX_FILES_SHOWN = 50
_MAX_CONTAINERS_SHOWN = 3
_BLOCK = 1 << 20
_SIDES = ("first", "second")


class _Member(NamedTuple):
    digest: bytes
    # How the zip stores it, by the word for each aspect.
    storage: Mapping[str, object]


def _make_finding(message: str, *evidence: str) -> Finding:
    return Finding.error("differs", message, evidence=evidence)


def _read_members(path: Path) -> dict[str, _Member]:
    members = {}
    with open_wheel(path) as wheel:
        for member in wheel.infolist():
            with wheel.open(member) as stream:
                digest = _hash_range(stream, 0, 0 if member.is_dir() else member.file_size)
            compression = (member.compress_type, member.compress_size)
            storage = {"times": member.date_time, "modes": member.external_attr, "compression": compression}
            members[member.filename] = _Member(digest, storage)
    return members


def _list_changed(first: Mapping[str, object], second: Mapping[str, object]) -> list[str]:
    return [key for key in {**first, **second} if first.get(key) != second.get(key)]


def _hash_range(stream: IO[bytes], offset: int, size: int) -> bytes:
    stream.seek(offset)
    digest = hashlib.sha256()
    for done in range(0, size, _BLOCK):
        digest.update(stream.read(min(_BLOCK, size - done)))
    return digest.digest()


def _hash_sections(file: Path) -> dict[str, list[bytes]]:
    digests: dict[str, list[bytes]] = {}
    with file.open("rb") as stream:
        for name, offset, size in read_sections(file.name, file):
            digests.setdefault(name, []).append(_hash_range(stream, offset, size))
    return digests


def _hash_containers(file: Path) -> dict[bytes, tuple[int, Container]]:
    """Key them by content, so that one added container does not make all that follow it differ."""
    with file.open("rb") as stream:
        boxes = read_library(file.name, file).containers
        return {_hash_range(stream, box.offset, box.size): (number, box) for number, box in enumerate(boxes, 1)}


def _hash_kernels(file: Path, container: Container | None) -> dict[str, bytes]:
    kernels = {}
    with refusing_damage(file.name), file.open("rb") as stream:
        for image in container.images if container else ():
            read, kind = (read_ptx_kernels, " PTX") if image.kind == "ptx" else (read_cubin_kernels, "")
            for name, code in read(image.code(stream)) if image.kind != "unknown" else ():
                kernels[f"{image.arch.sm}{kind} {name}"] = hashlib.sha256(code).digest()
    return kernels


def _compare_device_code(first: Path, second: Path) -> Iterator[str]:
    ours, theirs = map(_hash_containers, (first, second))
    unmatched = ([one[key] for key in one if key not in other] for one, other in ((ours, theirs), (theirs, ours)))
    pairs = list(zip_longest(*unmatched, fillvalue=(0, None)))
    if not pairs:
        yield ".nv_fatbin has the same containers, in another order or with other padding"
    for (number, box), (other_number, other_box) in pairs[:_MAX_CONTAINERS_SHOWN]:
        kernels = _hash_kernels(first, box)
        changed = _list_changed(kernels, _hash_kernels(second, other_box))
        if box and other_box:
            state = "differs in these kernels" if changed else "differs outside the code of its kernels"
        else:
            state = f"is only in the {'first' if box else 'second'} wheel"
        yield f".nv_fatbin container {number or other_number} {state}: {', '.join(sample(changed or kernels))}"
    if len(pairs) > _MAX_CONTAINERS_SHOWN:
        yield f"and {len(pairs) - _MAX_CONTAINERS_SHOWN} more containers"


def _compare_libraries(name: str, first: Path, second: Path) -> Finding:
    if not (sections := _list_changed(_hash_sections(first), _hash_sections(second))):
        return _make_finding(f"{name} differs outside its sections, in its ELF headers or padding.")
    evidence: list[str] = []
    if ".nv_fatbin" in sections:
        with suppress(InputError):
            evidence += _compare_device_code(first, second)
    # Device code first: a change in it moves much of the rest.
    shown = sample(sorted(sections, key=lambda section: section != ".nv_fatbin"), 30)
    return _make_finding(f"{name} differs in section{'s' * (len(sections) > 1)} {', '.join(shown)}.", *evidence)


def _compare_bytes(name: str, first: Path, second: Path) -> Finding:
    line = 1
    is_text = True
    with first.open("rb") as one, second.open("rb") as other:
        while True:
            start = one.tell()
            pieces = (one.readline(_BLOCK), other.readline(_BLOCK))
            is_text = is_text and not any(b"\0" in piece for piece in pieces)
            if pieces[0] != pieces[1]:
                break
            line += pieces[0].endswith(b"\n")
    column = next(place for place, (ours, theirs) in enumerate(zip_longest(*pieces)) if ours != theirs)
    if not is_text:
        return _make_finding(f"{name} differs from byte {start + column}.")
    around = (piece[max(0, column - 80) : column + 80].decode(errors="replace") for piece in pieces)
    shown = (f"{side}: {repr(text) if text else 'the file ends'}" for side, text in zip(_SIDES, around, strict=True))
    return _make_finding(f"{name} differs from line {line}.", *shown)


def _compare_files(name: str, first: Path, second: Path) -> Finding:
    if is_elf(first) and is_elf(second):
        with suppress(InputError):  # One that cannot be read as a library still differs at some byte.
            return _compare_libraries(name, first, second)
    return _compare_bytes(name, first, second)


def _compare_storage(first: dict[str, _Member], second: dict[str, _Member]) -> Finding:
    aspects = {name: _list_changed(member.storage, second[name].storage) for name, member in first.items()}
    words = dict.fromkeys(word for changed in aspects.values() for word in changed)
    which = ", ".join([*(["order"] if list(first) != list(second) else []), *words]) or "headers or compressed bytes"
    evidence = sample(f"{name}: {', '.join(changed)}" for name, changed in aspects.items() if changed)
    return _make_finding(f"The wheels hold the same files, and differ only in the zip's {which}.", *evidence)


def find_wheel_differences(first: Path, second: Path, scratch: Path | None = None) -> list[Finding]:
    """Find no difference only if the bytes are equal. Files that differ are unpacked in `scratch`, or the system's."""
    if first.is_file() and second.is_file() and hash_file(first) == hash_file(second):
        return []
    ours, theirs = map(_read_members, (first, second))
    findings = []
    for side, one, other in zip(_SIDES, (ours, theirs), (theirs, ours), strict=True):
        if alone := [name for name in one if name not in other]:
            message = f"{len(alone)} file{'s are' if len(alone) > 1 else ' is'} only in the {side} wheel."
            findings.append(_make_finding(message, *sample(alone, MAX_FILES_SHOWN)))
    changed = [name for name in ours if name in theirs and ours[name].digest != theirs[name].digest]
    causes = [name for name in changed if not name.endswith(".dist-info/RECORD")]
    changed = sorted(causes if causes or findings else changed, key=lambda name: not is_binary(name))
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        for side, path in zip(_SIDES, (first, second), strict=True):
            with open_wheel(path) as wheel:
                unpack(wheel, changed[:MAX_FILES_SHOWN], Path(folder, side))
        for name in changed[:MAX_FILES_SHOWN]:
            findings.append(_compare_files(name, *(Path(folder, side, name) for side in _SIDES)))
    if rest := changed[MAX_FILES_SHOWN:]:
        findings.append(_make_finding(f"{len(rest)} more of the files differ.", *sample(rest, MAX_FILES_SHOWN)))
    return findings or [_compare_storage(ours, theirs)]
