"""Values for the host to read, while weights are checked and while a tower lays out an image or a sound.

The simulated GPU's memory is this process's own. So once torch has launched a kernel on small tensors, the CPU can
write its result in the very place. So it does for what is made of an image or a sound alone, such as a mask, until that
meets the first weights. Other large tensors stay as they are, and pass every test.
"""

import importlib
import re
from contextlib import suppress
from typing import Any
from weakref import WeakSet

_MOST_ELEMENTS = 1 << 16
_MOST_MEDIA_ELEMENTS = 1 << 26
_COMPUTES_NOTHING = re.compile(r"(new_)?empty.*|record_stream|_?pin_memory|is_pinned")
# These learn a size from the GPU, and may refuse the zero that they get.
_READS_A_SIZE = re.compile(r"unique|nonzero|masked_s|index|repeat_interleave|where|bincount|one_hot")
_TESTS = ("allclose", "equal")
_GIVES_ONE = ("all", "max", "amax")


class Shadow:
    """This repeats torch's small operations on the CPU."""

    def __init__(self, media: object) -> None:
        self._torch = importlib.import_module("torch")
        self._trees = importlib.import_module("torch.utils._pytree")
        # The memory of the large tensors whose values are true.
        self._known: WeakSet[Any] = WeakSet()
        self._has_media = media is not None
        self._note_known(self._list_tensors(self._trees.tree_leaves(media)))

    def _note_known(self, tensors: list[Any]) -> None:
        self._known.update(tensor.untyped_storage() for tensor in tensors if self._has_media)

    def _can_compute(self, inputs: list[Any], outputs: list[Any]) -> bool:
        if _are_small([*inputs, *outputs]):
            return True
        is_known = all(
            _are_small([each]) or not each.is_cuda or each.untyped_storage() in self._known for each in inputs
        )
        return self._has_media and is_known and _are_small(outputs, _MOST_MEDIA_ELEMENTS)

    def _list_tensors(self, value: object) -> list[Any]:
        if isinstance(value, list | tuple):
            return [tensor for item in value for tensor in self._list_tensors(item)]
        return [value] if isinstance(value, self._torch.Tensor) else []

    def _see_from_cpu(self, value: Any) -> Any:
        torch = self._torch
        cpu = torch.device("cpu")
        if isinstance(value, torch.device | torch.Generator):
            return cpu if isinstance(value, torch.device) else None
        if not (isinstance(value, torch.Tensor) and value.is_cuda):
            return value
        held = value.untyped_storage()
        same = torch._C._construct_storage_from_data_pointer(held.data_ptr(), cpu, held.nbytes())
        return torch.empty(0, dtype=value.dtype, device=cpu).set_(
            same, value.storage_offset(), value.shape, value.stride()
        )

    def _run_on_cpu(self, op: Any, arguments: Any, options: Any) -> Any:
        arguments, options = self._trees.tree_map(self._see_from_cpu, (arguments, options))
        # Dummy weights are all alike and positive, as vLLM expects of a checkpoint's scales.
        if op._opname == "uniform_":
            return arguments[0].fill_(arguments[2] if len(arguments) > 2 else 1)
        if op._opname == "random_" and len(arguments) == 3:
            return arguments[0].fill_(arguments[1] + (arguments[2] - arguments[1]) // 4)
        return op(*arguments, **options)

    def _take_over(self, result: Any, computed: Any) -> Any:
        if not isinstance(result, self._torch.Tensor):
            return computed
        if result.shape != computed.shape:
            return computed.to(result.device)
        self._see_from_cpu(result).copy_(computed)
        return result

    def _guess(self, op: Any, result: Any) -> Any:
        if op._opname in _GIVES_ONE and isinstance(result, self._torch.Tensor) and result.numel() == 1:
            with suppress(RuntimeError):
                self._see_from_cpu(result).fill_(1)
        return True if op._opname in _TESTS else result

    def _spell_out_masks(self, indices: Any) -> list[Any]:
        """Turn small masks into the positions that they choose, which gives a large result its true shape."""
        spelt = []
        for index in indices:
            if index is not None and index.dtype == self._torch.bool and index.is_cuda and _are_small([index]):
                spelt += [axis.to(index.device) for axis in self._see_from_cpu(index).nonzero(as_tuple=True)]
            else:
                spelt.append(index)
        return spelt

    def run(self, op: Any, arguments: Any, options: Any) -> Any:
        if op.namespace != "aten" or _COMPUTES_NOTHING.fullmatch(op._opname) or self._torch.Tag.inplace_view in op.tags:
            return op(*arguments, **options)
        inputs = self._list_tensors((*arguments, *options.values()))
        is_on_gpu = any(tensor.is_cuda for tensor in inputs)
        if op._opname in ("index", "index_put_", "index_put"):
            arguments = (arguments[0], self._spell_out_masks(arguments[1]), *arguments[2:])
        try:
            result = op(*arguments, **options)
        except (RuntimeError, IndexError):
            if not (is_on_gpu and _are_small(inputs) and _READS_A_SIZE.search(op._opname)):
                raise
            computed = self._run_on_cpu(op, arguments, options)
            return self._trees.tree_map_only(self._torch.Tensor, lambda tensor: tensor.cuda(), computed)
        outputs = self._list_tensors(result)
        if not (is_on_gpu or any(tensor.is_cuda for tensor in outputs)):
            return result
        if not self._can_compute(inputs, outputs):
            return self._guess(op, result)
        # The CPU lacks some data types, and may refuse what no kernel has written.
        with suppress(RuntimeError, IndexError, ValueError):
            if op._schema.is_mutable:
                self._run_on_cpu(op, arguments, options)
            elif not outputs or _find_storages(outputs) - _find_storages(inputs):
                result = self._trees.tree_map(self._take_over, result, self._run_on_cpu(op, arguments, options))
                self._note_known(self._list_tensors(result))
        return result


def _are_small(tensors: list[Any], most: int = _MOST_ELEMENTS) -> bool:
    return all(tensor.numel() <= most for tensor in tensors)


def _find_storages(tensors: list[Any]) -> set[int]:
    """Tell a view, which has nothing to compute, by the memory that it shares."""
    return {tensor.untyped_storage()._cdata for tensor in tensors}


def computing_small_tensors(media: object = None) -> Any:
    """Make a context in which torch's small results are true, and those that follow from `media` alone."""
    shadow = Shadow(media)

    class Mode(importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode):  # type: ignore[misc]
        # torch asks this, and would otherwise turn torch.compile off in the context.
        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True

        def __torch_dispatch__(self, op: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
            return shadow.run(op, arguments, options or {})

    return Mode()
