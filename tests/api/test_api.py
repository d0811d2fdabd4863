"""The public functions, and the values that they take."""

import inspect
import json
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, TOY, write_files

import vllm_kiln
from vllm_kiln import KilnError, Request
from vllm_kiln.base.values import Minor

FUNCTIONS = ("resolve", "plan", "build", "verify", "retarget", "rehearse")
LOCK = ROOT / "tests/data/formats/1/kiln.lock"


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


@pytest.fixture
def model(tmp_path):
    """This is the path, as a string, of a model that needs no quantisation kernel."""
    config = {"model_type": "llama", "num_hidden_layers": 2}
    write_files(tmp_path / "dense", {"config.json": json.dumps(config), "model.safetensors": ""})
    return str(tmp_path / "dense")


@pytest.mark.release
def test_the_manuals_example_prints_what_the_manual_shows(cache):
    example, printed = re.findall(r"(?s)```(?:python|text)\n(.*?)```", (ROOT / "docs/api.md").read_text())[:2]
    done = run_python(example)
    assert (done.stdout, done.stderr) == (printed, "")


class Steps(vllm_kiln.Reporter):
    def __init__(self):
        self.said = []

    def step(self, text):
        self.said.append(text)


def test_each_function_takes_paths_as_strings_and_is_silent_without_a_reporter(
    cache, profiles, arm_wheel, tmp_path, capfd
):
    profile = str(profiles["thor"])
    request = Request(profile, str(TOY), release_wheel=str(arm_wheel), cutlass="bundled")
    where = {"cache_dir": str(cache.root)}
    plan = vllm_kiln.plan(request, reporter=(steps := Steps()), **where)
    assert plan.families["marlin"].archs == ["sm_110"]
    assert "Gate 1 passed: 6 units" in steps.said
    built = vllm_kiln.build(request, str(tmp_path / "built"), **where)
    whole = vllm_kiln.retarget(str(arm_wheel), profile, str(tmp_path / "whole"), **where)
    assert (built.wheel.parent, whole.wheel.parent) == (tmp_path / "built", tmp_path / "whole")
    wheels = map(str, (arm_wheel, built.wheel, whole.wheel))
    assert [vllm_kiln.verify(wheel, profile, strict=True, **where).ok for wheel in wheels] == [False, True, True]
    assert capfd.readouterr() == ("", "")


def test_retarget_takes_a_string_for_one_model(profiles, arm_wheel, model, tmp_path):
    made = vllm_kiln.retarget(arm_wheel, profiles["thor"], tmp_path / "out", for_model=model)
    assert made.manifest.verification.families["marlin"].verdict == "left out"


def test_resolve_takes_a_string_or_a_path_for_one_model(model):
    listed = vllm_kiln.resolve("thor", for_model=[model])
    assert "marlin" in listed.left_out
    assert vllm_kiln.resolve("thor", for_model=model) == vllm_kiln.resolve("thor", for_model=Path(model)) == listed


def test_rehearse_takes_a_string_for_one_model(tmp_path):
    with pytest.raises(KilnError, match="There is no sample 'dens'"):
        vllm_kiln.rehearse(str(tmp_path), "thor", models="sample:dens", cache_dir=str(tmp_path / "cache"))


def test_verify_takes_a_string_for_the_environment(arm_wheel, profiles, tmp_path):
    with pytest.raises(KilnError, match=re.escape(str(tmp_path))):
        vllm_kiln.verify(arm_wheel, profiles["thor"], python=str(tmp_path))


@pytest.mark.parametrize(
    ("given", "field", "value"),
    [
        ({"externals": "Source"}, "externals", "source"),
        ({"cutlass": " Bundled"}, "cutlass", "bundled"),
        ({"pr": 12}, "pr", (12,)),
        ({"pr": [12, 13]}, "pr", (12, 13)),
        ({"memory": 8}, "memory", 8),
        ({"cuda": "13.2"}, "cuda", Minor(13, 2)),
        ({"cuda_home": "~/cuda"}, "cuda_home", Path.home() / "cuda"),
        ({"patch": "fix.diff"}, "patches", (Path("fix.diff"),)),
        ({"patches": ["a.diff", Path("b.diff")]}, "patches", (Path("a.diff"), Path("b.diff"))),
        ({"skip_patch": "lean-cub"}, "skip_patches", ("lean-cub",)),
        ({"for_model": "Qwen/Qwen3-8B"}, "for_model", (Path("Qwen/Qwen3-8B"),)),
        ({"families": "fp8"}, "families", ("fp8",)),
        ({"python": "3.13"}, "python", Minor(3, 13)),
        ({"python": "venv"}, "python", Path("venv")),
        ({"vllm": Path("src/vllm")}, "vllm", "src/vllm"),
        ({"release_wheel": "a.whl"}, "release_wheel", Path("a.whl")),
        ({"cluster": "farm"}, "cluster", Path("farm")),
    ],
    ids=str,
)
def test_a_request_takes_each_option_by_its_name_and_as_people_write_it(given, field, value):
    assert getattr(Request("thor", **given), field) == value


