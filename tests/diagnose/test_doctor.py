"""`doctor`, on broken environments made from real packages."""

import os
import pty
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from stub_driver import RTX_3090, RTX_5090, VERSION_MISMATCH, Card, write_driver, write_no_driver
from support import KILN, kiln, write_files

from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.base.values import Minor
from vllm_kiln.diagnose.arch_variables import find_arch_fault
from vllm_kiln.host.compiler import has_glibc_clash
from vllm_kiln.host.toolkits import Toolkit
from vllm_kiln.policy.arch import Arch
from vllm_kiln.toolchain import conda, pypi

TOOLKIT = "cuda-toolkit[nvcc,nvvm,crt,cccl,cudart]==13.0.3"
NVCC_13_3 = ("nvidia-cuda-nvcc==13.3.*", "nvidia-nvvm==13.3.*", "nvidia-cuda-crt==13.3.*")
KERNEL = """
#include <cuda.h>
#include <cuda/std/cstdint>
__global__ void fill(cuda::std::int32_t* data) { data[threadIdx.x] = 1; }
int launch(int* data) { fill<<<1, 32>>>(data); return cuInit(0); }
"""
CLEAN = ("CUDA_HOME", "CUDA_PATH", "CC", "CXX", "NVCC_CCBIN", "LIBRARY_PATH", "CUDA_VISIBLE_DEVICES", "CUDAARCHS")


