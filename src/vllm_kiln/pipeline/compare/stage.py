"""The comparison of a whole wheel, and its verdict."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import as_completed
from pathlib import Path

from vllm_kiln.base.errors import GateError
from vllm_kiln.base.findings import Finding, sample
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.base.threads import Threads
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.host.machine import Capacity
from vllm_kiln.kernels.code import make_comparable_name
from vllm_kiln.kernels.coverage import Kernel, list_kernels
from vllm_kiln.kernels.elf import Library
from vllm_kiln.kernels.subject import read_wheel
from vllm_kiln.pipeline.compare.judge import EXPLAINED, Fate, Judge, group_by_cubin
from vllm_kiln.pipeline.compare.reference import Reference
from vllm_kiln.pipeline.compare.units import CubinSource, read_cubin_sources
from vllm_kiln.pipeline.workspace.folder import Workspace
from vllm_kiln.policy.families import HELPERS
from vllm_kiln.records.comparison import Comparison

# The most that ptxas takes for one of vLLM's own units, with room to spare.
_PTXAS_MIB = 2048


def _list_reachable(library: Library, profile: Profile) -> list[Kernel]:
    kernels = list_kernels(library, profile, profile.platform.driver_cuda)
    return [kernel for kernel in kernels if kernel.family != HELPERS and kernel.family in profile.reachable]


def _find_lacking(ours: list[Kernel], official: list[Kernel], reference: Reference) -> Iterator[tuple[str, Fate]]:
    """Find the kernels that only upstream has, in the families that both have."""
    held = {make_comparable_name(kernel.name) for kernel in ours}
    families = {kernel.family for kernel in ours}
    for kernel in (kernel for kernels in group_by_cubin(official).values() for kernel in kernels):
        if kernel.family in families and make_comparable_name(kernel.name) not in held:
            # A kernel's name can hold types of CUTLASS, and of the compiler's own libraries.
            if kernel.compiler not in reference.assemblers and "3cub" in kernel.name:
                yield kernel.name, Fate.OTHER_COMPILER
            elif reference.other_cutlass and not reference.changed and "cutlass" in kernel.name:
                yield kernel.name, Fate.OTHER_CUTLASS
            else:
                yield kernel.name, Fate.DIFFERENT


def _judge_library(
    library: Library,
    official: Library | None,
    space: Workspace,
    reference: Reference,
    origins: Mapping[str, CubinSource],
    pool: Threads,
) -> Iterator[tuple[str, Fate]]:
    for profile in space.target.profile.members:
        ours = _list_reachable(library, profile)
        judge = Judge(reference, origins)
        if ours and official:
            judge.read_official(official, theirs := _list_reachable(official, profile))
            if not space.left_out:
                yield from _find_lacking(ours, theirs, reference)
        cubins = sorted(group_by_cubin(ours).items(), key=lambda entry: -entry[0].raw_size)
        jobs = [pool.submit(judge.judge_cubin, library, image, kernels) for image, kernels in cubins]
        for job in as_completed(jobs):
            yield from job.result().items()


def _sum_up(fates: Mapping[tuple[str, str], list[tuple[str, Fate]]], wheel: Path) -> Comparison:
    names: defaultdict[Fate, list[str]] = defaultdict(list)
    for instances in fates.values():
        fate = max(fate for _, fate in instances)
        names[fate].append(min(name for name, own in instances if own == fate))
    judged = (Fate.SAME, *EXPLAINED, Fate.DIFFERENT)
    return Comparison(
        wheel=wheel.name,
        same=len(names[Fate.SAME]),
        different=tuple(sorted(names[Fate.DIFFERENT])),
        explained={fate.value: tuple(sorted(names[fate])) for fate in EXPLAINED if names[fate]},
        not_compared={fate.value: len(names[fate]) for fate in Fate if names[fate] and fate not in judged},
    )


def compare_wheel(space: Workspace, reference: Reference, capacity: Capacity, wheel: Path) -> Comparison:
    """Compare a wheel that has passed gate 2, and refuse it if it should have upstream's kernels and has not."""
    get_reporter().step(f"Comparing the kernels with those of {reference.wheel.name}")
    origins = read_cubin_sources(space)
    fates: defaultdict[tuple[str, str], list[tuple[str, Fate]]] = defaultdict(list)
    jobs = max(1, min(capacity.cores, capacity.memory_mib // _PTXAS_MIB))
    with space.cache.scratch() as scratch, Threads(jobs) as pool:
        official = {library.name: library for library in read_wheel(reference.wheel, scratch / "official").libraries}
        for library in read_wheel(wheel, scratch / "ours").libraries:
            for name, fate in _judge_library(library, official.get(library.name), space, reference, origins, pool):
                fates[library.name, make_comparable_name(name)].append((name, fate))
    comparison = _sum_up(fates, reference.wheel)
    if comparison.different and reference.must_match:
        message = f"{len(comparison.different)} kernels differ from upstream's, although the source is unchanged."
        remedy = "Please report it with the lock. Without --compare, the wheel is published."
        raise GateError(
            f"The wheel does not hold the kernels of {reference.wheel.name}, so it was not published.",
            f"It is kept for inspection at {wheel}",
            [Finding.error("kernels-differ", message, remedy, sample(comparison.different, 20))],
        )
    return comparison