def test_a_requests_memory_toolkit_and_lock_reach_the_build():
    request = Request("ampere", memory=0.5, cuda_home="/opt/cuda", locked=str(LOCK))
    assert request.measure_capacity().memory_mib == 512
    assert (request.own.cuda_home, request.locked.profile.name) == (Path("/opt/cuda"), "thor")


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"externals": "sauce"}, "--externals"),
        ({"cutlass": "latest"}, "--cutlass"),
        ({"pr": 0}, "--pr"),
        ({"pr": "many"}, "--pr"),
        ({"memory": 0}, "--memory"),
        ({"jobs": -1}, "--jobs"),
        ({"cuda": 13.0}, "--cuda: write the version in quotes"),
        ({"cuda_home": 13}, "--cuda-home: it must be text or a path"),
        ({"patch": [None]}, "--patch"),
        ({"locked": "missing.lock"}, "missing.lock is missing"),
        ({"extrenals": "source"}, "extrenals: unknown key"),
    ],
    ids=str,
)
def test_a_wrong_value_of_a_request_is_refused_by_name(given, said):
    with pytest.raises(KilnError, match=said):
        Request("thor", **given)


@pytest.mark.parametrize(
    ("function", "given", "said"),
    [
        ("resolve", {"cuda": "new"}, "--cuda is 'new'"),
        ("resolve", {"vllm": "newest"}, "not a vLLM release"),
        ("verify", {"subject": "a.whl", "driver_cuda": "580"}, "--driver-cuda is '580'"),
        ("retarget", {"wheel": "a.whl", "jobs": 0}, "number of jobs is 0"),
        ("rehearse", {"subject": "a.whl", "timeout": 0}, "1 or more"),
        ("rehearse", {"subject": "a.whl", "memory_mib": -1}, "1 or more"),
    ],
)
def test_a_wrong_argument_is_refused(function, given, said):
    with pytest.raises(KilnError, match=said):
        getattr(vllm_kiln, function)(profile="thor", **given)


def test_bad_input_is_an_error_with_a_remedy():
    with pytest.raises(KilnError) as raised:
        vllm_kiln.build("thorr")
    assert "Did you mean 'thor'?" in raised.value.remedy


def test_an_error_survives_the_way_to_another_process():
    with pytest.raises(KilnError) as raised:
        Request("thorr")
    for error in (raised.value, KilnError("It failed.", "Try again.", [vllm_kiln.Finding.error("id", "The cause.")])):
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), copy.list_findings()) == (type(error), str(error), error.list_findings())


def test_every_exported_name_is_a_real_function_or_class():
    exported = {name: getattr(vllm_kiln, name) for name in vllm_kiln.__all__}
    assert {name for name, value in exported.items() if inspect.isfunction(value)} == set(FUNCTIONS)
    assert {name for name, value in exported.items() if not inspect.isclass(value)} == set(FUNCTIONS)
    assert not hasattr(vllm_kiln, "nothing")


def test_importing_installs_no_hook_and_verify_does_not_wait_for_the_modules_of_a_build():
    done = run_python(
        "import sys; hooks = [*sys.meta_path, *sys.path_hooks]\n"
        "from vllm_kiln import verify\n"
        "print(hooks == [*sys.meta_path, *sys.path_hooks], *sys.modules)"
    )
    unchanged, *loaded = done.stdout.split()
    assert unchanged == "True"
    assert "vllm_kiln.kernels.verify" in loaded
    assert [name for name in loaded if name.startswith(("vllm_kiln.pipeline.", "vllm_kiln.toolchain"))] == []
