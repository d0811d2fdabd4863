"""A package index of tiny wheels, and installs from it that take a second."""

import subprocess
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.serve.install import InstallOptions, staging
from vllm_kiln.serve.packages import read_folder
from vllm_kiln.serve.wheel import read_wheel_needs
from vllm_kiln.toolchain import pypi
from vllm_kiln.wheels.record import hash_for_record

OLD = {"vllm": "1", "torch": "1", "numpy": "2"}
NEW = {"vllm": "2", "torch": "2", "numpy": "2"}


def write_zip(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return path


def publish(index, name, version, requires=(), files=None, script=False):
    """Add a wheel, whose module holds its version as VERSION. With `script`, a command of its name runs stdin."""
    module = name.replace("-", "_")
    info = f"{module}-{version}.dist-info"
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines += [f"Requires-Dist: {need}" for need in requires]
    lines += ["Provides-Extra: audio"] if any("audio'" in need for need in requires) else []
    members = {
        f"{module}/__init__.py": f"VERSION = '{version}'\ndef main():\n    for line in open(0): exec(line)\n",
        f"{module}/late.py": f"VERSION = '{version}'\n",
        f"{info}/METADATA": "\n".join(lines) + "\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        **({f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {module}:main\n"} if script else {}),
        **(files or {}),
    }
    rows = [f"{path},{hash_for_record([text.encode()])},{len(text)}\n" for path, text in members.items()]
    members[f"{info}/RECORD"] = "".join([*rows, f"{info}/RECORD,,\n"])
    wheel = write_zip(index / name / f"{module}-{version}-py3-none-any.whl", members)
    links = (f'<a href="{file.name}">{file.name}</a>' for file in wheel.parent.glob("*.whl"))
    (wheel.parent / "index.html").write_text("\n".join(links))
    return wheel


def list_versions(venv):
    return {name: package.version for name, package in read_folder(find_site(venv)).items()}


def find_site(venv):
    return next(venv.glob("lib/python3*/site-packages"))


def ask_script(script, code):
    return subprocess.run([script], input=code, capture_output=True, text=True, check=True).stdout.strip()


def ask_vllm(venv):
    """The versions with which the environment's `vllm` command really runs."""
    return ask_script(venv / "bin/vllm", "import torch, vllm; print(vllm.VERSION, torch.VERSION)")


def read_state(venv):
    """Say which environment this is, which must be whole and agree with its lock."""
    versions = list_versions(venv)
    assert (versions, ask_vllm(venv)) in ((OLD, "1 1"), (NEW, "2 2"))
    if (lock := venv / "kiln/pylock.toml").exists():
        assert f"vllm-{versions['vllm']}-py3" in lock.read_text()
    return "old" if versions == OLD else "new"


def list_generations(venv):
    return sorted(folder.name for folder in venv.glob("kiln/generations/*"))


@dataclass
class Site:
    """An index with two releases of torch and of numpy, and beside it two wheels of vLLM that pin one torch each."""

    folder: Path
    cache: Cache

    def __post_init__(self):
        self.index = self.folder / "index"
        self.venv = self.folder / "venv"
        for version in ("1", "2"):
            publish(self.index, "torch", version)
            publish(self.index, "numpy", version)
        self.old = self.make_vllm("1", "torch==1", "numpy")
        self.new = self.make_vllm("2", "torch==2", "numpy")

    def make_vllm(self, version, *requires, files=None):
        return publish(self.folder / "dist", "vllm", version, requires, files, script=True)

    def order(self, wheel, venv=None, profile="ampere", **options):
        return InstallOptions(read_wheel_needs(wheel), find_profile(profile), venv or self.venv, update=True, **options)

    def install(self, wheel, venv=None, prebuilt=None, **options):
        """Install, with none of `doctor`'s checks."""
        with staging(self.cache, self.order(wheel, venv, **options), prebuilt) as staged:
            staged.put_in_place()

    def add(self, *arguments, venv=None):
        """Install as the user would, through hard links."""
        options = ("--python", (venv or self.venv) / "bin/python", "--link-mode=hardlink")
        pypi.run_uv(self.cache, "pip", "install", *options, *arguments, failure="uv pip install")

    def make_plain(self, *packages, venv=None):
        """Make an environment as the user, or release 0.1.0, would have."""
        pypi.run_uv(
            self.cache, "venv", "--no-project", "--python", sys.executable, venv or self.venv, failure="uv venv"
        )
        self.add(*packages, venv=venv)


@pytest.fixture
def site(tmp_path, monkeypatch):
    # Whether this machine's Python has headers, and its GCC suits nvcc, is beside the point here.
    monkeypatch.setattr("vllm_kiln.serve.install.provide_base", lambda *_: Path(sys.executable).resolve())
    monkeypatch.setenv("UV_DEFAULT_INDEX", (tmp_path / "index").as_uri())
    return Site(tmp_path, Cache(tmp_path / "cache"))
