"""FlashInfer's kernels before the first start: from a local index, or compiled with real ninja and GCC."""

# ruff: noqa: F811

import ctypes
import shutil

import pytest
from small_index import list_versions, publish, site  # noqa: F401
from support import Warnings, write_files

from vllm_kiln.base.errors import BuildError
from vllm_kiln.base.progress import reporting_to
from vllm_kiln.base.values import Minor
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.host.environment import open_environment
from vllm_kiln.host.machine import Capacity
from vllm_kiln.policy.arch import Arch
from vllm_kiln.records.rehearsal import Recipe
from vllm_kiln.serve.flashinfer import add_module, install_prebuilt
from vllm_kiln.serve.installer import Installer
from vllm_kiln.serve.pylock import list_entries
from vllm_kiln.toolchain import pypi
from vllm_kiln.workflows import first_start

MODULE = "flashinfer/data/aot/sampling/sampling.so"
HEADER = "flashinfer/data/include/answer.h"
# In the form of FlashInfer's. The launcher counts the compiles.
NINJA = """
rule compile
  command = {launcher} $$CC -MMD -MF $out.d -isystem {site}/flashinfer/data/include -fPIC -c $in -o $out
rule link
  command = $$CC $in -shared -o $out
build {folder}/one.o: compile {home}/generated/one.c
build {folder}/two.o: compile {home}/generated/two.c
build {folder}/sampling.so: link {folder}/one.o {folder}/two.o
default {folder}/sampling.so
"""
SOURCES = {
    "generated/one.c": "#include <answer.h>\nint two(); int answer() { return ANSWER + two(); }",
    "generated/two.c": "int two() { return 2; }",
}


@pytest.fixture
def wheel(site):
    publish(site.index, "flashinfer-python", "0.7.6", files={HEADER: "#define ANSWER 40\n"})
    return site.make_vllm("1", "torch==1", "flashinfer-python")


def test_only_the_prebuilt_kernels_for_this_gpu_are_installed_and_locked(site, wheel):
    site.install(wheel)
    installer = Installer(site.cache, open_environment(site.venv))
    index = site.folder / "prebuilt"
    with reporting_to(heard := Warnings()):
        install_prebuilt(installer, Minor(13, 2), [Arch(12, 0)], index.as_uri())
    assert "has no flashinfer-jit-cache 0.7.6 for CUDA 13.2" in heard.said[0]
    version = "0.7.6+cu130"
    providers = [f"flashinfer-jit-cache-sm{sm}" for sm in ("80", "90a", "120f", "121a")]
    publish(index, "flashinfer-cubin", "0.7.6")
    publish(index / "cu130", "flashinfer-jit-cache", version, [f"{name}=={version}" for name in providers])
    for name in providers:
        publish(index / "cu130", name, version)
    install_prebuilt(installer, Minor(13, 2), [Arch(12, 0)], index.as_uri())
    added = {"flashinfer-cubin", "flashinfer-jit-cache", "flashinfer-jit-cache-sm120f"}
    assert list_entries(installer, {}).keys() - {"vllm", "torch", "flashinfer-python"} == added
    publish(site.index, "flashinfer-python", "0.8")
    site.install(site.make_vllm("2", "torch==1", "flashinfer-python==0.8"))
    assert not added & list_versions(site.venv).keys()


def test_a_compiled_module_lasts_until_the_card_torch_or_flashinfer_changes(site, wheel):
    def add():
        add_module(environment := open_environment(site.venv), wheel, environment.purelib / MODULE)
        return environment.purelib / MODULE

    site.install(wheel)
    module = add()
    site.install(wheel)
    assert module.exists()
    site.install(wheel, profile="rtx-blackwell")
    assert not module.exists()
    add()
    site.install(site.make_vllm("2", "torch==2", "flashinfer-python"), profile="rtx-blackwell")
    assert not module.exists()
    add()
    pypi.run_uv(site.cache, "pip", "uninstall", "--python", site.venv / "bin/python", "flashinfer-python", failure="")
    assert not module.exists()


def test_a_second_environment_compiles_nothing_unless_a_header_differs(x86, site, wheel):
    launcher = site.folder / "launcher"
    compiles = site.folder / "compiles"
    # Its first call fails as one does that is killed for memory.
    launcher.write_text(
        f'#!/bin/sh\nmkdir {launcher}.once 2>&- && echo Killed && exit 137\necho >>{compiles}\nexec "$@"\n'
    )
    launcher.chmod(0o755)

    def compile_in(name, header=None):
        site.install(wheel, site.folder / name)
        environment = open_environment(site.folder / name)
        write_files(environment.purelib, {HEADER: header} if header else {})
        folder = (home := site.folder / f"{name}-home") / "cached_ops/sampling"
        text = NINJA.format(launcher=launcher, site=environment.purelib, home=home, folder=folder)
        write_files(home, {**SOURCES, "cached_ops/sampling/build.ninja": text})
        places = {"folder": folder, "library": folder / "sampling.so", "destination": environment.purelib / MODULE}
        recipes = [Recipe(name="sampling", units=2, **places)]
        first_start.compile_ahead(site.cache, environment, profile, recipes, x86.toolchain.environment())
        library = shutil.copy(environment.purelib / MODULE, site.folder / f"{name}.so")
        return ctypes.CDLL(library).answer(), len(compiles.read_text())

    profile = find_profile("ampere")
    cold = first_start.estimate_seconds(site.cache, profile, {"sampling": 3}, 1)
    with reporting_to(heard := Warnings()):
        assert compile_in("first") == (42, 2)
    assert "ran out of memory; compiling it again alone" in heard.said[0]
    assert first_start.estimate_seconds(site.cache, profile, {"sampling": 3}, 1) == cold / 3
    assert compile_in("second") == (42, 2)
    assert compile_in("third", "#define ANSWER 50\n") == (52, 4)
    with pytest.raises(BuildError, match=r"(?s)Compiling FlashInfer's sampling failed.*broken"):
        compile_in("fourth", "#error broken\n")


@pytest.mark.parametrize(("gib", "turns"), [(110, 2), (24, 9), (4, 17)])
def test_the_estimate_runs_as_many_heavy_units_at_once_as_fit(site, monkeypatch, gib, turns):
    monkeypatch.setattr(first_start, "measure_capacity", lambda _: Capacity(20, gib << 10))
    seconds = first_start.estimate_seconds(site.cache, find_profile("spark"), {"sampling": 3, "fp4_gemm": 17})
    assert turns * 100 <= seconds <= turns * 100 + 3 * 40
