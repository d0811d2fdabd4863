"""Cutting a model down to one layer of each kind."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_kiln.simulator.shrink import shrink


@pytest.mark.parametrize(
    ("settings", "layers"),
    [
        ({}, 2),
        ({"first_k_dense_replace": 3, "moe_layer_freq": 1}, 4),
        ({"full_attention_interval": 4}, 4),
        ({"hybrid_override_pattern": "M-M-M*" + "M-" * 13}, 6),
        ({"mlp_only_layers": [7]}, 8),
        ({"linear_attn_config": {"full_attn_layers": [4, 8, 12]}}, 5),
        ({"quantization_config": {"ignore": ["lm_head", "model.layers.9.mlp.down_proj"]}}, 10),
        ({"quantization_config": {"ignore": [f"model.layers.{layer}.mlp.gate" for layer in range(32)]}}, 2),
        ({"num_kv_shared_layers": 10}, 32),
    ],
)
def test_it_keeps_the_first_layer_of_each_kind(settings, layers):
    config, kept = shrink({"num_hidden_layers": 32, **settings})
    assert kept == config["num_hidden_layers"] == layers


def test_a_layer_that_only_the_sidecar_singles_out_is_kept():
    schemes = {f"model.layers.{layer}.mlp": {"quant_algo": "FP8" if layer == 5 else "NVFP4"} for layer in range(32)}
    assert shrink({"text_config": {"n_layer": 32}}, {"quantized_layers": schemes}) == (
        {"text_config": {"n_layer": 6}},
        6,
    )


@given(st.lists(st.sampled_from(["full", "sliding", "linear"]), min_size=2, max_size=60))
def test_no_kind_is_lost_and_no_shorter_model_would_do(kinds):
    config, kept = shrink({"num_hidden_layers": len(kinds), "layer_types": kinds, "eos_token_id": [1, 2]})
    assert (config["layer_types"], config["eos_token_id"]) == (kinds[:kept], [1, 2])
    assert set(kinds[:kept]) == set(kinds)
    assert kept == 2 or set(kinds[: kept - 1]) != set(kinds)


JSON = st.recursive(st.none() | st.booleans() | st.integers(-1, 40) | st.text(max_size=9), st.lists, max_leaves=6)
KEYS = st.sampled_from(["num_hidden_layers", "layer_types", "moe_layer_freq", "text_config", "quantization_config"])


@given(st.dictionaries(KEYS, JSON | st.dictionaries(KEYS, JSON)))
def test_any_config_is_shrunk_or_left_for_vllm_to_refuse(config):
    assert shrink(config)[0].keys() == config.keys()
