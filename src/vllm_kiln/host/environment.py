"""Any Python environment, read from its files: nothing installed in it is imported."""

import json
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from packaging.utils import canonicalize_name

from vllm_kiln.base.errors import InputError, refusing
from vllm_kiln.base.files import Subpath, expand_user
from vllm_kiln.base.process import Command, capture, make_environment
from vllm_kiln.base.values import Minor
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.records.lock import LOCK
from vllm_kiln.records.stored import read_lock

ANSWER_SECONDS = 10
_QUESTION = (
    "import json, sys, sysconfig; print(); "
    "print(json.dumps([sys.executable, sys.prefix, sys.base_prefix, sys.version_info[:2], "
    "sysconfig.get_path('purelib'), sysconfig.get_config_var('INCLUDEPY'), "
    "sysconfig.get_path('include'), sys.path[1:]]))"
)
_PYTHON_SETTINGS = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONNOUSERSITE", "PYTHONUSERBASE", "PYENV_VERSION")


def ask(
    command: Command, env: Mapping[str, str] | None = None, seconds: float | None = None
) -> subprocess.CompletedProcess[str]:
    """Put a quick question to a tool that may be broken, and may hang."""
    limited = [shutil.which("timeout") or "/usr/bin/timeout", "-s", "KILL", str(seconds or ANSWER_SECONDS), *command]
    return capture(limited, make_environment() | dict(env or {}), Path("/"))


def summarise_output(result: subprocess.CompletedProcess[str]) -> str:
    return (result.stderr + result.stdout).strip().partition("\n")[0] or f"exit status {result.returncode}"


def read_or_empty(path: Path) -> str:
    return path.read_text(errors="replace") if path.is_file() else ""


def quote(path: object) -> str:
    return shlex.quote(str(path))


@dataclass(frozen=True)
class InstalledPackage:
    version: str
    info: Path


@dataclass(frozen=True)
class Environment:
    python: Path
    prefix: Path
    base_prefix: Path
    version: Minor
    purelib: Path
    includes: tuple[Path, ...]
    sites: tuple[Path, ...]

    # What `install` adds that is not a Python package.
    extras = Subpath("prefix", "kiln")

    @property
    def has_headers(self) -> bool:
        return any((folder / "Python.h").is_file() for folder in self.includes)

    @cached_property
    def packages(self) -> dict[str, InstalledPackage]:
        found: dict[str, InstalledPackage] = {}
        for info in (info for site in self.sites for info in sorted(site.glob("*-*.dist-info"))):
            name, _, version = info.stem.rpartition("-")
            found.setdefault(canonicalize_name(name), InstalledPackage(version, info))
        return found

    def find(self, relative: str) -> Path | None:
        return next((site / relative for site in self.sites if (site / relative).exists()), None)

    def read(self, relative: str) -> str:
        return read_or_empty(file) if (file := self.find(relative)) else ""

    def read_torch_fact(self, name: str) -> str | None:
        """Read a string from torch/version.py."""
        match = re.search(rf"^{name}\b[^=\n]*= *['\"](.+)['\"]", self.read("torch/version.py"), re.MULTILINE)
        return match[1] if match else None

    @property
    def torch_cuda(self) -> Minor | None:
        match = re.match(r"\d{1,3}\.\d{1,3}", self.read_torch_fact("cuda") or "")
        return Minor.parse(match[0]) if match else None

    def read_profile(self) -> Profile | None:
        """Read the profile that `install` was given, or that the installed wheel was built for."""
        record = self.extras / "install.json"
        if not record.is_file() and (vllm := self.packages.get("vllm")):
            record = vllm.info / LOCK
        if not record.is_file():
            return None
        message = f"{record} holds no profile that this release reads."
        with refusing((InputError, ValueError, KeyError, TypeError), message, "Pass --profile."):
            if record.name == LOCK:
                return read_lock(record).profile
            return Profile.model_validate(json.loads(record.read_bytes())["profile"])


def locate_python(environment: Path) -> Path | None:
    """Find an environment's python, given that, its folder or its site-packages. Links stay: a venv's is one."""
    path = expand_user(environment).absolute()
    if path.is_file():
        return path if re.fullmatch(r"python[\d.]*", path.name) else None
    prefixes = (path, *path.parents[2:4]) if path.name.endswith("-packages") else (path,)
    pythons = (prefix / "bin" / name for prefix in prefixes for name in ("python", "python3"))
    return next((python for python in pythons if python.is_file()), None)


def find_python(given: Path | None, subject: Path | None = None) -> Path:
    """Find the Python that was named, or that of the environment under test, or the active one."""
    active = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    wanted = given or (subject and locate_python(subject)) or Path(active or "python3")
    if not (found := locate_python(wanted) or shutil.which(expand_user(wanted))):
        raise InputError(
            f"There is no Python at {wanted}: it is not a Python or an environment.",
            "Give the folder of an environment, or its bin/python.",
        )
    return Path(found).absolute()


def open_environment(wanted: Path | None) -> Environment:
    """Open the environment that has this folder or python, or else the active one."""
    python = find_python(wanted)
    settings = {name: os.environ[name] for name in _PYTHON_SETTINGS if name in os.environ}
    result = ask([python, "-B", "-c", _QUESTION], settings)
    message = f"{python} does not run as Python 3: {summarise_output(result)}."
    remedy = "Give the folder of a working environment, or its bin/python."
    with refusing((ValueError, IndexError, TypeError), message, remedy):
        executable, prefix, base, version, purelib, *includes, sites = json.loads(result.stdout.splitlines()[-1])
    folders = tuple(Path(folder) for folder in dict.fromkeys(includes) if folder)
    return Environment(
        Path(executable), Path(prefix), Path(base), Minor(*version), Path(purelib), folders, tuple(map(Path, sites))
    )
