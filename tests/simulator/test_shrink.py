"""Cutting a model down to one layer of each kind."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_kiln.simulator.shrink import count_fewest_layers, renumber, shrink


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
        ({"linear_attn_config": {"full_attn_layers": [*range(4, 29, 4), 31, 32]}}, 5),
        ({"rope_scaling": {"long_factor": list(range(32))}}, 2),
        ({"num_hash_layers": 3}, 4),
        ({"attn_type_list": [0] * 7 + [1] * 25}, 8),
        ({"moe_layers_enum": "4,5,6"}, 5),
        ({"use_sliding_window": True, "max_window_layers": 20}, 21),
        ({"use_sliding_window": False, "max_window_layers": 20}, 2),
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


def test_a_list_inside_a_table_is_cut_too_unless_that_table_has_layers_of_its_own():
    tower = {"depth": 12, "layer_types": ["full"] * 12}
    config, _ = shrink({"num_hidden_layers": 12, "sparse": {"freq": [0, 0, *[1] * 10]}, "vision_config": tower})
    assert (config["sparse"], config["vision_config"]) == ({"freq": [0, 0, 1]}, tower)


def test_a_list_that_goes_on_over_the_layers_of_token_prediction_keeps_their_entries():
    config, kept = shrink({"num_hidden_layers": 12, "compress_ratios": [0, 0, *[4, 128] * 5, 9]})
    assert (kept, config["compress_ratios"]) == (4, [0, 0, 4, 128, 9])


@pytest.mark.parametrize(
    ("layer_types", "method", "draft", "fewest"),
    [
        (None, "mtp", {}, 2),
        (["sliding"] * 5 + ["full"] * 3, None, {}, 6),
        (None, "eagle3", {}, 7),
        (None, "dflash", {"dflash_config": {"target_layer_ids": [1, 9, 17]}, "eos_token_ids": [99]}, 19),
    ],
)
def test_kinds_that_only_the_class_knows_and_layers_that_a_draft_reads_are_kept(layer_types, method, draft, fewest):
    wanted = count_fewest_layers(layer_types, method, draft)
    assert shrink({"llm_config": {"num_hidden_layers": 32}}, None, wanted)[1] == fewest


def test_the_layer_that_predicts_further_tokens_keeps_its_own_quantisation():
    names = [
        "model.layers.1.mlp",
        "model.layers.4.mlp",
        "model.layers.61*",
        "re:model\\.layers\\.61\\..*",
        "visual.layers.9",
    ]
    assert renumber({"ignore": names}, 61, 4)["ignore"] == [
        *("model.layers.1.mlp", "model.layers.1004.mlp", "model.layers.4*"),
        *("re:model\\.layers\\.4\\..*", "visual.layers.9"),
    ]
