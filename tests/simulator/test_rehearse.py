"""`rehearse` and gate 3: the toy's engine with real torch on the simulated GPU, and then the real engine."""

import json
import os
import runpy
import sys
import zipfile
from dataclasses import replace

import psutil
import pytest
from support import ROOT, TOY, kiln, small_profile, write_files, write_header

from vllm_kiln.api import rehearsing
from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.base.values import Minor
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.models.fit import choose_families, choose_parts
from vllm_kiln.policy.parts import LeftOut
from vllm_kiln.simulator import run
from vllm_kiln.simulator.models import open_models, read_samples
from vllm_kiln.sources.official import fetch_named_wheel

pytestmark = pytest.mark.skipif(get_host_cpu() != "x86_64", reason="runs x86-64 wheels")


@pytest.fixture(scope="module")
def rtx(tmp_path_factory):
    return small_profile(tmp_path_factory.mktemp("profile"), "rtx-blackwell", ["core", "marlin"])


def model(folder, name, **settings):
    (folder / name).mkdir()
    (folder / name / "config.json").write_text(json.dumps({"model_type": "toy", "num_hidden_layers": 30, **settings}))
    (folder / name / "model.safetensors").touch()
    return folder / name


def rehearse(wheel, profile, *models, options=()):
    return kiln(
        "rehearse", wheel, "-p", profile, *(word for name in models for word in ("-m", name)), *options, "--json"
    )


def ours(result):
    return [
        (kernel["library"], kernel["family"], kernel["status"])
        for kernel in result["kernels"]
        if kernel["family"] != "torch"
    ]


def test_each_launch_is_reported_and_ptx_fails_where_the_driver_is_too_old(x86_wheel, rtx, tmp_path):
    dense = model(tmp_path, "dense", toy_calls="cuCtxGetLimit", toy_shared_bytes=99 << 10)
    result = rehearse(x86_wheel, rtx, dense, "sample:AWQ", options=["--driver-cuda", "12.9"])
    started, stopped = result.json["models"].values()
    assert (result.code, started["started"], started["layers"], stopped["started"]) == (1, True, 2, False)
    assert ours(started) == [("vllm/_C.abi3.so", "core", "native")]
    assert any(kernel["library"] == "torch/lib/libtorch_cuda.so" for kernel in started["kernels"])
    assert ours(stopped) == [("vllm/_C.abi3.so", "core", "native"), ("vllm/_C.abi3.so", "marlin", "jit")]
    cause, stop = result.errors()
    assert (cause["id"], "Marlin (marlin)" in cause["message"]) == ("ptx-too-new", True)
    assert "the provided PTX was compiled with an unsupported toolchain" in stop["evidence"][0]
    others = {finding["id"]: finding for finding in result.json["findings"]}
    assert others["not-modelled"]["evidence"] == ["cuCtxGetLimit"]
    assert "no kernel was run, and no number was checked" in others["simulated"]["message"]


def test_an_emptied_container_and_too_much_shared_memory_are_refused(x86_wheel, rtx, tmp_path):
    victim = runpy.run_path(ROOT / "scripts/damage_wheel.py")["Victim"](
        x86_wheel, find_profile(str(rtx)), tmp_path / "x"
    )
    box = next(kernel.container for kernel in victim.kernels if kernel.family == "marlin")
    wheel = victim.write(victim.written("vllm/_C.abi3.so", (box.offset, bytes(box.size))), tmp_path)
    # The test above starts one that asks for 99 KiB.
    result = rehearse(wheel, rtx, model(tmp_path, "greedy", toy_shared_bytes=100 << 10), "sample:awq")
    assert [start["started"] for start in result.json["models"].values()] == [False, False]
    assert "102400 bytes of shared memory" in result.errors("shared-memory")[0]["message"]
    assert result.errors("image-invalid")[0]["message"].startswith("sample:awq launches Marlin (marlin)")


@pytest.fixture(scope="module")
def two_gpus(x86_wheel):
    return rehearse(x86_wheel, "h100+ada", "sample:dense")


