"""The `load` case: does the driver take all the device code, and do kernels still launch afterwards?"""

import ctypes
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from . import attention, basic
from .harness import Harness, KernelError, torch

_NO_BINARY_FOR_GPU = 209
_CASES = {"_C": basic.check_core, "_moe_C": basic.check_moe, "_vllm_fa2_C": attention.check_fa2}


def _list_refusals(driver: ctypes.CDLL, library: Mapping[str, Any]) -> Iterator[str]:
    """The runtime may put off a container's error until one of its kernels is launched, so ask the driver."""
    module = ctypes.c_void_p()
    with Path(library["file"]).open("rb") as stream:
        for offset, size, serves_gpu in library["containers"]:
            stream.seek(offset)
            status = driver.cuModuleLoadData(ctypes.byref(module), stream.read(size))
            if status == 0:
                driver.cuModuleUnload(module)
            elif serves_gpu or status != _NO_BINARY_FOR_GPU:
                driver.cuGetErrorName(status, ctypes.byref(name := ctypes.c_char_p()))
                yield f"{library['name']} at {offset:#x}: {(name.value or b'').decode()} ({status})"


def check_load(gpu: Harness) -> None:
    with_code = [library for library in gpu.libraries if library["containers"]]
    for library in with_code:
        sys.stderr.write(f"loading {library['name']}\n")
        gpu.load(library["file"])
    try:
        # Makes the context, into which the runtime loads what the libraries have registered.
        torch.ones(1, device="cuda")
        torch.cuda.synchronize()
    except RuntimeError as error:
        raise KernelError(f"CUDA does not start with the libraries loaded: {error}") from None
    driver = ctypes.CDLL("libcuda.so.1")
    if refused := [line for library in with_code for line in _list_refusals(driver, library)]:
        total = sum(len(library["containers"]) for library in with_code)
        raise KernelError("\n".join([f"the driver refuses {len(refused)} of {total} containers", *refused]))
    for namespace, case in _CASES.items():
        if gpu.find_files(namespace):
            case(gpu)
