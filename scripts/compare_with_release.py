"""Check a built wheel with NVIDIA's cuobjdump and none of our readers.

`compare_with_release.py CUOBJDUMP OURS OFFICIAL` lists our images, then the kernels that the official wheel offers
our GPU, as SASS or PTX, and ours lacks, then the files that ours lacks.
"""

import re
import subprocess
import sys
import tempfile
import zipfile
from collections import Counter
from pathlib import Path


def dump(cuobjdump: str, library: Path) -> list[tuple[str, str, set[str]]]:
    """Each image as its kind, arch and kernels."""
    text = subprocess.run([cuobjdump, "-symbols", library], capture_output=True, text=True, check=False).stdout
    images = []
    for kind, arch, body in re.findall(r"Fatbin (elf|ptx) code:\n=+\narch = (\w+)(.*?)(?=\nFatbin |\Z)", text, re.S):
        images.append((kind, arch, {comparable(name) for name in re.findall(r"STO_ENTRY\s+(\S+)", body)}))
    return images


def comparable(name: str) -> str:
    """Without what differs from build to build: anonymous namespaces' names, and CUB's arch list and version."""
    if cub := re.match(r"_ZN3cub.*?\d(Device[A-Za-z]+?Kernel|EmptyKernel)", name):
        return cub[1]
    while anonymous := re.search(r"(\d\d)_(GLOBAL__N__|INTERNAL_)", name):
        name = name[: anonymous.start()] + name[anonymous.end(1) + int(anonymous[1]) :]
    return name


def main(cuobjdump: str, ours: str, official: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        wheels = {"ours": zipfile.ZipFile(ours), "official": zipfile.ZipFile(official)}
        images = {
            side: {
                name: dump(cuobjdump, Path(wheel.extract(name, Path(scratch, side))))
                for name in wheel.namelist()
                if name.endswith(".so")
            }
            for side, wheel in wheels.items()
        }
    archs = {arch for library in images["ours"].values() for _, arch, _ in library}
    for name, library in images["ours"].items():
        print(name, dict(Counter(f"{kind} {arch}" for kind, arch, _ in library)))
    for name, library in images["official"].items():
        # cuobjdump names no kernels in PTX, so those come from the cubin that stands beside it.
        with_ptx = {
            number + step
            for number, (kind, arch, _) in enumerate(library)
            for step in (-1, 1)
            if kind == "ptx" and 0 <= number + step < len(library) and library[number + step][:2] == ("elf", arch)
        }
        offered = set().union(*(it[2] for number, it in enumerate(library) if it[1] in archs or number in with_ptx))
        held = set().union(*(kernels for _, _, kernels in images["ours"].get(name, [])))
        if offered:
            kinds = {it: re.search(r"enable_sm\d\d_to_sm\d\d|7machete", it) for it in offered - held}
            lacking = Counter(match[0] if match else it[:150] for it, match in kinds.items())
            print(f"{name}: {len(offered)} kernels offered, {len(offered & held)} held; lacking {dict(lacking)}")
    missing = set(wheels["official"].namelist()) - set(wheels["ours"].namelist())
    print("Files left out:", *sorted(name for name in missing if ".dist-info/" not in name), sep="\n  ")


if __name__ == "__main__":
    main(*sys.argv[1:])
