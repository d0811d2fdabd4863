"""Stands in for the way from the options of `vllm serve` to an engine."""

import json
import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

from .engine import LLM
from .model_executor import DummyModelLoader

UsageContext = SimpleNamespace(OPENAI_API_SERVER="serve")
sys.modules |= dict.fromkeys((f"{__name__}.engine", f"{__name__}.engine.llm_engine"), sys.modules[__name__])


def read_config(folder):
    return json.loads(Path(folder, "config.json").read_text())


class EngineArgs(SimpleNamespace):
    @classmethod
    def from_cli_args(cls, options):
        return cls(**vars(options))

    def create_model_config(self):
        if read_config(self.model).get("model_type") == "unheard_of":
            raise ValueError("Model architectures ['UnheardOf'] are not supported for now.")
        # Like some parts of vLLM, it does not ask before it runs what it finds.
        for code in Path(self.model).glob("*.py"):
            runpy.run_path(str(code))
        if "auto_map" in read_config(self.model) and not self.trust_remote_code:
            raise ValueError("Please pass the argument `trust_remote_code=True` to allow custom code to be run.")
        flags = {"is_multimodal_model": False, "is_encoder_decoder": False}
        return SimpleNamespace(max_model_len=4096, runner_type="generate", hf_text_config=None, **flags)

    def create_engine_config(self, _):
        if (self.max_num_seqs or 0) > 1000:
            raise ValueError("max_num_seqs is too large.")
        if self.chat_template:
            Path(self.chat_template).read_text()
        if module := read_config(self.model).get("toy_imports"):
            __import__(module)
        return self


class LLMEngine(LLM):
    @classmethod
    def from_vllm_config(cls, options, *_, **__):
        config = read_config(options.model)
        DummyModelLoader().load_model(config)
        draft = read_config(options.speculative_config["model"]) if options.speculative_config else {}
        if config.get("toy_tells"):
            told = (options.dtype, options.tensor_parallel_size, draft.get("num_hidden_layers"))
            raise RuntimeError(*told, os.environ.get("VLLM_TOY"), os.getppid())
        engine = cls(options.model, options.max_model_len)
        engine.config = draft | engine.config
        engine.model_config = options.create_model_config()
        engine.vllm_config = SimpleNamespace(scheduler_config=options)
        return engine
