"""Our binary readers: against cuobjdump, on generated input, and on damaged input."""

import contextlib
import io
import random
import re
import struct
import subprocess
import zipfile

import lz4.block
import pytest
import zstandard
from elftools.elf.elffile import ELFFile
from hypothesis import given
from hypothesis import strategies as st
from support import dumped_images

from vllm_kiln.base.errors import InputError
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.kernels.coverage import list_kernels
from vllm_kiln.kernels.cubin import PtxModule, has_sass_mma, read_cubin_kernels, read_ptx_kernels
from vllm_kiln.kernels.elf import read_exports, read_library, read_sections
from vllm_kiln.kernels.fatbin import MAX_IMAGES, CorruptError, UnreadError, pack, read_containers
from vllm_kiln.kernels.verify import count_images
from vllm_kiln.policy.arch import Arch
from vllm_kiln.policy.known import unmangle
from vllm_kiln.wheels.archive import open_wheel, read_member_blocks

SOURCE = """
#include "mma.cuh"
__device__ __noinline__ void not_a_kernel(unsigned* x) { x[0]++; }
__global__ void with_mma(unsigned* x) { multiply(x); }
__global__ void without(unsigned* x) { not_a_kernel(x); }
"""
COMPRESSORS = {0: None, 0x2000: lambda data: lz4.block.compress(data, store_size=False), 0x8000: zstandard.compress}
IMAGES = st.tuples(
    st.sampled_from(["ptx", "cubin"]),
    st.builds(Arch, st.integers(5, 13), st.integers(0, 9), st.sampled_from(["", "a", "f"])),
    st.binary(min_size=1, max_size=25).map(lambda data: data * 8),
    st.sampled_from(list(COMPRESSORS)),
    st.sampled_from([64, 80, 112]),
)
DAMAGE = st.lists(st.tuples(st.integers(0, 1 << 30), st.sampled_from([b"\0", b"\xff", b"\x7f", b"\1", b"\xff" * 8])))


