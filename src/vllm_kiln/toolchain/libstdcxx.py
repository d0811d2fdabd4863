"""Keeping a library within manylinux_2_28's libstdc++, whatever torch it is linked against.

A new GCC's headers call functions that an old libstdc++ lacks. PyPI's torch happens to export them, and a torch
built with a distribution's compiler, such as JetPack's, does not. Nor does either export all that the external
projects use, such as what `std::format` calls. So those functions alone are linked statically.
"""

import re
import struct
from pathlib import Path

from packaging.version import Version

from vllm_kiln.base.process import Command, run
from vllm_kiln.policy.manylinux import read_our_policy
from vllm_kiln.toolchain.layout import Toolchain

# The archive's own definition would bring a second std::cout with it.
IOSTREAM_MARKER = """\
#include <ios>
static std::ios_base::Init streams;
namespace std { [[gnu::visibility("hidden")]] void ios_base_library_init() {} }
"""
_INDEX_SIZE = slice(56, 66)
_INDEX_START = 68


def _hide_from_index(archive: bytes, hidden: set[bytes]) -> bytes:
    """Take names out of an archive's index, so that the linker takes no member for them. The index keeps its size."""
    size = int(archive[_INDEX_SIZE])
    (count,) = struct.unpack_from(">I", archive, _INDEX_START)
    offsets = struct.unpack_from(f">{count}I", archive, _INDEX_START + 4)
    names = archive[_INDEX_START + 4 + 4 * count : _INDEX_START + size].split(b"\0")[:count]
    kept = [(offset, name) for offset, name in zip(offsets, names, strict=True) if name not in hidden]
    index = struct.pack(f">{len(kept) + 1}I", len(kept), *(offset for offset, _ in kept))
    index += b"".join(name + b"\0" for _, name in kept)
    return archive[:_INDEX_START] + index.ljust(size, b"\0") + archive[_INDEX_START + size :]


def link_new_symbols_statically(toolchain: Toolchain, folder: Path | None = None) -> None:
    """Arrange it for all that the toolchain links or, given a folder, for the links that name it with -L."""
    archive = next(toolchain.compilers.glob(f"lib/gcc/{toolchain.triple}/*/libstdc++.a"))
    folder = folder or archive.parent
    command: Command = [toolchain.gnu("nm"), "--dynamic", "--defined-only", archive.with_name("libstdc++.so.6")]
    listing = run(command, "nm cannot read conda-forge's libstdc++", "Run the same command again.")
    exports = re.findall(r"(\S+)@@(GLIBCXX|CXXABI)_([\d.]+)$", listing, re.MULTILINE)
    newest = read_our_policy().versions
    old = {name.encode() for name, series, version in exports if Version(version) <= newest[series]}
    (folder / "libstdc++_new.a").write_bytes(_hide_from_index(archive.read_bytes(), old))
    (folder / "libstdc++.so").unlink(missing_ok=True)
    (folder / "libstdc++.so").write_text("GROUP(libstdc++_new.a libstdc++.so.6)\n")
