"""Teach the policy a release's kernels and sources: `learn_release.py FILE...`, each a wheel or a source archive.

A kernel that every GPU of the wheel can run is added to known.toml. One that only some can run is printed, since it
needs a family in families.toml, and then nothing is written.
"""

import sys
import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import tomli_w

from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.kernels.coverage import Kernel, list_kernels
from vllm_kiln.kernels.subject import open_subject
from vllm_kiln.policy.arch import Status
from vllm_kiln.policy.families import read_families
from vllm_kiln.policy.known import KNOWN_FILE, read_known, unmangle

HEAD = "# The names of core and moe, from vLLM's releases. scripts/learn_release.py writes this file.\n"
# The oldest and the newest GPU that every official wheel serves.
PROFILES = ("ampere", "rtx-blackwell")


def find_unknown_kernels(wheel: Path) -> list[Kernel]:
    with open_subject(wheel, Cache.at(None).root / "scratch") as subject:
        found = (list_kernels(library, find_profile(name)) for name in PROFILES for library in subject.libraries)
        return [kernel for kernels in found for kernel in kernels if kernel.unknown]


def find_unknown_sources(archive: Path) -> Iterator[str]:
    with tarfile.open(archive) as tar:
        for path in map(PurePosixPath, tar.getnames()):
            is_cuda = path.parts[1:2] == ("csrc",) and path.suffix == ".cu" and "rocm" not in path.parts
            if is_cuda and not read_families().knows_source("", str(path)):
                yield path.name


def main(files: list[Path]) -> int:
    kernels = [kernel for file in files if file.suffix == ".whl" for kernel in find_unknown_kernels(file)]
    if partial := {unmangle(kernel.name): kernel.name for kernel in kernels if kernel.status == Status.ABSENT}:
        print("These are for some GPUs only, and need a family:", *partial.values(), sep="\n  ")
        return 1
    sources = [name for file in files if file.suffix != ".whl" for name in find_unknown_sources(file)]
    names = {
        "kernels": sorted(read_known().kernels | {unmangle(kernel.name) for kernel in kernels}),
        "sources": sorted(read_known().sources.union(sources)),
    }
    KNOWN_FILE.write_text(HEAD + tomli_w.dumps({"format": 1, **names}))
    return 0


if __name__ == "__main__":
    sys.exit(main(list(map(Path, sys.argv[1:]))))
