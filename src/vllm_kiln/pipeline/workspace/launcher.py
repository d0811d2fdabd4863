"""Runs one compiler command for ninja: `launcher.py JOURNAL SOURCE_ROOT COMPILER ARGUMENTS...`.

It waits for the unit's turn, adds the flags that make an object the same in any folder, goes through ccache, and
appends the unit's start and its cost to the journal. It runs once a unit, so it imports only the standard library.
"""

import hashlib
import json
import os
import re
import resource
import socket
import subprocess
import sys
import time
import uuid
import zipfile
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

_KEPT_OUTPUT_BYTES = 1 << 16
# A new hard link to a header changes its ctime. ccache would take that for an edit during the compile, and compile
# again with absolute paths, which reach the object through __FILE__.
_IGNORE_CTIME = {"CCACHE_SLOPPINESS": "include_file_ctime"}
# An error at a line of a source, as nvcc and GCC write it. A compiler that was killed reports none.
_SOURCE_ERROR = re.compile(rb"\d\)?: error\b")
_LEAN_FOLDER = re.compile(r"-I.*/lean-(cub|headers)")
_INCLUDE_FOLDER = re.compile(r" -(?:I|isystem[ =])(\S+)")
_INCLUDE = re.compile(r'#\s*include\s*(["<])(.+?)[">]')
# Names the program that hands a compiler command to the workers.
DISTRIBUTOR = "KILN_DISTRIBUTOR"
# Names the socket that gives out turns. It gets the unit's name, answers when that may start, and hears of a good end.
TURNS = "KILN_TURNS"
# The folder of the merged units, and the first line of those that we chose.
MERGED = "csrc/merged"
DERIVED = "// Grouped by vllm-kiln.\n"
# Beside the journal: the units that are compiled as C++ whatever CMake says, one a line.
HOST_UNITS = "host-units.txt"
# Names the folder that keeps each object's PTX. With the second variable set, an object without it is compiled again.
PTX_FOLDER = "KILN_PTX_FOLDER"
NEEDS_PTX = "KILN_NEEDS_PTX"
# nvcc then leaves its intermediate files beside the object. ccache does not see the flag, and the object is the same.
_KEEP = {"NVCC_APPEND_FLAGS": "--keep"}


def is_derived(root: Path, unit: str) -> bool:
    return unit.startswith(f"{MERGED}/") and (root / unit).read_bytes().startswith(DERIVED.encode())


def make_reproducible_flags(compiler: str, unit: str) -> list[str]:
    seed = f"-frandom-seed={unit}"
    if not compiler.endswith("nvcc"):
        return [seed]
    # nvcc hashes the source's real path into kernel names, and its process id into the object.
    path = f"--orig_src_path_name={unit}"
    seed = f"-Xcompiler={seed}" if "KILN_NVCC_LACKS_SEED" in os.environ else f"-{seed}"
    return [seed, "--objdir-as-tempdir", "-Xcicc", path, "-Xcudafe", path]


def split_ccbin(arguments: tuple[str, ...]) -> list[str]:
    """Write `-ccbin PATH`, which ccache takes for a compiler. It hashes `-ccbin=PATH` as text, and so by its folder."""
    return [part for word in arguments for part in (word.split("=", 1) if word.startswith("-ccbin=") else [word])]


def is_host_unit(unit: str, journal: str) -> bool:
    listing = Path(journal).with_name(HOST_UNITS)
    return listing.exists() and unit in listing.read_text().splitlines()


