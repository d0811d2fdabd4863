"""FlashInfer's kernels before the first start: from a local index, or compiled with real ninja and GCC."""

import pytest
from support import Warnings
from test_doctor import add, make_venv
from test_serve import write_zip

from vllm_kiln.base.progress import reporting_to
from vllm_kiln.base.values import Minor
from vllm_kiln.host.environment import open_environment
from vllm_kiln.host.machine import Capacity
from vllm_kiln.policy.arch import Arch
from vllm_kiln.records.rehearsal import Recipe
from vllm_kiln.serve.flashinfer import compile_ahead, count_jobs, install_prebuilt
from vllm_kiln.toolchain import pypi


def publish(index, name, version, requires=(), files=None):
    stem = f"{name.replace('-', '_')}-{version}"
    lines = [
        "Metadata-Version: 2.1",
        f"Name: {name}",
        f"Version: {version}",
        *(f"Requires-Dist: {requirement}" for requirement in requires),
    ]
    info = {
        "METADATA": "\n".join(lines) + "\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    members = {f"{stem}.dist-info/{leaf}": text for leaf, text in (info | {"RECORD": ""}).items()}
    wheel = write_zip(index / name / f"{stem}-py3-none-any.whl", members | (files or {}))
    (index / name / "index.html").write_text(f'<a href="{wheel.name}">{wheel.name}</a>')
    return wheel


@pytest.fixture
def environment(cache, tmp_path):
    torch = publish(tmp_path, "torch", "2.14.0", files={"torch/version.py": "cuda = '13.2'\n"})
    venv = make_venv(cache, tmp_path / "venv", torch)
    add(cache, venv, publish(tmp_path, "flashinfer-python", "0.7.6", files={"flashinfer/__init__.py": ""}))
    return open_environment(venv)


def test_only_the_prebuilt_kernels_for_this_gpu_are_installed(cache, environment, tmp_path):
    index = tmp_path / "index"
    version = "0.7.6+cu130"
    providers = [f"flashinfer-jit-cache-sm{sm}" for sm in ("80", "90a", "120f", "121a")]
    publish(index, "flashinfer-cubin", "0.7.6")
    publish(index / "cu130", "flashinfer-jit-cache", version, [f"{name}=={version}" for name in providers])
    for name in providers:
        publish(index / "cu130", name, version)
    install_prebuilt(cache, environment, Minor(13, 2), [Arch(12, 0)], index.as_uri())
    added = open_environment(environment.python).packages.keys() - environment.packages.keys()
    assert added == {"flashinfer-cubin", "flashinfer-jit-cache", "flashinfer-jit-cache-sm120f"}


def test_an_index_without_them_is_only_a_warning(cache, environment, tmp_path):
    with reporting_to(heard := Warnings()):
        install_prebuilt(cache, environment, Minor(13, 2), [Arch(12, 0)], (tmp_path / "nothing").as_uri())
    assert "has no flashinfer-jit-cache 0.7.6 for CUDA 13.2" in heard.said[0]


def recipe(name, folder, destination):
    return Recipe(name=name, units=1, folder=folder, library=folder / f"{name}.so", destination=destination)


def test_a_compiled_module_goes_when_flashinfer_does(cache, x86, environment, tmp_path):
    (tmp_path / "build.ninja").write_text(
        "rule link\n  command = $$CC -shared -x c /dev/null -o $out\nbuild it.so: link\n"
    )
    library = environment.purelib / "flashinfer/data/aot/it/it.so"
    compile_ahead(cache, environment, [recipe("it", tmp_path, library)], x86.toolchain.environment(), Capacity(2, 9000))
    assert library.read_bytes().startswith(b"\x7fELF")
    pypi.run_uv(cache, "pip", "uninstall", "--python", environment.python, "flashinfer-python", failure="")
    assert not library.exists()


@pytest.mark.parametrize(
    ("name", "gib", "jobs"), [("sampling", 110, 20), ("fp4_gemm_cutlass_sm120", 110, 13), ("moe", 4, 1)]
)
def test_an_idle_spark_compiles_with_as_many_jobs_as_fit(tmp_path, name, gib, jobs):
    assert count_jobs(recipe(name, tmp_path, tmp_path), Capacity(20, gib << 10)) == jobs
