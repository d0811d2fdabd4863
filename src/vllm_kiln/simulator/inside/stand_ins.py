"""What stands in for the parts of vLLM's libraries that cannot run here, or would take minutes."""

import ctypes
import functools
import importlib
import importlib.util
import math
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any

# torch gives no tensor less. It holds the sizes and counts that a host reads back.
_MIN_BLOCK_BYTES = 512


class StubModule(int):
    """This stands for a FlashInfer module, which would take minutes to compile, and for all that it would return.

    It is also the number 1, since some functions count the tactics that may be tried.
    """

    def __getattr__(self, name: str) -> "StubModule":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *arguments: object, **options: object) -> "StubModule":
        return self


def _pass_over_stubs(attend: Any) -> Any:
    """Some modules plan their own launch, which a stub cannot. The call then counts as made, and leaves its output."""

    @functools.wraps(attend)
    def attend_if_built(*arguments: object, **options: object) -> object:
        try:
            return attend(*arguments, **options)
        except TypeError as error:
            if StubModule.__name__ not in str(error) or options.get("out") is None or options.get("return_lse"):
                raise
            return options["out"]

    return attend_if_built


def note_flashinfer_builds(modules: dict[str, int], recipes: dict[str, Any] | None) -> None:
    if not importlib.util.find_spec("flashinfer"):
        return
    spec = importlib.import_module("flashinfer.jit.core").JitSpec
    build_and_load = spec.build_and_load
    units: dict[str, set[object]] = {}

    def load_if_built(self: Any, *arguments: object, **options: object) -> object:
        if getattr(self, "is_aot", False):
            return build_and_load(self, *arguments, **options)
        # In the CuTe DSL, each kernel is compiled alone, and is called MODULE/KERNEL.
        name, _, kernel = self.name.partition("/")
        units.setdefault(name, set()).update([kernel] if kernel else getattr(self, "sources", ()))
        modules[name] = len(units[name])
        if recipes is not None and hasattr(self, "write_ninja"):
            self.write_ninja()
            places = {"folder": self.ninja_path.parent, "library": self.jit_library_path, "destination": self.aot_path}
            recipes[self.name] = {"name": self.name, "units": modules[name], **places}
        return StubModule(1)

    spec.build_and_load = load_if_built
    for module in filter(None, map(sys.modules.get, ("flashinfer.decode", "flashinfer.mla"))):
        for name, function in list(vars(module).items()):
            if "mla" in name and isinstance(function, FunctionType):
                setattr(module, name, _pass_over_stubs(function))


def clear_new_tensors() -> None:
    """No kernel writes its result, so the host would read a freed tensor's bytes, and might take them for a size."""
    torch = importlib.import_module("torch")
    trace = importlib.import_module("torch.cuda._gpu_trace")
    trace.register_callback_for_memory_allocation(lambda start: start and ctypes.memset(start, 0, _MIN_BLOCK_BYTES))
    torch._C._activate_gpu_trace()


def hide_cudnn() -> None:
    """cuDNN reaches the driver through its private tables. Without it, FlashInfer chooses among its other back ends."""
    sys.modules["cudnn"] = None  # type: ignore[assignment]


def avoid_cudnn_in_torch() -> None:
    backends = importlib.import_module("torch.backends")
    backends.cudnn.enabled = False
    backends.cuda.enable_cudnn_sdp(False)


def tune_no_further() -> None:
    """Have Triton's autotuner take the first configuration that the GPU accepts. There are no times to compare."""
    if not importlib.util.find_spec("triton"):
        return
    tuner = importlib.import_module("triton.runtime.autotuner").Autotuner
    prune_configs = tuner.prune_configs
    measure = tuner._bench

    def begin_tuning(self: Any, *arguments: object) -> object:
        self.has_fitting_config = False
        return prune_configs(self, *arguments)

    def measure_until_one_fits(self: Any, *arguments: object, **options: object) -> object:
        if getattr(self, "has_fitting_config", False):
            return [math.inf] * 3
        times = measure(self, *arguments, **options)
        self.has_fitting_config = times != [math.inf] * 3
        return times

    tuner.prune_configs = begin_tuning
    tuner._bench = measure_until_one_fits


def share_triton_kernels(folder: str) -> None:
    """Keep Triton's kernels in a folder for all environments. Its keys cover the source, Triton and ptxas.

    They do not cover the C compiler or Python.h, so each environment must still compile Triton's C for itself.
    """
    if not importlib.util.find_spec("triton"):
        return
    manager = importlib.import_module("triton.runtime.cache").FileCacheManager
    get_file = manager.get_file
    put = manager.put

    def rename(name: str) -> str:
        return f"{Path.home().name}-{name}" if name.endswith(".so") else name

    manager.get_file = lambda self, filename: get_file(self, rename(filename))
    manager.put = lambda self, data, filename, binary=True: put(self, data, rename(filename), binary)
    os.environ["TRITON_CACHE_DIR"] = folder


def allow_forks() -> None:
    """torch refuses CUDA in a forked process, since a real driver would not survive that. The simulated one does."""
    cuda = importlib.import_module("torch.cuda")
    cuda.init()
    vars(cuda)["_is_in_bad_fork"] = lambda: False


def lend_headers(fetch: Callable[[str], dict[str, Any] | None], answer: dict[str, Any]) -> None:
    """vLLM reads in the weights' headers which layers are quantised. There are no weights here, so vllm-kiln tells."""
    name = "get_safetensors_params_metadata"

    def read_headers(model: object, **_: object) -> dict[str, Any]:
        headers = fetch(str(model))
        if headers is None and ".quantization." in sys._getframe(1).f_globals["__name__"]:
            answer["lacks_headers"] = True
        return headers or {}

    for module in [module for known, module in sys.modules.items() if known.startswith("vllm.")]:
        if name in vars(module):
            setattr(module, name, read_headers)


def inspect_models_here() -> None:
    """vLLM would import itself once more to look at a model's class, only to keep CUDA out of this process."""
    with suppress(ModuleNotFoundError):
        registry = importlib.import_module("vllm.model_executor.models.registry")
        vars(registry)["_run_in_subprocess"] = lambda inspect: inspect()
