"""What a case is given. Its inputs and references stay on the CPU; only the op under test runs on the GPU."""

import importlib
import math
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

torch: Any = importlib.import_module("torch")
Tensor = Any

# Several roundings to bfloat16, of 0.4% each, fit within this; a wrong layout or a skipped tile does not.
TOLERANCE = 0.03


class NotRunError(Exception):
    """The case does not apply to these libraries."""


class KernelError(Exception):
    """The libraries are at fault."""


def bind(schema: Any, given: Mapping[str, Any], if_taken: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments by name. `if_taken` holds those that only some releases have; other optional ones are None."""
    if unknown := given.keys() - {argument.name for argument in schema.arguments}:
        raise NotRunError(f"in this release {schema.name} has no argument {', '.join(sorted(unknown))}")
    offered, bound = {**if_taken, **given}, {}
    for argument in schema.arguments:
        name = argument.name
        if name in offered:
            if torch.is_tensor(offered[name]) != ("Tensor" in str(argument.type)):
                raise NotRunError(f"in this release {schema.name} takes {name} as {argument.type}")
            bound[name] = offered[name]
        elif not argument.has_default_value():
            if not isinstance(argument.type, torch.OptionalType):
                raise NotRunError(f"in this release {schema.name} also needs {name}")
            bound[name] = None
    return bound


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The worse of the overall error and the worst element's, each against the size of the reference."""
    if actual.shape != expected.shape or not actual.double().isfinite().all():
        return math.inf
    difference, reference = actual.double() - expected.double(), expected.double()
    return float(max(difference.norm() / reference.norm(), difference.abs().max() / reference.abs().max()))


def _moved(value: Any, device: str) -> Any:
    if isinstance(value, list | tuple):
        return [_moved(item, device) for item in value]
    return value.to(device) if torch.is_tensor(value) else value


class Harness:
    def __init__(
        self,
        libraries: Sequence[Mapping[str, Any]],
        required_ops: Sequence[str],
        whole: bool,
        head_size: int = 128,
        dtype: str = "bfloat16",
    ) -> None:
        self.head_size, self.dtype = head_size, getattr(torch, dtype)
        self.libraries = libraries
        self.checks: list[dict[str, Any]] = []
        self._required_ops = required_ops
        self._whole = whole
        device = torch.cuda.get_device_properties(0)
        self.major, self.minor, self.multiprocessors = device.major, device.minor, device.multi_processor_count

    def files_of(self, namespace: str) -> list[str]:
        """The libraries that register the ops of a namespace."""
        pattern = rf"{namespace.removesuffix('_cache_ops')}(_stable_libtorch)?\."
        own = (library for library in self.libraries if "third_party/" not in library["name"])
        return [library["file"] for library in own if re.match(pattern, Path(library["name"]).name)]

    def load(self, file: str) -> None:
        try:
            torch.ops.load_library(file)
        except OSError as error:
            cause = str(error.__cause__ or error).removeprefix(f"{file}: ")
            raise KernelError(f"{Path(file).name} does not load with torch {torch.__version__}: {cause}") from None

    def _op(self, name: str) -> Any:
        namespace, _, short = name.partition("::")
        if not (files := self.files_of(namespace)):
            raise (KernelError if self._whole else NotRunError)(f"there is no {namespace} library")
        for file in files:
            self.load(file)
        if not hasattr(getattr(torch.ops, namespace), short):
            raise (KernelError if name in self._required_ops else NotRunError)(f"the libraries have no op {name}")
        return getattr(getattr(torch.ops, namespace), short).default

    def call(self, name: str, if_taken: Mapping[str, Any] | None = None, /, **given: Any) -> Any:
        """Run an op on copies of its tensors on the GPU, then copy them and its result back."""
        op = self._op(name)
        arguments = bind(op._schema, given, if_taken or {})
        # The last words of a process that crashes or hangs.
        sys.stderr.write(f"calling {name}\n")
        try:
            on_gpu = {key: _moved(value, "cuda") for key, value in arguments.items()}
            result = op(**on_gpu)
            torch.cuda.synchronize()
            # Most ops do not ask whether their launch failed; torch does after a launch of its own.
            torch.ones(1, device="cuda")
            for key, value in arguments.items():
                if torch.is_tensor(value):
                    value.copy_(on_gpu[key])
            return _moved(result, "cpu")
        except (RuntimeError, ValueError) as error:
            raise KernelError(f"{name}: {error}") from None

    def expect(self, what: str, actual: Tensor, expected: Tensor) -> None:
        tolerance = TOLERANCE if expected.is_floating_point() else 0
        error = relative_error(actual, expected)
        self.checks.append({"name": what, "error": error if math.isfinite(error) else None, "tolerance": tolerance})
