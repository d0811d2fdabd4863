"""Stands in for vLLM's loader of dummy weights."""

import sys

sys.modules[f"{__name__}.model_loader"] = sys.modules[__name__]


class DummyModelLoader:
    def load_model(self, config):
        if config["num_hidden_layers"] < config.get("toy_needs_layers", 0):
            raise ValueError("Too few layers.")
        self.load_weights(config)

    def load_weights(self, config):
        if config.get("toy_checks_weights"):
            import torch

            scales = torch.empty(3, device="cuda").uniform_(-1, 2)
            large = torch.empty(1 << 20, device="cuda")
            chosen = torch.empty(4, 1 << 18, device="cuda")[torch.arange(4, device="cuda") > 0]
            raise RuntimeError(torch.unique(scales * 2).tolist(), bool(large.isfinite().all()), len(chosen))
