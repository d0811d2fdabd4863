"""Compiling ahead what FlashInfer would compile as the server starts, by the schedule of a build."""

import re
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from functools import partial

from vllm_kiln.base.errors import BuildError
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.host.environment import Environment
from vllm_kiln.host.machine import Capacity, measure_capacity
from vllm_kiln.host.variables import HEAVY_JOB_MIB, LIGHT_JOB_MIB
from vllm_kiln.pipeline.compile.budgets import OVERHEAD_MIB, LocalBudget
from vllm_kiln.pipeline.compile.costs import Cost
from vllm_kiln.pipeline.compile.run import OUT_OF_MEMORY
from vllm_kiln.pipeline.compile.schedule import replay_turns
from vllm_kiln.pipeline.compile.turn_keeper import keeping_turns
from vllm_kiln.records.rehearsal import Recipe
from vllm_kiln.serve.modules import KIND, Module, ModuleCompiler, Unit

# The first is as `sampling` was measured, and the second a guess from vLLM's own CUTLASS units.
_LIGHT = Cost(40, LIGHT_JOB_MIB)
_HEAVY = Cost(100, HEAVY_JOB_MIB)
# Modules made of CUTLASS's templates.
_HEAVY_NAMES = re.compile("cutlass|gemm|moe|mla|fmha")


def _estimate_cost(module: str) -> Cost:
    return _HEAVY if _HEAVY_NAMES.search(module) else _LIGHT


def _name_gpus(profile: Profile) -> str:
    return "+".join(gpu.sm for gpu in profile.gpus)


def _replay(costs: Sequence[Cost], room: Capacity) -> float:
    # A machine with too little memory tries one unit at a time, since most take less than the worst.
    least = Capacity(room.cores, max(room.memory_mib, OVERHEAD_MIB + max(cost.peak_mib for cost in costs)))
    return replay_turns({str(number): cost for number, cost in enumerate(costs)}, LocalBudget(least)).seconds


def estimate_seconds(cache: Cache, profile: Profile, expected: Mapping[str, int], jobs: int | None = None) -> float:
    """Estimate the compile of so many units of each module, less those in the cache, if nothing is prebuilt."""
    costs = []
    for name, units in expected.items():
        cached = len(list(cache.root.glob(f"{KIND}/{_name_gpus(profile)}-{name}*/.complete")))
        costs += [_estimate_cost(name)] * (units - cached)
    return _replay(costs, measure_capacity(jobs)) if costs else 0


def _compile_in_turns(compiler: ModuleCompiler, pending: Sequence[tuple[Module, Unit]], room: Capacity) -> None:
    killed = []

    def attempt(module: Module, unit: Unit) -> None:
        try:
            compiler.provide(module, unit)
        except BuildError as error:
            if not OUT_OF_MEMORY.search(error.message):
                raise
            killed.append((module, unit))

    chores = [(_estimate_cost(module.recipe.name), partial(attempt, module, unit)) for module, unit in pending]
    chores.sort(key=lambda chore: -chore[0].cpu_seconds)
    with keeping_turns({}, LocalBudget(room), chores) as keeper:
        waiting = set(keeper.chores)
        while waiting:
            seconds = _replay([keeper.chores[chore] for chore in waiting], room)
            get_reporter().advance("units", len(chores) - len(waiting), len(chores), seconds)
            done, waiting = wait(waiting, return_when=FIRST_COMPLETED)
            for chore in done:
                chore.result()
    for module, unit in killed:
        get_reporter().warn(f"{unit.output.name} ran out of memory; compiling it again alone.")
        compiler.provide(module, unit)


def compile_ahead(
    cache: Cache,
    environment: Environment,
    profile: Profile,
    recipes: Sequence[Recipe],
    variables: Mapping[str, str],
    jobs: int | None = None,
) -> None:
    compiler = ModuleCompiler(cache, environment, variables, _name_gpus(profile))
    # An editable FlashInfer would have its modules in the user's checkout.
    recipes = [
        recipe for recipe in recipes if recipe.destination.resolve().is_relative_to(environment.prefix.resolve())
    ]
    with cache.scratch() as scratch:
        modules = [compiler.read(recipe, scratch / str(number)) for number, recipe in enumerate(recipes)]
        if pending := [(module, unit) for module in modules for unit in module.units if not cache.has(unit.entry)]:
            # One compile at a time, since each counts on all the memory that it finds free.
            with cache.locked("work/compile"):
                names = ", ".join(dict.fromkeys(module.recipe.name for module, _ in pending))
                get_reporter().step(f"Compiling FlashInfer's {names}")
                _compile_in_turns(compiler, pending, measure_capacity(jobs))
        for module in modules:
            get_reporter().step(f"Linking FlashInfer's {module.recipe.name}")
            compiler.link(module)
