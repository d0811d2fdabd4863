"""A toolkit for a CUDA 12 torch. PyPI has no nvcc for it, so that comes from conda-forge."""

from pathlib import Path

from vllm_kiln.base.process import host_cpu
from vllm_kiln.base.progress import reporter
from vllm_kiln.base.values import Minor
from vllm_kiln.cache.store import Cache
from vllm_kiln.host.environment import Environment
from vllm_kiln.toolchain import conda
from vllm_kiln.toolchain.provision import link_unversioned

# torch brings these, and they are too large to fetch twice.
_FROM_TORCH = ("cublas", "cuda_nvrtc", "curand", "cusolver", "cusparse", "nvtx")


def link_into(folder: Path, source: Path) -> None:
    for file in source.glob("*"):
        link = folder / file.name
        if not file.name.startswith("__") and not link.is_symlink() and not link.exists():
            link.symlink_to(file)


def provide_cuda12(cache: Cache, environment: Environment, cuda: Minor) -> None:
    reporter().step(f"Installing CUDA {cuda}'s compiler from conda-forge")
    cpu, home = host_cpu(), environment.extras / "cuda"
    specs = [f"cuda-version {cuda}.*", "cuda-nvcc-impl", "cuda-cudart-dev", "cuda-driver-dev"]
    conda.install(cache, conda.solve(cache, specs, cpu), home, cpu, copied=True)
    target = next(home.glob("targets/*/include")).parent
    for package in filter(None, (environment.find(f"nvidia/{name}") for name in _FROM_TORCH)):
        link_into(target / "include", package / "include")
        link_into(target / "lib", package / "lib")
    link_unversioned(target / "lib")
    (home / "include").mkdir(exist_ok=True)
    link_into(home / "include", target / "include")
    if not (home / "lib64").exists():
        (home / "lib64").symlink_to((target / "lib").relative_to(home))
