"""The two sides of the benchmark: a work folder for the stock build, and what compiling in a folder takes."""

import contextlib
import hashlib
import re
import resource
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil
from pydantic import Field

from vllm_kiln.base.errors import BuildError
from vllm_kiln.base.process import COMPILER_HEAP, read_tail, supervise
from vllm_kiln.base.values import Frozen, is_unset
from vllm_kiln.host.machine import Capacity
from vllm_kiln.kernels.code import make_comparable_name
from vllm_kiln.kernels.cubin import read_cubin_kernels
from vllm_kiln.kernels.elf import Library, read_library
from vllm_kiln.pipeline.compile.budgets import add_largest
from vllm_kiln.pipeline.compile.costs import Cost
from vllm_kiln.pipeline.libraries.place import Place
from vllm_kiln.pipeline.libraries.source import FromSource
from vllm_kiln.pipeline.plan.cmake import configure
from vllm_kiln.pipeline.planned import Planned
from vllm_kiln.pipeline.workspace.folder import Workspace
from vllm_kiln.pipeline.workspace.journal import read_journal
from vllm_kiln.pipeline.workspace.tree import read_tree
from vllm_kiln.records.plan import Plan
from vllm_kiln.sources.externals import DECLARATIONS, External

# Its start and end in milliseconds, and its source.
_COMPILE_IN_NINJA_LOG = re.compile(r"(?m)^(\d+)\t(\d+)\t\d+\t\S+?\.dir/(\S+)\.o\t")


class KernelDigest(NamedTuple):
    name: str
    arch: str
    code: str


def digest_kernels(library: Library) -> Iterator[KernelDigest]:
    cubins = (image for container in library.containers for image in container.images if image.kind == "cubin")
    with library.file.open("rb") as stream:
        for cubin in cubins:
            for name, code in read_cubin_kernels(cubin.code(stream)):
                yield KernelDigest(make_comparable_name(name), cubin.arch.sm, hashlib.sha256(code).hexdigest()[:16])


def compare_kernels(stock: set[KernelDigest], ours: set[KernelDigest]) -> dict[str, list[str]]:
    """Sort the kernels' names by fate. Code can be compared only where both sides compile for the same arch."""
    stock_names = {kernel.name for kernel in stock}
    our_names = {kernel.name for kernel in ours}
    stock_archs = {(kernel.name, kernel.arch) for kernel in stock}
    changed = {kernel.name for kernel in ours - stock if (kernel.name, kernel.arch) in stock_archs}
    same = {kernel.name for kernel in ours & stock} - changed
    fates = {
        "same": same,
        "changed": changed,
        "other_arch": (stock_names & our_names) - same - changed,
        "only_stock": stock_names - our_names,
        "only_kiln": our_names - stock_names,
    }
    return {fate: sorted(names) for fate, names in fates.items()}


class Stock(Workspace):
    """This builds vLLM with its own flags and no compiler cache. CMake is told only where its inputs are."""

    def cmake_settings(self) -> dict[str, object]:
        copies = self.externals.locate_copies(self) if isinstance(self.externals, FromSource) else {}
        return self.toolchain.cmake_settings() | copies

    def environment(self) -> dict[str, str]:
        kept = {name: value for name, value in super().environment().items() if name not in COMPILER_HEAP}
        return kept | {"CCACHE_DISABLE": "1"}


def configure_stock(ready: Planned, root: Path, *projects: External) -> tuple[Stock, Plan]:
    """Configure it with no external project but those given."""
    ours = ready.workspace
    externals = FromSource(projects=projects) if projects else Place()
    stock = Stock(root, ours.cache, ours.target, ours.toolchain, ours.cutlass, externals=externals)
    # These change no command: they let setup.py stop after configuring.
    packaging = [patch for patch in ready.inputs.our_patches if patch.stated.packaging]
    stock.prepare(read_tree(ready.inputs.source, packaging))
    wanted = [project.pin.name for project in projects]
    stock.empty(str(path) for path in stock.source.glob(f"{DECLARATIONS}/*.cmake") if path.stem not in wanted)
    return stock, configure(stock)


def count_safe_jobs(costs: Mapping[str, Cost], capacity: Capacity) -> int:
    """Find what a stock build can afford: the largest MAX_JOBS with which the largest units, all at once, still fit."""
    peaks = [cost.peak_mib for cost in costs.values()]
    counts = range(1, min(capacity.cores, len(costs)) + 1)
    return max((jobs for jobs in counts if add_largest(peaks, jobs) <= capacity.memory_mib), default=1)


def measure_children() -> float:
    """Give the CPU seconds of all child processes that have ended."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


class SideResult(Frozen):
    cpu_seconds: float
    wall_seconds: float
    peak_mib: int
    jobs: int
    unit_seconds: dict[str, float]
    # Only our side has the launcher that measures these.
    unit_peak_mib: dict[str, int] = Field(exclude_if=is_unset)
    unit_cpu_seconds: dict[str, float] = Field(exclude_if=is_unset)


@dataclass
class Side:
    space: Workspace
    jobs: int
    variables: Mapping[str, str]
    cpu_seconds: float = 0
    wall_seconds: float = 0
    peak: int = 0

    def _sample(self) -> None:
        resident = 0
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                resident += process.memory_info().rss
        self.peak = max(self.peak, resident)

    def make(self, goals: Iterable[str]) -> float:
        """Run ninja, and give the CPU seconds of this side so far."""
        env = {**self.space.environment(), "MAX_JOBS": str(self.jobs), **self.variables}
        cpu_before = measure_children()
        started = time.monotonic()
        with self.space.log.open("ab") as log:
            if supervise(["ninja", f"-j{env['MAX_JOBS']}", *goals], log, log, env, self.space.build, self._sample):
                raise BuildError(f"The build failed:\n{read_tail(self.space.log)}", f"The full log is {self.space.log}")
        self.cpu_seconds += measure_children() - cpu_before
        self.wall_seconds += time.monotonic() - started
        return self.cpu_seconds

    def read_kernels(self) -> set[KernelDigest]:
        objects = self.space.build.glob("CMakeFiles/*.dir/**/*.cu.o")
        return {kernel for file in objects for kernel in digest_kernels(read_library(file.name, file))}

    def sum_up(self) -> SideResult:
        events = read_journal(self.space.journal)
        spans = _COMPILE_IN_NINJA_LOG.findall((self.space.build / ".ninja_log").read_text())
        return SideResult(
            cpu_seconds=round(self.cpu_seconds, 1),
            wall_seconds=round(self.wall_seconds, 1),
            peak_mib=self.peak >> 20,
            jobs=self.jobs,
            unit_seconds={source: round((int(end) - int(start)) / 1000, 1) for start, end, source in spans},
            unit_peak_mib={unit: event.peak_mib for unit, event in events.items()},
            unit_cpu_seconds={unit: event.cpu_seconds for unit, event in events.items()},
        )
