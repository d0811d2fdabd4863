"""The requests that a started engine is given."""

import importlib
from typing import Any

_STEPS = 3
_SAMPLES_A_SECOND = 16000


def _list_batches(engine: Any) -> list[tuple[list[int], Any]]:
    """List the prompts' lengths, and what is asked of them."""
    vllm = importlib.import_module("vllm")
    if engine.model_config.runner_type != "generate":
        tasks = (task for task in engine.get_supported_tasks() if task != "plugin")
        return [(lengths, vllm.PoolingParams(task=task)) for task in tasks for lengths in ([7], [2, 33, 200])]
    # One token more than a batch holds makes the second step a decode.
    longest = engine.vllm_config.scheduler_config.max_num_batched_tokens + 1
    samplings: list[tuple[list[int], dict[str, Any]]] = [
        ([7], {"temperature": 0}),
        ([1, 33, 200], {"temperature": 0.7, "top_k": 20, "top_p": 0.9}),
        ([longest], {"repetition_penalty": 1.1, "logprobs": 2}),
    ]
    return [(lengths, vllm.SamplingParams(detokenize=False, max_tokens=_STEPS, **how)) for lengths, how in samplings]


def _make_prompt(model_config: Any, tokens: list[int]) -> dict[str, Any]:
    prompt = {"prompt_token_ids": tokens[: model_config.max_model_len - _STEPS - 1]}
    if not model_config.is_encoder_decoder:
        return prompt
    silence = (importlib.import_module("numpy").zeros(_SAMPLES_A_SECOND, "float32"), _SAMPLES_A_SECOND)
    return {"encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": silence}}, "decoder_prompt": prompt}


def serve(engine: Any) -> None:
    """No token is ever sampled, so no request would end by itself."""
    for batch, (lengths, asked) in enumerate(_list_batches(engine)):
        names = [f"{batch}-{length}" for length in lengths]
        for name, length in zip(names, lengths, strict=True):
            engine.add_request(name, _make_prompt(engine.model_config, [batch + 1] * length), asked)
        for _ in range(_STEPS):
            engine.step()
        engine.abort_request(names)
