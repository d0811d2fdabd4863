"""The Containerfile's own steps, with no container engine: its folders are moved into a temporary one."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from support import ROOT, make_wheel, small_profile, write_files
from test_doctor import plain_machine  # noqa: F401

# These would change the machine.
AS_ROOT = ("apt-get", "useradd")


def steps(root):
    text = re.sub(r"^#.*\n", "", (ROOT / "Containerfile").read_text(), flags=re.MULTILINE).replace("\\\n", "")
    moved = re.sub(r"(?<![\w/])/(opt|build|home)/", lambda match: f"{root}{match[0]}", text)
    return [line.split(" ", 1) for line in moved.splitlines() if line]


def copy(words):
    *patterns, destination = words
    Path(destination).mkdir(parents=True, exist_ok=True)
    for pattern in patterns:
        sources = list((ROOT / pattern).parent.glob(Path(pattern).name))
        assert sources, pattern
        for source in sources:
            if source.is_dir():
                shutil.copytree(source, destination, dirs_exist_ok=True)
            else:
                shutil.copy(source, destination)


def stand_in_for_pip(command):
    """pip would fetch every dependency again. Check that the copy is whole, and link this vllm-kiln in its place."""
    pip, _, project = map(Path, command.split()[-3:])
    settings = tomllib.loads((project / "pyproject.toml").read_text())
    about = settings["project"]
    wheel = settings["tool"]["scikit-build"]["wheel"]
    for name in (about["readme"], *about["license-files"], *wheel["packages"], *wheel["force-include"]):
        assert (project / name).exists(), name
    pip.parent.mkdir(parents=True)
    pip.with_name("vllm-kiln").symlink_to(Path(sys.executable).with_name("vllm-kiln"))


def shell(command, env):
    return subprocess.run(["/bin/sh", "-c", command], env=env, capture_output=True, text=True)


@pytest.mark.release
def test_the_image_starts_with_the_wheel_and_its_toolkit(cache, x86, tmp_path):
    library = x86.library(tmp_path / "_C.abi3.so", x86.unit("csrc/layernorm.cu", "sm_80"))
    wheel = make_wheel(tmp_path, "x86_64", {"vllm/__init__.py": "", "vllm/_C.abi3.so": library})
    root = tmp_path / "image"
    (root / "build/cache").mkdir(parents=True)
    for name in ("uv", "conda"):
        (root / "build/cache" / name).symlink_to(cache.root / name)
    arguments = {"WHEEL": str(wheel), "INSTALL_OPTIONS": f"--profile {small_profile(tmp_path, 'ampere', ['core'])}"}
    image = {}
    env = {"PATH": "/usr/bin:/bin"}
    for word, rest in steps(root):
        image[word] = rest
        if word == "COPY" and rest.startswith("--from"):
            assert rest.split()[1:] == [f"{root}/opt/"] * 2
            shutil.rmtree(root / "build")
        elif word == "COPY":
            copy(rest.replace("${WHEEL}", arguments["WHEEL"]).split())
        elif word == "RUN" and "pip install" in rest:
            stand_in_for_pip(rest)
        elif word == "RUN" and not rest.startswith(AS_ROOT):
            done = shell(rest, os.environ | arguments)
            assert done.returncode == 0, done.stdout + done.stderr
        elif word == "ENV":
            env |= dict(setting.split("=", 1) for setting in shlex.split(rest))

    def start(*command, **settings):
        entry = json.loads(image["ENTRYPOINT"])
        return subprocess.run([*entry, *command], env=env | settings, capture_output=True, text=True)

    started = start("python", "-c", "import json, os, vllm; print(json.dumps(dict(os.environ)))", MAX_JOBS="3")
    assert started.returncode == 0, started.stderr
    seen = json.loads(started.stdout)
    assert (seen["FLASHINFER_CUDA_ARCH_LIST"], seen["MAX_JOBS"]) == ("8.6", "3")
    assert seen["CUDA_HOME"].startswith(f"{root}/opt/vllm/")
    assert "V13.2.86" in shell("nvcc --version", seen).stdout
    refused = start("echo", "served", MAX_JOBS="many")
    assert (refused.returncode, refused.stdout) == (2, "")
    assert int(image["USER"]) > 0
    assert f"--uid {image['USER']} " in image["RUN"]


def test_two_wheels_are_refused(tmp_path):
    (tmp_path / "build/wheel").mkdir(parents=True)
    for version in ("0.34.0", "0.35.0"):
        make_wheel(tmp_path / "build/wheel", "x86_64", {}, version)
    [install] = [rest for word, rest in steps(tmp_path) if word == "RUN" and "vllm-kiln install" in rest]
    done = shell(install, {})
    assert (done.returncode, "matches 2 wheels" in done.stderr) == (2, True)


@pytest.mark.parametrize("place", ["thor", "matrix/thor@latest"])
def test_the_default_finds_the_wheel_of_a_build_or_of_a_cell_and_not_the_copy_in_the_index(tmp_path, place):
    wheel = make_wheel(tmp_path / "clone/dist" / place, "x86_64", {})
    make_wheel(tmp_path / "clone/dist/index/files/0123456789abcdef", "x86_64", {})
    write_files(tmp_path, {"opt/kiln/bin/vllm-kiln": '#!/bin/sh\necho "$2"\n'})
    (tmp_path / "opt/kiln/bin/vllm-kiln").chmod(0o755)
    [default] = [rest.removeprefix("WHEEL=") for word, rest in steps(tmp_path) if rest.startswith("WHEEL=")]
    copy([str(tmp_path / "clone" / default), tmp_path / "build/wheel"])
    [install] = [rest for word, rest in steps(tmp_path) if word == "RUN" and "vllm-kiln install" in rest]
    assert shell(install, {}).stdout == f"{tmp_path}/build/wheel/{place}/{wheel.name}\n"