def test_of_two_gpus_the_one_with_no_image_is_refused_in_the_drivers_words(two_gpus):
    started = {name: result["started"] for name, result in two_gpus.json["models"].items()}
    assert started == {"sample:dense on hopper": False, "sample:dense on ada": True}
    assert "there is no code for sm_90" in two_gpus.errors("kernels-absent")[0]["message"]
    assert "no kernel image is available" in two_gpus.json["models"]["sample:dense on hopper"]["error"]


def test_a_gpu_that_runs_a_lower_minors_code_tells_cub_which_code_that_is(two_gpus):
    result = two_gpus.json["models"]["sample:dense on ada"]
    assert {kernel["status"] for kernel in result["kernels"] if "DeviceScan" in kernel["name"]} == {"compatible"}


def test_a_hung_engine_is_stopped_with_all_that_it_started(x86_wheel, rtx, tmp_path):
    nap = f"600.{os.getpid()}"
    mark = tmp_path / "napping"
    hung = model(tmp_path, "hung", toy_runs=["sh", "-c", f"touch {mark}; setsid sleep {nap}"])
    for limit in (10, 120):  # A busy machine may not have imported torch in time.
        result = rehearse(x86_wheel, rtx, hung, options=["--timeout", limit])
        if mark.exists():
            break
    assert (result.code, result.json["models"][str(hung)]["verdict"]) == (0, "not-shown")
    assert f"did not end within {limit} s" in result.json["findings"][0]["message"]
    assert mark.exists()
    assert [process for process in psutil.process_iter(["cmdline"]) if nap in (process.info["cmdline"] or ())] == []


def test_an_engine_that_fills_the_memory_is_stopped_and_the_next_model_starts(x86_wheel, rtx, tmp_path, monkeypatch):
    fill = f"import time; held = b'x' * (1900 << 20); time.sleep(60.{os.getpid()})"
    greedy = model(tmp_path, "greedy", toy_runs=[sys.executable, "-I", "-c", fill])
    stopped = rehearse(x86_wheel, rtx, greedy, options=["--memory", "1.5"]).json["findings"][0]
    assert "took more than the 1.5 GiB of memory" in stopped["message"]
    assert [process for process in psutil.process_iter(["cmdline"]) if fill in (process.info["cmdline"] or ())] == []
    monkeypatch.setattr("vllm_kiln.host.machine.read_cgroup_memory_mib", lambda: 2048)
    report = rehearsing.rehearse(x86_wheel, rtx, [greedy, "sample:dense"], memory_mib=8192)
    first, second = report.models.values()
    assert (first.started, "the 1.8 GiB of memory" in first.error, second.started) == (False, True, True)


def test_gate_3_records_what_started_and_the_index_shows_it(x86_wheel, rtx, tmp_path):
    result = kiln("retarget", x86_wheel, "-p", rtx, "--rehearse", "--out", tmp_path / "out", "--json")
    models = result.json["manifest"]["rehearsal"]["models"]
    assert {name: start["started"] for name, start in models.items()} == {"sample:dense": True, "sample:awq": True}
    assert ours(models["sample:awq"])[1] == ("vllm/_C.abi3.so", "marlin", "native")
    assert not [name for name in zipfile.ZipFile(result.json["wheel"]).namelist() if "libcuda" in name]
    assert kiln("index", tmp_path / "out", "--out", tmp_path / "index").code == 0
    assert "sample:dense, sample:awq" in (tmp_path / "index/index.html").read_text()


def test_a_build_for_one_model_starts_it_and_no_model_that_needs_more(x86_wheel, rtx, tmp_path):
    options = ["--vllm", TOY, "--release-wheel", x86_wheel, "--cutlass", "bundled", "--out", tmp_path / "out"]
    config = model(tmp_path, "dense") / "config.json"
    built = kiln("build", "-p", rtx, *options, "--for-model", config, "--rehearse", "--json")
    assert list(built.json["manifest"]["rehearsal"]["models"]) == ["dense"]
    [refused] = rehearse(built.json["wheel"], rtx, "sample:awq").errors("left-out")
    assert refused["message"] == "sample:awq needs marlin, which this wheel was built without."


