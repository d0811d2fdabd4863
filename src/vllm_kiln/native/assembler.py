"""NVIDIA's ptxas and fatbinary, in a version that reads the PTX and whose output the driver loads."""

import hashlib
import io
import re
import sys
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.files import hash_text, replacing
from vllm_kiln.base.process import COMPILER_HEAP, get_host_cpu, make_environment, run
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.base.values import Minor
from vllm_kiln.cache.checksums import is_sound, record_checksum
from vllm_kiln.cache.once import pin_once
from vllm_kiln.cache.store import Cache
from vllm_kiln.kernels.fatbin import ZSTD_SINCE, read_container
from vllm_kiln.policy.arch import Arch
from vllm_kiln.policy.compilers import NVCC, describe_faults, find_sound_versions
from vllm_kiln.toolchain import pypi
from vllm_kiln.wheels.package import Pins

_PINS = TypeAdapter(Pins)
_PYTHON = Minor(*sys.version_info[:2])
# Options come from the wheel, so only those that shape the code pass: none that names a file.
_CODE_OPTION = re.compile(
    r"-O[0-3]|\d+|true|false|c[agsv]|w[bt]"
    r"|--?(fmad|maxrregcount|opt-level|register-usage-level|dlcm|dscm|def-(load|store)-cache)(=\w+)?"
)


def choose_assembler_series(ptx_cuda: Minor, driver: Minor) -> Minor:
    if ptx_cuda.major > driver.major:
        raise InputError(
            f"The PTX is from CUDA {ptx_cuda}, and no ptxas that reads it makes code for a CUDA {driver} driver.",
            f"Use a wheel for CUDA {driver.major}, or upgrade the driver.",
        )
    return Minor(12, 9) if driver.major == 12 else max(ptx_cuda, Minor(driver.major, 0))


def _pin(cache: Cache, major: int, versions: str) -> Pins:
    # CUDA 12's package has ptxas alone, so fatbinary comes from a later one.
    wanted = [NVCC + versions] if major >= 13 else [f"{NVCC}==13.0.*", f"{NVCC}-cu12{versions}"]
    name = hash_text(repr(wanted))[:16]
    return pin_once(cache, name, _PINS, lambda: pypi.pin(cache, wanted, _PYTHON, get_host_cpu(), dependencies=False))


def pin_assembler(cache: Cache, cuda: Minor, gpus: Collection[Arch] = ()) -> Pins:
    """Pin the first ptxas from this series on that has no known fault on these GPUs. CUDA 12 has none to go on to."""
    return _pin(cache, cuda.major, find_sound_versions(cuda, gpus) if cuda.major >= 13 else f"=={cuda}.*")


def pin_exact_assembler(cache: Cache, version: str) -> Pins:
    return _pin(cache, Minor.parse(version).major, f"=={version}.*")


def warn_of_ptxas(pins: Pins, gpus: Collection[Arch]) -> None:
    """Warn of a ptxas with a known fault, which only a stored lock or a driver for CUDA 12 brings."""
    ptxas = max(pins, key=lambda package: package.name, default=None)
    if ptxas and (faults := describe_faults("ptxas", ptxas.version, gpus)):
        get_reporter().warn(faults)


@dataclass(frozen=True)
class Assembler:
    cache: Cache
    folder: Path
    lz4: bool

    def assemble(self, ptx: bytes, arch: Arch, options: list[str], tight: bool = False) -> bytes:
        """Make a fatbin that holds the PTX as one compressed cubin: smaller, and slower to make, if `tight`."""
        options = [option for option in options if _CODE_OPTION.fullmatch(option)]
        recipe = (self.folder.name, arch.sm, options, "lz4" if self.lz4 else tight)
        key = hashlib.sha256(repr(recipe).encode())
        key.update(ptx)
        path = self.cache.compiled / "cubins" / f"{key.hexdigest()}.fatbin"
        if not is_sound(path):
            ptxas = max(self.folder.glob("nvidia/*/bin/ptxas"))  # cuda_nvcc, for CUDA 12, sorts after cu13.
            fatbinary = next(self.folder.glob("nvidia/*/bin/fatbinary"))
            remedy = "Build from source instead, with `vllm-kiln build`."
            with replacing(path) as unfinished, tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                Path(scratch, "unit.ptx").write_bytes(ptx)
                command: list[str | Path] = [ptxas, f"-arch={arch.sm}", *options, "unit.ptx", "-o", "unit.cubin"]
                env = make_environment() | COMPILER_HEAP
                run(command, f"ptxas could not assemble a unit for {arch.sm}", remedy, env, Path(scratch))
                image = f"--image3=kind=elf,sm={arch.sm.removeprefix('sm_')},file=unit.cubin"
                mode = f"--compress-mode={'speed' if self.lz4 else 'size' if tight else 'default'}"
                command = [fatbinary, "--64", "--compress-all", mode, image, f"--create={unfinished}"]
                run(command, "fatbinary could not pack a unit", remedy, cwd=Path(scratch))
            record_checksum(path)
        return path.read_bytes()

    def assemble_cubin(self, ptx: bytes, arch: Arch, options: list[str]) -> bytes:
        stream = io.BytesIO(self.assemble(ptx, arch, options))
        return read_container(stream, 0).images[0].code(stream)


def provision_assembler(cache: Cache, pins: Pins, driver: Minor = ZSTD_SINCE) -> Assembler:
    name = "-".join(package.version for package in pins)
    folder = cache.folder(f"assemblers/{name}", partial(pypi.install_in_folder, cache, pins, _PYTHON, get_host_cpu()))
    return Assembler(cache, folder, lz4=driver < ZSTD_SINCE)
