"""Writing a folder as a wheel whose bytes depend on its files alone."""

import csv
import io
import re
import zipfile
from pathlib import Path

from vllm_kiln.wheels.contents import read_blocks
from vllm_kiln.wheels.record import hash_for_record

_EPOCH = (1980, 1, 1, 0, 0, 0)


def _make_member(name: str, executable: bool, size: int) -> zipfile.ZipInfo:
    member = zipfile.ZipInfo(name, _EPOCH)
    member.external_attr = (0o100755 if executable else 0o100644) << 16
    member.compress_type = zipfile.ZIP_DEFLATED
    member.file_size = size
    return member


def find_info_folder(tree: Path) -> Path:
    return next(tree.glob("[vV][lL][lL][mM]-*.dist-info"))


def _set_header(file: Path, name: str, values: list[str]) -> None:
    head, gap, body = file.read_bytes().replace(b"\r\n", b"\n").partition(b"\n\n")
    lines = head.rstrip(b"\n").split(b"\n")
    place = next((number for number, line in enumerate(lines) if line.startswith(f"{name}:".encode())), len(lines))
    kept = [line for line in lines if not line.startswith(f"{name}:".encode())]
    kept[place:place] = [f"{name}: {value}".encode() for value in values]
    file.write_bytes(b"\n".join(kept) + (gap or b"\n") + body)


def relabel(tree: Path, version: str, tags: list[str]) -> None:
    """Give an unpacked wheel another version and tags."""
    info = find_info_folder(tree)
    _set_header(info / "METADATA", "Version", [version])
    _set_header(info / "WHEEL", "Tag", tags)
    _set_header(info / "WHEEL", "Build", [])
    info.rename(tree / f"vllm-{version}.dist-info")
    if (module := tree / "vllm/_version.py").is_file():
        line = re.compile(rb"^(__version__ = version = ).*", re.MULTILINE)
        module.write_bytes(line.sub(lambda match: match[1] + repr(version).encode(), module.read_bytes()))


def require_torch(tree: Path, version: str) -> None:
    """Make an unpacked wheel ask for this torch, and for whichever torchvision and torchaudio go with it."""
    file = find_info_folder(tree) / "METADATA"
    pinned = re.compile(rb"^(Requires-Dist: torch(vision|audio)?) ?==[^;\s]+", re.MULTILINE)
    file.write_bytes(pinned.sub(lambda pin: pin[1] + (b"" if pin[2] else f"=={version}".encode()), file.read_bytes()))


def write_wheel(tree: Path, path: Path) -> None:
    record = f"{find_info_folder(tree).name}/RECORD"
    names = (file.relative_to(tree).as_posix() for file in tree.rglob("*") if file.is_file())
    rows = io.StringIO()
    writer = csv.writer(rows, lineterminator="\n")
    with zipfile.ZipFile(path, "w") as wheel:
        for name in sorted(names, key=lambda name: (".dist-info/" in name, name)):
            if name.startswith(record):
                continue  # With its signatures, if any: they are for the old RECORD.
            status = (tree / name).stat()
            member = _make_member(name, bool(status.st_mode & 0o100), status.st_size)
            writer.writerow((name, hash_for_record(read_blocks(tree / name)), status.st_size))
            with wheel.open(member, "w") as destination:
                destination.writelines(read_blocks(tree / name))
        writer.writerow((record, "", ""))
        wheel.writestr(_make_member(record, False, 0), rows.getvalue())
