"""`install` and `env`, with real packages."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from small_index import write_zip
from support import ROOT, kiln, make_wheel
from test_doctor import add, build_kernel, cuda_home, doctor, ids, make_venv, plain_machine  # noqa: F401

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.base.values import Minor
from vllm_kiln.host.environment import open_environment
from vllm_kiln.host.machine import Capacity
from vllm_kiln.host.variables import Variables, count_jit_jobs
from vllm_kiln.serve.formats import Format, render
from vllm_kiln.serve.nvcc import provide_cuda12
from vllm_kiln.serve.wheel import read_wheel_needs

BARE = {"PATH": "/usr/bin:/bin"}


def sourced(text, inherited=BARE):
    """The variables of a strict shell that has read `text`."""
    done = subprocess.run(
        ["/bin/sh", "-euc", f"{text}\n/usr/bin/env -0"], env=inherited, capture_output=True, check=True
    )
    return dict(entry.split("=", 1) for entry in done.stdout.decode().split("\0") if entry)


@pytest.fixture
def empty_wheel(tmp_path):
    return make_wheel(tmp_path, get_host_cpu(), {"vllm/__init__.py": ""})


@pytest.fixture(scope="module")
def installed(cache, x86_wheel, profiles, tmp_path_factory):
    """From a wheel of ours, through a cache that is then deleted."""
    folder = tmp_path_factory.mktemp("installed")
    wheel = kiln("retarget", x86_wheel, "--profile", profiles["ampere"], "--out", folder, "--json").json["wheel"]
    (folder / "cache").mkdir()
    for name in ("uv", "conda"):
        (folder / "cache" / name).symlink_to(cache.root / name)
    result = kiln("install", wheel, "--venv", folder / "venv", "--cache-dir", folder / "cache", "--own-gcc", "--json")
    shutil.rmtree(folder / "cache")
    assert (result.code, result.json["profile"], ids(result)) == (0, "ampere", set()), result.out
    yield folder / "venv"
    shutil.rmtree(folder)


@pytest.mark.release
def test_only_what_env_prints_is_needed_to_compile_and_link(installed, tmp_path):
    env = sourced(kiln("env", "--venv", installed).out)
    assert env["CUDA_HOME"] == str(installed / "kiln/cuda")
    assert (env["FLASHINFER_CUDA_ARCH_LIST"], env["TORCH_CUDA_ARCH_LIST"]) == ("8.6", "8.6")
    assert env["CXX"].startswith(str(installed))
    assert build_kernel(env["CUDA_HOME"], tmp_path, env) == ""
    code = "import vllm, importlib.metadata; print(importlib.metadata.version('torch'))"
    assert subprocess.run(["python", "-c", code], env=env, capture_output=True, text=True).stdout == "2.14.0\n"
    assert "stubs" not in env["LD_LIBRARY_PATH"]


@pytest.mark.release
def test_nothing_leads_back_into_the_cache(installed, cache):
    links = [Path(folder, name) for folder, *names in os.walk(installed) for name in (*names[0], *names[1])]
    targets = [link.resolve() for link in links if link.is_symlink()]
    assert targets
    assert not [target for target in targets if target.is_relative_to(cache.root) or "/cache/" in str(target)]
    files = (link for link in links if link.is_file() and not link.is_symlink())
    assert [file for file in files if file.stat().st_nlink > 1] == []
    assert open_environment(installed).base_prefix.is_relative_to(installed)


@pytest.mark.release
def test_doctor_checks_the_installed_kernels(installed, profiles):
    assert doctor(installed, profile=None).json["profile"] == "ampere"
    assert "kernels-absent" in ids(doctor(installed, profile=profiles["hopper"]))


@pytest.mark.parametrize(
    ("profile", "arch"), [("rtx-blackwell", "12.0f"), ("spark", "12.1a"), ("thor", "11.0a"), ("orin", "8.7")]
)
@pytest.mark.release
def test_each_profile_gets_its_arch_and_no_needless_override(installed, profile, arch):
    env = kiln("env", "--python", installed / "bin/python", "--profile", profile, "--json").json["env"]
    assert (env["FLASHINFER_CUDA_ARCH_LIST"], env["TORCH_CUDA_ARCH_LIST"]) == (arch, arch.rstrip("af"))
    assert not [name for name in env if name.startswith("TRITON")]


def test_a_triton_whose_ptxas_does_not_know_thor_is_given_the_toolkits(cache, tmp_path):
    venv = make_venv(cache, tmp_path / "venv", "cuda-toolkit[nvcc,nvvm,crt,cudart]==13.0.3")
    add(cache, venv, "--no-deps", "--python-version", "3.12", "triton~=3.8.0")
    programs = next(venv.glob("lib/*/site-packages/triton/backends/nvidia/bin"))
    (programs / "ptxas").rename(programs / "ptxas-blackwell")  # CUDA 12.9's, as in Triton 3.6.
    assert "triton-ptxas" in ids(doctor(venv, profile="thor"))
    result = kiln("env", "--venv", venv, "--profile", "thor")
    assert "--fix" in result.err
    env = sourced(result.out)
    assert env["TRITON_PTXAS_BLACKWELL_PATH"] == str(cuda_home(venv) / "bin/ptxas")
    assert "triton-ptxas" not in ids(doctor(venv, profile="thor", **env))


@pytest.mark.release
def test_the_three_formats_agree(installed):
    def printed(style):
        return kiln("env", "--venv", installed, "--format", style, "--jobs", "3").out

    docker = dict(line.split("=", 1) for line in printed("docker").splitlines())
    heading, *lines = printed("SYSTEMD").splitlines()
    systemd = dict(shlex.split(line.removeprefix("Environment="))[0].split("=", 1) for line in lines)
    shell = sourced(printed("shell"), {"PATH": "/mine", "LD_LIBRARY_PATH": "/my libs"})
    assert (heading, docker["MAX_JOBS"], set(docker)) == ("[Service]", "3", set(systemd))
    for name in docker:
        assert docker[name].split(":")[0] == systemd[name].split(":")[0] == shell[name].split(":")[0]
    assert (shell["PATH"].split(":")[-1], shell["LD_LIBRARY_PATH"].split(":")[-1]) == ("/mine", "/my libs")
    assert "/usr/bin" in systemd["PATH"].split(":")


@settings(max_examples=40)
@given(st.text(" \n'\"\\$`;%*é#a/", min_size=1))
def test_any_path_reaches_the_shell_as_text(path):
    env = sourced(render(Variables({"CUDA_HOME": path}, {"LIBRARY_PATH": [path]}), Format.SHELL))
    assert env["CUDA_HOME"] == env["LIBRARY_PATH"] == path


def test_what_a_unit_or_an_env_file_would_misread():
    assert render(Variables({"A": '/5% "x"\\$y'}, {}), Format.SYSTEMD).endswith('Environment="A=/5%% \\"x\\"\\\\$y"')
    with pytest.raises(InputError, match="line break"):
        render(Variables({"A": "/x\nB=1"}, {}), Format.DOCKER)


@pytest.mark.parametrize(("cores", "gib", "jobs"), [(20, 12, 1), (32, 64, 8), (2, 64, 2), (6, 0, 1)])
def test_safe_jobs(cores, gib, jobs):
    assert count_jit_jobs(Capacity(cores, gib << 10)) == jobs


def test_a_failed_install_leaves_nothing(cache, empty_wheel, tmp_path):
    index = (tmp_path / "no-index").as_uri()
    result = kiln("install", empty_wheel, "--venv", tmp_path / "venv", "-p", "ampere", env={"UV_DEFAULT_INDEX": index})
    assert result.code == 1
    assert "Installing the wheel failed" in result.err
    assert not (tmp_path / "venv").exists()


@pytest.mark.release
def test_a_release_is_installed_by_name(tmp_path):
    result = kiln("install", "vllm==0.36.0", "--venv", tmp_path / "venv")
    assert result.code == 2
    assert f"vllm-0.36.0-cp311-abi3-manylinux_2_28_{get_host_cpu()}.whl was not made by vllm-kiln" in result.err


def test_a_cuda_12_toolkit_from_conda_forge(cache, tmp_path):
    venv = make_venv(cache, tmp_path / "venv", "nvidia-nvtx-cu12==12.8.*")
    provide_cuda12(cache, open_environment(venv), Minor(12, 8))
    env = sourced(kiln("env", "--venv", venv, "--profile", "rtx-blackwell").out)
    assert (env["CUDA_HOME"], env["FLASHINFER_CUDA_ARCH_LIST"]) == (str(venv / "kiln/cuda"), "12.0a")
    assert (venv / "kiln/cuda/include/nvToolsExt.h").is_file()
    assert build_kernel(env["CUDA_HOME"], tmp_path, env) == ""
    assert ids(doctor(venv, profile="spark", CUDA_HOME=env["CUDA_HOME"])) == {"toolkit-too-old"}


@pytest.mark.parametrize(
    ("version", "index"),
    [("0.35.0", None), ("0.35.0+cu129", "https://download.pytorch.org/whl/cu129"), ("0.1.dev1+gabc", None)],
)
def test_a_wheel_for_another_cuda_takes_pytorchs_index(tmp_path, version, index):
    assert read_wheel_needs(make_wheel(tmp_path, get_host_cpu(), {}, version)).torch_index == index


def test_install_refuses_before_it_changes_anything(empty_wheel, tmp_path):
    def refused(wheel, *options, venv=tmp_path / "venv"):
        result = kiln("install", wheel, "--venv", venv, "--json", *options)
        assert result.code == 2
        assert not (tmp_path / "venv").exists()
        return result.errors()[0]["message"]

    metadata = {"vllm-1.dist-info/METADATA": "Name: vllm\nVersion: 1\nRequires-Python: >=3.13\n"}
    newer = write_zip(tmp_path / "vllm-1-py3-none-any.whl", metadata)
    locked = write_zip(tmp_path / "locked/vllm-1-py3-none-any.whl", metadata | {"vllm-1.dist-info/kiln.lock": "{"})
    assert "which GPU" in refused(empty_wheel)
    assert "needs Python >=3.13" in refused(newer, "-p", "ampere")
    assert "has an aarch64 CPU" in refused(empty_wheel, "-p", "spark")
    assert "kiln.lock" in refused(locked)
    assert "not for this machine" in refused(make_wheel(tmp_path, "ppc64le", {}), "-p", "ampere")
    assert "not a wheel's" in refused(shutil.copy(empty_wheel, tmp_path / "renamed.whl"), "-p", "ampere")
    assert "not a file" in refused(tmp_path / "missing.whl", "-p", "ampere")
    assert "not a virtual environment" in refused(empty_wheel, "-p", "ampere", "--update", venv=tmp_path)
    assert "no extra 'audio'" in refused(f"{empty_wheel}[audio]", "-p", "ampere")
    assert "no extra 'audio'" in refused(empty_wheel, "-p", "ampere", "--with", "vllm[Audio]")
    for requirement in ("", "numpy>>2", "--index-url=x", "a\nb", "./missing.whl"):
        assert "--with" in refused(empty_wheel, "-p", "ampere", f"--with={requirement}")
    assert "follows the wheel" in refused(empty_wheel, "numpy", "-p", "ampere")
    assert "cannot be combined" in refused(empty_wheel, "--rollback")
    assert "no earlier state" in refused("--rollback")
    assert "Missing argument" in refused("--update")
    assert "not valid TOML" in refused(f"--locked={__file__}")
    assert "not a lock that vllm-kiln wrote" in refused(f"--locked={ROOT}/pyproject.toml")
    for name in ("my env", "it's", 'a"b', "a:b", "a,b", "$HOME"):
        assert "cannot compile its kernels" in refused(empty_wheel, "-p", "ampere", venv=tmp_path / name)
        assert not (tmp_path / name).exists()
    assert empty_wheel.exists()
