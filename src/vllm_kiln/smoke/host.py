"""The user's Python, its torch and its GPU, and the profile that fits them."""

from functools import partial
from pathlib import Path

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.base.values import Frozen, MinorField
from vllm_kiln.gpus.matching import fit_profile
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.policy.arch import ArchField
from vllm_kiln.smoke.child import ask

_PROBE_SECONDS = 300
_CUDA_TORCH = "Give --python an environment with a CUDA build of torch, the one that the wheel requires."
_PROBLEMS = {
    "no-torch": ("{python} cannot import torch: {detail}.", _CUDA_TORCH),
    "cpu-torch": ("The torch of {python} is {detail}, which is built without CUDA.", _CUDA_TORCH),
    "no-gpu": (
        "The torch of {python} finds no GPU: {detail}.",
        "Check nvidia-smi and CUDA_VISIBLE_DEVICES. `vllm-kiln verify` checks a wheel without a GPU.",
    ),
}


class TorchGpu(Frozen):
    name: str
    capability: ArchField
    torch: str
    torch_cuda: MinorField


class Host(Frozen):
    python: Path
    gpu: TorchGpu
    vllm_site: Path | None


def probe_host(python: Path) -> Host:
    reply = ask(python, {}, _PROBE_SECONDS)
    if reply.answer is None:
        message = "\n".join((f"Asked for its torch and GPU, {python} {reply.ending}.", *reply.last_lines))
        raise InputError(message, "Check that it is Python 3.10 or newer, and that torch imports in it.")
    if problem := reply.answer.get("problem"):
        message, remedy = _PROBLEMS[problem]
        raise InputError(message.format(python=python, detail=reply.answer["detail"].strip().rstrip(".")), remedy)
    return Host(python=python, **reply.answer)


def choose_profile(gpu: TorchGpu, wanted: Profile | None) -> Profile:
    """Refuse another GPU's profile: vLLM would run this GPU's kernels under the other's family names."""
    capability = gpu.capability.capability
    if wanted:
        profile = wanted.find_member(gpu.capability)
    else:
        # torch's CUDA tells one JetPack from another. Where none has it, the GPU alone decides.
        fit = partial(fit_profile, gpu.capability, get_host_cpu())
        profile = fit(gpu.torch_cuda) or fit(None)
    if not profile:
        lack = "no shipped profile is for that"
        if wanted:
            lack = f"the profile {wanted.name} is for {' and '.join(str(member.gpu) for member in wanted.members)}"
        raise InputError(
            f"{gpu.name} has compute capability {capability}, and {lack}.",
            f'Give --profile a profile or TOML file with gpu = "{capability}", '
            "or choose another GPU with CUDA_VISIBLE_DEVICES.",
        )
    return profile
