"""The size of a model's weights, estimated from its config. What is in doubt is counted low, or not at all."""

from dataclasses import dataclass
from typing import Any

_TEXT_PARTS = ("thinker_config", "text_config", "llm_config", "language_config")
_UNGATED = ("gelu", "relu", "xielu")
_EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
_EXPERT_WIDTHS = ("moe_intermediate_size", "expert_intermediate_size", "expert_ffn_hidden_size", "moe_ffn_hidden_size")
_MOST_LAYERS = 4096
_LARGEST_NUMBER = 1 << 32
_FEWEST_TABLE_BITS = 8
_LINEAR_HEAD_SIZE = 128
PLAIN_BITS = 16


@dataclass(frozen=True)
class Parameters:
    # Embeddings, which are seldom quantised, and the matrices of the layers.
    embeddings: int
    layers: int
    # Tables of n-grams, which vLLM keeps in the CPU's memory.
    tables: int = 0

    def estimate_gib(self, bits: float, with_tables: bool = True) -> float:
        tables = self.tables * max(bits, _FEWEST_TABLE_BITS) if with_tables else 0
        return (self.embeddings * PLAIN_BITS + self.layers * bits + tables) / 8 / 2**30


def _get_size(config: dict[str, Any], *keys: str) -> int:
    """Take the first of these that is a plausible size, or else 0."""
    return next((size for size in map(config.get, keys) if type(size) is int and 0 < size < _LARGEST_NUMBER), 0)


def _merge_text_parts(config: dict[str, Any]) -> dict[str, Any]:
    for key in _TEXT_PARTS:
        if isinstance(config.get(key), dict):
            config = config | config[key]
    return config