@pytest.mark.parametrize(
    ("settings", "outcome"),
    [({"toy_shared_bytes": 1 << 20}, "does not start"), ({"toy_reads_back": 1}, "was not shown to start")],
)
def test_a_wheel_with_a_failure_or_with_no_start_is_not_published(x86_wheel, rtx, tmp_path, settings, outcome):
    options = ["--for-model", model(tmp_path, "model", **settings), "--rehearse", "--json"]
    failed = kiln("retarget", x86_wheel, "-p", rtx, *options, "--out", tmp_path / "bad")
    assert failed.code == 1
    assert failed.errors("gate-failed")[0]["message"].startswith(f"Gate 3: the wheel {outcome}")
    assert not (tmp_path / "bad").exists()


def test_a_retarget_for_one_model_starts_it_and_names_the_rebuild_for_another(x86_wheel, rtx, tmp_path):
    models = ["--for-model", model(tmp_path, "dense"), "--for-model", model(tmp_path, "odd", toy_reads_back=1)]
    made = kiln("retarget", x86_wheel, "-p", rtx, *models, "--rehearse", "--out", tmp_path / "out", "--json")
    verdicts = {name: result["verdict"] for name, result in made.json["manifest"]["rehearsal"]["models"].items()}
    assert verdicts == {"dense": "starts", "odd": "not-shown"}
    [refused] = rehearse(made.json["wheel"], rtx, "sample:awq").errors("left-out")
    assert refused["message"].startswith("sample:awq launches Marlin (marlin), and this wheel was made without")


@pytest.mark.parametrize(
    ("profile", "wanted", "message"),
    [
        ("thor", "sample:dense", "is for the x86_64 CPU, and thor is aarch64"),
        ("rtx5090", "sample:dens", "Did you mean 'dense'?"),
        ("rtx5090", "./no-such-folder", "does not exist"),
    ],
)
def test_bad_input_is_refused_before_anything_is_installed(x86_wheel, tmp_path, profile, wanted, message):
    result = kiln("rehearse", x86_wheel, "-p", profile, "-m", wanted, "--cache-dir", tmp_path / "cache")
    assert (result.code, message in result.err) == (2, True)
    assert not (tmp_path / "cache/rehearsals").exists()


FAMILIES = {"fp8": "cutlass_fp8_sm120", "moe-gptq": "marlin_moe", "moe-nvfp4": "fp4_moe_sm120"}


