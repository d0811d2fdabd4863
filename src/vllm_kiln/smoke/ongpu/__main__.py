"""Answers the request in one JSON file with another: what GPU there is, or how one case went."""

import importlib.metadata
import json
import sys
from pathlib import Path
from typing import Any


def describe_gpu() -> dict[str, Any]:
    try:
        from .harness import torch
    except (ImportError, OSError) as error:
        return {"problem": "no-torch", "detail": str(error)}
    if not torch.version.cuda:
        return {"problem": "cpu-torch", "detail": torch.__version__}
    try:
        device = torch.cuda.get_device_properties(0)
    except (RuntimeError, AssertionError) as error:
        return {"problem": "no-gpu", "detail": str(error).partition("\n")[0]}
    gpu = {"name": device.name, "capability": f"{device.major}.{device.minor}"}
    versions = {"torch": torch.__version__, "torch_cuda": torch.version.cuda}
    sites = [str(found.locate_file("")) for found in importlib.metadata.distributions(name="vllm")]
    return {"gpu": gpu | versions, "vllm_site": sites[0] if sites else None}


def answer(request: dict[str, Any]) -> dict[str, Any]:
    if "case" not in request:
        return describe_gpu()
    from .cases import run_case

    return run_case(**request)


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(answer(json.loads(Path(sys.argv[1]).read_bytes()))))
