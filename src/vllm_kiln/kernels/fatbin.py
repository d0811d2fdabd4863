"""The `.nv_fatbin` section: one container for each compiled unit, one image for each arch."""

import io
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import IO, Literal

import lz4.block
import zstandard

from vllm_kiln.base.values import Minor
from vllm_kiln.policy.arch import Arch, find_cuda_for_ptx

MAGIC = 0xBA55ED50
MAX_IMAGE_BYTES = 512 << 20
MAX_IMAGES = 200_000
ZSTD_SINCE = Minor(12, 4)

_CONTAINER = struct.Struct("<IHHQ")
# kind, header size, padded size, compressed size, options offset, ISA minor and major, sm, flags, raw size
_ENTRY = struct.Struct("<H2xIQIIHHI8xQ8xQ")
_KINDS: dict[int, Literal["ptx", "cubin"]] = {1: "ptx", 2: "cubin"}
_LZ4 = 0x2000
_ZSTD = 0x8000
_ARCH_SPECIFIC = 0x100000
_FAMILY_SPECIFIC = 0x200000


class CorruptError(ValueError):
    """The bytes contradict their own headers."""


class UnreadError(ValueError):
    """The bytes may be sound, but are in a form that we do not know."""


@dataclass(frozen=True)
class Image:
    kind: Literal["ptx", "cubin", "unknown"]
    arch: Arch
    isa: Minor
    offset: int
    header_size: int
    padded_size: int
    compressed_size: int
    raw_size: int
    flags: int
    options_offset: int
    # sm_80 or sm_86 code that Orin takes, which its header alone does not show.
    serves_orin: bool = False

    @property
    def size(self) -> int:
        return self.header_size + self.padded_size

    @property
    def needs_driver(self) -> Minor:
        """Give the oldest CUDA whose driver can unpack it and, if it is PTX, compile it."""
        unpacks = ZSTD_SINCE if self.flags & _ZSTD else Minor(0, 0)
        return max(unpacks, find_cuda_for_ptx(self.isa)) if self.kind == "ptx" else unpacks

    def entry(self, stream: IO[bytes]) -> bytes:
        """Read the image as it is stored, header and all."""
        return _read(stream, self.offset, self.size)

    def read_ptxas_options(self, stream: IO[bytes]) -> list[str]:
        """Read the options that nvcc left for whoever compiles this PTX."""
        header = _read(stream, self.offset, self.header_size)
        if not self.options_offset or self.options_offset + 8 > len(header):
            return []
        start, size = struct.unpack_from("<II", header, self.options_offset)
        return header[start : start + size].rstrip(b"\0").decode(errors="replace").split()

    def code(self, stream: IO[bytes]) -> bytes:
        """Read the cubin, or the PTX text."""
        if max(self.raw_size, self.padded_size) > MAX_IMAGE_BYTES:
            raise CorruptError(f"an image claims more than the limit of {MAX_IMAGE_BYTES >> 20} MiB")
        stored = _read(stream, self.offset + self.header_size, self.compressed_size or self.padded_size)
        try:
            if self.flags & _ZSTD:
                code = zstandard.ZstdDecompressor().stream_reader(stored).read(self.raw_size + 1)
            elif self.flags & _LZ4:
                code = lz4.block.decompress(stored, uncompressed_size=self.raw_size)
            elif self.compressed_size:
                raise UnreadError(f"unknown compression (flags {self.flags:#x})")
            else:
                return stored
        except (zstandard.ZstdError, lz4.block.LZ4BlockError) as error:
            raise CorruptError(f"the {self.arch.sm} image at {self.offset:#x} does not decompress") from error
        if len(code) != self.raw_size:
            raise CorruptError(f"the {self.arch.sm} image at {self.offset:#x} is not of its stated size")
        return code


@dataclass(frozen=True)
class Container:
    offset: int
    size: int
    images: tuple[Image, ...]


def _read(stream: IO[bytes], offset: int, size: int) -> bytes:
    stream.seek(offset)
    data = stream.read(size)
    if len(data) != size:
        raise CorruptError(f"the file ends inside the device code at {offset:#x}")
    return data


def _read_images(stream: IO[bytes], offset: int, end: int) -> Iterator[Image]:
    while offset < end:
        kind, header, padded, compressed, options, minor, major, sm, flags, raw = _ENTRY.unpack(
            _read(stream, offset, _ENTRY.size)
        )
        if header < _ENTRY.size or offset + header + padded > end or compressed > padded:
            raise CorruptError(f"the image at {offset:#x} does not fit its container")
        suffix = "a" if flags & _ARCH_SPECIFIC else "f" if flags & _FAMILY_SPECIFIC else ""
        layout = (offset, header, padded, compressed, raw, flags, options)
        yield Image(_KINDS.get(kind, "unknown"), Arch(sm // 10, sm % 10, suffix), Minor(major, minor), *layout)
        offset += header + padded


def _skip_padding(stream: IO[bytes], offset: int, end: int) -> int:
    step = 64
    while offset < end:
        block = _read(stream, offset, min(step, end - offset))
        # A retargeted library is mostly padding, and comparing it is many times faster than stripping it.
        rest = b"" if block == bytes(len(block)) else block.lstrip(b"\0")
        offset += len(block) - len(rest)
        if rest:
            break
        step = min(step * 2, 1 << 20)
    return offset


def read_containers(stream: IO[bytes], offset: int, size: int) -> list[Container]:
    """Read every container in `size` bytes at `offset`, from the headers alone."""
    containers = []
    count = 0
    end = offset + size
    while (offset := _skip_padding(stream, offset, end)) < end:
        magic, version, header, body = _CONTAINER.unpack(_read(stream, offset, _CONTAINER.size))
        if magic != MAGIC or header < _CONTAINER.size or offset + header + body > end:
            raise CorruptError(f"there is no sound container header at {offset:#x}")
        if version != 1:
            raise UnreadError(f"container version {version}")
        images = tuple(islice(_read_images(stream, offset + header, offset + header + body), MAX_IMAGES + 1))
        count += len(images) or 1
        if count > MAX_IMAGES:
            raise CorruptError(f"it holds more than the limit of {MAX_IMAGES} images")
        containers.append(Container(offset, header + body, images))
        offset += header + body
    return containers


def read_container(stream: IO[bytes], offset: int) -> Container:
    magic, _, header, body = _CONTAINER.unpack(_read(stream, offset, _CONTAINER.size))
    if magic != MAGIC:
        raise CorruptError(f"there is no container at {offset:#x}")
    return read_containers(stream, offset, header + body)[0]


def read_entries(fatbin: bytes) -> list[bytes]:
    """Read the stored images in a file that NVIDIA's fatbinary wrote."""
    stream = io.BytesIO(fatbin)
    return [image.entry(stream) for container in read_containers(stream, 0, len(fatbin)) for image in container.images]


def pack(entries: Sequence[bytes]) -> bytes:
    return _CONTAINER.pack(MAGIC, 1, _CONTAINER.size, sum(map(len, entries))) + b"".join(entries)
