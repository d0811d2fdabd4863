"""An engine that launches the toy's kernels. A model's config can ask it to misbehave."""

import ctypes
import json
import subprocess
from pathlib import Path
from types import SimpleNamespace

SamplingParams = dict


class LLM:
    def __init__(self, model, max_model_len, **_):
        import torch

        self.torch, self.llm_engine, self.model_config = torch, self, SimpleNamespace(max_model_len=max_model_len)
        self.config = json.loads(Path(model, "config.json").read_text())
        self.kernels = ctypes.CDLL(Path(__file__).with_name("_C.abi3.so"))
        if command := self.config.get("toy_runs"):
            subprocess.run(command)
        if call := self.config.get("toy_calls"):
            getattr(ctypes.CDLL("libcuda.so.1"), call)()
        if count := self.config.get("toy_reads_back"):
            lengths = torch.full((count,), 7).cuda()
            freed = torch.full((count,), 1 << 40).cuda().data_ptr()
            computed = lengths + 1
            raise ValueError(computed.data_ptr() == freed, set(computed.tolist()), set(lengths.tolist()))

    def step(self):
        self.kernels.norm_rows(self.config.get("toy_shared_bytes", 0))
        if "quantization_config" in self.config:
            self.kernels.marlin_gemm()
        # Like vLLM, it leaves it to torch to notice a launch that failed.
        self.torch.ones(9, device="cuda").cumsum(0)

    def add_request(self, *_):
        pass

    def abort_request(self, _):
        pass
