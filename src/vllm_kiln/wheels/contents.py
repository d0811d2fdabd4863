"""A wheel's files by name, whether it is packed or installed."""

import zipfile
from codecs import BOM_UTF8
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from vllm_kiln.base.files import MIB
from vllm_kiln.wheels.archive import find_dist_info, read_member_blocks


def read_blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as stream:
        yield from iter(lambda: stream.read(MIB), b"")


@dataclass(frozen=True)
class Files:
    names: Collection[str]
    blocks: Callable[[str], Iterable[bytes]]
    # The name of the .dist-info folder.
    info: str
    is_installed: bool = False

    @classmethod
    def packed(cls, wheel: zipfile.ZipFile, unpacked: Collection[str] = (), folder: Path = Path()) -> Self:
        """Take a wheel's members. Those that lie unpacked in `folder` are not inflated again."""
        members = {member.filename: member for member in wheel.infolist() if not member.is_dir()}

        def read_member(name: str) -> Iterator[bytes]:
            return read_blocks(folder / name) if name in unpacked else read_member_blocks(wheel, members[name])

        return cls(members, read_member, find_dist_info(wheel))

    @classmethod
    def installed(cls, info: Path, root: Path) -> Self:
        """Take an installed vLLM. `root` holds the package: site-packages, or the checkout of an editable install."""
        found = ((base, file) for base, top in ((info.parent, info), (root, root / "vllm")) for file in top.rglob("*"))
        files = {file.relative_to(base).as_posix(): file for base, file in found if file.is_file()}
        return cls(files, lambda name: read_blocks(files[name]), info.name, is_installed=True)

    def text(self, name: str) -> bytes:
        """Read a file, or give no bytes if there is no such file."""
        return b"".join(self.blocks(name)).removeprefix(BOM_UTF8) if name in self.names else b""
