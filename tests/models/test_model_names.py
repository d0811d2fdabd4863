"""Models by their names on Hugging Face, which a small server stands in for."""

import hashlib
import http.server
import json
import threading

import pytest
from support import kiln, make_wheel

from vllm_kiln.base.errors import InputError
from vllm_kiln.models.hub import locate_config
from vllm_kiln.workflows.matrix.file import Options

TOKEN = "hf_let_me_in"
PLAIN = {"config.json": {"model_type": "llama"}, "model.safetensors": {}}
NVFP4 = PLAIN | {"hf_quant_config.json": {"quantization": {"quant_algo": "NVFP4"}}}
MODELS = {
    "plain": PLAIN,
    "org/nvfp4": NVFP4,
    "org/private": NVFP4,
    "org/gated": NVFP4,
    "org/busy": NVFP4,
    "org/half-blocked": NVFP4,
    "org/gguf": {"model.gguf": {}},
}


class Hub(http.server.BaseHTTPRequestHandler):
    def answer(self):
        if self.path.startswith("/api/models/org/nvfp4/tree/"):
            listed = [{"type": "file", "oid": "a", "path": "model.safetensors", "size": 40 << 30}]
            return 200, {}, json.dumps(listed).encode()
        name, _, rest = self.path[1:].partition("/resolve/")
        file = rest.partition("/")[2]
        known = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        self.server.asked.append((self.command, file))
        commit = {"X-Repo-Commit": "a" * 40}
        if name == "org/behind-a-portal":
            return 200, {}, b"<html>Sign in</html>"
        if name == "org/busy" and self.server.asked.count(("HEAD", "config.json")) <= 2:
            return 503, {}, b""
        if name not in MODELS or (name == "org/private" and not known):
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if name == "org/gated" and not known:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if name == "org/half-blocked" and file != "config.json":
            return 403, {}, b""
        if file not in MODELS[name]:
            return 404, commit | {"X-Error-Code": "EntryNotFound"}, b""
        body = json.dumps(MODELS[name][file]).encode()
        return 200, commit | {"ETag": hashlib.sha256(body).hexdigest()}, body

    def do_GET(self):
        status, headers, body = self.answer()
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The requests that the server has had."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name in ("HF_TOKEN", "HF_TOKEN_PATH", "HF_HUB_CACHE", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.chdir(tmp_path)
        yield server.asked
        server.shutdown()


def resolve(model, **env):
    return kiln("resolve", "-p", "thor", "--for-model", model, "--json", env=env)


def test_a_name_brings_the_config_and_its_sidecar_quietly_and_once(hub):
    first = resolve("org/nvfp4")
    assert (first.err, "nvfp4_sm100" in first.json["left_out"], "marlin" in first.json["left_out"]) == ("", False, True)
    assert resolve("org/nvfp4").json == first.json
    assert [file for verb, file in hub if verb == "GET" and file] == ["config.json", "hf_quant_config.json"]
    hub.clear()
    assert (resolve("org/nvfp4", HF_HUB_OFFLINE="1").json, hub) == (first.json, [])


def test_nothing_is_assumed_of_a_plain_model_unless_the_cache_cannot_tell(hub, tmp_path):
    for result in (resolve("plain"), resolve("plain", HF_HUB_OFFLINE="1")):
        assert (result.err, "nvfp4_sm100" in result.json["left_out"]) == ("", True)
    [absence] = tmp_path.glob("hf/hub/*/.no_exist/*/hf_quant_config.json")
    absence.unlink()
    unsure = resolve("plain", HF_HUB_OFFLINE="1")
    assert ("Every kernel family is kept for plain" in unsure.err, unsure.json["left_out"]) == (True, [])


@pytest.mark.parametrize(("name", "cause"), [("org/private", "no such model"), ("org/gated", "is gated")])
def test_a_closed_model_needs_the_token(hub, name, cause):
    refused = resolve(name)
    assert (refused.code, cause in refused.err, "HF_TOKEN" in refused.err) == (2, True, True)
    assert "nvfp4_sm100" not in resolve(name, HF_TOKEN=TOKEN).json["left_out"]


@pytest.mark.parametrize(
    ("name", "code", "cause"),
    [
        ("org/gguf", 2, "has no config.json"),
        ("org/a--b", 2, "nor a valid name"),
        ("org/half-blocked", 1, "hf_quant_config.json of org/half-blocked could not be fetched"),
        ("org/behind-a-portal", 1, "could not be fetched"),
    ],
)
def test_a_failure_names_its_cause(hub, name, code, cause):
    result = resolve(name)
    assert (result.code, cause in result.err, len(result.err.splitlines())) == (code, True, 2)


def test_the_librarys_retries_are_not_shown(hub):
    result = resolve("org/busy")
    assert (result.code, result.err) == (0, "")


def test_a_cache_that_cannot_be_written_is_named(hub, tmp_path):
    (tmp_path / "hf").touch()
    result = resolve("plain")
    assert (result.code, "HF_HOME" in result.err) == (2, True)


def test_offline_nothing_is_asked(hub, tmp_path):
    planned = kiln("plan", "-p", "thor", "--for-model", "plain", "--offline", "--cache-dir", tmp_path / "cache")
    assert "--offline forbids fetching it" in planned.err
    assert "HF_HUB_OFFLINE forbids fetching it" in resolve("plain", HF_HUB_OFFLINE="1").err
    assert hub == []


def test_a_path_is_never_taken_for_a_name(hub, tmp_path):
    (tmp_path / "org/nvfp4").mkdir(parents=True)
    (tmp_path / "org/nvfp4/config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "org/nvfp4/model.safetensors").touch()
    assert "nvfp4_sm100" in resolve("org/nvfp4").json["left_out"]
    for missing in ("./plain", "plain/config.json", "a/b/c"):
        assert "does not exist" in resolve(missing).err
    assert hub == []


def test_the_sizes_of_the_files_come_from_the_hub_if_it_gives_them(hub, tmp_path):
    wheel = make_wheel(tmp_path, "x86_64", {}, "0.36.0.dev1")
    asked = ("setup", "-p", "rtx5090", "--vllm", wheel, "--dry-run", "--json", "-m")
    [error] = kiln(*asked, "org/nvfp4").errors("model-too-large")
    assert "40.0 GiB by the size of its files" in error["message"]
    assert not kiln(*asked, "plain").errors("model-too-large")


def test_the_address_of_a_page_is_answered_with_the_name():
    with pytest.raises(InputError) as refusal:
        locate_config("https://huggingface.co/org/model/tree/main")
    assert refusal.value.remedy == "Give the model's name: org/model."


def test_a_matrix_takes_names_and_paths_beside_itself(tmp_path):
    (tmp_path / "models/mine").mkdir(parents=True)
    given = Options(for_model=["org/nvfp4", "gpt2", "models/mine", "./gone"]).get_given(tmp_path)
    assert [*map(str, given["for_model"])] == ["org/nvfp4", "gpt2", f"{tmp_path}/models/mine", f"{tmp_path}/gone"]


@pytest.mark.release
def test_a_public_model_by_name(tmp_path):
    result = resolve("distilbert/distilgpt2", HF_HUB_CACHE=str(tmp_path))
    assert (result.err, "marlin" in result.json["left_out"]) == ("", True)
    assert [path.name for path in tmp_path.glob("*/snapshots/*/*")] == ["config.json"]
