"""`setup`'s routes from start to end, and wheels by their URL."""

import json
import os
import re
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import TOY, commit, kiln, make_wheel, small_profile, write_files

from vllm_kiln.base.errors import BuildError, InputError
from vllm_kiln.base.files import hash_file
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.serve.generations import Generations
from vllm_kiln.serve.record import InstallRecord
from vllm_kiln.simulator.models import read_samples
from vllm_kiln.workflows.setup.earlier import find_earlier_vllm
from vllm_kiln.workflows.setup.published import fetch_published_wheel


def write_model(folder, sample="dense", **changes):
    config = read_samples().model(sample).files["config.json"] | changes
    write_files(folder, {"config.json": json.dumps(config), "model.safetensors": "0" * 2000})
    return folder


def ids(result):
    return {finding["id"] for finding in result.json["findings"]}


@pytest.mark.release
@pytest.mark.parametrize(
    ("profile", "driver", "route", "why"),
    [
        ("rtx5090", "13.0", "retarget", "fa2 only as PTX"),
        ("ampere", "13.0", "official", "every kernel"),
        ("spark", "13.2", "build", "marlin_moe from PTX was reported to give wrong text"),
    ],
)
def test_the_cheapest_route_that_is_right(cache, profile, driver, route, why):
    result = kiln("setup", "-p", profile, "--driver-cuda", driver, "--dry-run", "--no-kernels", "--json")
    assert (result.code, result.json["route"], result.json["expected_seconds"] > 0) == (0, route, route != "official")
    assert (why in result.json["reason"], result.json["left_out"]) == (True, [])


@pytest.mark.parametrize(
    ("words", "code", "cause"),
    [
        (["--dry-run", "--driver-cuda", "12.8"], 1, "0.32.0 is the last release"),
        (["--dry-run", "--narrow"], 2, "none is named"),
        (["--dry-run", "Qwen/Qwen3-0.6B"], 2, "Give a model with --model"),
        (["--dry-run", "--index", "site", "--pr", "1"], 2, "--pr needs a source"),
        (["--dry-run", "--with", "soundfile=>1"], 2, "not a requirement"),
        (["--venv", "."], 2, "is not a virtual environment"),
    ],
)
def test_what_cannot_work_is_refused_before_any_download(tmp_path, words, code, cause):
    (tmp_path / "mine").touch()
    result = kiln("setup", "-p", "rtx5090", "--cache-dir", tmp_path / "cache", *words, cwd=tmp_path)
    assert (result.code, cause in result.err, (tmp_path / "cache").exists()) == (code, True, False)


def test_a_git_ref_is_taken_and_never_served_by_an_official_wheel(toy):
    source = f"{toy.as_uri()}@{commit(toy)}"
    result = kiln("setup", "-p", "rtx5090", "--vllm", source, "--route", "official", "--dry-run")
    assert (result.code, "would not be the source" in result.err) == (2, True)


def test_an_index_gives_its_newest_whole_wheel_that_has_no_report_against_it(tmp_path):
    labels = ("0.35.0+spark.cu130", "0.36.0+spark.cu130", "0.36.0+spark.retargeted", "0.37.0+spark.cu130.partial.k1")
    wheels = [make_wheel(tmp_path, "aarch64", {}, label) for label in labels]
    links = "".join(f'<a href="../../../{wheel.name}#sha256={hash_file(wheel)}">{wheel.name}</a>' for wheel in wheels)
    write_files(tmp_path, {f"simple/{name}/vllm/index.html": links for name in ("spark", "thor")})
    fetch = partial(fetch_published_wheel, Cache(tmp_path / "cache"))
    assert fetch(str(tmp_path), find_profile("spark"), None) == wheels[1]
    assert fetch(f"{tmp_path.as_uri()}/simple/spark/", find_profile("spark"), "0.35") == wheels[0]
    with pytest.raises(InputError, match="lists no whole wheel"):
        fetch(str(tmp_path), find_profile("orin"), None)
    wheels[0].write_bytes(b"")
    with pytest.raises(BuildError, match="SHA-256"):
        fetch(str(tmp_path), find_profile("thor"), "0.35.0")


