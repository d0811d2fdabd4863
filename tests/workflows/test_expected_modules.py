"""The modules that `setup` expects, against those that rehearsals of vLLM 0.36.0 asked for on an RTX 5090."""

import json
from pathlib import Path

import pytest

from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.models.options import ServeOptions
from vllm_kiln.workflows.setup.line import ServeLine, Wanted
from vllm_kiln.workflows.setup.modules import expect_modules

MODELS = json.loads((Path(__file__).parents[1] / "data/setup/models.json").read_text())
MODELS["plain-moe"] = {"config.json": MODELS["Qwen--Qwen3-30B-A3B-FP8"]["config.json"] | {"quantization_config": None}}


def expect(name, options="", card="rtx5090"):
    line = ServeLine(Wanted(name, MODELS[name]), ServeOptions.parse(options.split()))
    return expect_modules(line, find_profile(card))


@pytest.mark.parametrize(
    ("name", "options", "rehearsed"),
    [
        ("Qwen--Qwen3-0.6B", "", 3),
        ("Qwen--Qwen3-30B-A3B-FP8", "", 3),
        ("Qwen--Qwen3.5-27B", "", 15),
        ("deepseek-ai--DeepSeek-V4-Flash", "--kv-cache-dtype fp8", 17),
        ("nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4", "", 134),
        ("nvidia--Qwen3.6-35B-A3B-NVFP4", "--kv-cache-dtype fp8 --moe-backend marlin", 59),
        ("openai--gpt-oss-20b", "", 29),
        ("plain-moe", "", 104),
    ],
)
def test_it_expects_as_many_units_as_a_rehearsal_asked_for(name, options, rehearsed):
    assert sum(expect(name, options).values()) == rehearsed


def test_the_options_and_the_gpu_decide():
    assert expect("plain-moe", "--moe-backend triton") == expect("plain-moe", card="rtx3090") == {"sampling": 3}
    assert "batch_prefill" in expect("Qwen--Qwen3-0.6B", "--kv-cache-dtype fp8_e4m3")
    assert "batch_prefill" in expect("Qwen--Qwen3-0.6B", "--attention-backend FLASHINFER")
    assert "batch_prefill" not in expect("nvidia--MiniMax-M2.7-NVFP4", "--kv-cache-dtype bfloat16")
