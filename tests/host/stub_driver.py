"""A stand-in for NVIDIA's driver, which the real nvidia-ml-py loads from a folder on LD_LIBRARY_PATH."""

import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

NVML = "libnvidia-ml.so.1"
# What nvmlInit may do, other than succeed.
HANGS = -1
CRASHES = -2
VERSION_MISMATCH = 18


class Card(NamedTuple):
    """A GPU. The driver will not give an arch of 0.0, nor a memory of 0."""

    name: str
    arch: str
    memory_mib: int = 0


RTX_3090 = Card("NVIDIA GeForce RTX 3090", "8.6", 24576)
RTX_5090 = Card("NVIDIA GeForce RTX 5090", "12.0", 32768)


@cache
def _compile_stub():
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, NVML)
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
        return library.read_bytes()


def write_driver(folder, cards=(), cuda="13.0", status=0):
    """Write a driver that has these cards, and give the variable that makes a process load it."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / NVML).write_bytes(_compile_stub())
    major, minor = map(int, cuda.split("."))
    lines = [f"{status} {major * 1000 + minor * 10}", *(f"{card.arch} {card.memory_mib} {card.name}" for card in cards)]
    (folder / "driver.txt").write_text("\n".join(lines))
    return {"LD_LIBRARY_PATH": str(folder)}


def write_no_driver(folder):
    """Write a library that does not load, which also hides the driver of a machine that has one."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / NVML).write_bytes(b"")
    return {"LD_LIBRARY_PATH": str(folder)}
