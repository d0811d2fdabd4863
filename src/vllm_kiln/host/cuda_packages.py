"""An environment's CUDA packages, and what would make them one matched toolkit that links."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from vllm_kiln.base.values import Minor
from vllm_kiln.host.environment import Environment, read_or_empty
from vllm_kiln.host.toolkits import find_own_toolkit, find_pip_home
from vllm_kiln.policy.arch import Arch
from vllm_kiln.policy.compilers import find_compiler_faults, find_sound_series, find_upstream_series

_CCCL = "nvidia-cuda-cccl"
MATCHED = ("nvidia-cuda-runtime", "nvidia-cuda-nvcc", "nvidia-nvvm", "nvidia-cuda-crt", _CCCL)
STUB = "lib64/stubs/libcuda.so"


def read_releases(environment: Environment) -> dict[str, Minor]:
    """Read the CUDA release of each package of the set that is installed."""
    releases = {}
    for name in MATCHED:
        package = environment.packages.get(name)
        numbers = [int(number) for number in re.findall(r"\d+", package.version)] if package else []
        if len(numbers) >= 2 and numbers[0] >= 13:
            # From CUDA 13.3, CCCL's own version follows the major: 13.3.4.2.1 is CCCL 3.4.2, of CUDA 13.4.
            releases[name] = Minor(numbers[0], numbers[2 if name == _CCCL and len(numbers) >= 5 else 1])
    return releases


def choose_release(environment: Environment) -> Minor | None:
    """Take torch's CUDA, or else the runtime's, if PyPI has an nvcc to match it."""
    cuda = environment.torch_cuda or next(iter(read_releases(environment).values()), None)
    return cuda if cuda and cuda.major >= 13 else None


def _pin(environment: Environment, name: str, cuda: Minor) -> str:
    # The cuda-toolkit package that torch pins names the very versions that belong together.
    toolkit = environment.packages.get("cuda-toolkit")
    metadata = read_or_empty(toolkit.info / "METADATA") if toolkit and toolkit.version.startswith(f"{cuda}.") else ""
    if pinned := re.search(rf"^Requires-Dist: ({name}==[\d.*]+)", metadata, re.MULTILINE):
        return pinned[1]
    return f"{name}=={cuda.major}.3.{cuda.minor}.*" if name == _CCCL and cuda >= Minor(13, 3) else f"{name}=={cuda}.*"


def list_missing_links(home: Path) -> list[str]:
    names = {library.name.partition(".so.")[0] + ".so" for library in home.glob("lib/lib*.so.*")}
    wanted = ("lib64", *(f"lib/{name}" for name in sorted(names)))
    return [name for name in wanted if not (home / name).exists()]


def list_dangling_links(home: Path) -> list[Path]:
    """List the dangling links that stand where a link or the stub is needed."""
    needed = (home / name for name in (*list_missing_links(home), STUB))
    return [path for path in needed if path.is_symlink() and not path.exists()]


def is_stale(link: Path) -> bool:
    """Say whether a dangling link is as we make them, and as an upgrade leaves them."""
    wanted = "lib" if link.name == "lib64" else rf"{re.escape(link.name)}(\.\d+)+"
    return re.fullmatch(wanted, str(link.readlink())) is not None


@dataclass(frozen=True)
class MendPlan:
    environment: Environment
    home: Path
    # Each requirement to install, and the version that it replaces.
    packages: Mapping[str, str | None]
    gpus: Sequence[Arch] = ()
    # The series from which on to look for another nvcc, if torch's own will not do on these GPUs.
    compiler_series: Minor | None = None

    def list_steps(self) -> list[str]:
        steps = [f"install {new}" + (f" in place of {old}" if old else "") for new, old in self.packages.items()]
        stale = filter(is_stale, list_dangling_links(self.home))
        steps += [f"remove {link}, a link to the missing {link.readlink()}" for link in stale]
        if links := list_missing_links(self.home):
            steps.append(f"in {self.home}, add the links {', '.join(links)}")
        elif self.packages:
            steps.append(f"in {self.home}, link each new library by its libNAME.so name, in place of its old version")
        if not (self.home / STUB).exists():
            steps.append(f"in {self.home}, compile {STUB}, a stand-in for the driver that only the linker reads")
        if self.compiler_series:
            nvcc = f"an nvcc {find_sound_series(self.compiler_series, self.gpus)} that has no known fault"
            steps.append(f"in {self.environment.extras / 'cuda'}, install {nvcc}, with its headers")
        return steps


def _keeps_sound_nvcc(environment: Environment, gpus: Sequence[Arch], replaced: bool) -> bool:
    """Say whether the environment has, and keeps, an nvcc that has no known fault on these GPUs."""
    own = find_own_toolkit(environment)
    if not own or not own.nvcc_version or (replaced and own.home == find_pip_home(environment)):
        return False
    is_whole = own.home == find_pip_home(environment) or (own.home / "lib").exists()
    return is_whole and not find_compiler_faults(own.nvcc_version, gpus)


def plan_mend(environment: Environment, gpus: Sequence[Arch] = ()) -> MendPlan | None:
    if (cuda := choose_release(environment)) is None:
        return None
    releases = read_releases(environment)
    versions = {name: package.version for name, package in environment.packages.items()}
    # A torch that uses the machine's libraries leaves no folder yet.
    home = find_pip_home(environment) or environment.purelib / f"nvidia/cu{cuda.major}"
    packages = {_pin(environment, name, cuda): versions.get(name) for name in MATCHED if releases.get(name) != cuda}
    series = (
        None if _keeps_sound_nvcc(environment, gpus, bool(packages)) else find_upstream_series(environment.read, cuda)
    )
    return MendPlan(environment, home, packages, gpus, series)
