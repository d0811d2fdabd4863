"""One start of the engine. Its answer says how far it came, since that decides what a stop is blamed on."""

import importlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import options as serve_options
from . import stand_ins
from .batches import serve
from .processor import make_up_missing_files
from .values import computing_small_tensors

Table = dict[str, Any]


class Built(BaseException):
    """The model's layers were built, which is as far as this start was to go."""


def _watch_towers(model: Any, answer: Table) -> None:
    embed = model.embed_multimodal

    def embed_with_values(*arguments: object, **options: object) -> object:
        with computing_small_tensors(media=(arguments, options)):
            embeddings = embed(*arguments, **options)
        answer["tower_ran"] = True
        return embeddings

    model.embed_multimodal = embed_with_values


def _watch_loading(answer: Table, stops_when_built: bool) -> None:
    loader = importlib.import_module("vllm.model_executor.model_loader").DummyModelLoader
    load_model = loader.load_model
    load_weights = loader.load_weights

    def load_with_values(*arguments: object, **options: object) -> object:
        answer["stage"] = "building"
        with computing_small_tensors():
            model = load_model(*arguments, **options)
        answer["stage"] = "starting"
        if hasattr(model, "embed_multimodal"):
            _watch_towers(model, answer)
        return model

    def note_and_load(*arguments: object, **options: object) -> object:
        answer["stage"] = "starting"
        if stops_when_built:
            raise Built
        return load_weights(*arguments, **options)

    loader.load_model = load_with_values
    loader.load_weights = note_and_load


def _configure(options: Any, answer: Table) -> tuple[Any, Any]:
    answer["stage"] = "configuring"
    usage = importlib.import_module("vllm.v1.engine.llm_engine").UsageContext.OPENAI_API_SERVER
    return serve_options.make_engine_arguments(options).create_engine_config(usage), usage


def _read_model(options: Any, ask: Callable[[Table], Table], job: Table, answer: Table) -> None:
    """Have vLLM read the whole config, tell vllm-kiln what it found, and take the files that come back."""
    whole = serve_options.make_engine_arguments(options).create_model_config()
    wanted = serve_options.list_wanted_media(whole)
    answer["has_towers"] = bool(wanted)
    media = wanted if job["towers"] else []
    speculation = serve_options.read_speculation(options)
    layers = {"layers": "num_hidden_layers", "layer_types": "layer_types"}
    facts = {key: getattr(whole.hf_text_config, name, None) for key, name in layers.items()}
    files = ask({"speculation": speculation, "needs_processor": bool(media), **facts})
    answer["stage"] = "preparing"
    options.model = files["model"]
    serve_options.use_draft(options, files["draft"])
    if media and make_up_missing_files(Path(options.model), whole, job["tokens"]):
        answer["made_up_processor"] = True
        # One tower takes both, and a video needs more of the processor's true settings.
        media = [kind for kind in media if kind != "video" or "image" not in media]
    if whole.is_multimodal_model:
        serve_options.limit_media(options, media)
    if not job["as_given"]:
        if serve_options.SIZES in answer["put_back"]:
            _configure(options, answer)
        serve_options.shorten(options, whole)


def start(parser: Any, job: Table, ask: Callable[[Table], Table], answer: Table) -> None:
    options = serve_options.parse(parser, job["model"], job["options"], job["cwd"])
    answer["stage"] = "preparing"
    answer["put_back"] = serve_options.put_back(parser, options)
    if options.trust_remote_code and not ask({"trusts_code": True})["has_code"]:
        options.trust_remote_code = False
        answer["put_back"][serve_options.OWN_CODE] = ["--trust-remote-code"]
    options.enforce_eager |= job["eager"]
    if job["quantization"] and not options.quantization:
        options.quantization = job["quantization"]
        answer["put_back"]["a start without the option that it needs"] = [f"--quantization {options.quantization}"]
    stand_ins.lend_headers(lambda folder: ask({"headers_of": folder})["headers"], answer)
    stand_ins.inspect_models_here()
    stand_ins.avoid_cudnn_in_torch()
    stand_ins.tune_no_further()
    stand_ins.share_triton_kernels(job["triton_cache"])
    stand_ins.clear_new_tensors()
    stand_ins.note_flashinfer_builds(answer["flashinfer"], answer["recipes"] if job["recipes"] else None)
    _watch_loading(answer, job["as_given"])
    answer["stage"] = "reading"
    _read_model(options, ask, job, answer)
    config, usage = _configure(options, answer)
    engines = importlib.import_module("vllm.v1.engine.llm_engine")
    answer["stage"] = "starting"
    with suppress(Built):
        engine = engines.LLMEngine.from_vllm_config(config, usage, disable_log_stats=True)
        answer["stage"] = "serving"
        serve(engine)
        answer["stage"] = "done"
