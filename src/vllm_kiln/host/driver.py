"""The GPUs that NVIDIA's driver reports, as CUDA will show them to vLLM."""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from vllm_kiln.base.values import Frozen, MinorField
from vllm_kiln.host.environment import ask
from vllm_kiln.policy.arch import ArchField

# Without persistence mode, the driver takes some seconds to wake each GPU.
DRIVER_SECONDS = 40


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
    is_silent: bool = False


def _sort_as_cuda(gpus: Sequence[Gpu], uuids: Sequence[str]) -> Sequence[Gpu]:
    by_uuid = {gpu.uuid.removeprefix("GPU-").replace("-", ""): gpu for gpu in gpus}
    if uuids and by_uuid.keys() >= set(uuids):
        return [by_uuid[uuid] for uuid in uuids]
    if os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return gpus
    # Where CUDA does not answer, the newest is most likely the fastest, and then the largest.
    return sorted(gpus, key=lambda gpu: (gpu.arch, gpu.memory_gib), reverse=True)


def keep_visible(gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    """Keep the GPUs that CUDA_VISIBLE_DEVICES names, by number or by UUID, in its order."""
    if (setting := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return tuple(gpus)
    chosen: list[Gpu] = []
    for word in map(str.strip, setting.split(",")):
        named = [
            gpu for number, gpu in enumerate(gpus) if word == str(number) or ("-" in word and gpu.uuid.startswith(word))
        ]
        if len(named) != 1 or named[0] in chosen:
            break  # As CUDA does, at the first entry that names no one GPU.
        chosen += named
    return tuple(chosen)


def ask_driver(root: Path) -> Driver:
    # WSL2 keeps the driver in a folder that a container's loader may not know.
    folders = filter(None, (os.environ.get("LD_LIBRARY_PATH"), str(root / "usr/lib/wsl/lib")))
    settings = {name: os.environ.get(name, "") for name in ("CUDA_DEVICE_ORDER", "PYTHONPATH")}
    settings["LD_LIBRARY_PATH"] = ":".join(folders)
    result = ask([sys.executable, "-P", Path(__file__).with_name("ask_driver.py")], settings, DRIVER_SECONDS)
    answers = (json.loads(line) for line in result.stdout.splitlines() if line.startswith('{"'))
    facts = {key: value for answer in answers for key, value in answer.items()}
    if not facts.keys() & {"gpus", "trouble"}:
        facts |= {"is_silent": True, "trouble": f"NVIDIA's driver crashed, or gave no answer in {DRIVER_SECONDS} s"}
    order = facts.pop("order", ())
    driver = Driver.model_validate(facts)
    return driver.model_copy(update={"gpus": tuple(_sort_as_cuda(driver.gpus, order))})