@pytest.fixture(autouse=True)
def plain_machine(tmp_path, monkeypatch):
    """No stray variables, and no GPU until a test writes one into `tmp_path/driver`."""
    for name in (*CLEAN, "TORCH_CUDA_ARCH_LIST", "FLASHINFER_CUDA_ARCH_LIST"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    monkeypatch.setenv("LD_LIBRARY_PATH", write_driver(tmp_path / "driver")["LD_LIBRARY_PATH"])


def make_venv(cache, folder, *packages, python=sys.executable):
    pypi.run_uv(cache, "venv", "--no-project", "--python", python, folder, failure="uv venv")
    if packages:
        add(cache, folder, *packages)
    return folder


def add(cache, venv, *arguments):
    options = ("--python", venv / "bin/python", "--link-mode=hardlink")
    pypi.run_uv(cache, "pip", "install", *options, *arguments, failure="uv pip install")


def cuda_home(venv):
    return next(venv.glob("lib/*/site-packages/nvidia/cu13"))


def doctor(venv, *options, profile="ampere", **env):
    return kiln("doctor", "--python", venv, *(["--profile", profile] if profile else []), "--json", *options, env=env)


def found(result, id_):
    """The one finding with this id, which must show its evidence and offer a remedy."""
    (finding,) = [finding for finding in result.json["findings"] if finding["id"] == id_]
    assert finding["evidence"]
    assert finding["remedy"]
    return finding


def ids(result, severity="error"):
    return {finding["id"] for finding in result.json["findings"] if finding["severity"] == severity}


def build_kernel(home, folder, env=None):
    """Compile and link as FlashInfer does. Gives what went wrong, or nothing."""
    (folder / "kernel.cu").write_text(KERNEL)
    script = (
        '"$0/bin/nvcc" -arch=sm_86 -Xcompiler=-fPIC -c kernel.cu && "${CXX:-c++}" -shared kernel.o '
        '-L"$0/lib64" -L"$0/lib64/stubs" -lcudart -lcuda -Wl,--no-undefined -o kernel.so'
    )
    done = subprocess.run(["sh", "-c", script, home], cwd=folder, env=env, capture_output=True, text=True)
    return done.stderr or "failed" if done.returncode else ""


@pytest.fixture(scope="module")
def mended(cache, tmp_path_factory):
    venv = make_venv(cache, tmp_path_factory.mktemp("mended") / "venv", TOOLKIT)
    assert kiln("doctor", "--python", venv, "--fix", "--yes", "--json").json["fixed"]
    return venv


def test_nvcc_13_3_over_13_0_headers(cache, tmp_path):
    venv = make_venv(cache, tmp_path / "venv", TOOLKIT)
    add(cache, venv, "--no-deps", *NVCC_13_3)
    assert "incompatible" in build_kernel(cuda_home(venv), tmp_path)
    result = doctor(venv)
    finding = found(result, "cuda-packages-mixed")
    assert (result.code, finding["severity"]) == (1, "error")
    assert "13.0 and 13.3" in finding["message"]
    assert finding["remedy"].endswith("--profile ampere --fix")

    fixed = doctor(venv, "--fix", "--yes")
    assert "install nvidia-cuda-nvcc==13.0.88.* in place of 13.3." in fixed.err
    assert (fixed.code, ids(fixed)) == (0, set())
    assert build_kernel(cuda_home(venv), tmp_path) == ""


def test_a_faulty_nvcc_is_named_and_fix_brings_another_that_links_torchs_runtime(cache, tmp_path):
    venv = make_venv(cache, tmp_path / "venv", TOOLKIT)
    finding = found(doctor(venv, profile="rtx5090"), "compiler-fault")
    assert (finding["severity"], "--fix" in finding["remedy"]) == ("warning", True)
    assert "nvcc 13.0.88" in finding["message"] and "silently corrupt data on an RTX 5090" in finding["message"]
    assert "compiler-fault" not in ids(doctor(venv, "--fix", "--yes", profile="rtx5090"), "warning")
    own = Toolkit(venv / "kiln/cuda", "")
    assert (own.nvcc_version, own.header_version, build_kernel(own.home, tmp_path)) == ("13.2.86", Minor(13, 2), "")
    assert (own.home / "lib64/libcudart.so").resolve() == (cuda_home(venv) / "lib/libcudart.so.13").resolve()
    assert "wgmma" in found(doctor(venv, profile="hopper"), "compiler-fault")["message"]


def test_no_libcudart_so(cache, tmp_path):
    venv = make_venv(cache, tmp_path / "venv", TOOLKIT)
    home = cuda_home(venv)
    assert "cannot find -lcudart" in build_kernel(home, tmp_path)
    result = doctor(venv)
    assert found(result, "no-libcudart")["severity"] == "error"
    assert "cuda-packages-mixed" not in ids(result)

    (home / "lib/libcudart.so").symlink_to("libcudart.so.12")  # As an upgrade leaves it.
    assert doctor(venv, "--fix", "--yes").code == 0
    assert build_kernel(home, tmp_path) == ""
    assert not list(home.rglob("libcuda.so.1")), "the loader must never find the stub"
    assert doctor(venv, "--fix").json["fixed"] == []


def test_fix_shows_its_plan_and_waits_for_a_yes(cache, tmp_path):
    venv = make_venv(cache, tmp_path / "venv", "nvidia-cuda-runtime==13.0.96")
    command = [*KILN, "doctor", "--python", venv, "--fix"]

    def answer(text):
        ours, theirs = pty.openpty()
        os.write(ours, text)
        subprocess.run(command, stdin=theirs, capture_output=True)
        os.close(ours)
        os.close(theirs)
        return (cuda_home(venv) / "bin/nvcc").exists() or (cuda_home(venv) / "lib64").exists()

    piped = subprocess.run(command, input="y\n", capture_output=True, text=True)
    assert piped.returncode == 2
    assert "install nvidia-cuda-nvcc==13.0.*" in piped.stderr
    assert "--yes" in piped.stderr
    assert not answer(b"\n")
    assert answer(b"Y\n")
    assert kiln("doctor", "--fix", "--yes").code == 2


def test_a_cpu_only_torch(cache, tmp_path):
    venv = make_venv(cache, tmp_path / "venv")
    add(cache, venv, "--no-deps", "--python-platform", "aarch64-manylinux_2_28", "torch==2.9.1")
    result = doctor(venv, profile="spark")
    assert (result.code, found(result, "torch-cpu-only")["severity"]) == (1, "error")
    assert found(result, "torch-cpu-only")["remedy"].endswith("/whl/cu130 torch==2.9.1")
    assert "jetson-ai-lab" in found(doctor(venv, profile="orin-jp6"), "torch-cpu-only")["remedy"]


def test_a_stray_arch_list(mended):
    result = doctor(mended, TORCH_CUDA_ARCH_LIST="12.0+PTX")
    finding = found(result, "stray-arch-variable")
    assert (result.code, finding["severity"], finding["remedy"]) == (1, "error", "unset TORCH_CUDA_ARCH_LIST")
    assert doctor(mended, profile="rtx-blackwell", TORCH_CUDA_ARCH_LIST="12.0+PTX").code == 0


@pytest.mark.parametrize(
    ("name", "value", "gpu", "severity"),
    [
        ("TORCH_CUDA_ARCH_LIST", "8.6", "8.6", None),
        ("TORCH_CUDA_ARCH_LIST", "", "8.6", None),
        ("TORCH_CUDA_ARCH_LIST", "7.5;8.0 12.0+ptx\r", "8.6", "warning"),
        ("TORCH_CUDA_ARCH_LIST", "9.0+PTX", "12.0", "warning"),
        ("TORCH_CUDA_ARCH_LIST", "8.0", "8.7", "error"),
        ("TORCH_CUDA_ARCH_LIST", "12.0f", "12.0", "error"),
        ("TORCH_CUDA_ARCH_LIST", "Ampere", "8.6", "note"),
        ("FLASHINFER_CUDA_ARCH_LIST", "12.0f", "12.1", None),
        ("FLASHINFER_CUDA_ARCH_LIST", "12.0a", "12.1", "error"),
        ("FLASHINFER_CUDA_ARCH_LIST", "8.6;12.0", "8.6", "error"),
        ("CUTE_DSL_ARCH", "sm_100a", "12.0", "error"),
        ("TRITON_OVERRIDE_ARCH", "sm110", "11.0", None),
        ("CUDAARCHS", "86-real", "8.6", None),
    ],
)
def test_arch_variables(name, value, gpu, severity):
    assert (find_arch_fault(name, value, Arch.parse(gpu)) or [None])[0] == severity


@given(st.sampled_from(["TORCH_CUDA_ARCH_LIST", "CUDAARCHS"]), st.text("0123456789.;af +PTXsm_"))
def test_a_list_that_names_the_gpu_is_never_said_to_miss_it(name, noise):
    assert "names no arch" not in str(find_arch_fault(name, f"{noise};8.6", Arch(8, 6)))


def test_a_cuda_torch_against_the_gpu_and_the_driver(x86, tmp_path):
    venv = x86.toolchain.venv
    assert not {"torch-lacks-arch", "torch-cpu-only", "triton-ptxas"} & ids(doctor(venv, profile="rtx-blackwell"))
    assert "sm_120" in found(doctor(venv, profile="orin"), "torch-lacks-arch")["evidence"][0]
    write_driver(tmp_path / "driver", [RTX_5090], "12.8")
    result = doctor(venv, profile=None, CUDA_HOME=str(x86.toolchain.cuda))
    assert (result.json["profile"], result.json["driver_cuda"]) == ("rtx-blackwell", "12.8")
    assert ids(result) == {"torch-too-new", "toolkit-too-new", "triton-ptxas"}
    assert "/whl/cu128" in found(result, "torch-too-new")["remedy"]


def test_a_ptxas_that_does_not_know_the_gpu(x86):
    old = next(x86.toolchain.venv.glob("lib/*/site-packages/triton/backends/nvidia/bin/ptxas"))
    env = {"TRITON_PTXAS_BLACKWELL_PATH": str(old), "CUDA_HOME": str(x86.toolchain.cuda)}
    finding = found(doctor(x86.toolchain.venv, profile="thor", **env), "triton-ptxas")
    assert "sm_110a" in finding["evidence"][0]
    assert finding["remedy"] == f"export TRITON_PTXAS_BLACKWELL_PATH={x86.toolchain.cuda}/bin/ptxas"


def test_which_toolkit_wins(cache, mended, tmp_path):
    own = mended / "kiln/cuda"
    other = cuda_home(make_venv(cache, tmp_path / "other", TOOLKIT))
    add(cache, tmp_path / "other", "--no-deps", *NVCC_13_3)
    path = f"{other / 'bin'}:{os.environ['PATH']}"
    on_path = doctor(mended, PATH=path)
    assert f"{other} (CUDA 13.3, nvcc on PATH) wins" in found(on_path, "cuda-not-selected")["evidence"]
    chosen = doctor(mended, PATH=path, CUDA_HOME=str(own))
    assert (chosen.code, found(chosen, "cuda-several")["evidence"][0]) == (0, f"{own} (CUDA 13.2, CUDA_HOME) wins")
    named = doctor(mended, CUDA_HOME=str(other))
    assert {"cuda-headers", "no-libcudart"} <= ids(named)
    assert found(named, "toolkit-too-new")["severity"] == "note"
    assert "vllm-kiln env" in found(doctor(mended, CUDA_HOME=str(tmp_path)), "no-nvcc")["remedy"]


def test_a_gpu_that_the_toolkit_does_not_know_and_no_profile_fits(mended, tmp_path):
    write_driver(tmp_path / "driver", [Card("NVIDIA Future", "15.0")])
    result = doctor(mended, profile=None)
    assert "sm_150" in found(result, "toolkit-too-old")["message"]
    assert "NVIDIA Future" in found(result, "no-profile")["message"]
    write_driver(tmp_path / "driver", [RTX_3090])
    assert "other-gpu" in ids(doctor(mended, profile="thor"), "warning")


def test_a_missing_driver_is_a_note_and_a_failing_one_a_warning(mended, tmp_path):
    write_no_driver(tmp_path / "driver")
    assert found(doctor(mended), "no-gpu")["severity"] == "note"
    write_driver(tmp_path / "driver", status=VERSION_MISMATCH)
    finding = found(doctor(mended), "no-gpu")
    assert (finding["severity"], "version mismatch" in finding["evidence"][1]) == ("warning", True)


def test_the_host_compiler(mended, tmp_path):
    assert ids(doctor(mended, CC="/missing/gcc")) == {"no-compiler"}
    # The machine's GCC, with the version macros of a newer system.
    macros = "#undef __GLIBC_MINOR__\n#define __GLIBC_MINOR__ 42\n#undef __GNUC__\n#define __GNUC__ 16\n"
    write_files(tmp_path, {"new/features.h": f"#include_next <features.h>\n{macros}"})
    result = doctor(mended, CC=f"gcc -isystem {tmp_path / 'new'}", CUDA_HOME=str(cuda_home(mended)))
    assert ids(result) == {"gcc-too-new", "glibc-clash"}
    assert "up to 15" in found(result, "gcc-too-new")["message"]


@pytest.mark.parametrize(
    ("glibc", "cuda", "clash"),
    [
        ("2.40", "12.9", False),
        ("2.41", "12.9", True),
        ("2.41", "13.0", False),
        ("2.42", "13.1", True),
        ("2.42", "13.2", False),
    ],
)
def test_glibc_against_cuda(glibc, cuda, clash):
    assert has_glibc_clash(Minor.parse(glibc), Minor.parse(cuda)) == clash


def test_a_python_without_headers(cache, tmp_path):
    conda.install(cache, conda.solve(cache, ["python 3.12.*"], get_host_cpu()), tmp_path / "python", get_host_cpu())
    assert "no-python-h" not in ids(doctor(tmp_path / "python"))
    shutil.rmtree(tmp_path / "python/include/python3.12")
    assert "python3.12-dev" in found(doctor(tmp_path / "python"), "no-python-h")["remedy"]


def test_too_many_jobs_for_the_memory(mended):
    assert found(doctor(mended, MAX_JOBS="4096"), "jit-memory")["remedy"].startswith("export MAX_JOBS=")


@pytest.mark.parametrize(("python", "cause"), [("/missing/python", "no Python at"), ("/bin/true", "does not run")])
def test_what_is_not_a_python(python, cause):
    result = doctor(python)
    assert result.code == 2
    assert cause in result.errors()[0]["message"]


def test_nothing_in_the_environment_is_imported_or_written(cache, tmp_path):
    venv = make_venv(cache, tmp_path / "venv")
    site = next(venv.glob("lib/*/site-packages"))
    write_files(
        site, {"torch/__init__.py": "raise SystemExit(1)", "torch/version.py": "__version__ = '2.9.1'\r\ncuda = None"}
    )
    before = sorted(venv.rglob("*"))
    assert "torch 2.9.1 is CPU-only" in kiln("doctor", env={"VIRTUAL_ENV": str(venv)}).out
    assert sorted(venv.rglob("*")) == before
