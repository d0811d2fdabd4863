"""Copying and moving the parts of a virtual environment, whose scripts and links name its folder."""

import ctypes
import filecmp
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from vllm_kiln.base.files import MIB, replacing
from vllm_kiln.base.process import run

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


@dataclass(frozen=True)
class Origin:
    # Each path by which the environment may be named.
    roots: tuple[Path, ...]
    # The files and folders in it that go together.
    entries: tuple[str, ...]

    def find_inner(self, path: Path) -> Path | None:
        inner = (path.relative_to(root) for root in self.roots if path.is_relative_to(root))
        return next((name for name in inner if any(map(name.is_relative_to, self.entries))), None)


def replace_link(link: Path, text: Path) -> None:
    with replacing(link) as partial:
        partial.symlink_to(text)


def is_same_file(one: Path, other: Path) -> bool:
    return other.is_file() and filecmp.cmp(one, other)


def flush_disk(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(folder))
    finally:
        os.close(descriptor)


def _find_links(place: Path) -> Iterator[Path]:
    if place.is_symlink():
        yield place
    elif place.is_dir():
        for entry in list(os.scandir(place)):
            if not entry.is_file(follow_symlinks=False):
                yield from _find_links(Path(entry.path))


def _anchor_links(place: Path, source: Path, root: Path, origin: Origin) -> None:
    """Make the links in `place`, which was `source`, relative if they stay in the environment, and else absolute."""
    for link in _find_links(place):
        target = Path(os.path.normpath((source / link.relative_to(place)).parent / link.readlink()))
        inner = origin.find_inner(target)
        text = Path(os.path.relpath(root / inner, link.parent)) if inner else target
        if text != link.readlink():
            replace_link(link, text)


def _rewrite_scripts(scripts: Iterable[Path], rewrite: Callable[[bytes], bytes]) -> None:
    for script in scripts:
        if script.is_file() and not script.is_symlink() and script.stat().st_size < MIB:
            text = script.read_bytes()
            if b"\0" not in text and (rewritten := rewrite(text)) != text:
                with replacing(script) as partial:
                    partial.write_bytes(rewritten)
                    shutil.copymode(script, partial)


def redirect_activation(generation: Path, venv: Path) -> None:
    """Have `activate` select the environment's own folder, which follows each update."""
    _rewrite_scripts(generation.glob("bin/activate*"), lambda text: text.replace(bytes(generation), bytes(venv)))


def copy_entry(source: Path, place: Path, copy: Path, origin: Origin) -> None:
    # No hard links, through which an edit would reach both. Some file systems share the blocks instead.
    command = ["cp", "-RP", "--preserve=mode,timestamps", "--reflink=auto", "-T", source.resolve(), place]
    run(list(map(str, command)), f"Copying {source} failed", "Check that you may read all of it.")
    _anchor_links(place, source.resolve(), copy, origin)


def copy_environment(sources: Mapping[str, Path], copy: Path, origin: Origin) -> None:
    """Copy these entries by their names, so that nothing in the copy leads back to them."""
    for name, source in sources.items():
        if name == "lib64" and source.resolve() == sources["lib"].resolve():
            (copy / name).symlink_to("lib")
        elif source.exists():
            copy_entry(source, copy / name, copy, origin)
    pythons = re.compile(b"|".join(re.escape(bytes(root / "bin/python")) for root in origin.roots))
    _rewrite_scripts(copy.glob("bin/*"), lambda text: pythons.sub(lambda _: bytes(copy / "bin/python"), text))


def move_behind_link(root: Path, name: str, place: Path, link_text: Path, origin: Origin) -> None:
    """Move an entry to `place`, and put a link where it was, in one step where the file system has one."""
    path = root / name
    _anchor_links(path, path, root, origin)
    place.parent.mkdir(exist_ok=True)
    place.symlink_to(link_text)
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    if not exchange or exchange(_AT_FDCWD, bytes(path), _AT_FDCWD, bytes(place), _RENAME_EXCHANGE):
        place.unlink()
        shutil.move(path, place)
        path.symlink_to(link_text)
