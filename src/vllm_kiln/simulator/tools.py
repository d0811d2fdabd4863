"""The programs that a rehearsal runs on this machine: GCC, CUDA's headers and ptxas and, for an Arm wheel, qemu."""

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.files import Subpath, hash_text
from vllm_kiln.base.process import Command, get_host_cpu
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.base.values import Minor
from vllm_kiln.cache.store import Cache
from vllm_kiln.host.compiler import find_newest_gcc
from vllm_kiln.host.environment import Environment
from vllm_kiln.toolchain import conda, pypi
from vllm_kiln.toolchain.pins import list_gcc_specs, list_gcc_versions

# torch reads both files to learn the CPU, and crashes on an x86-64 machine's. They describe a Neoverse N1.
_ARM_CPU = {
    "proc/cpuinfo": "processor\t: 0\nFeatures\t: fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp asimddp\n"
    "CPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x4\nCPU part\t: 0xd0c\nCPU revision\t: 1\n\n",
    "sys/devices/system/cpu/cpu0/regs/identification/midr_el1": "0x00000000414fd0c1\n",
}


def name_entry(*facts: object) -> str:
    return f"rehearsals/{hash_text(repr(facts))[:16]}"


@dataclass(frozen=True)
class Tools:
    root: Path
    cpu: str
    cuda: Minor
    include = Subpath("toolkit", "include")

    @property
    def toolkit(self) -> Path:
        return self.root / f"cuda/nvidia/cu{self.cuda.major}"

    def find_gnu(self, tool: str) -> Path:
        return self.root / f"gcc/bin/{self.cpu}-conda-linux-gnu-{tool}"


def provide_tools(cache: Cache, cpu: str, environment: Environment) -> Tools:
    """Provide those that run here, and compile for `cpu` and the CUDA of this environment's torch."""
    if not (cuda := environment.torch_cuda):
        remedy = "Make an environment with `vllm-kiln install`."
        raise InputError(f"{environment.prefix} has no torch for CUDA.", remedy)
    if cuda.major < 13:
        raise InputError(f"This vLLM is for CUDA {cuda}, and the simulated GPU needs 13.", "Use `verify` and `smoke`.")

    def install(root: Path) -> None:
        get_reporter().step("Installing GCC and CUDA's headers")
        gcc = conda.solve_preferring(
            cache, list_gcc_specs(cpu, list_gcc_versions(find_newest_gcc(cuda))), get_host_cpu()
        )
        conda.install(cache, gcc, root / "gcc", get_host_cpu())
        wanted = [f"cuda-toolkit[nvcc,nvvm,crt,cudart,cccl,nvml]=={cuda}.*"]
        python = Minor(*sys.version_info[:2])
        pypi.install_in_folder(
            cache, pypi.pin(cache, wanted, python, get_host_cpu()), python, get_host_cpu(), root / "cuda"
        )

    return Tools(cache.folder(name_entry("tools", get_host_cpu(), cpu, cuda), install), cpu, cuda)


def provide_emulator(cache: Cache, glibc: Minor) -> Command:
    """Provide the command that runs an aarch64 program on x86-64, with a glibc no newer than the platform's."""
    found = shutil.which("qemu-aarch64-static") or shutil.which("qemu-aarch64")

    def install(folder: Path) -> None:
        get_reporter().step("Installing an Arm glibc" + ("" if found else " and qemu") + " from conda-forge")
        specs = [f"sysroot_linux-aarch64 <={glibc}", *([] if found else ["qemu-execve-aarch64"])]
        conda.install(cache, conda.solve(cache, specs, get_host_cpu()), folder / "conda", get_host_cpu())
        for name, text in _ARM_CPU.items():
            (folder / "root" / name).parent.mkdir(parents=True)
            (folder / "root" / name).write_text(text)
        # The libraries alone: qemu would show the sysroot's /etc and /usr in place of this machine's.
        for name in ("lib", "lib64"):
            (folder / "root" / name).symlink_to("../conda/aarch64-conda-linux-gnu/sysroot/lib64")

    folder = cache.folder(name_entry("emulator", glibc, bool(found)), install)
    return [found or folder / "conda/bin/qemu-execve-aarch64", "-cpu", "neoverse-n1", "-L", folder / "root"]