@pytest.fixture(scope="module")
def real(cache, tmp_path_factory):
    """One rehearsal on the official wheel. Each model has heads of a size that shows whose attention was launched."""
    folder = tmp_path_factory.mktemp("real")
    dense = read_samples().model("dense").files["config.json"]
    text = {key: value for key, value in dense.items() if key not in ("architectures", "model_type")}
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [24, 20, 20]}
    tower = {"depth": 2, "hidden_size": 384, "num_heads": 4, "out_hidden_size": 2048, "deepstack_visual_indexes": [0]}
    configs = {
        "vision": {
            "architectures": ["Qwen3VLForConditionalGeneration"],
            "model_type": "qwen3_vl",
            "text_config": text | {"vocab_size": 152000, "head_dim": 128, "rope_parameters": rope},
            "vision_config": tower,
        },
        "embedding": {"architectures": ["BertModel"], "model_type": "bert", "hidden_size": 384},
        "draft": dense | {"head_dim": 64},
        "sentences": dense,
        "own code": dense
        | {"architectures": ["Qwen3ForCausalLM"], "model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}},
        # Its tower drops the images that are all padding, and the patches that a mask hides.
        "masks": {
            "architectures": ["Idefics3ForConditionalGeneration"],
            "model_type": "idefics3",
            "text_config": text | {"model_type": "llama", "vocab_size": 130000},
            "vision_config": {"num_hidden_layers": 2, "image_size": 364, "patch_size": 14, "hidden_size": 1024},
        },
        # Its language part leaves the count of layers to its class, and its processor has tokens of its own.
        "terse": {
            "architectures": ["Mistral3ForConditionalGeneration"],
            "model_type": "mistral3",
            "text_config": {"model_type": "mistral", "architectures": ["MistralForCausalLM"]},
            "vision_config": {"model_type": "pixtral", "num_hidden_layers": 2, "patch_size": 14},
        },
    }
    # The width of its MLP does not suit AWQ, and only the weights say that this is not quantised.
    awq = read_samples().model("awq").files["config.json"]
    configs |= dict.fromkeys(("with headers", "without headers"), awq | {"intermediate_size": 4304})
    for name, config in configs.items():
        write_files(folder / name, {"config.json": json.dumps(config)})
    pooling = [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]
    files = {"modules.json": json.dumps(pooling), "1_Pooling/config.json": '{"pooling_mode_lasttoken": true}'}
    write_files(folder / "sentences", files)
    code = "import transformers\nclass Config(transformers.Qwen3Config):\n    model_type = 'mine'\n"
    write_files(folder / "own code", {"mine.py": code})
    plain = {
        f"model.layers.{layer}.mlp.{name}_proj.weight": "F16" for layer in (0, 1) for name in ("gate", "up", "down")
    }
    write_header(folder / "with headers/model.safetensors", plain | {"model.layers.0.self_attn.o_proj.qweight": "I32"})
    draft = json.dumps({"model": str(folder / "draft"), "num_speculative_tokens": 2})
    models = [
        *open_models([f"sample:{name}" for name in FAMILIES]),
        *(
            replace(open_models([folder / name], ["--trust-remote-code"] * (name == "own code"))[0], name=name)
            for name in configs
            if name != "draft"
        ),
        *open_models(["sample:dense"], ["--dtype", "float16", "-tp", "2", "--speculative-config", draft]),
    ]
    setting = run.Setting(find_profile("rtx5090"), Minor(13, 2), eager=True)
    report = run.rehearse(cache, fetch_named_wheel(cache, "vllm==0.36.0", "x86_64"), setting, models)
    assert report.ok and {*report.models} - {*report.started} == {"without headers"}, report.findings
    return report.model_dump()["models"]


@pytest.mark.release
@pytest.mark.parametrize(
    ("name", "parts"),
    [("vision", ["fa2_head_96"]), ("embedding", ["fa2_head_32"]), ("sample:dense", ["fa2_head_64", "fa2_float16"])],
)
def test_a_tower_an_encoder_a_draft_and_a_data_type_launch_their_own_attention(real, name, parts):
    for part in parts:
        left_out = LeftOut.parse([part])
        assert any(left_out.narrow_to_kernel(kernel["family"], kernel["name"]) for kernel in real[name]["kernels"])


@pytest.mark.release
def test_the_files_beside_the_config_decide_as_they_would_for_vllm(real):
    assert "marlin" in {kernel["family"] for kernel in real["with headers"]["kernels"]}
    assert (real["without headers"]["verdict"], "unchecked" in real["with headers"]) == ("not-shown", False)
    generates = {name for name in real if "sampling" in real[name]["flashinfer"]}
    assert ("own code" in generates, "sentences" in generates, real["terse"]["layers"]) == (True, False, 2)


@pytest.mark.release
def test_a_build_for_a_model_keeps_every_family_that_the_real_engine_launches(real):
    profile = find_profile("rtx5090")
    for name, family in FAMILIES.items():
        launched = real[f"sample:{name}"]["kernels"]
        files = {name: read_samples().model(name).files}
        left_out = choose_parts(files, profile, choose_families(files, profile, vllm="0.36.0")[0])
        assert {"fa2_head_64", "hadacore", "fa2_bfloat16" if "gptq" in name else "fa2_float16"} <= {*left_out.names}
        assert {family, "fa2"} <= {kernel["family"] for kernel in launched}
        assert [kernel for kernel in launched if left_out.narrow_to_kernel(kernel["family"], kernel["name"])] == []
