"""A program that asks NVIDIA's driver for its GPUs. It runs apart, since a driver can hang or crash.

It prints each answer as a line of JSON, the quickest first, so that a slow question loses no earlier answer.
"""

import ctypes
import json
import os
from contextlib import suppress
from typing import Any

import pynvml


def answer(**facts: object) -> None:
    print(json.dumps(facts), flush=True)


def answer_version(number: int) -> None:
    answer(cuda=f"{number // 1000}.{number % 1000 // 10}")


def list_gpus() -> list[dict[str, Any]]:
    gpus = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        # One GPU that has fallen off the bus must not hide the others. Shared memory has no size here.
        with suppress(pynvml.NVMLError):
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            arch = ".".join(map(str, pynvml.nvmlDeviceGetCudaComputeCapability(handle)))
            gpu = {"name": pynvml.nvmlDeviceGetName(handle), "arch": arch, "uuid": pynvml.nvmlDeviceGetUUID(handle)}
            gpus.append(gpu)
            gpu["memory_gib"] = pynvml.nvmlDeviceGetMemoryInfo(handle).total / (1 << 30)
    return gpus


def print_cuda_version() -> None:
    """Ask CUDA's own library, which answers this without waking a GPU."""
    number = ctypes.c_int()
    with suppress(OSError, AttributeError):
        if not ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number)) and number.value:
            answer_version(number.value)


def print_cuda_order() -> None:
    """Print the UUIDs in CUDA's order: the fastest first, by a measure of its own, where NVML goes by bus."""
    cuda = ctypes.CDLL("libcuda.so.1")
    count = ctypes.c_int()
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return
    device = ctypes.c_int()
    uuids = [ctypes.create_string_buffer(16) for _ in range(count.value)]
    for number, uuid in enumerate(uuids):
        if cuda.cuDeviceGet(ctypes.byref(device), number) or cuda.cuDeviceGetUuid(uuid, device):
            return
    answer(order=[uuid.raw.hex() for uuid in uuids])


def main() -> None:
    print_cuda_version()
    try:
        pynvml.nvmlInit()
        with suppress(pynvml.NVMLError):
            answer_version(pynvml.nvmlSystemGetCudaDriverVersion())
        gpus = list_gpus()
    except pynvml.NVMLError as error:
        is_absent = error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
        answer(trouble="NVIDIA's driver is not installed" if is_absent else f"NVML says: {error}")
        return
    answer(gpus=gpus)
    if os.environ["CUDA_DEVICE_ORDER"] != "PCI_BUS_ID" and len({(gpu["arch"], gpu["name"]) for gpu in gpus}) > 1:
        print_cuda_order()


if __name__ == "__main__":
    main()
