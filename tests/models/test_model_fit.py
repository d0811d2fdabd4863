"""What a model's config says: the families that it needs, whether vLLM can run it, and its size."""

import json
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import kiln

import vllm_kiln
from vllm_kiln.base.errors import InputError
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.models.config import read_model_files
from vllm_kiln.models.fit import check_model_fit, choose_families, choose_parts, find_needed_families
from vllm_kiln.models.selection import find_unused_families
from vllm_kiln.models.size import count_parameters
from vllm_kiln.models.weights import add_up_files, measure_weights

MODELS = Path(__file__).parents[1] / "data/models"
PROFILES = {
    name: find_profile(name) for name in ("thor", "spark", "rtx5090", "ampere", "hopper", "ada", "ampere+rtx5090")
}
EXPERTS = {"num_experts": 8}
INT4, INT8, FP8 = ({"num_bits": bits, "type": kind} for bits, kind in ((4, "int"), (8, "int"), (8, "float")))
NVFP4 = {"num_bits": 4, "type": "float", "group_size": 16}
EVERYTHING_ON_THOR = "marlin marlin_moe hadacore cutlass_fp8_sm100 cutlass_moe_sm100 nvfp4_sm100 fp4_moe_sm100"


def shape(width, inner, layers, heads, shared_heads, vocabulary, **more):
    keys = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
    sizes = dict(zip(keys.split(), (width, inner, layers, heads, shared_heads, vocabulary), strict=True))
    return {"model_type": "any", "hidden_act": "silu", "tie_word_embeddings": False} | sizes | more


LLAMA_8B = shape(4096, 14336, 32, 32, 8, 128256)


def method(name, **settings):
    return {"quantization_config": {"quant_method": name, **settings}}


def compressed(*groups, targets=("Linear",), **settings):
    keyed = {
        f"group_{index}": {"weights": weights, "input_activations": inputs, "targets": list(targets)}
        for index, (weights, inputs) in enumerate(groups)
    }
    return method("compressed-tensors", config_groups=keyed, **settings)


def quark(weights, inputs):
    return method("quark", global_quant_config={"weight": weights, "input_tensors": inputs})


def files_of(config, **sidecars):
    return {"config.json": config} | {f"{name}.json": content for name, content in sidecars.items()}


def kept(profile, files):
    profile = PROFILES[profile]
    return find_needed_families(files, "org/model", profile) & {*find_unused_families(profile, ["none"], ())}


def list_left_out(name, files):
    left_out, _ = choose_families({name: files}, PROFILES["thor"], vllm="0.36.0")
    return choose_parts({name: files}, PROFILES["thor"], left_out).names


def found(profile, files, name="org/model", **options):
    return [(finding.severity, finding.id) for finding in check_model_fit(files, name, PROFILES[profile], **options)]


@pytest.mark.parametrize(
    ("folder", "families", "warning"),
    [
        ("modelopt-mixed", "cutlass_fp8_sm100 cutlass_moe_sm100 marlin marlin_moe", None),
        ("gptq-sidecar", "marlin", "--quantization gptq"),
        ("nvfp4-without-its-sidecar", EVERYTHING_ON_THOR, "Every kernel family is kept"),
        ("moe-mxfp4-weights-only", "fp4_moe_sm100 marlin marlin_moe", None),
    ],
)
def test_resolve_shows_what_a_build_for_a_model_leaves_out(folder, families, warning):
    result = kiln("resolve", "-p", "thor", "--for-model", MODELS / folder, "--json")
    assert set(result.json["left_out"]) == set(EVERYTHING_ON_THOR.split()) - set(families.split())
    assert len(result.json["findings"]) == bool(warning)
    assert warning in result.err if warning else not result.err


def test_several_models_keep_what_any_of_them_needs():
    models = [MODELS / "gptq-sidecar", MODELS / "moe-mxfp4-weights-only/config.json"]
    left_out = ("hadacore", "cutlass_fp8_sm100", "cutlass_moe_sm100", "nvfp4_sm100")
    assert vllm_kiln.resolve("thor", for_model=models).left_out == left_out
    assert "marlin_moe" in vllm_kiln.resolve("thor", for_model=str(models[0])).left_out
    assert vllm_kiln.resolve("thor").left_out == ()
    text = kiln("resolve", "-p", "thor", "--for-model", models[0], "--for-model", models[1]).out
    assert f"left_out: {', '.join(left_out)}\n" in text