def _count_attention(config: dict[str, Any], width: int) -> int:
    heads = _get_size(config, "num_attention_heads", "n_head", "n_heads")
    if latent := _get_size(config, "kv_lora_rank"):
        key = _get_size(config, "qk_nope_head_dim")
        value = _get_size(config, "v_head_dim")
        queries = heads * (key + _get_size(config, "qk_rope_head_dim"))
        rank = _get_size(config, "q_lora_rank")
        query = rank * (width + queries) if rank else width * queries
        return query + latent * (width + heads * (key + value)) + heads * value * width
    if not heads or _get_size(config, "q_lora_rank", "o_lora_rank"):
        return 0
    shared = _get_size(config, "num_key_value_heads", "num_kv_heads", "multi_query_group_num")
    shared = shared or (1 if config.get("multi_query") else heads)
    return 2 * width * (heads + shared) * (_get_size(config, "head_dim") or width // heads)


def _count_linear_layers(config: dict[str, Any], layers: int) -> int:
    if isinstance(kinds := config.get("layer_types"), list):
        return min(layers, kinds.count("linear_attention"))
    return layers - layers // (_get_size(config, "full_attention_interval") or 1)


def _count_mixers(config: dict[str, Any], width: int, layers: int) -> int:
    """Count the attention of all layers, of which some may be gated delta nets."""
    keys, values = (
        _get_size(config, f"linear_num_{kind}_heads")
        * (_get_size(config, f"linear_{kind}_head_dim") or _LINEAR_HEAD_SIZE)
        for kind in ("key", "value")
    )
    linear = _count_linear_layers(config, layers) if values else 0
    return linear * width * (2 * keys + 3 * values) + (layers - linear) * _count_attention(config, width)


def _count_tables(config: dict[str, Any]) -> int:
    layers = len(config["ple_layer_ids"]) if isinstance(config.get("ple_layer_ids"), list) else 0
    return layers * _get_size(config, "ngram_vocab_size_base") * _get_size(config, "ple_embed_dim")


def _count_expert_layers(config: dict[str, Any], layers: int) -> int:
    for key in ("moe_layer_freq", "mlp_layer_types"):
        if isinstance(config.get(key), list):
            return min(layers, sum(kind not in (0, "dense") for kind in config[key]))
    if isinstance(config.get("moe_layers"), list):
        return min(layers, len(config["moe_layers"]))
    steps = ("decoder_sparse_step", "moe_layer_freq", "interleave_moe_layer_step", "expert_layer_period")
    dense = _get_size(config, "first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
    dense += len(config["mlp_only_layers"]) if isinstance(config.get("mlp_only_layers"), list) else 0
    return max(layers - dense, 0) // (_get_size(config, *steps, "moe_layer_interval") or 1)


def _count_layers(config: dict[str, Any], experts: int) -> tuple[int, int, int]:
    """Count the layers that have attention, a dense MLP and experts."""
    # In Nemotron-H, a layer has only one of the three, or Mamba.
    if isinstance(pattern := config.get("hybrid_override_pattern"), str):
        return pattern.count("*") + pattern.count("M"), pattern.count("-"), pattern.count("E")
    if isinstance(kinds := config.get("layers_block_type"), list) and {"mlp", "moe"} & set(map(str, kinds)):
        return kinds.count("attention") + kinds.count("mamba"), kinds.count("mlp"), kinds.count("moe")
    layers = _get_size(config, "num_hidden_layers", "n_layer", "num_layers", "n_layers")
    sparse = _count_expert_layers(config, layers) if experts else 0
    return layers, layers - sparse, sparse


def count_parameters(config: dict[str, Any]) -> Parameters | None:
    """Count those of the language model alone, or give None if the config does not give its shape."""
    config = _merge_text_parts(config)
    width = _get_size(config, "hidden_size", "n_embd", "d_model")
    experts = _get_size(config, *_EXPERT_COUNTS)
    attention, dense, sparse = _count_layers(config, experts)
    # With block_configs, each layer has a shape of its own.
    if not width or not 0 < attention <= _MOST_LAYERS or "block_configs" in config:
        return None
    activation = str(config.get("mlp_hidden_act") or config.get("hidden_act") or config.get("activation_function"))
    gated = "gemma" in str(config.get("model_type")) or not (activation == "None" or activation.startswith(_UNGATED))
    matrices = 3 if gated or (experts and activation == "None") else 2
    inner = _get_size(config, "intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size")
    # The first Qwen gives the width of its gate and up projections together.
    inner = inner * 3 // 4 if config.get("model_type") == "qwen" else inner
    expert = _get_size(config, "moe_latent_size", "routed_expert_hidden_size") or width
    expert *= _get_size(config, *_EXPERT_WIDTHS) or inner
    feed_forward = matrices * (dense * width * (inner or 4 * width) + sparse * experts * expert)
    tables = 2 if config.get("tie_word_embeddings") is False else 1
    embeddings = tables * width * _get_size(config, "vocab_size", "padded_vocab_size")
    return Parameters(embeddings, _count_mixers(config, width, attention) + feed_forward, _count_tables(config))


def estimate_kv_cache_gib(config: dict[str, Any]) -> float | None:
    """Estimate the KV cache for one whole context. This is counted high: as if every layer had plain attention."""
    config = _merge_text_parts(config)
    heads = _get_size(config, "num_attention_heads", "n_head", "n_heads", "decoder_attention_heads")
    if not heads:
        return None
    head_size = _get_size(config, "head_dim") or _get_size(config, "hidden_size", "n_embd", "d_model") // heads
    token = 2 * (_get_size(config, "num_key_value_heads") or heads) * head_size * _count_layers(config, 0)[0]
    context = _get_size(config, "max_position_embeddings", "n_positions", "seq_length", "max_target_positions")
    return token * context * PLAIN_BITS / 8 / 2**30 or None


def estimate_state_gib(config: dict[str, Any]) -> float:
    """Estimate what one request keeps in layers of Mamba or linear attention. This is counted high: in float32."""
    config = _merge_text_parts(config)
    layers = _get_size(config, "num_hidden_layers", "n_layer")
    if heads := _get_size(config, "linear_num_value_heads"):
        key, value = (_get_size(config, f"linear_{kind}_head_dim") or _LINEAR_HEAD_SIZE for kind in ("key", "value"))
        values = _count_linear_layers(config, layers) * heads * key * value
    elif isinstance(linear := config.get("linear_attn_config"), dict):
        values = layers * _get_size(linear, "num_heads") * _get_size(linear, "head_dim") ** 2
    else:
        kinds = config.get("hybrid_override_pattern") or config.get("layers_block_type") or config.get("layer_types")
        mamba = sum(kind in ("M", "mamba") for kind in kinds) if isinstance(kinds, str | list) else 0
        inner = _get_size(config, "mamba_num_heads", "mamba_n_heads") * _get_size(
            config, "mamba_head_dim", "mamba_d_head"
        )
        inner = inner or _get_size(config, "mamba_expand", "expand") * _get_size(config, "hidden_size")
        values = (mamba or layers) * inner * _get_size(config, "ssm_state_size", "mamba_d_state", "state_size")
    return values * 4 / 2**30


def can_split_heads(config: dict[str, Any], gpus: int) -> bool:
    """Say whether tensor parallelism can share the heads among so many GPUs."""
    config = _merge_text_parts(config)
    shared = _get_size(config, "num_key_value_heads") or gpus
    heads = _get_size(config, "num_attention_heads", "n_head", "n_heads")
    # Other numbers seldom divide the vocabulary and the widths as well.
    return gpus.bit_count() == 1 and heads % gpus == 0 and (shared % gpus == 0 or gpus % shared == 0)


def get_expert_width(config: dict[str, Any]) -> int:
    config = _merge_text_parts(config)
    return _get_size(config, *_EXPERT_WIDTHS, "intermediate_size") if _get_size(config, *_EXPERT_COUNTS) else 0