@pytest.mark.parametrize(
    ("version", "asked", "taken"),
    [
        ("0.35.0+spark.cu130", {}, None),
        ("0.36.0", {}, "0.36.0"),
        ("9.1.0+spark.cu130.partial.k1", {}, "9.1.0"),
        ("0.36.0+spark.retargeted", {}, "kept"),
        ("0.36.0+spark.cu130", {"wants_new_wheel": True}, "0.36.0"),
        ("0.36.0+spark.cu130", {"profile": "thor"}, "0.36.0"),
        ("0.32.0+cu129", {}, "kept"),
        ("0.35.0+spark.cu130.p1234abc", {"wants_new_wheel": True}, "kept"),
        ("0.35.1.dev20+spark.g2bbccce8b.retargeted", {}, "kept"),
        ("0.36.0+spark.cu130.p1234abc", {"profile": "thor"}, InputError),
        ("0.36.0+spark.cu130.p1234abc.partial.k1", {}, InputError),
        ("0.36.0+spark.cu130.editable", {}, InputError),
    ],
)
def test_an_update_never_drops_a_changed_or_newer_vllm_unasked(tmp_path, version, asked, taken):
    name = f"vllm-{version}-cp311-abi3-linux_aarch64.whl"
    write_files(tmp_path, {f"kiln/wheels/{name}": ""})
    record = InstallRecord(wheel=name, profile=find_profile("spark"))
    profile = find_profile(asked.get("profile", "spark")).model_copy(update={"vllm": "0.36.0"})
    find = partial(find_earlier_vllm, tmp_path, record, profile, asked.get("wants_new_wheel", False))
    if taken is InputError:
        with pytest.raises(InputError, match="no plain release"):
            find()
    else:
        assert find() == (str(tmp_path / "kiln/wheels" / name) if taken == "kept" else taken)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """One environment for all routes, since an update takes far less than a first install of torch."""
    folder = tmp_path_factory.mktemp("home")
    write_model(folder / "dense")
    write_model(folder / "awq", "awq")
    yield folder
    shutil.rmtree(folder)


def set_up(home, *words):
    # With it, an update would hold three copies of torch and CUDA at once.
    if previous := Generations(home / "env").find_previous():
        shutil.rmtree(previous)
    return kiln("setup", "--venv", home / "env", "--update", *words, cwd=home)


def list_statuses(result, model):
    kernels = result.json["rehearsal"]["models"][str(model)]["kernels"]
    return {kernel["family"]: kernel["status"] for kernel in kernels if kernel["library"].startswith("vllm/")}


@pytest.mark.release
def test_the_official_route_from_start_to_end(x86_wheel, profiles, home):
    common = ("-p", profiles["ampere"], "--vllm", x86_wheel, "--json", "-m", "awq/config.json", "--")
    result = set_up(home, *common, "--max-num-seqs", "2")
    assert (result.code, result.json["route"], result.json["ready"]) == (0, "official", True), result.out
    assert result.json["serve"][1] == f"vllm serve {home}/awq --max-num-seqs 2"
    assert list_statuses(result, home / "awq")["marlin"] == "compatible"

    # The line is what is rehearsed, and an update that fails changes nothing.
    before = os.path.realpath(home / "env/lib")
    failed = set_up(home, *common, "--no-such-option")
    assert (failed.code, failed.json["ready"], failed.json["in_place"]) == (1, False, False)
    assert os.path.realpath(home / "env/lib") == before
    kept = set_up(home, *common[:-3], "-m", "dense", "--route", "retarget", "--narrow", "--dry-run").json
    assert kept["serve"] == [f"vllm serve {home}/dense", result.json["serve"][1]]
    assert kept["left_out"] and "marlin" not in kept["left_out"]
    changed = set_up(home, *common[:-3], "--dry-run", "--", "--max-num-seqs=3").json
    assert changed["serve"] == [f"vllm serve {home}/awq --max-num-seqs=3"]