@pytest.mark.parametrize(("command", "profile"), [("build", "thor"), ("plan", "spark"), ("resolve", "rtx5090")])
def test_int8_is_refused_on_blackwell_before_anything_is_fetched(tmp_path, command, profile):
    options = [] if command == "resolve" else ["--offline", "--cache-dir", tmp_path]
    result = kiln(command, "-p", profile, "--for-model", MODELS / "int8-w8a8", *options)
    assert (result.code, "cannot run" in result.err, "INT8 W8A8" in result.err) == (2, True, True)


@pytest.mark.parametrize(
    ("profile", "config", "families"),
    [
        ("hopper", compressed((INT8, INT8)), "cutlass_sm90"),
        ("thor", compressed((FP8, FP8), (INT4, None)), "cutlass_fp8_sm100 marlin"),
        ("thor", compressed((NVFP4, NVFP4), transform_config={"config_groups": {}}), "nvfp4_sm100 hadacore"),
        ("thor", compressed((FP8, None)), "marlin"),
        ("thor", compressed(kv_cache_scheme=FP8), ""),
        ("ada", method("fp8"), "cutlass_sm89"),
        ("ada", method("fp8", weight_block_size=[128, 128]), "cutlass_sm89 marlin marlin_fp8"),
        ("ada", compressed((FP8 | {"block_structure": [128, 128]}, FP8)), "cutlass_sm89 marlin marlin_fp8"),
        ("thor", method("fp8", weight_block_size=[128, 128]), "cutlass_fp8_sm100"),
        ("thor", method("fp8", weight_block_size=[32, 32]), "cutlass_fp8_sm100 marlin"),
        ("thor", {"text_config": EXPERTS | method("awq")}, "marlin marlin_moe"),
        ("thor", {"block_configs": [EXPERTS]} | method("awq"), "marlin marlin_moe"),
        ("thor", {"model_type": "mixtral"} | method("awq"), "marlin marlin_moe"),
        ("thor", {"compression_config": compressed((INT4, None))["quantization_config"]}, "marlin"),
        (
            "thor",
            {"model_type": "deepseek_v4"} | method("fp8"),
            "cutlass_fp8_sm100 cutlass_moe_sm100 fp4_moe_sm100 marlin marlin_moe",
        ),
        ("thor", method("fp8", moe_quant_algo="NVFP4"), "cutlass_fp8_sm100 nvfp4_sm100"),
        ("thor", method("modelopt", quant_algo="INT8_PB_WO"), "marlin"),
        ("thor", method("auto-round", bits=4, extra_config={"gate": {"bits": 16, "data_type": "float"}}), "marlin"),
        ("thor", method("auto-round", extra_config={"o": {"bits": 8, "data_type": "fp"}}), "marlin cutlass_fp8_sm100"),
        ("thor", quark({"dtype": "fp8_e4m3"}, {"dtype": "fp8_e4m3"}), "cutlass_fp8_sm100"),
        ("thor", quark([{"dtype": "fp4", "group_size": 16}, {"dtype": "fp8_e4m3"}], [{}]), "nvfp4_sm100 marlin"),
        ("thor", method("torchao"), ""),
    ],
)
def test_each_method_keeps_what_vllm_calls_for_it(profile, config, families):
    assert kept(profile, files_of(config)) == set(families.split())
    assert found(profile, files_of(config)) == []


def test_sidecars_count_as_they_do_in_vllm():
    mixed = method("modelopt", quant_algo="MIXED_PRECISION")
    layers = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "NVFP4"}}}}
    assert kept("thor", files_of(mixed, hf_quant_config=layers)) == {"nvfp4_sm100"}
    assert kept("thor", files_of(method("awq"), hf_quant_config=layers)) == {"marlin"}
    assert found("thor", files_of(method("awq"), quantize_config={"bits": 3})) == []
    [finding] = check_model_fit(files_of({}, quant_config={"w_bit": 4}), "org/model", PROFILES["thor"])
    assert finding.remedy == "Serve it with --quantization awq."


