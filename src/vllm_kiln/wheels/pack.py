"""Writing a folder as a wheel whose bytes depend on its files alone."""

import csv
import io
import os
import re
import shutil
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from vllm_kiln.base.files import GIB, MIB
from vllm_kiln.wheels.archive import open_compressed
from vllm_kiln.wheels.contents import Files, read_blocks
from vllm_kiln.wheels.record import hash_for_record, read_hashes

# Only a wheel that was compressed by the same can lend its members, or the bytes would differ.
COMPRESSOR = f"zlib{zlib.ZLIB_RUNTIME_VERSION}"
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


def list_files(tree: Path) -> dict[str, Path]:
    start = len(f"{tree}/")
    return {f"{folder}/{name}"[start:]: Path(folder, name) for folder, _, names in os.walk(tree) for name in names}


def _copy_member(earlier: zipfile.ZipFile, wheel: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
    """Add the member as `earlier` has compressed it, for which zipfile has no method."""
    original = earlier.getinfo(member.filename)
    member.CRC = original.CRC
    member.compress_size = original.compress_size
    member.header_offset = wheel.start_dir
    assert wheel.fp
    wheel.fp.write(member.FileHeader())
    with open_compressed(earlier, original) as source:
        shutil.copyfileobj(source, wheel.fp, MIB)
    wheel.filelist.append(member)
    wheel.start_dir = wheel.fp.tell()


def pack_files(files: Mapping[str, Path], info: str, path: Path, compressed: Path | None = None) -> None:
    """Write a wheel. What this function has `compressed` before, into another, is copied and gives the same bytes."""
    record = f"{info}/RECORD"
    rows = io.StringIO()
    writer = csv.writer(rows, lineterminator="\n")
    with zipfile.ZipFile(path, "w") as wheel, ExitStack() as stack:
        earlier = stack.enter_context(zipfile.ZipFile(compressed)) if compressed else None
        known = read_hashes(Files.packed(earlier)) if earlier else {}
        for name in sorted(files, key=lambda name: (".dist-info/" in name, name)):
            if name.startswith(record):
                continue  # With its signatures, if any: they are for the old RECORD.
            status = files[name].stat()
            member = _make_member(name, bool(status.st_mode & 0o100), status.st_size)
            writer.writerow((name, digest := hash_for_record(read_blocks(files[name])), status.st_size))
            # zipfile gives a member near 2 GiB a header of another form.
            if earlier and known.get(name) == digest and status.st_size < GIB:
                _copy_member(earlier, wheel, member)
            else:
                with wheel.open(member, "w") as destination:
                    destination.writelines(read_blocks(files[name]))
        writer.writerow((record, "", ""))
        wheel.writestr(_make_member(record, False, 0), rows.getvalue())


def write_wheel(tree: Path, path: Path) -> None:
    pack_files(list_files(tree), find_info_folder(tree).name, path)
