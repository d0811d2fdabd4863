"""What the simulated GPU says of itself, and which kernels it takes, by the rules that `verify` uses."""

import re
import socketserver
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache
from pathlib import Path

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.values import Minor
from vllm_kiln.gpus.matching import find_device
from vllm_kiln.gpus.profile import Device, Profile
from vllm_kiln.kernels.coverage import Kernel, list_kernels_at
from vllm_kiln.policy.arch import Status

COMPILED_AT_RUN_TIME = "(compiled at run time)"


class DriverError(IntEnum):
    """These are the driver's error codes."""

    NONE = 0
    SHARED_MEMORY = 1
    INVALID_IMAGE = 200
    NO_IMAGE = 209
    PTX_TOO_NEW = 222
    NO_SYMBOL = 500
    TRAPS = 719


# By the prefix of the call, the code with which its library says "not supported".
_NOT_SUPPORTED = {"nvml": 3, "cublas": 15, "nccl": 5, "": 801}


def _list_attributes(profile: Profile, device: Device) -> dict[str, int]:
    """Name them as cuda.h does. What the profile does not give is the same on all GPUs since Ampere, or immaterial."""
    major, minor = profile.gpu.capability
    shared = device.shared_memory_kib << 10
    return {
        "COMPUTE_CAPABILITY_MAJOR": major,
        "COMPUTE_CAPABILITY_MINOR": minor,
        "MULTIPROCESSOR_COUNT": device.multiprocessors,
        "MAX_THREADS_PER_MULTIPROCESSOR": device.threads_per_multiprocessor,
        "MAX_SHARED_MEMORY_PER_BLOCK": 48 << 10,
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": shared,
        "RESERVED_SHARED_MEMORY_PER_BLOCK": 1024,
        "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": shared + 1024,
        **dict.fromkeys(("INTEGRATED", "PAGEABLE_MEMORY_ACCESS"), int(profile.platform.shared_memory)),
        "CLUSTER_LAUNCH": int(major >= 9),
        **dict.fromkeys(("MAX_THREADS_PER_BLOCK", "MAX_BLOCK_DIM_X", "MAX_BLOCK_DIM_Y"), 1024),
        **dict.fromkeys(("MAX_GRID_DIM_Y", "MAX_GRID_DIM_Z"), 65535),
        **dict.fromkeys(("MAX_REGISTERS_PER_BLOCK", "MAX_REGISTERS_PER_MULTIPROCESSOR"), 65536),
        **dict.fromkeys(("UNIFIED_ADDRESSING", "CAN_MAP_HOST_MEMORY", "COOPERATIVE_LAUNCH"), 1),
        "VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED": 1,
        **dict.fromkeys(("GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED", "HANDLE_TYPE_FABRIC_SUPPORTED"), 0),
        **dict.fromkeys(("MULTICAST_SUPPORTED", "COMPUTE_MODE"), 0),
        "MAX_BLOCK_DIM_Z": 64,
        "MAX_GRID_DIM_X": 2**31 - 1,
        "WARP_SIZE": 32,
        "MAX_BLOCKS_PER_MULTIPROCESSOR": 16,
        "TEXTURE_ALIGNMENT": 512,
        "L2_CACHE_SIZE": 32 << 20,
        "GLOBAL_MEMORY_BUS_WIDTH": 256,
        "CLOCK_RATE": 2_000_000,
        "MEMORY_CLOCK_RATE": 10_000_000,
    }


def find_refusal(kernel: Kernel, driver: Minor) -> DriverError:
    if kernel.status == Status.ABSENT:
        if not kernel.container or not kernel.container.images:
            return DriverError.INVALID_IMAGE
        return DriverError.NO_SYMBOL if kernel.image else DriverError.NO_IMAGE
    if kernel.image and kernel.image.needs_driver > driver:
        return DriverError.PTX_TOO_NEW if kernel.image.kind == "ptx" else DriverError.INVALID_IMAGE
    return DriverError.TRAPS if kernel.status == Status.HOLLOW else DriverError.NONE