def entry(kind, arch, code, compression, header_size):
    stored = COMPRESSORS[compression](code) if compression else code
    padded = stored.ljust(-(-len(stored) // 8) * 8, b"\0")
    header = bytearray(header_size)
    struct.pack_into(
        "<H2xIQI", header, 0, 1 if kind == "ptx" else 2, header_size, len(padded), len(stored) * bool(compression)
    )
    struct.pack_into("<I", header, 28, arch.major * 10 + arch.minor)
    struct.pack_into("<Q8xQ", header, 40, compression | {"": 0, "a": 1 << 20, "f": 1 << 21}[arch.suffix], len(code))
    return bytes(header) + padded


def damaged(data, damage, spans=None):
    places = [place for span in spans or [range(len(data))] for place in span]
    changed = bytearray(data)
    for number, replacement in damage:
        place = places[number % len(places)]
        changed[place : place + len(replacement)] = replacement
    return bytes(changed[: len(data)])


@pytest.fixture(scope="module")
def library(arm, tmp_path_factory):
    units = [
        arm.unit(SOURCE, "sm_87 sm_90a sm_110f sm_121 compute_80 compute_120f", "--compress-mode=size"),
        arm.unit(
            "__global__ void lz4_unit() {}", "sm_110 compute_110", "--compress-mode=speed", "-Xfatbin=-compress-all"
        ),
        arm.unit("__global__ void plain_unit() {}", "sm_110 compute_110", "--compress-mode=none"),
    ]
    return read_library("vllm/_C.so", arm.library(tmp_path_factory.mktemp("parsers") / "lib.so", *units))


def test_images_match_cuobjdump(library, cuobjdump):
    assert count_images(library) == dumped_images(cuobjdump, library.file)
    assert {image.flags & 0xA000 for box in library.containers for image in box.images} == set(COMPRESSORS)


def test_sections_and_symbols_match_pyelftools(library):
    with library.file.open("rb") as stream:
        elf = ELFFile(stream)
        stored = (section for section in elf.iter_sections() if section["sh_type"] not in ("SHT_NULL", "SHT_NOBITS"))
        sections = [(section.name, section["sh_offset"], section["sh_size"]) for section in stored]
        symbols = elf.get_section_by_name(".dynsym").iter_symbols()
        defined = {symbol.name for symbol in symbols if symbol["st_shndx"] != "SHN_UNDEF"}
        needed = [tag.needed for tag in elf.get_section_by_name(".dynamic").iter_tags("DT_NEEDED")]
    assert read_sections(library.name, library.file) == sections
    assert read_exports(library.file) == (defined, needed)


def test_kernels_and_matrix_instructions_match_cuobjdump(library, cuobjdump):
    env = {"PATH": str(cuobjdump.parent)}
    text = subprocess.run(
        [cuobjdump, "-sass", library.file], capture_output=True, text=True, check=True, env=env
    ).stdout
    theirs = [(part.split()[0], bool(re.search(r" [A-Z]+MMA\b", part))) for part in text.split("Function : ")[1:]]
    with library.file.open("rb") as stream:
        cubins = [image.code(stream) for box in library.containers for image in box.images if image.kind == "cubin"]
        ptx = next(image for image in library.containers[0].images if image.kind == "ptx").code(stream)
    ours = [(name, has_sass_mma(code)) for cubin in cubins for name, code in read_cubin_kernels(cubin)]
    assert sorted(ours) == sorted(theirs)
    assert ours.count(("_Z8with_mmaPj", True)) == 4
    assert [name for name, _ in read_ptx_kernels(ptx)] == ["_Z8with_mmaPj", "_Z7withoutPj"]


@given(st.lists(st.tuples(st.lists(IMAGES, max_size=4), st.integers(0, 40)), max_size=4))
def test_containers_read_back(containers):
    data = b"".join(pack([entry(*image) for image in images]) + bytes(8 * padding) for images, padding in containers)
    stream = io.BytesIO(b"before" + data + b"after")
    read = read_containers(stream, 6, len(data))
    assert [[(image.kind, image.arch, image.code(stream)) for image in box.images] for box in read] == [
        [image[:3] for image in images] for images, _ in containers
    ]


@given(st.lists(IMAGES, min_size=1, max_size=3), DAMAGE, st.integers(0, 30))
def test_a_damaged_fatbin_is_read_within_its_bounds_or_refused(images, damage, cut):
    data = damaged(pack([entry(*image) for image in images]), damage)
    stream = io.BytesIO(data[: len(data) - cut])
    with contextlib.suppress(CorruptError, UnreadError):
        for container in read_containers(stream, 0, len(data)):
            for image in container.images:
                assert image.offset + image.size <= container.offset + container.size <= len(data)
                assert len(image.code(stream)) in (image.raw_size, image.padded_size)


@given(DAMAGE)
def test_a_damaged_cubin_is_read_within_its_bounds_or_refused(library, damage):
    with library.file.open("rb") as stream:
        cubin = next(image for image in library.containers[2].images if image.kind == "cubin").code(stream)
    with contextlib.suppress(CorruptError, UnreadError):
        for _, code in read_cubin_kernels(damaged(cubin, damage * 4)):
            assert len(code) <= len(cubin)
            assert has_sass_mma(code) in (True, False)


@given(DAMAGE)
def test_a_damaged_library_is_read_or_refused_by_name(library, damage):
    data = library.file.read_bytes()
    tables = [range(0x1000), range(len(data) - 2500, len(data))]
    headers = [range(image.offset - 16, image.offset + 80) for box in library.containers for image in box.images]
    file = library.file.with_name("damaged.so")
    file.write_bytes(damaged(data, damage, [range(64)] * 8 + tables + headers))
    try:
        kernels = list_kernels(read_library("damaged.so", file), find_profile("thor"))
    except InputError as error:
        assert error.message.startswith("damaged.so is truncated, corrupt or not a library")
    else:
        assert {kernel.library for kernel in kernels} <= {"damaged.so"}


@given(st.lists(st.sets(st.integers(0, 5)), min_size=6, max_size=6), st.sets(st.integers(0, 5)), st.integers(0, 40))
def test_a_ptx_kernel_has_the_matrix_instructions_of_all_that_it_calls(calls, with_mma, filler):
    def body(number):
        own = "mma.sync.aligned.m16n8k16 {%f1}, {%r1};\n" * (number in with_mma)
        called = "".join(f"call.uni (retval0),\nf{callee},\n(\nparam0\n);\n" for callee in calls[number])
        return f"{{\n{own}{called}" + "mov.u32 %r1, 0;\n" * filler + "ret;\n}\n"

    results = ["", "(.param .b32 out) ", ".attribute(.unified(0xAB, 0xCD)) (.param .b32 out) "]
    headers = [f".func {results[number % 3]}f{number}\n(\n.param .b32 x\n)\n" for number in range(6)]
    text = "".join(f"{header};\n" for header in headers)
    for number, header in enumerate(headers):
        text += f".visible .entry k{number}()\n{{\ncall f{number}, ();\n}}\n{header}{body(number)}"
    for _ in calls:
        with_mma = with_mma | {number for number, callees in enumerate(calls) if callees & with_mma}
    module = PtxModule(text.encode())
    assert {name: module.has_mma(code) for name, code in module.kernels.items()} == {
        f"k{number}": number in with_mma for number in range(6)
    }


def inflated(path):
    with open_wheel(path) as wheel:
        return b"".join(read_member_blocks(wheel, wheel.infolist()[0]))


def zipped(path, content, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method, compresslevel=1) as wheel:
        wheel.writestr("a.so", content)
    return path


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED])
def test_members_read_back_across_block_edges(tmp_path, method):
    noise = random.Random(0).randbytes(1 << 20)
    for content in (b"", bytes(2 << 20), noise, noise + bytes(3 << 20) + b"end"):
        assert inflated(zipped(tmp_path / "a.whl", content, method)) == content


