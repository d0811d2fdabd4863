"""The public functions, and the released names that have moved."""

import re
import subprocess
import sys
from importlib import import_module
from importlib.metadata import version

import pytest
from support import ROOT, TOY, kiln

import vllm_kiln

EXAMPLE, PRINTED = re.findall(r"(?s)```(?:python|text)\n(.*?)```", (ROOT / "docs/api.md").read_text())
RELEASED = [line.split() for line in (ROOT / "tests/data/released-names.txt").read_text().splitlines()]


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


@pytest.mark.release
def test_the_manuals_example_prints_what_the_manual_shows(cache):
    done = python(EXAMPLE)
    assert (done.stdout, done.stderr) == (PRINTED, "")


class Steps(vllm_kiln.Reporter):
    def __init__(self):
        self.said = []

    def step(self, text):
        self.said.append(text)


def test_each_function_is_silent_unless_it_is_given_a_reporter(profiles, arm_wheel, tmp_path, capfd):
    profile = vllm_kiln.resolve(profiles["thor"]).profile
    request, steps = vllm_kiln.Request(profile, str(TOY), release_wheel=arm_wheel, cutlass="bundled"), Steps()
    assert vllm_kiln.plan(request, reporter=steps).families["marlin"].archs == ["sm_110"]
    assert "Gate 1 passed: 6 units" in steps.said
    made = vllm_kiln.build(request, tmp_path / "built"), vllm_kiln.retarget(arm_wheel, profile, tmp_path / "other")
    assert [it.wheel.parent.name for it in made] == ["built", "other"]
    wheels = (arm_wheel, *(it.wheel for it in made))
    assert [vllm_kiln.verify(wheel, profile, strict=True).ok for wheel in wheels] == [False, True, True]
    assert capfd.readouterr() == ("", "")


def test_bad_input_is_an_error_with_a_remedy():
    with pytest.raises(vllm_kiln.KilnError) as raised:
        vllm_kiln.build(vllm_kiln.Request("thorr"))
    assert "Did you mean 'thor'?" in raised.value.remedy


def test_every_exported_name_is_there():
    assert [name for name in vllm_kiln.__all__ if not callable(getattr(vllm_kiln, name))] == []


def test_verify_does_not_wait_for_the_modules_of_a_build():
    loaded = python("import sys; from vllm_kiln import verify; print(*sys.modules)").stdout.split()
    assert "vllm_kiln.kernels.verify" in loaded
    assert [name for name in loaded if name.startswith(("vllm_kiln.pipeline.", "vllm_kiln.toolchain"))] == []


def test_every_released_name_imports_from_its_old_place():
    modules = ((import_module(f"vllm_kiln.{module}"), names) for module, *names in RELEASED)
    assert [
        f"{module.__name__}.{name}" for module, names in modules for name in names if not hasattr(module, name)
    ] == []


def test_a_moved_name_is_the_same_object_and_a_wrong_one_is_an_import_error():
    done = python(
        "import vllm_kiln.pipeline.request, vllm_kiln.pipeline.build\n"
        "from vllm_kiln.pipeline import workspace\n"
        "from vllm_kiln.cache import *; from vllm_kiln.machine import *; Cache, host_cpu, capacity\n"
        "print(vllm_kiln.pipeline.request.Request is vllm_kiln.Request, workspace.Workspace.__module__)\n"
        "from vllm_kiln.machine import nothing"
    )
    assert done.stdout == "True vllm_kiln.pipeline.workspace.folder\n"
    assert "ImportError: cannot import name 'nothing'" in done.stderr


def test_each_released_cache_keeps_its_own_reporter_and_offline_switch(tmp_path):
    done = python(
        "from pathlib import Path; from vllm_kiln.cache import Cache; from vllm_kiln.base.progress import Reporter\n"
        "from vllm_kiln.sources.remote import fetch_source; from vllm_kiln.base.errors import KilnError\n"
        "class Loud(Reporter):\n    def step(self, text): print(text.split()[0])\n"
        f"root = Path({str(tmp_path)!r}); offline, online = Cache(root, Reporter(), True), Cache.open(root, Loud())\n"
        "for cache in (offline, online, offline):\n"
        "    try: fetch_source(cache, (root / 'none').as_uri(), 'main')\n"
        "    except KilnError as error: print('--offline' in error.message)"
    )
    assert done.stdout.split() == ["True", "Fetching", "False", "True"]


def test_version():
    assert kiln("--version").out == f"vllm-kiln {version('vllm-kiln')}\n"
