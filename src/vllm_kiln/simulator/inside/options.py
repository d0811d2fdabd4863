"""The options of `vllm serve`: read by vLLM's own parser, and then changed where one simulated GPU needs that."""

import copy
import importlib
import os
import re
from argparse import Namespace
from contextlib import chdir
from pathlib import Path
from typing import Any, NoReturn

# Options that go back to their defaults, by what is therefore not checked.
SEVERAL_GPUS = "the work of several GPUs"
OWN_CODE = "the model's own Python code, which is not beside its config"
OTHER_CONFIG = "another config than the model's config.json"
_PUT_BACK = {
    SEVERAL_GPUS: r"(?!.*parallel_draft).*(parallel|distributed|all2all|eplb|dbo|ubatch|elastic_ep).*|nnodes|node_rank",
    "the loading of weights": r"load_format|model_loader_extra_config|download_dir|lora_modules",
    OTHER_CONFIG: r"hf_config_path|config_format|(code_)?revision",
    "what leaves the GPU": r".*(transfer_config|events_config|offload).*|otlp_.*|collect_.*traces|profiler_config",
    "the handling of text": r"tokenizer(_mode|_revision)?|reasoning_(parser.*|config)",
}
# With these values, nothing is set aside.
_AS_REHEARSED = (("load_format", "dummy"), ("config_format", "hf"), ("revision", "main"))
# vLLM checks these, and then starts with smaller ones.
SIZES = "a start with the sizes that were asked for"
_SIZES = r"max_(model_len|num_seqs|num_batched_tokens)|gpu_memory_utilization|kv_cache_memory_bytes|limit_mm_per_prompt"
_NAMES_FILE = r".*_(config|path|template|file|dir)"
_TEXT_BATCH_TOKENS = 1024
# An image, a sound or a text to embed must fit in one batch.
_WHOLE_BATCH_TOKENS = 4096
_MOST_REQUESTS = 8
_SMALL = {"count": 1, "width": 448, "height": 448}
_MEDIA = {"image": _SMALL, "video": _SMALL | {"num_frames": 2}, "audio": 1}


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def make_parser() -> Any:
    serve = importlib.import_module("vllm.entrypoints.cli.serve")
    parser = serve.make_arg_parser(serve.FlexibleArgumentParser())
    parser.error = _refuse
    return parser


def _check_parsers(options: Namespace) -> None:
    """Have the API server check the names of its parsers, unless a file of the user's would bring one."""
    given = {name for name, value in vars(options).items() if value}
    if given & {"enable_auto_tool_choice", "reasoning_parser"} and not any(
        name.endswith("parser_plugin") for name in given
    ):
        checked = copy.deepcopy(options)
        checked.structured_outputs_config.reasoning_parser = options.reasoning_parser
        importlib.import_module("vllm.entrypoints.openai.api_server").validate_api_server_args(checked)


def parse(parser: Any, model: str, words: list[str], folder: str) -> Namespace:
    """Parse them in the user's folder, since they may name files there."""
    with chdir(folder):
        options: Namespace = parser.parse_args([model, *words])
        importlib.import_module("vllm.entrypoints.cli.serve").validate_parsed_serve_args(options)
        for name, value in vars(options).items():
            is_given = isinstance(value, str) and value != parser.get_default(name)
            if is_given and re.fullmatch(_NAMES_FILE, name) and os.path.lexists(value):
                setattr(options, name, str(Path(value).absolute()))
    _check_parsers(options)
    if options.gpu_memory_utilization is not None and not 0 < float(options.gpu_memory_utilization) <= 1:
        _refuse("--gpu-memory-utilization must be above 0, and at most 1.")
    options.model = model
    return options


def put_back(parser: Any, options: Namespace) -> dict[str, list[str]]:
    """Put back what cannot be rehearsed, and name those options."""
    changed: dict[str, list[str]] = {}
    for name, default in vars(parser.parse_args([])).items():
        topic = next((topic for topic, names in _PUT_BACK.items() if re.fullmatch(names, name)), None)
        value = getattr(options, name)
        if value != default and (name, value) not in _AS_REHEARSED and (topic or re.fullmatch(_SIZES, name)):
            changed.setdefault(topic or SIZES, []).append("--" + name.replace("_", "-"))
        if topic:
            setattr(options, name, default)
    if read_speculation(options).keys() & {"revision", "code_revision"}:
        changed.setdefault(OTHER_CONFIG, []).append("the draft's revision")
    options.load_format = "dummy"
    options.hf_token = None
    options.skip_tokenizer_init = True
    # A GPU that shares the RAM is asked how much of this machine's is free.
    options.gpu_memory_utilization = 0.02
    options.kv_cache_memory_bytes = 2 << 30
    return changed


def read_speculation(options: Namespace) -> dict[str, Any]:
    short = {key: getattr(options, f"spec_{key}", None) for key in ("model", "method")}
    return {key: value for key, value in short.items() if value} | (options.speculative_config or {})


def use_draft(options: Namespace, folder: str | None) -> None:
    if folder and getattr(options, "spec_model", None):
        options.spec_model = folder
    elif folder:
        options.speculative_config["model"] = folder
    for key in list(options.speculative_config or ()):
        if re.search("tensor.parallel|load.config|revision", key):
            del options.speculative_config[key]


def shorten(options: Namespace, model_config: Any) -> None:
    """Ask for few requests and a short context, since each size that a GPU may meet takes time to prepare."""
    generates = model_config.runner_type == "generate"
    is_text = generates and not model_config.is_multimodal_model
    batch = min(_TEXT_BATCH_TOKENS, model_config.max_model_len // 2) if is_text else _WHOLE_BATCH_TOKENS
    options.max_model_len = min(model_config.max_model_len, 2 * batch if generates else batch)
    is_chunked = options.enable_chunked_prefill is not False
    options.max_num_batched_tokens = batch if is_chunked else max(batch, options.max_model_len)
    options.max_num_seqs = min(options.max_num_seqs or _MOST_REQUESTS, _MOST_REQUESTS)


def list_wanted_media(model_config: Any) -> list[str]:
    if not model_config.is_multimodal_model:
        return []
    return [kind for kind in _MEDIA if model_config.multimodal_config.get_limit_per_prompt(kind)]


def limit_media(options: Namespace, kinds: list[str]) -> None:
    """Have vLLM try one small item of each of these kinds as it starts, and none of any other."""
    options.limit_mm_per_prompt = {kind: limit if kind in kinds else 0 for kind, limit in _MEDIA.items()}
    options.skip_mm_profiling = False
    options.skip_tokenizer_init = not kinds


def make_engine_arguments(options: Namespace) -> Any:
    # vLLM writes into the tables that it is given.
    return importlib.import_module("vllm.v1.engine.llm_engine").EngineArgs.from_cli_args(copy.deepcopy(options))