@given(DAMAGE)
def test_a_damaged_member_is_refused_and_never_misread(tmp_path_factory, damage):
    content = b"".join(b"%d," % (number**2) for number in range(500))
    path = zipped(tmp_path_factory.getbasetemp() / "damaged.whl", content)
    data = path.read_bytes()
    listing = data.rindex(b"PK\1\2")
    # The compressed bytes, then the listing's CRC and two sizes.
    path.write_bytes(damaged(data, damage, [range(34, listing - 8), *[range(listing + 16, listing + 21)] * 50]))
    with contextlib.suppress(InputError):
        assert inflated(path) == content


def test_stated_limits_are_enforced():
    small = entry("cubin", Arch(11, 0), b"12345678", 0, 64)
    with pytest.raises(CorruptError, match="limit of 200000 images"):
        read_containers(io.BytesIO(data := pack([small] * (MAX_IMAGES + 1))), 0, len(data))
    bomb = bytearray(entry("cubin", Arch(11, 0), b"12345678", 0x8000, 64))
    struct.pack_into("<Q", bomb, 56, 1 << 40)
    stream = io.BytesIO(data := pack([bytes(bomb)]))
    with pytest.raises(CorruptError, match="limit of 512 MiB"):
        read_containers(stream, 0, len(data))[0].images[0].code(stream)


IDENTIFIERS = st.from_regex(r"[a-zA-Z_]\w{0,30}", fullmatch=True, alphabet=st.characters(codec="ascii"))


@given(st.lists(IDENTIFIERS, min_size=1, max_size=4), st.booleans(), st.sampled_from(["", "ILi4EE", "IN3c104HalfEE"]))
def test_a_kernels_plain_name_is_the_last_part_of_its_mangled_one(parts, static, template):
    *spaces, name = (f"{len(part)}{part}" for part in parts)
    own = "L" * static + name + template
    assert unmangle(f"_ZN{''.join(spaces)}{own}EPf" if spaces else f"_Z{own}5Param") == parts[-1]


@given(st.text())
def test_any_text_has_a_plain_name_within_it(text):
    assert unmangle(f"_ZN{text}") in f"_ZN{text}"
