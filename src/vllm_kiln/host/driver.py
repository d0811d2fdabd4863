"""The GPUs that NVIDIA's driver reports, as CUDA will show them to vLLM."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from vllm_kiln.base.values import Frozen, MinorField
from vllm_kiln.host.environment import ANSWER_SECONDS, ask
from vllm_kiln.policy.arch import ArchField


class Gpu(Frozen):
    name: str
    arch: ArchField
    uuid: str = ""
    memory_gib: float = 0

    def __str__(self) -> str:
        return f"{self.name} ({self.arch.sm})"


class Driver(Frozen):
    cuda: MinorField | None = None
    gpus: tuple[Gpu, ...] = ()
    # Why it may name no GPU.
    trouble: str = "NVIDIA's driver lists none"


def _sort_as_cuda(gpus: Sequence[Gpu], uuids: Sequence[str]) -> Sequence[Gpu]:
    by_uuid = {gpu.uuid.removeprefix("GPU-").replace("-", ""): gpu for gpu in gpus}
    if uuids and by_uuid.keys() >= set(uuids):
        return [by_uuid[uuid] for uuid in uuids]
    if os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return gpus
    # Where CUDA does not answer, the newest is most likely the fastest.
    return sorted(gpus, key=lambda gpu: gpu.arch, reverse=True)


def _keep_visible(gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    """Leave out the hidden GPUs, unless all are hidden: the machine may still be the one to build for."""
    chosen: list[Gpu] = []
    for word in map(str.strip, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")):
        named = [
            gpu for number, gpu in enumerate(gpus) if word == str(number) or ("-" in word and gpu.uuid.startswith(word))
        ]
        if not named:
            break  # As CUDA does, at the first entry that names no GPU.
        chosen += named
    return tuple(chosen or gpus)


def ask_driver(root: Path) -> Driver:
    # WSL2 keeps the driver in a folder that a container's loader may not know.
    folders = filter(None, (os.environ.get("LD_LIBRARY_PATH"), str(root / "usr/lib/wsl/lib")))
    settings = {name: os.environ.get(name, "") for name in ("CUDA_DEVICE_ORDER", "PYTHONPATH")}
    settings["LD_LIBRARY_PATH"] = ":".join(folders)
    result = ask([sys.executable, "-P", Path(__file__).with_name("ask_driver.py")], settings)
    answer, _, order = result.stdout.partition("\n")
    if not answer.startswith("{"):
        return Driver(trouble=f"NVIDIA's driver crashed, or gave no answer in {ANSWER_SECONDS} s")
    driver = Driver.model_validate_json(answer)
    return driver.model_copy(update={"gpus": _keep_visible(_sort_as_cuda(driver.gpus, order.split()))})
