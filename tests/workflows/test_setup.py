"""`setup`'s routes from start to end, and wheels by their URL."""

import json
import os
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import TOY, kiln, make_wheel, small_profile, write_files

from vllm_kiln.base.errors import BuildError, InputError
from vllm_kiln.base.files import hash_file
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.serve.record import read_record
from vllm_kiln.simulator.models import read_samples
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
        (["--venv", "."], 2, "is not a virtual environment"),
    ],
)
def test_what_cannot_work_is_refused_before_any_download(tmp_path, words, code, cause):
    (tmp_path / "mine").touch()
    result = kiln("setup", "-p", "rtx5090", "--cache-dir", tmp_path / "cache", *words, cwd=tmp_path)
    assert (result.code, cause in result.err, (tmp_path / "cache").exists()) == (code, True, False)


def test_another_source_is_never_served_by_an_official_wheel():
    result = kiln("setup", "-p", "rtx5090", "--vllm", TOY, "--route", "official", "--dry-run")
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


@pytest.fixture
def venv(tmp_path):
    yield tmp_path / "env"
    shutil.rmtree(tmp_path / "env", ignore_errors=True)


@pytest.fixture(scope="module")
def rtx(tmp_path_factory):
    return small_profile(tmp_path_factory.mktemp("rtx"), "rtx-blackwell", ["core", "moe", "marlin", "fa2"])


@pytest.mark.release
def test_the_official_route_from_start_to_end(x86_wheel, profiles, venv, tmp_path):
    first, second = (write_model(tmp_path / name, name) for name in ("dense", "awq"))
    common = ("setup", "-p", profiles["ampere"], "--vllm", x86_wheel, "--venv", venv, "--json")
    result = kiln(*common, "-m", first / "config.json", "-m", second, "--", "--api-key", "s3cret", "--seed", "1")
    assert (result.code, result.json["route"], result.json["ready"]) == (0, "official", True), result.out
    assert list(result.json["rehearsal"]["models"]) == [str(first), str(second)]
    assert result.json["serve"][1].startswith(f"vllm serve {first} ")
    assert [model.options for model in read_record(venv).models] == [("--seed", "1")] * 2

    before = os.path.realpath(venv / "lib")
    failed = kiln(*common, "--update", "-m", write_model(tmp_path / "greedy", toy_shared_bytes=1 << 20))
    assert (failed.code, failed.json["ready"], failed.json["in_place"]) == (1, False, False)
    assert (os.path.realpath(venv / "lib"), len(read_record(venv).models)) == (before, 2)


@pytest.mark.release
def test_the_retarget_route_from_start_to_end_keeps_earlier_models(x86_wheel, rtx, venv, tmp_path):
    dense, awq = (write_model(tmp_path / name, name) for name in ("dense", "awq"))
    common = ("setup", "-p", rtx, "--vllm", x86_wheel, "--venv", venv, "--route", "retarget", "--json")
    assert kiln(*common, "-m", dense, "--dry-run").json["left_out"] == []
    narrow = kiln(*common, "-m", dense, "--narrow", "--dry-run")
    assert ("marlin" in narrow.json["left_out"], "narrow-wheel" in ids(narrow)) == (True, True)
    doubtful = kiln(*common, "-m", dense, "--narrow", "--dry-run", "--", "--dtype", "float16")
    assert (doubtful.json["left_out"], "narrow-not-possible" in ids(doubtful)) == ([], True)

    result = kiln(*common, "-m", awq, "--narrow")
    assert (result.code, result.json["route"], result.json["ready"]) == (0, "retarget", True), result.out
    assert {kernel["status"] for kernel in result.json["rehearsal"]["models"][str(awq)]["kernels"]} == {"native"}
    update = kiln(*common, "-m", dense, "--narrow", "--update", "--dry-run")
    assert [model["name"] for model in update.json["models"]] == [str(dense), str(awq)]
    assert "marlin" not in update.json["left_out"]


@pytest.mark.release
def test_the_build_route_from_start_to_end(x86_wheel, profiles, venv):
    source = ("--vllm", TOY, "--release-wheel", x86_wheel, "--cutlass", "bundled")
    result = kiln("setup", "-p", profiles["ampere"], *source, "--venv", venv)
    assert (result.code, "Route: build a wheel" in result.out) == (0, True), result.out + result.err
    assert result.out.endswith(f'It is ready. To serve:\n  eval "$(vllm-kiln env --venv {venv})"\n  vllm serve MODEL\n')
    assert len(list(venv.glob("lib/*/site-packages/vllm-0.35.0+ampere.cu130.dist-info"))) == 1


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
