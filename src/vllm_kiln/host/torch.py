"""The GPUs that an environment's torch has code for."""

import re
from collections.abc import Sequence

from vllm_kiln.base.values import Minor
from vllm_kiln.host.environment import Environment
from vllm_kiln.policy.arch import ORIN, ORIN_JOINS_AMPERE, Arch, Status

ARCH_HEADER = "torch/include/ATen/cuda/CUDAConfig.h"
# How a message says that torch has no machine code for a GPU.
LACKS = {Status.JIT: "only PTX, which is slow to start,", Status.ABSENT: "no code"}


def read_torch_codes(environment: Environment) -> list[str]:
    """List torch's codes, such as `sm_90` and `compute_90`. There are none if its files do not record them."""
    text = environment.read(ARCH_HEADER)
    return list(dict.fromkeys(re.findall(r"\b(?:code=\[?|,)((?:sm|compute)_\d{2,3}[af]?)\b", text)))


def judge_torch_codes(codes: Sequence[str], gpu: Arch, cuda: Minor, driver: Minor | None) -> Status:
    sass = [Arch.parse(code) for code in codes if code.startswith("sm")]
    ptx = [Arch.parse(code) for code in codes if code.startswith("compute")]
    # From CUDA 13.2, PyTorch serves Orin with its sm_80 code.
    shared = gpu.capability == ORIN and cuda >= ORIN_JOINS_AMPERE and Arch(8, 0) in sass
    if shared or any(arch.rate_sass_on(gpu) != Status.ABSENT for arch in sass):
        return Status.COMPATIBLE
    jit = any(arch.rate_ptx_on(gpu) == Status.JIT for arch in ptx) and (driver is None or cuda <= driver)
    return Status.JIT if jit else Status.ABSENT
