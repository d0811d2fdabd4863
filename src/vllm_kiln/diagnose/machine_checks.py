"""What stands between vLLM and a sound GPU: an old WSL, or a variable that hides it."""

from collections.abc import Iterator

from vllm_kiln.base.findings import Finding
from vllm_kiln.diagnose.system import System

# The first WSL in which Blackwell is reported to capture CUDA graphs (microsoft/WSL#14452), and its kernel.
_SOUND_WSL = (2, 7, 0)
_SOUND_WSL_KERNEL = (6, 6, 114)


def check_wsl(system: System) -> Iterator[Finding]:
    hardware = system.hardware
    if not hardware.wsl or not any(gpu.arch.major == 12 for gpu in hardware.gpus):
        return
    # The kernel only stands in, since a user may run one of their own.
    release = hardware.wsl_release or hardware.kernel
    if release and release < (_SOUND_WSL if hardware.wsl_release else _SOUND_WSL_KERNEL):
        message = (
            "This WSL is older than 2.7.0, where vLLM is reported to crash on this GPU as it captures CUDA graphs."
        )
        remedy = "In Windows, run `wsl --update` and `wsl --shutdown`. Until then, serve with --enforce-eager."
        version = f"{'WSL' if hardware.wsl_release else 'its kernel'} is {'.'.join(map(str, release))}"
        yield Finding.warning("wsl-too-old", message, remedy, (version, hardware.describe()))


def check_hidden_gpus(system: System) -> Iterator[Finding]:
    setting = system.variables.get("CUDA_VISIBLE_DEVICES", "")
    # The driver is not asked for the slices of a GPU.
    if system.hardware.gpus and not system.hardware.visible and "MIG-" not in setting:
        message = "CUDA_VISIBLE_DEVICES names none of this machine's GPUs, so vLLM will find none."
        evidence = (f"CUDA_VISIBLE_DEVICES={setting}", system.hardware.describe())
        yield Finding.warning("gpus-hidden", message, "unset CUDA_VISIBLE_DEVICES", evidence)
