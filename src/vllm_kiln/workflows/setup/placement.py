"""On how many GPUs a model goes, and what to say if it fits on none."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.findings import Finding
from vllm_kiln.models.options import ServeOptions
from vllm_kiln.models.recipes import Recipe
from vllm_kiln.models.weights import Weights
from vllm_kiln.workflows.setup.machine import Machine, advise_on_machines

# CUDA's own, and the activations, on each GPU.
OVERHEAD_GIB = 1
# Weights that take more than this share leave the KV cache so little that another GPU is worth using.
_COMFORTABLE = 0.8
_MOST_GPUS = 4096
# With these, the GPU need not hold what the checkpoint does.
_SPARING = r"offload|engram-config|hf-overrides"


def _read_count(options: ServeOptions, name: str) -> int:
    value = options.get(name) or "1"
    if not (value.isdecimal() and len(value) < 9 and 0 < int(value) <= _MOST_GPUS):
        raise InputError(f"--{name} is '{value:.40}'.", f"Give a whole number from 1 to {_MOST_GPUS}.")
    return int(value)


def read_share(options: ServeOptions) -> float | None:
    if not (value := options.get("gpu-memory-utilization")):
        return None
    try:
        if 0 < float(value) <= 1:
            return float(value)
    except ValueError:
        pass
    raise InputError(f"--gpu-memory-utilization is '{value:.40}'.", "Give a share such as 0.8.")


@dataclass(frozen=True)
class Placement:
    name: str
    machine: Machine
    weights: Weights | None
    recipe: Recipe | None
    # The user's own.
    options: ServeOptions

    @property
    def given_count(self) -> int | None:
        """This is the number of GPUs that the user has the weights spread over."""
        names = ("tensor-parallel-size", "pipeline-parallel-size")
        counts = [_read_count(self.options, name) for name in names if name in self.options]
        return math.prod(counts) if counts else None

    @property
    def count(self) -> int:
        """Take the fewest GPUs that hold it comfortably, or else those that give the most room."""
        counts = range(1, len(self.machine.cards) + 1)
        comfortable = (count for count in counts if self._is_comfortable(count, is_tight=False))
        return self.given_count or next(comfortable, max(counts, key=self.measure_room))

    @property
    def local_count(self) -> int:
        """This is how many of this machine's GPUs the server takes."""
        copies = _read_count(self.options, "data-parallel-size")
        return math.ceil(self.count * copies / _read_count(self.options, "nnodes"))

    @property
    def share(self) -> float:
        return self.machine.find_share(is_tight=not self._is_comfortable(self.count, is_tight=False))

    def measure_room(self, count: int, is_tight: bool = True) -> float:
        """Measure the GiB on so many GPUs. Each gets the same part of the weights, so the smallest decides."""
        share = read_share(self.options) or self.machine.find_share(is_tight)
        return count * self.machine.cards[:count][-1].memory_gib * share

    def _is_comfortable(self, count: int, is_tight: bool) -> bool:
        room = self.measure_room(count, is_tight)
        # A card that is sold as 32 GB has a little under 32 GiB.
        is_enough = not self.recipe or self.recipe.least_gb <= count * math.ceil(room / count)
        return is_enough and (not self.weights or self.weights.gib <= room * _COMFORTABLE)

    def _fits(self, gib: float, count: int) -> bool:
        return gib + count * OVERHEAD_GIB <= self.measure_room(count)

    def _advise(self, weights: Weights) -> str:
        room = self.measure_room(self.count)
        copies = self.recipe.list_copies() if self.recipe else {}
        fitting = [name for name in sorted(copies, key=lambda name: -copies[name]) if copies[name] <= room]
        smaller = f"vLLM's recipe has smaller copies: {', '.join(fitting[:3])}." if fitting else ""
        smaller = smaller or "Choose a smaller model, or a copy with fewer bits."
        counts = (1 << power for power in range(_MOST_GPUS.bit_length()))
        if not (needed := next((count for count in counts if self._fits(weights.gib, count)), None)):
            return smaller
        if self.machine.shares_memory:
            return f"{smaller} It would fit on {needed} machines like this one. {advise_on_machines(needed)}"
        more = f" If you have them, pass --gpus {needed}." if self.machine.is_count_open else ""
        return f"{smaller} It would fit on {needed} of these GPUs.{more}"

    def _check_count(self) -> Iterator[Finding]:
        machine = self.machine
        is_spread_by_ray = self.options.get("distributed-executor-backend") == "ray"
        if self.local_count > len(machine.cards) and not (machine.is_count_open or is_spread_by_ray):
            message = f"The options ask for {self.local_count} GPUs, and the machine has {len(machine.cards)}."
            remedy = advise_on_machines(self.count) if machine.shares_memory else "Ask for fewer, or add --nnodes."
            yield Finding.error("too-few-gpus", message, remedy)

    def check(self) -> Iterator[Finding]:
        yield from self._check_count()
        count = self.count
        room = f"{self.measure_room(count):.1f} GiB" + (f" on {count} GPUs" if count > 1 else "")
        if not (weights := self.weights):
            message = f"The size of {self.name} cannot be told from its files, so it is assumed to fit."
            yield Finding.warning("model-size-unknown", message, f"Compare its weights' size with {room}.")
            return
        asked = f" Its recipe asks for {self.recipe.least_gb:g} GB." if self.recipe and self.recipe.least_gb else ""
        figures = f"they take {weights.gib:.1f} GiB {weights.evidence}, and vLLM can have {room}.{asked}"
        fits = self._fits(weights.gib, count)
        if not fits and weights.certain and not self.options.matching(_SPARING):
            message = f"The weights of {self.name} do not fit: {figures}"
            yield Finding.error("model-too-large", message, self._advise(weights))
        elif not self._is_comfortable(count, is_tight=True):
            message = f"The weights of {self.name} {'leave little room' if fits else 'may not fit'}: {figures}"
            remedy = "Expect a short context. A copy with fewer bits, or another GPU, gives a longer one."
            yield Finding.warning("model-barely-fits", message, remedy)
