"""`setup`'s advice on the official wheel, and wheels by their URL."""

import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import kiln

from vllm_kiln.base.files import hash_file
from vllm_kiln.simulator.models import read_samples


def advice(folder, sample, *options, **changes):
    (folder / "config.json").write_text(json.dumps(read_samples().model(sample).files["config.json"] | changes))
    return kiln("setup", "--model", folder, *options, "--json")


@pytest.mark.release
@pytest.mark.parametrize(
    ("profile", "driver", "route"),
    [("rtx5090", "13.0", "retarget"), ("rtx5090", "13.2", "official"), ("ampere", "13.0", "official")],
)
def test_the_cheapest_route_that_works(cache, tmp_path, profile, driver, route):
    result = advice(tmp_path, "awq", "-p", profile, "--driver-cuda", driver, "--dry-run")
    assert (result.code, result.json["route"], result.json["expected_seconds"] > 0) == (0, route, route != "official")
    assert ("marlin, fa2" in result.json["reason"]) == (profile == "rtx5090")


@pytest.mark.parametrize(("sample", "cause"), [("int8", "model-unsupported"), ("dense", "model-too-large")])
def test_a_model_that_cannot_run_is_refused_before_any_download(tmp_path, sample, cause):
    options = ("-p", "rtx5090", "--gpu-memory", "1", "--dry-run", "--cache-dir", tmp_path / "cache")
    result = advice(tmp_path, sample, *options, num_hidden_layers=160)
    assert (result.code, result.errors()[0]["id"]) == (1, cause)
    assert not (tmp_path / "cache").exists()


def test_a_folder_that_is_in_use_is_refused_first(tmp_path):
    result = advice(tmp_path, "dense", "-p", "rtx5090", "--venv", tmp_path)
    assert (result.code, "is not a virtual environment" in result.err) == (2, True)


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
