"""What a case is given. Its inputs and references stay on the CPU; only the op under test runs on the GPU."""

import importlib
import math
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

torch: Any = importlib.import_module("torch")
Tensor = Any

# Several roundings to bfloat16, of 0.4% each, fit within this; a wrong layout or a skipped tile does not.
TOLERANCE = 0.03


class NotRunError(Exception):
    """The case does not apply to these libraries."""


class KernelError(Exception):
    """The libraries are at fault."""


class Expected(NamedTuple):
    """This stands for an output among an op's arguments, and says what the op must write there."""

    values: Tensor
    dtype: Any = torch.bfloat16
    # For the report. The default is the op's name.
    label: str = ""


def make_output(*shape: int, dtype: object) -> Tensor:
    """Fill an output so that any part that a kernel skips will show."""
    return torch.full(shape, -1 if dtype == torch.int32 else torch.nan, dtype=dtype)


def bind(schema: Any, given: Mapping[str, Any], if_taken: Mapping[str, Any]) -> dict[str, Any]:
    """Bind arguments by name. `if_taken` holds those that only some releases have; other optional ones are None."""
    if unknown := given.keys() - {argument.name for argument in schema.arguments}:
        raise NotRunError(f"in this release {schema.name} has no argument {', '.join(sorted(unknown))}")
    offered = {**if_taken, **given}
    bound = {}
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


def measure_error(actual: Tensor, expected: Tensor) -> float:
    """Give the worse of the overall error and the worst element's, each against the size of the reference."""
    if actual.shape != expected.shape or not actual.double().isfinite().all():
        return math.inf
    reference = expected.double()
    difference = actual.double() - reference
    return float(max(difference.norm() / reference.norm(), difference.abs().max() / reference.abs().max()))


def _move(value: Any, device: str) -> Any:
    if isinstance(value, list | tuple):
        return [_move(item, device) for item in value]
    return value.to(device) if torch.is_tensor(value) else value


@dataclass
class Harness:
    device: Any
    libraries: Sequence[Mapping[str, Any]]
    required_ops: Sequence[str]
    whole: bool
    # Of the FlashAttention kernels to try.
    head_size: int = 128
    dtype: str = "bfloat16"
    checks: list[dict[str, Any]] = field(default_factory=list)

    def find_files(self, namespace: str) -> list[str]:
        """Find the libraries that register the ops of a namespace."""
        pattern = rf"{namespace.removesuffix('_cache_ops')}(_stable_libtorch)?\."
        own = (library for library in self.libraries if "third_party/" not in library["name"])
        return [library["file"] for library in own if re.match(pattern, Path(library["name"]).name)]

    def load(self, file: str) -> None:
        try:
            torch.ops.load_library(file)
        except OSError as error:
            cause = str(error.__cause__ or error).removeprefix(f"{file}: ")
            raise KernelError(f"{Path(file).name} does not load with torch {torch.__version__}: {cause}") from None

    def _find_op(self, name: str) -> Any:
        namespace, _, short = name.partition("::")
        if not (files := self.find_files(namespace)):
            raise (KernelError if self.whole else NotRunError)(f"there is no {namespace} library")
        for file in files:
            self.load(file)
        if not hasattr(getattr(torch.ops, namespace), short):
            raise (KernelError if name in self.required_ops else NotRunError)(f"the libraries have no op {name}")
        return getattr(getattr(torch.ops, namespace), short).default

    def call(self, name: str, if_taken: Mapping[str, Any] | None = None, /, **given: Any) -> Any:
        """Run an op on copies of its tensors on the GPU, copy them and its result back, and check what is Expected."""
        op = self._find_op(name)
        outputs = {key: value for key, value in given.items() if isinstance(value, Expected)}
        given |= {key: make_output(*output.values.shape, dtype=output.dtype) for key, output in outputs.items()}
        arguments = bind(op._schema, given, if_taken or {})
        # The last words of a process that crashes or hangs.
        sys.stderr.write(f"calling {name}\n")
        try:
            on_gpu = {key: _move(value, "cuda") for key, value in arguments.items()}
            result = op(**on_gpu)
            torch.cuda.synchronize()
            # Most ops do not ask whether their launch failed; torch does after a launch of its own.
            torch.ones(1, device="cuda")
            for key, value in arguments.items():
                if torch.is_tensor(value):
                    value.copy_(on_gpu[key])
            result = _move(result, "cpu")
        except (RuntimeError, ValueError) as error:
            raise KernelError(f"{name}: {error}") from None
        for key, output in outputs.items():
            self.expect(output.label or name.partition("::")[2], given[key], output.values)
        return result

    def expect(self, what: str, actual: Tensor, expected: Tensor) -> None:
        tolerance = TOLERANCE if expected.is_floating_point() else 0
        error = measure_error(actual, expected)
        self.checks.append({"name": what, "error": error if math.isfinite(error) else None, "tolerance": tolerance})
