"""What vLLM knows and refuses, in some releases or on some GPUs."""

from dataclasses import dataclass

from vllm_kiln.policy.arch import Arch
from vllm_kiln.policy.families import covers

_OTHER_COPY = "Choose an AWQ or FP8 copy of the model"


@dataclass(frozen=True)
class Limit:
    reason: str
    remedy: str = f"{_OTHER_COPY}."
    # Compute capabilities and releases in which vLLM's source was seen to refuse it. Empty means all.
    gpus: str = ""
    releases: str = ""
    # False if the config may spare all the layers that it concerns.
    certain: bool = True

    def applies(self, gpu: Arch, vllm: str) -> bool:
        return covers(self.gpus, str(gpu.capability)) and covers(self.releases, vllm)


INT8_LINEAR = Limit(
    "the kernel that it picks for INT8 W8A8 does not exist from compute capability 10.0",
    "Choose an FP8, NVFP4 or AWQ copy of the model.",
    gpus=">=10",
)
W4A8_FP8_LINEAR = Limit("it runs INT4 weights with FP8 activations on Hopper only", gpus="!=9.0", releases=">=0.22")
W4A8_INT8_EXPERTS = Limit("it runs experts with INT4 weights and INT8 activations on CPUs only", releases=">=0.36")
QUARK_FP8_LINEAR = Limit("it needs compute capability 8.9 for Quark's FP8", gpus="<8.9")
SPARSITY = Limit("it no longer runs compressed-tensors' sparse weights", releases=">=0.22")
AWQ_BITS = Limit("it runs AWQ with 4 bits only", "Choose a 4-bit copy of the model.", releases=">=0.22")
GPTQ_TYPE = Limit("it runs GPTQ only if that is symmetric, with 4 or 8 bits", releases=">=0.22")
GPTQ_ACT_ORDER = Limit(
    "it no longer runs grouped GPTQ with activation order (desc_act)",
    f"{_OTHER_COPY}, a GPTQ copy without desc_act, or --vllm 0.27.1.",
    releases=">=0.33",
)
# From 0.35 it is the compressed-tensors package that refuses.
GROUP_ACT_ORDER = Limit(
    "it no longer runs compressed-tensors with activation order by group (actorder)", releases=">=0.33"
)
SPARSE_ATTENTION = Limit("it has no sparse attention before compute capability 9.0", "Choose another model.", "<9.0")