@pytest.mark.parametrize(
    ("config", "why"),
    [
        (method("novel"), "the method 'novel'"),
        (method("modelopt", quant_algo="W4A8_AWQ"), "'W4A8_AWQ'"),
        (method("modelopt", quant_algo="MIXED_PRECISION"), "quantized_layers"),
        (method("compressed-tensors", config_groups={"W4A16": ["Linear"]}), "a form that"),
        ({"quantization": {"bits": 4}}, "no quant_method"),
    ],
)
def test_in_doubt_every_family_is_kept_with_the_reason(config, why):
    assert kept("thor", files_of(config)) == set(EVERYTHING_ON_THOR.split())
    [finding] = check_model_fit(files_of(config), "org/model", PROFILES["thor"])
    assert (finding.severity, why in finding.message) == ("warning", True)


@pytest.mark.parametrize(
    ("config", "refused", "accepted"),
    [
        (compressed((INT8, INT8)), "thor", "ampere"),
        (EXPERTS | compressed((INT8, INT8), ignore=["visual.attn.qkv"]), "thor", "hopper"),
        (quark({"dtype": "int8"}, {"dtype": "int8"}), "spark", "hopper"),
        (quark({"dtype": "fp8_e4m3"}, {"dtype": "fp8_e4m3"}), "ampere", "ada"),
        (compressed((INT4, FP8)), "rtx5090", "hopper"),
        (EXPERTS | compressed((INT4, INT8)), "hopper", None),
        (compressed((FP8, FP8), sparsity_config={"targets": ["Linear"]}), "hopper", None),
        (compressed((INT4 | {"actorder": "group"}, None)), "ampere", None),
        (method("gptq", bits=3), "ampere", None),
        (method("gptq", sym=False), "ampere", None),
        (method("awq", bits=8), "ampere", None),
        ({"index_topk": 512}, "ada", "spark"),
    ],
)
def test_what_vllm_cannot_run_is_an_error(config, refused, accepted):
    assert found(refused, files_of(config)) == [("error", "model-unsupported")]
    assert not accepted or found(accepted, files_of(config)) == []


def test_a_model_that_one_of_two_gpus_runs_is_not_refused():
    int8 = files_of(compressed((INT8, INT8)))
    assert found("ampere+rtx5090", int8) == [("warning", "model-maybe-unsupported")]
    assert kept("ampere+rtx5090", int8) == {"cutlass_int8_sm80"}
    assert kept("ampere+rtx5090", files_of(method("fp8"))) >= {"marlin", "cutlass_fp8_sm120"}


def test_a_refusal_holds_only_for_its_releases():
    reordered = files_of(method("gptq", desc_act=True, group_size=128))
    assert found("ampere", reordered, vllm="0.36.0") == [("error", "model-unsupported")]
    assert found("ampere", reordered, vllm="0.27.1") == []
    assert found("ampere", files_of(method("gptq", desc_act=True, group_size=-1))) == []


@pytest.mark.parametrize("spared", [{"ignore": ["re:.*self_attn.*"]}, {"targets": ["re:.*experts.*"]}])
def test_int8_that_may_be_in_the_experts_alone_is_not_refused(spared):
    config = EXPERTS | compressed((INT8, INT8), **spared)
    assert found("thor", files_of(config)) == [("warning", "model-maybe-unsupported")]


@pytest.mark.parametrize(("inputs", "families"), [(None, {"marlin", "nvfp4_sm100"}), (NVFP4, {"nvfp4_sm100"})])
def test_modelopts_nvfp4_without_activations_keeps_marlin(inputs, families):
    groups = {"group_0": {"weights": NVFP4, "input_activations": inputs}}
    files = files_of(LLAMA_8B | method("modelopt", quant_algo="NVFP4", config_groups=groups))
    assert kept("thor", files) == families
    assert "marlin_e2m1" not in list_left_out("org/model", files)


