"""Opening a wheel that anyone may have made."""

import copy
import lzma
import re
import zipfile
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from email.message import Message
from email.parser import BytesHeaderParser
from pathlib import Path
from typing import IO

from isal import igzip_lib, isal_zlib

from vllm_kiln.base.errors import InputError, refusing
from vllm_kiln.base.files import GIB, MIB, require_disk

_BINARY = re.compile(r"\.so(\.\d+)*$|(^|/)vllm-rs$")

MAX_UNPACKED_BYTES = 16 << 30
MAX_FILES = 200_000
# Retargeted libraries are padded with zeros, so real files swell a lot; only deflate's extreme is refused.
MAX_RATIO = 500
_RATIO_FROM_BYTES = 256 << 20
_MAX_METADATA_BYTES = 16 << 20
_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, NotImplementedError, UnicodeError)
_REMEDY = "Download or build the wheel again, and check its hash."


def _check_listing(path: Path, wheel: zipfile.ZipFile) -> None:
    members = wheel.infolist()
    if len(members) > MAX_FILES:
        raise InputError(f"{path} holds more than the limit of {MAX_FILES} files.", _REMEDY)
    total = sum(member.file_size for member in members)
    if total > MAX_UNPACKED_BYTES or total > max(_RATIO_FROM_BYTES, MAX_RATIO * path.stat().st_size):
        raise InputError(
            f"{path} swells to {total >> 20} MiB, past the limit of 16 GiB or {MAX_RATIO} times its size.", _REMEDY
        )
    seen = set()
    for member in members:
        name = tuple(part for part in member.filename.replace("\\", "/").split("/") if part not in ("", "."))
        if member.filename.startswith(("/", "\\")) or ".." in name:
            raise InputError(f"{path} holds '{member.filename}', which escapes its folder.", "Do not install it.")
        if member.flag_bits & 1 or name in seen:
            raise InputError(f"{path} holds '{member.filename}' twice or encrypted.", "Do not install it.")
        seen.add(name)


@contextmanager
def open_wheel(path: Path) -> Iterator[zipfile.ZipFile]:
    """Open a zip that is safe to unpack. Damage found while reading it is an InputError too."""
    if not path.is_file():
        raise InputError(f"{path} is not a file.", "Check the path.")
    with refusing(_DAMAGE, f"{path} is truncated, damaged or not a wheel:", _REMEDY), zipfile.ZipFile(path) as wheel:
        _check_listing(path, wheel)
        yield wheel


def open_compressed(wheel: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    # Told that the member is stored, zipfile checks its header and hands over the compressed bytes.
    raw = copy.copy(member)
    raw.compress_type = zipfile.ZIP_STORED
    raw.file_size = member.compress_size
    del raw.CRC
    return wheel.open(raw)


def _inflate(wheel: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[bytes]:
    inflater = igzip_lib.IgzipDecompressor()
    left = member.file_size
    crc = 0
    with open_compressed(wheel, member) as source:
        while left and not inflater.eof:
            data = source.read(MIB // 4) if inflater.needs_input else b""
            used_up = inflater.needs_input and not data
            try:
                block = inflater.decompress(data, min(left, MIB))
            except igzip_lib.IsalError as error:  # type: ignore[misc]
                raise zipfile.BadZipFile(f"{member.filename} does not inflate ({error})") from None
            if used_up and not block:
                break
            left -= len(block)
            crc = isal_zlib.crc32(block, crc)
            yield block
    if left or crc != member.CRC:
        raise zipfile.BadZipFile(f"{member.filename} is not of its stated size and CRC")


def read_member_blocks(wheel: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[bytes]:
    """Read and check a member. Inflating is most of `verify`'s work, and ISA-L does it in half zlib's time."""
    if member.compress_type == zipfile.ZIP_DEFLATED:
        yield from _inflate(wheel, member)
    else:
        with wheel.open(member) as source:
            yield from iter(lambda: source.read(MIB), b"")


def find_dist_info(wheel: zipfile.ZipFile) -> str:
    """Find the name of vLLM's .dist-info folder."""
    for name in wheel.namelist():
        folder, _, leaf = name.partition("/")
        if leaf == "METADATA" and folder.lower().startswith("vllm-") and folder.endswith(".dist-info"):
            return folder
    raise InputError(f"{wheel.filename} is not a vLLM wheel: it has no vllm-*.dist-info.", "Check the path.")


def read_headers(wheel: zipfile.ZipFile, leaf: str) -> Message:
    """Read METADATA or WHEEL."""
    name = f"{find_dist_info(wheel)}/{leaf}"
    if name not in wheel.namelist() or wheel.getinfo(name).file_size > _MAX_METADATA_BYTES:
        raise InputError(f"{wheel.filename} has no {leaf} file of at most 16 MiB.", _REMEDY)
    return BytesHeaderParser().parsebytes(wheel.read(name).removeprefix(BOM_UTF8))


def is_binary(name: str) -> bool:
    return _BINARY.search(name) is not None


def unpack(wheel: zipfile.ZipFile, names: Iterable[str], folder: Path) -> None:
    """Write out members of a wheel from `open_wheel`, keeping which are executable."""
    members = sorted((wheel.getinfo(name) for name in names), key=lambda member: -member.file_size)
    require_disk(folder, sum(member.file_size for member in members) / GIB)

    def write(member: zipfile.ZipInfo) -> None:
        path = folder / member.filename
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as destination:
            destination.writelines(read_member_blocks(wheel, member))
        path.chmod(0o755 if member.external_attr >> 16 & 0o100 else 0o644)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, (member for member in members if not member.is_dir())))
