"""Show that an environment's run-time compilers work with only what `vllm-kiln env` prints. Needs no GPU.

python scripts/check_serving.py VENV [--profile rtx-blackwell] [--module sampling]
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.gpus.profile import Profile, read_profiles
from vllm_kiln.host.variables import choose_flashinfer_arch
from vllm_kiln.kernels.elf import read_library

FLASHINFER = """\
import importlib, sys
spec = getattr(importlib.import_module(f"flashinfer.jit.{sys.argv[1]}"), f"gen_{sys.argv[1]}_module")()
spec.build(verbose=False)
print(spec.jit_library_path)
"""
TRITON = """\
import sys
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

@triton.jit
def double(data):
    place = data + tl.arange(0, 128)
    tl.store(place, tl.load(place) * 2)

source = triton.compiler.ASTSource(double, {"data": "*fp32"})
code = triton.compile(source, target=GPUTarget("cuda", int(sys.argv[1]), 32)).asm
assert code["cubin"].startswith(b"\\x7fELF")
print(next(line for line in code["ptx"].splitlines() if line.startswith(".target")).split()[1], len(code["cubin"]))
"""


def run_served(venv: Path, profile: str, home: Path, program: str, argument: str) -> str:
    """Run `program` in a shell that starts with a bare PATH and an empty home, and give its last line."""
    bare = {"PATH": "/usr/bin:/bin", "HOME": str(home)}
    command = [sys.executable, "-m", "vllm_kiln", "env", "--venv", str(venv), "--profile", profile, "--jobs", "1"]
    exports = subprocess.run(command, env=bare, check=True, stdout=subprocess.PIPE, text=True).stdout
    (home / "program.py").write_text(program)
    shell = ["sh", "-euc", f'{exports}\nexec python program.py "$0"', argument]
    done = subprocess.run(shell, env=bare, cwd=home, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"FAILED for {profile}:\n{(done.stdout + done.stderr)[-4000:]}")
    return done.stdout.splitlines()[-1]


def check_flashinfer(venv: Path, name: str, module: str, home: Path) -> str:
    profile = find_profile(name)
    path = Path(run_served(venv, name, home, FLASHINFER, module))
    library = read_library(path.name, path)
    archs = {image.arch.sm for container in library.containers for image in container.images if image.kind == "cubin"}
    wanted = choose_flashinfer_arch(profile.gpu, profile.platform.driver_cuda).sm
    if not path.is_relative_to(home) or archs != {wanted}:
        sys.exit(f"FAILED: {path} holds {sorted(archs)}; a new library for {wanted} alone was expected.")
    return f"FlashInfer compiled and linked {path.name} for {wanted} ({path.stat().st_size:,} bytes)"


def check_triton(venv: Path, profile: Profile, home: Path) -> str:
    number = f"{profile.gpu.major}{profile.gpu.minor}"
    target, size = run_served(venv, profile.name, home, TRITON, number).split()
    if target.rstrip("a,") != f"sm_{number}":
        sys.exit(f"FAILED: Triton compiled for {target}, not for {profile.gpu.sm}.")
    return f"Triton assembled a kernel for {profile.name}: {target}, {size} bytes"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("venv", type=Path)
    parser.add_argument("--profile", default="rtx-blackwell", help="the GPU that FlashInfer compiles for")
    parser.add_argument("--module", default="sampling", help="FlashInfer's module; quantization is a small one")
    parser.add_argument("--only", choices=("triton", "flashinfer"))
    options = parser.parse_args()
    venv = options.venv.absolute()
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder).resolve()
        for profile in read_profiles() if options.only != "flashinfer" else ():
            print(check_triton(venv, profile, home), flush=True)
        if options.only != "triton":
            print(check_flashinfer(venv, options.profile, options.module, home))
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = f"{used.ru_utime + used.ru_stime:.0f} CPU-seconds, {time.monotonic() - started:.0f} s"
    print(f"{seconds}, largest process {used.ru_maxrss / (1 << 20):.1f} GiB")


if __name__ == "__main__":
    main()
