"""The CUDA toolkits within reach of an environment, and which of them the run-time compilers take."""

import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from vllm_kiln.base.files import Subpath
from vllm_kiln.base.values import Minor
from vllm_kiln.host.environment import Environment, ask, read_or_empty

_DEFAULT_HOME = Path("/usr/local/cuda")
_HOME_VARIABLES = ("CUDA_HOME", "CUDA_PATH")


@dataclass(frozen=True)
class Toolkit:
    home: Path
    # How it was found.
    origin: str

    nvcc = Subpath("home", "bin/nvcc")
    ptxas = Subpath("home", "bin/ptxas")

    @property
    def is_named(self) -> bool:
        return self.origin in _HOME_VARIABLES

    @cached_property
    def nvcc_version(self) -> str | None:
        """This is None if nvcc is missing or does not run."""
        said = ask([self.nvcc, "--version"]).stdout if self.nvcc.is_file() else ""
        match = re.search(r"release \S+, V(\d{1,3}\.\d{1,3}\.\d{1,4})", said)
        return match[1] if match else None

    @property
    def version(self) -> Minor | None:
        return Minor.parse(self.nvcc_version) if self.nvcc_version else None

    def find_header(self, name: str) -> Path:
        folders = (self.home / "include", *sorted(self.home.glob("targets/*/include")))
        return next((folder / name for folder in folders if (folder / name).is_file()), folders[0] / name)

    @property
    def header_version(self) -> Minor | None:
        match = re.search(r"#define\s+CUDART_VERSION\s+(\d+)", read_or_empty(self.find_header("cuda_runtime_api.h")))
        return Minor(int(match[1]) // 1000, int(match[1]) % 1000 // 10) if match else None

    def is_same(self, other: "Toolkit | None") -> bool:
        return other is not None and self.home.resolve() == other.home.resolve()

    def __str__(self) -> str:
        return f"{self.home} ({f'CUDA {self.version}' if self.version else 'no nvcc'}, {self.origin})"


def find_pip_home(environment: Environment) -> Path | None:
    """Find the folder that NVIDIA's packages share from CUDA 13 on. Uninstalling them can leave it behind."""
    homes = [home for site in environment.sites for home in site.glob("nvidia/cu1[3-9]")]
    homes = [home for home in homes if (home / "bin/nvcc").is_file() or any(home.glob("lib/libcudart.so.*"))]
    return max(homes, key=lambda home: home.name, default=None)


def find_own_toolkit(environment: Environment) -> Toolkit | None:
    """Take the toolkit that `install` or `doctor --fix` added, unless torch has since gone on to a later major."""
    homes = (home for home in (environment.extras / "cuda", find_pip_home(environment)) if home)
    found = [Toolkit(home, "in the environment") for home in homes if (home / "bin/nvcc").is_file()]
    if len(found) > 1 and (cuda := environment.torch_cuda) and (found[0].version or Minor(0, 0)).major < cuda.major:
        return found[1]
    return next(iter(found), None)


def search_toolkits(variables: Mapping[str, str]) -> list[Toolkit]:
    """List the toolkits in the order in which FlashInfer, DeepGEMM and torch all look for one."""
    named = [Toolkit(Path(variables[name]).absolute(), name) for name in _HOME_VARIABLES if variables.get(name)]
    found = (shutil.which("nvcc", path=folder) for folder in variables.get("PATH", "").split(":") if folder)
    on_path = [Toolkit(Path(nvcc).absolute().parent.parent, "nvcc on PATH") for nvcc in found if nvcc]
    default = [Toolkit(_DEFAULT_HOME, "the default place")] if _DEFAULT_HOME.exists() else []
    return [*named, *on_path, *default]


def list_toolkits(environment: Environment, variables: Mapping[str, str]) -> list[Toolkit]:
    """List each toolkit that has an nvcc, once."""
    folders = (*sorted(_DEFAULT_HOME.parent.glob("cuda-*")), Path("/opt/cuda"))
    installed = (Toolkit(folder, "installed") for folder in folders)
    found: list[Toolkit] = []
    for toolkit in (*search_toolkits(variables), find_own_toolkit(environment), *installed):
        if toolkit and toolkit.nvcc.is_file() and not any(map(toolkit.is_same, found)):
            found.append(toolkit)
    return found


def choose_toolkit(environment: Environment, variables: Mapping[str, str]) -> Toolkit | None:
    """Take the environment's own toolkit, or else a whole one of the machine's that is closest to torch's CUDA."""
    own = find_own_toolkit(environment)
    cuda = environment.torch_cuda
    if own and (cuda is None or (own.version and own.version.major == cuda.major)):
        return own
    distances = {}
    for toolkit in list_toolkits(environment, variables):
        version = toolkit.version
        if version and version == toolkit.header_version and (cuda is None or version.major == cuda.major):
            distances[toolkit] = abs(version.minor - cuda.minor) if cuda else 0
    return min(distances, key=distances.__getitem__, default=None)