@pytest.mark.release
def test_the_retarget_route_from_start_to_end(x86_wheel, home):
    profile = small_profile(home, "rtx-blackwell", ["core", "moe", "marlin", "fa2"])
    common = ("-p", profile, "--vllm", x86_wheel, "--route", "retarget", "--json", "-m", "awq")
    result = set_up(home, *common)
    assert (result.code, result.json["ready"], result.json["left_out"]) == (0, True, []), result.out
    assert list_statuses(result, home / "awq")["marlin"] == "native"
    assert len(list(home.glob("env/lib/*/site-packages/vllm-0.35.0+rtx.blackwell.retargeted.dist-info"))) == 1

    profile.write_text(re.sub(r'(?m)^vllm = ".*"', 'vllm = "0.35.0"', profile.read_text()))
    again = set_up(home, "-p", profile, "--json", "--dry-run", "-m", "dense").json
    assert (again["route"], again["reason"].startswith("vllm-0.35.0+rtx.blackwell.retargeted-")) == ("official", True)


@pytest.mark.release
def test_the_build_route_from_start_to_end(x86_wheel, profiles, home):
    source = ("--vllm", TOY, "--release-wheel", x86_wheel, "--cutlass", "bundled")
    result = set_up(home, "-p", profiles["ampere"], *source, "-m", "awq")
    assert (result.code, "Route: build a wheel" in result.out) == (0, True), result.out + result.err
    assert result.out.endswith(
        f'ready. To serve:\n  eval "$(vllm-kiln env --venv {home}/env)"\n  vllm serve {home}/awq\n'
    )
    assert len(list(home.glob("env/lib/*/site-packages/vllm-0.35.0+ampere.cu130.dist-info"))) == 1


@pytest.mark.release
@pytest.mark.parametrize(
    ("words", "is_narrow", "warning"),
    [([], True, "narrow-wheel"), (["--", "--dtype", "float16"], False, "narrow-not-possible")],
)
def test_narrow_says_what_it_rules_out_and_keeps_all_in_doubt(x86_wheel, profiles, home, words, is_narrow, warning):
    asked = ("-p", profiles["ampere"], "--vllm", x86_wheel, "--route", "retarget", "--narrow", "--dry-run", "--json")
    result = kiln("setup", *asked, "-m", home / "dense", *words)
    assert ("marlin" in result.json["left_out"], warning in ids(result)) == (is_narrow, True)


@pytest.mark.release
def test_a_dry_run_warns_of_a_folder_that_would_be_refused(x86_wheel, profiles, tmp_path):
    (tmp_path / "mine").touch()
    result = kiln("setup", "-p", profiles["ampere"], "--vllm", x86_wheel, "--venv", tmp_path, "--dry-run", "--json")
    assert (result.code, "venv-unusable" in ids(result), len(list(tmp_path.iterdir()))) == (0, True, 1)


def test_a_wheel_may_be_given_by_its_url(arm_wheel, profiles, tmp_path):
    def verify(address):
        return kiln("verify", address, "-p", profiles["thor"], "--cache-dir", tmp_path, env={"NO_PROXY": "127.0.0.1"})

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=arm_wheel.parent)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://me:secret@127.0.0.1:{server.server_port}/{arm_wheel.name}"
        good, wrong, missing = map(verify, (f"{url}#sha256={hash_file(arm_wheel)}", f"{url}#sha256=0", url + "x.whl"))
        server.shutdown()
    assert (good.code, f"{arm_wheel.name} passes" in good.out) == (0, True)
    assert (wrong.code, "does not have the SHA-256" in wrong.err) == (1, True)
    assert (missing.code, "404" in missing.err, "secret" in missing.err) == (1, True, False)
    assert verify(f"{url}#sha256={hash_file(arm_wheel)}").code == 0