def _hash_file(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def name_ptx_archive(folder: Path, object_: Path) -> Path:
    """Name the zip file of the object's PTX. Each is under the SHA-256 of the cubin that was assembled from it."""
    return folder / f"{_hash_file(object_)}.zip"


def keep_ptx(folder: Path, object_: Path, compiled: bool) -> None:
    """Store the PTX that nvcc has left, if it has just `compiled` the object, and remove all that it left."""
    left = [file for file in object_.parent.iterdir() if file.name.startswith(f"{object_.name}.")]
    if compiled:
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f".{uuid.uuid4().hex}.partial"
        with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for cubin in (file for file in left if file.suffix == ".cubin"):
                # With PTX in the object too, nvcc adds the real arch to the cubin's name.
                if (ptx := cubin.with_name(re.sub(r"(\.sm_\w+)?\.cubin$", ".ptx", cubin.name))).exists():
                    archive.write(ptx, _hash_file(cubin))
        partial.replace(name_ptx_archive(folder, object_))
    for file in left:
        if file.suffix not in (".d", ".ccache"):
            file.unlink()


def is_hit(stats: Path) -> bool:
    return stats.exists() and "cache_hit" in stats.read_text()


def append_event(journal: str, **event: object) -> None:
    # One unbuffered write in append mode, so that parallel units never interleave.
    with Path(journal).open("ab", buffering=0) as stream:
        stream.write(json.dumps(event).encode() + b"\n")


def _list_includes(file: str) -> Iterator[tuple[str, str]]:
    """List each name that it includes, with the file beside it that a name in quotes would find first, if any."""
    for opening, name in _INCLUDE.findall(os.fsdecode(Path(file).read_bytes())):
        beside = Path(file).parent / name
        yield name, os.path.normpath(beside) if opening == '"' and beside.is_file() else ""


def find_hiding_headers(root: str, command: list[str], read: set[str]) -> Iterator[str]:
    """Find the files below `root` that a compiler would now take in place of one of those that it has `read`."""
    folders = [f"{os.path.normpath(Path.cwd() / name)}/" for name in _INCLUDE_FOLDER.findall(" ".join(command))]
    # By the name that finds them in an include folder, ahead of a later folder's file.
    ahead: dict[str, str] = {}
    for number, folder in enumerate(folders):
        tops = [entry.name for entry in Path(folder).glob("*")] if folder.startswith(root) else []
        for later in folders[number + 1 :] if tops else ():
            starts = tuple(later + top for top in tops)
            names = (file.removeprefix(later) for file in read if file.startswith(starts))
            ahead |= {
                name: folder + name for name in names if folder + name not in read and Path(folder, name).is_file()
            }
    for file in read if ahead else (file for file in read if file.startswith(root)):
        for name, beside in _list_includes(file):
            found = beside or ahead.get(name, "")
            is_new = found.startswith(root) and found not in read
            if is_new and any(os.path.normpath(folder + name) in read for folder in folders):
                yield found


def is_stale_hit(root: str, command: list[str], stats: Path) -> bool:
    """ccache checks only the files that were read last time, and so misses a new header that hides one of them."""
    if "-MF" not in command or not is_hit(stats):
        return False
    rule = os.fsdecode(Path(command[command.index("-MF") + 1]).read_bytes()).replace("\\\n", " ")
    here = f"{Path.cwd()}/"
    read = {os.path.normpath(word if word.startswith("/") else here + word) for word in rule.partition(":")[2].split()}
    try:
        return any(find_hiding_headers(f"{root}/", command, read))
    except FileNotFoundError:  # A name has a space in it, so the list cannot be relied on.
        return True


def run_ccache(root: str, command: list[str], stats: Path, **settings: str) -> tuple[int, bytes]:
    stats.unlink(missing_ok=True)
    env = _IGNORE_CTIME | os.environ | settings | {"CCACHE_STATSLOG": str(stats.absolute())}
    done = subprocess.run(["ccache", *command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=env, check=False)
    if "CCACHE_RECACHE" not in settings and is_stale_hit(root, command, stats):
        return run_ccache(root, command, stats, **settings, CCACHE_RECACHE="1")
    return done.returncode, done.stdout


def compile_lean_or_whole(root: str, command: list[str], stats: Path, **settings: str) -> tuple[int, bytes]:
    status, printed = run_ccache(root, command, stats, **settings)
    whole = [word for word in command if not _LEAN_FOLDER.fullmatch(word)]
    if status and _SOURCE_ERROR.search(printed) and whole != command:
        status, printed = run_ccache(root, whole, stats, **settings)
        printed = (b"" if status else b"Compiled again without the lean headers.\n") + printed
    return status, printed


def compile_unit(unit: str, journal: str, root: str, compiler: str, *arguments: str) -> int:
    output = arguments[arguments.index("-o") + 1]
    stats = Path(output + ".ccache")
    event = {"unit": unit, "object": output, "start": time.time()}
    append_event(journal, **event)
    command = [compiler, *make_reproducible_flags(compiler, unit), *split_ccbin(arguments)]
    distributor = os.environ.get(DISTRIBUTOR, "")
    if as_host_code := is_host_unit(unit, journal):
        command = ["c++" if before == "-x" else word for before, word in pairwise(("", *command))]
        # Such a unit is left out, and takes less time than sending it would.
        distributor = ""
    check = f"{sys.executable} {Path(__file__).with_name('merge_check.py')} " if is_derived(Path(root), unit) else ""
    # With workers, the first try only looks among what local builds have cached: a miss runs `false`.
    first = {"CCACHE_READONLY": "1", "CCACHE_PREFIX": "false"} if distributor else {"CCACHE_PREFIX": check}
    ptx_folder = None if as_host_code or distributor or not compiler.endswith("nvcc") else os.environ.get(PTX_FOLDER)
    status, printed = compile_lean_or_whole(root, command, stats, **first, **(_KEEP if ptx_folder else {}))
    if ptx_folder:
        if NEEDS_PTX in os.environ and is_hit(stats) and not name_ptx_archive(Path(ptx_folder), Path(output)).exists():
            status, printed = compile_lean_or_whole(root, command, stats, **first, **_KEEP, CCACHE_RECACHE="1")
        keep_ptx(Path(ptx_folder), Path(output), compiled=not status and not is_hit(stats))
    if distributed := bool(distributor and status):
        # sccache fails on this flag. What workers make is cached apart, where no local build looks.
        command = [word for word in command if word != "--objdir-as-tempdir"]
        prefix = check + distributor
        status, printed = compile_lean_or_whole(
            root, command, stats, CCACHE_NAMESPACE="distributed", CCACHE_PREFIX=prefix
        )
    sys.stdout.buffer.write(printed)
    # Of all the tries, since the next build will make them again.
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    append_event(
        journal,
        **event,
        end=time.time(),
        status=status,
        cpu_seconds=round(usage.ru_utime + usage.ru_stime, 2),
        peak_mib=usage.ru_maxrss // 1024,
        cached=is_hit(stats),
        distributed=distributed,
        output=printed[:_KEPT_OUTPUT_BYTES].decode(errors="replace") if status else "",
    )
    return 1 if status else 0


def main(journal: str, root: str, compiler: str, *arguments: str) -> int:
    unit = os.path.relpath(arguments[arguments.index("-c") + 1], root)
    if TURNS not in os.environ:
        return compile_unit(unit, journal, root, compiler, *arguments)
    with socket.socket(socket.AF_UNIX) as keeper:
        keeper.connect(f"\0{os.environ[TURNS]}")
        keeper.sendall(os.fsencode(f"{unit}\n"))
        if not keeper.recv(1):
            sys.stdout.write("Not started, since the build is stopping.\n")
            return 1
        if not (status := compile_unit(unit, journal, root, compiler, *arguments)):
            keeper.sendall(b"\n")
        return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