@dataclass
class Observed:
    """This is what one start of the engine asked of the GPU."""

    launched: list[Kernel] = field(default_factory=list)
    refused_loads: list[Kernel] = field(default_factory=list)
    # By kernel, the bytes of shared memory that it was not allowed.
    overdrawn: dict[Kernel, int] = field(default_factory=dict)
    unmodelled: set[str] = field(default_factory=set)


class SimulatedGpu:
    """Answer the questions of device/, and remember what was asked."""

    def __init__(self, profile: Profile, driver: Minor, cuda_h: Path, sites: tuple[Path, ...]) -> None:
        self.profile = profile
        self._driver = driver
        self._sites = sites
        self._device = find_device(profile)
        numbered = re.findall(r"CU_DEVICE_ATTRIBUTE_(\w+) = (\d+)", cuda_h.read_text(errors="replace"))
        values = _list_attributes(profile, self._device)
        # A number may have an old name and a new one.
        self._attributes = {number: values[name] for name, number in numbered if name in values}
        self._attribute_names = {number: name for name, number in numbered}
        self._read_container_once = cache(self._read_container)
        self._loaded: dict[tuple[str, ...], Kernel] = {}
        self._observed = Observed()

    def take_observed(self) -> Observed:
        """Give what was asked since the last call. What was read of the libraries is kept for the next model."""
        observed = self._observed
        self._observed = Observed()
        return observed

    def _read_container(self, library: str, file: str, offset: str) -> dict[str, Kernel]:
        try:
            found = list_kernels_at(library, Path(file), int(offset), self.profile, self._driver)
        except InputError:
            return {}
        return {kernel.name: kernel for kernel in found}

    def _load_kernel(self, file: str, offset: str, name: str) -> Kernel:
        """Take an empty name for the container's only kernel."""
        if (file, offset, name) not in self._loaded:
            path = Path(file).resolve()
            names = (path.relative_to(site).as_posix() for site in self._sites if path.is_relative_to(site))
            library = next(names, COMPILED_AT_RUN_TIME)
            held = self._read_container_once(library, file, offset)
            family = self.profile.catalogue.classify_kernels(library, [name])[0].name
            image, container = next(((other.image, other.container) for other in held.values()), (None, None))
            missing = Kernel(name, library, family, Status.ABSENT, image, container)
            self._loaded[file, offset, name] = held.get(name or next(iter(held), ""), missing)
        return self._loaded[file, offset, name]

    def answer(self, question: str, *words: str) -> int:
        match question, words:
            case "memory", _:
                return self._device.memory_gib << 30
            case "driver", _:
                return self._driver.major * 1000 + self._driver.minor * 10
            case "attribute", [number]:
                if number not in self._attributes:
                    self._observed.unmodelled.add(f"the attribute {self._attribute_names.get(number, number)}")
                return self._attributes.get(number, 0)
            case "unmodelled", [call]:
                self._observed.unmodelled.add(call)
                return next(code for prefix, code in _NOT_SUPPORTED.items() if call.startswith(prefix))
        file, offset, name, shared_bytes = words
        kernel = self._load_kernel(file, offset, name)
        if question in ("written for", "assembled for"):
            image = kernel.image
            own = image and (image.kind == "cubin" or question == "written for")
            major, minor = (image.arch if image and own else self.profile.gpu).capability
            return major * 10 + minor
        if question == "load" and find_refusal(kernel, self._driver):
            self._observed.refused_loads.append(kernel)
        if question == "launch":
            self._observed.launched.append(kernel)
        allowed = self._device.shared_memory_kib << 10
        if question == "overdraw" or (question == "allow" and int(shared_bytes) > allowed):
            self._observed.overdrawn[kernel] = int(shared_bytes)
            return DriverError.SHARED_MEMORY
        return find_refusal(kernel, self._driver)


@contextmanager
def answering(gpu: SimulatedGpu, socket: Path) -> Iterator[None]:
    lock = threading.Lock()

    class QuestionHandler(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            for line in self.rfile:
                with lock:
                    answer = gpu.answer(*line.decode(errors="surrogateescape").removesuffix("\n").split("\t"))
                self.wfile.write(struct.pack("q", answer))

    with socketserver.ThreadingUnixStreamServer(str(socket), QuestionHandler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
