"""The user's Python, its torch and its GPU, and the profile that fits them."""

import os
import re
import shutil
from pathlib import Path

from vllm_kiln.errors import InputError
from vllm_kiln.files import user_path
from vllm_kiln.model import Frozen, MinorField
from vllm_kiln.smoke.child import ask
from vllm_kiln.targets.arch import ArchField
from vllm_kiln.targets.profile import Profile, builtin_profiles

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


class Gpu(Frozen):
    name: str
    capability: ArchField
    torch: str
    torch_cuda: MinorField


class Host(Frozen):
    python: Path
    gpu: Gpu
    vllm_site: Path | None


def python_of(environment: Path) -> Path | None:
    """Given an environment's python, folder or site-packages. Links stay: a venv's python is one."""
    path = user_path(environment).absolute()
    if path.is_file():
        return path if re.fullmatch(r"python[\d.]*", path.name) else None
    prefixes = (path, *path.parents[2:4]) if path.name.endswith("-packages") else (path,)
    pythons = (prefix / "bin" / name for prefix in prefixes for name in ("python", "python3"))
    return next((python for python in pythons if python.is_file()), None)


def find_python(given: Path | None, subject: Path | None) -> Path:
    """`--python`, or that of the environment under test, or the active one."""
    if given:
        found = python_of(given) or shutil.which(user_path(given))
        if not found:
            raise InputError(f"{given} is not a Python or an environment.", _CUDA_TORCH)
        return Path(found).absolute()
    active = os.environ.get("VIRTUAL_ENV")
    found = (subject and python_of(subject)) or (active and python_of(Path(active))) or shutil.which("python3")
    if not found:
        raise InputError("There is no python3 on PATH.", _CUDA_TORCH)
    return Path(found)


def probe(python: Path) -> Host:
    reply = ask(python, {}, _PROBE_SECONDS)
    if reply.answer is None:
        raise InputError(
            "\n".join((f"Asked for its torch and GPU, {python} {reply.ending}.", *reply.last_lines)),
            "Check that it is Python 3.10 or newer, and that torch imports in it.",
        )
    if problem := reply.answer.get("problem"):
        message, remedy = _PROBLEMS[problem]
        raise InputError(message.format(python=python, detail=reply.answer["detail"].strip().rstrip(".")), remedy)
    return Host(python=python, **reply.answer)


def choose_profile(gpu: Gpu, wanted: Profile | None) -> Profile:
    """Another GPU's profile is refused: vLLM would run this GPU's kernels under the other's family names."""
    capability = gpu.capability.capability
    fitting = [it for it in ([wanted] if wanted else builtin_profiles()) if it.gpu.capability == capability]
    if not fitting:
        lack = f"the profile {wanted.name} is for {wanted.gpu}" if wanted else "no shipped profile is for that"
        raise InputError(
            f"{gpu.name} has compute capability {capability}, and {lack}.",
            f'Give --profile a profile or TOML file with gpu = "{capability}", '
            "or choose another GPU with CUDA_VISIBLE_DEVICES.",
        )
    return min(fitting, key=lambda profile: profile.platform.driver_cuda.major != gpu.torch_cuda.major)
