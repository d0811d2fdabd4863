"""Runs in vLLM's Python, on the simulated GPU: `engine.py REQUEST ANSWER`. It needs nothing of vllm-kiln's."""

import ctypes
import importlib
import importlib.util
import json
import os
import sys
import traceback
import warnings
from pathlib import Path
from typing import Any

_BATCH_TOKENS = 1024
# Prompt lengths, and how to sample. The last is one token longer than a batch, which makes its second step a decode.
_BATCHES: tuple[tuple[list[int], dict[str, Any]], ...] = (
    ([7], {"temperature": 0}),
    ([1, 33, 200], {"temperature": 0.7, "top_k": 20, "top_p": 0.9}),
    ([_BATCH_TOKENS + 1], {"repetition_penalty": 1.1, "logprobs": 2}),
)
_STEPS = 3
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


def note_flashinfer_builds(modules: dict[str, int], recipes: dict[str, Any] | None) -> None:
    if not importlib.util.find_spec("flashinfer"):
        return
    spec = importlib.import_module("flashinfer.jit.core").JitSpec
    build_and_load = spec.build_and_load

    def load_if_built(self: Any, *arguments: object, **options: object) -> object:
        if getattr(self, "is_aot", False):
            return build_and_load(self, *arguments, **options)
        modules[self.name] = len(getattr(self, "sources", ()))
        if recipes is not None and hasattr(self, "write_ninja"):
            self.write_ninja()
            places = {"folder": self.ninja_path.parent, "library": self.jit_library_path, "destination": self.aot_path}
            recipes[self.name] = {"name": self.name, "units": modules[self.name], **places}
        return StubModule(1)

    spec.build_and_load = load_if_built


def compare_scalars_for_real(torch: Any) -> object:
    """vLLM asserts on the sign of a checkpoint's scales, and a GPU that computes nothing answers no to every question.

    The overrides last as long as the result does.
    """
    library = torch.library.Library("aten", "IMPL")

    def override(op: Any) -> Any:
        def compare(tensor: Any, number: float) -> Any:
            result = op.Scalar_out(tensor, number, out=torch.empty_like(tensor, dtype=torch.bool))
            if tensor.numel() == 1 and not torch.cuda.is_current_stream_capturing():
                result.copy_(op.Scalar(tensor.cpu(), number))
            return result

        return compare

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in ("gt", "lt"):
            library.impl(f"{name}.Scalar", override(getattr(torch.ops.aten, name)), "CUDA")
    return library


def clear_new_tensors(torch: Any) -> None:
    """No kernel writes its result, so the host would read a freed tensor's bytes, and might take them for a size."""
    trace = importlib.import_module("torch.cuda._gpu_trace")
    trace.register_callback_for_memory_allocation(lambda start: start and ctypes.memset(start, 0, _MIN_BLOCK_BYTES))
    torch._C._activate_gpu_trace()


def serve(vllm: Any, engine: Any) -> None:
    """No token is ever sampled, so no request would end by itself."""
    for batch, (lengths, sampling) in enumerate(_BATCHES):
        names = [f"{batch}-{length}" for length in lengths]
        for name, length in zip(names, lengths, strict=True):
            prompt = {"prompt_token_ids": [batch + 1] * min(length, engine.model_config.max_model_len - _STEPS - 1)}
            engine.add_request(name, prompt, vllm.SamplingParams(detokenize=False, max_tokens=_STEPS, **sampling))
        for _ in range(_STEPS):
            engine.step()
        engine.abort_request(names)


def rehearse(request: dict[str, Any], answer: dict[str, Any]) -> None:
    # cuDNN reaches the driver through its private tables. Without it, FlashInfer chooses among its other back ends.
    sys.modules["cudnn"] = None  # type: ignore[assignment]
    vllm = importlib.import_module("vllm")
    _overrides = compare_scalars_for_real(torch := importlib.import_module("torch"))
    clear_new_tensors(torch)
    note_flashinfer_builds(answer["flashinfer"], answer["recipes"] if request["recipes"] else None)
    llm = vllm.LLM(
        request["model"],
        load_format="dummy",
        skip_tokenizer_init=True,
        enforce_eager=request["eager"],
        max_num_seqs=8,
        max_num_batched_tokens=_BATCH_TOKENS,
        # A GPU that shares the RAM is asked how much of this machine's is free.
        gpu_memory_utilization=0.02,
        kv_cache_memory_bytes=2 << 30,
        **request["options"],
    )
    answer["stage"] = "serving"
    if getattr(llm, "runner_type", "generate") == "generate":
        serve(vllm, llm.llm_engine)
    answer["stage"] = "done"


def main(question: Path, answer_file: Path) -> None:
    request = json.loads(question.read_bytes())
    # Only a Python that is started through this script gets the simulated GPU, or the emulator.
    sys.executable = request["python"]
    del os.environ["LD_PRELOAD"]
    answer: dict[str, Any] = {"stage": "starting", "flashinfer": {}, "recipes": {}, "error": ""}
    try:
        rehearse(request, answer)
    except BaseException as error:
        traceback.print_exc()
        while error.__cause__:
            error = error.__cause__
        answer["error"] = "".join(traceback.format_exception_only(error)).strip()
    answer_file.write_text(json.dumps(answer, default=str))
    sys.stdout.flush()
    sys.stderr.flush()
    # The engine's own shutdown waits for requests that never end.
    os._exit(0)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]))