def test_only_a_config_without_its_weights_is_in_doubt(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    files = read_model_files(tmp_path)
    name = str(tmp_path / "config.json")
    assert found("thor", files, name) == [("warning", "model-unknown-quantisation")]
    assert list_left_out(name, files) == []
    assert "marlin" not in find_needed_families(files, name, PROFILES["thor"], in_doubt=False)
    (tmp_path / "model.safetensors").touch()
    assert "marlin" in list_left_out(name, files)
    assert found("thor", files, name) == []


DEEPSEEK = {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
DEEPSEEK |= {"v_head_dim": 128, "n_routed_experts": 256, "moe_intermediate_size": 2048, "first_k_dense_replace": 3}
GPT2 = {"n_embd": 768, "n_layer": 12, "n_head": 12, "vocab_size": 50257, "activation_function": "gelu_new"}


@pytest.mark.parametrize(
    ("config", "billions"),
    [
        (GPT2, 0.1244),
        (LLAMA_8B, 8.03),
        ({"text_config": shape(4096, 14336, 32, 32, 8, 32000, num_local_experts=8)}, 46.7),
        (shape(2048, 6144, 48, 32, 4, 151936, head_dim=128, num_experts=128, moe_intermediate_size=768), 30.53),
        (shape(7168, 18432, 61, 128, 128, 129280, **DEEPSEEK), 671),
    ],
    ids=["gpt2", "llama-3.1-8b", "mixtral-8x7b", "qwen3-30b-a3b", "deepseek-v3"],
)
def test_the_estimate_is_just_below_the_published_size(config, billions):
    counted = count_parameters(config)
    assert 0.98 < (counted.embeddings + counted.layers) / 1e9 / billions <= 1.001


def test_the_estimate_counts_scales_delta_nets_and_tables_of_ngrams():
    def weigh(config, shared_memory=True):
        return measure_weights(files_of(config), "org/model", {}, None, shared_memory).gib

    assert weigh(LLAMA_8B) == pytest.approx(15.0, abs=0.05)
    assert weigh(LLAMA_8B | compressed((NVFP4, NVFP4))) - weigh(LLAMA_8B | method("awq")) == pytest.approx(0.406, 0.01)
    assert weigh(LLAMA_8B | method("humming", weight_dtype="int3")) == pytest.approx(4.39, 0.01)
    tables = json.loads((MODELS.parent / "setup/models.json").read_text())["ngram-table-fp8"]["config.json"]
    # The checkpoint has 173 GiB, with its vision tower and its layer for drafts.
    assert 0.95 < weigh(tables) / 173 < 1
    assert weigh(tables) - weigh(tables, shared_memory=False) == pytest.approx(47.7, 0.01)


@pytest.mark.parametrize(
    ("sizes", "gib"),
    [
        ({"a-00001-of-00002.safetensors": 3, "a-00002-of-00002.safetensors": 1, "pytorch_model.bin": 4}, 4),
        ({"model.safetensors": 4, "consolidated.safetensors": 4, "adapter_model.safetensors": 1}, 4),
        ({"consolidated.safetensors": 4}, 4),
        ({"pytorch_model.bin": 4, "optimizer.bin": 8}, 4),
        ({"a-00001-of-00002.safetensors": 3}, None),
        ({"model.safetensors": 1e-7}, None),
    ],
)
def test_only_the_files_that_vllm_loads_are_added_up(sizes, gib):
    assert add_up_files({name: size * 2**30 for name, size in sizes.items()}) == gib


@pytest.mark.parametrize(("dtype", "gib"), [("bfloat16", 40), ("float32", 20)])
def test_the_files_sizes_win_over_the_estimate(dtype, gib):
    files = files_of(LLAMA_8B | {"dtype": dtype})
    assert measure_weights(files, "org/model", {"model.safetensors": 40 << 30}, None, False).gib == gib


ODD = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "fp", "float", "8", "FP8"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["bits", "a"]), inner, max_size=2),
    max_leaves=3,
)
SOUND = [
    files_of(LLAMA_8B | DEEPSEEK | config, hf_quant_config={"quantization": {"quant_algo": "FP8"}})
    for config in (
        compressed((INT8, INT8), (NVFP4, None), ignore=["lm_head"], sparsity_config={}),
        method("gptq", bits=4, dynamic={"a": {"bits": 8}}),
        method("modelopt", quant_algo="MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "FP8"}}),
        method("auto-round", bits=4, extra_config={"a": {"data_type": "fp"}}),
        quark({"dtype": "int8"}, {"dtype": "int8"}),
    )
]


@given(st.sampled_from(SOUND), st.data())
def test_any_one_odd_value_gives_an_answer_or_a_clear_error(sound, data):
    files = json.loads(json.dumps(sound))
    tables = list(files.values())
    for table in tables:
        tables += [value for value in table.values() if isinstance(value, dict) and value]
    table, key = data.draw(st.sampled_from([(table, key) for table in tables for key in table]))
    table[key] = data.draw(ODD)
    with suppress(InputError):
        if ("warning", "model-unknown-quantisation") in found("thor", files):
            assert kept("thor", files) == set(EVERYTHING_ON_THOR.split())
        measure_weights(files, "org/model", {}, None, True)
        assert "core" in find_needed_families(files, "org/model", PROFILES["thor"])
