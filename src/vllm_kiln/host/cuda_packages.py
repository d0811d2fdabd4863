"""An environment's CUDA packages, and what would make them one matched toolkit that links."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from vllm_kiln.base.values import Minor
from vllm_kiln.host.environment import Environment, text_of
from vllm_kiln.host.toolkits import own_toolkit, pip_home
from vllm_kiln.policy.arch import Arch
from vllm_kiln.policy.compilers import compiler_faults, sound_series, upstream_series

_CCCL = "nvidia-cuda-cccl"
MATCHED = ("nvidia-cuda-runtime", "nvidia-cuda-nvcc", "nvidia-nvvm", "nvidia-cuda-crt", _CCCL)
STUB = "lib64/stubs/libcuda.so"


def package_releases(environment: Environment) -> dict[str, Minor]:
    """The CUDA release of each package of the set that is installed."""
    releases = {}
    for name in MATCHED:
        package = environment.packages.get(name)
        numbers = [int(number) for number in re.findall(r"\d+", package.version)] if package else []
        if len(numbers) >= 2 and numbers[0] >= 13:
            # From CUDA 13.3, CCCL's own version follows the major: 13.3.4.2.1 is CCCL 3.4.2, of CUDA 13.4.
            releases[name] = Minor(numbers[0], numbers[2 if name == _CCCL and len(numbers) >= 5 else 1])
    return releases


def wanted_release(environment: Environment) -> Minor | None:
    """torch's CUDA, or else the runtime's. None where PyPI has no nvcc to match."""
    cuda = environment.torch_cuda or next(iter(package_releases(environment).values()), None)
    return cuda if cuda and cuda.major >= 13 else None


def _requirement(environment: Environment, name: str, cuda: Minor) -> str:
    # The cuda-toolkit package that torch pins names the very versions that belong together.
    toolkit = environment.packages.get("cuda-toolkit")
    metadata = text_of(toolkit.info / "METADATA") if toolkit and toolkit.version.startswith(f"{cuda}.") else ""
    if pinned := re.search(rf"^Requires-Dist: ({name}==[\d.*]+)", metadata, re.MULTILINE):
        return pinned[1]
    return f"{name}=={cuda.major}.3.{cuda.minor}.*" if name == _CCCL and cuda >= Minor(13, 3) else f"{name}=={cuda}.*"


def missing_links(home: Path) -> list[str]:
    names = {library.name.partition(".so.")[0] + ".so" for library in home.glob("lib/lib*.so.*")}
    wanted = ("lib64", *(f"lib/{name}" for name in sorted(names)))
    return [name for name in wanted if not (home / name).exists()]


def dangling_links(home: Path) -> list[Path]:
    """Those that stand where a link or the stub is needed."""
    needed = (home / name for name in (*missing_links(home), STUB))
    return [path for path in needed if path.is_symlink() and not path.exists()]


def is_stale(link: Path) -> bool:
    """Whether a dangling link is as we make them, and as an upgrade leaves them."""
    wanted = "lib" if link.name == "lib64" else rf"{re.escape(link.name)}(\.\d+)+"
    return re.fullmatch(wanted, str(link.readlink())) is not None


@dataclass(frozen=True)
class Mend:
    environment: Environment
    home: Path
    # Each requirement to install, and the version that it replaces.
    packages: Mapping[str, str | None]
    gpus: Sequence[Arch] = ()
    # The series from which on to look for another nvcc, if torch's own will not do on these GPUs.
    compiler_series: Minor | None = None

    def steps(self) -> list[str]:
        steps = [f"install {new}" + (f" in place of {old}" if old else "") for new, old in self.packages.items()]
        stale = filter(is_stale, dangling_links(self.home))
        steps += [f"remove {link}, a link to the missing {link.readlink()}" for link in stale]
        if links := missing_links(self.home):
            steps.append(f"in {self.home}, add the links {', '.join(links)}")
        elif self.packages:
            steps.append(f"in {self.home}, link each new library by its libNAME.so name, in place of its old version")
        if not (self.home / STUB).exists():
            steps.append(f"in {self.home}, compile {STUB}, a stand-in for the driver that only the linker reads")
        if self.compiler_series:
            series, folder = sound_series(self.compiler_series, self.gpus), self.environment.extras / "cuda"
            steps.append(f"in {folder}, install an nvcc {series} that has no known fault, with its headers")
        return steps


def _compiler_series(environment: Environment, cuda: Minor, gpus: Sequence[Arch], replaced: bool) -> Minor | None:
    """None if the environment has, and keeps, an nvcc that has no known fault on these GPUs."""
    series = upstream_series(lambda name: text_of(file) if (file := environment.find(name)) else "", cuda)
    own = own_toolkit(environment)
    if not own or not own.nvcc_version or (replaced and own.home == pip_home(environment)):
        return series
    is_whole = own.home == pip_home(environment) or (own.home / "lib").exists()
    return None if is_whole and not compiler_faults(own.nvcc_version, gpus) else series


def plan_mend(environment: Environment, gpus: Sequence[Arch] = ()) -> Mend | None:
    if (cuda := wanted_release(environment)) is None:
        return None
    releases, installed = package_releases(environment), environment.packages
    # A torch that uses the machine's libraries leaves no folder yet.
    home = pip_home(environment) or environment.purelib / f"nvidia/cu{cuda.major}"
    odd = [name for name in MATCHED if releases.get(name) != cuda]
    packages = {_requirement(environment, it, cuda): installed[it].version if it in installed else None for it in odd}
    return Mend(environment, home, packages, gpus, _compiler_series(environment, cuda, gpus, bool(packages)))
