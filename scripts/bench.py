"""Build vLLM's own sources the stock way and ours, with one toolchain, and write dist/bench.json.

Both sides compile and link from nothing, in turns. Neither builds an external project or packs a wheel.
Our objects are left in the compiler cache, so that a build afterwards is warm.
"""

import contextlib
import json
import re
import resource
import shutil
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import psutil
from same_kernels import Kernel, kernels, kernels_by_fate
from typer import Option, Typer

from vllm_kiln.build import planning
from vllm_kiln.build.compile import costs
from vllm_kiln.build.compile.schedule import safe_flat_jobs, write_schedule
from vllm_kiln.build.compile.turn_keeper import keeping_turns
from vllm_kiln.build.inputs.request import Request, request_capacity
from vllm_kiln.build.plan.cmake import configure
from vllm_kiln.build.workspace.folder import Workspace
from vllm_kiln.build.workspace.journal import read_journal
from vllm_kiln.cache.store import Cache, ColdCache
from vllm_kiln.cli import build as options
from vllm_kiln.cli.main import main
from vllm_kiln.cli.options import CacheDir, Jobs, Json, ProfileName
from vllm_kiln.cli.output import print_json, print_table, reporting, say
from vllm_kiln.errors import BuildError, InputError
from vllm_kiln.files import write_atomically
from vllm_kiln.host.gpu import find_target
from vllm_kiln.kernels.elf import read_library
from vllm_kiln.process import COMPILER_HEAP, supervise, tail
from vllm_kiln.progress import reporter
from vllm_kiln.records.plan import Plan, Unit
from vllm_kiln.sources.patches import every_shipped_patch

# The sides take turns, so that a change in the machine's speed falls on both.
ROUNDS = 6
FATES = {
    "same": "with the same code",
    "changed": "with other code",
    "other_arch": "for another arch",
    "only_stock": "only in stock",
    "only_kiln": "only in ours",
}

app = Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


class Stock(Workspace):
    """vLLM with its own flags and no compiler cache. CMake is told only where the toolchain is."""

    def cmake_settings(self) -> dict[str, object]:
        return self.toolchain.cmake_settings()

    def environment(self) -> dict[str, str]:
        kept = {name: value for name, value in super().environment().items() if name not in COMPILER_HEAP}
        return kept | {"CCACHE_DISABLE": "1"}


def configure_stock(ready: planning.Planned, root: Path) -> tuple[Stock, Plan]:
    ours = ready.workspace
    stock = Stock(root, ours.cache, ours.target, ours.toolchain, ours.cutlass)
    # This one patch changes no command: it lets setup.py stop after configuring.
    stock.prepare(ready.source, [patch for patch in every_shipped_patch() if patch.name == "setup-stages"], "stock")
    stock.empty(str(path) for path in stock.source.glob("cmake/external_projects/*.cmake"))
    return stock, configure(stock)


def flat_jobs(ready: planning.Planned, plan: Plan) -> int:
    known = costs.estimate(plan.units, ready.lock.profile, ready.workspace.cache, "stock", ready.lock.vllm)
    return safe_flat_jobs(known, request_capacity(ready.request))


def matching(plan: Plan, units: re.Pattern[str]) -> list[Unit]:
    return [unit for unit in plan.units if any(map(units.search, (unit.source, *unit.merges)))]


def chosen_units(plan: Plan, units: re.Pattern[str] | None, ours: Plan) -> list[Unit]:
    """Where our side merges a chosen source with others, the stock side compiles those too."""
    if units is None:
        return list(plan.units)
    merged = {source for unit in matching(ours, units) for source in unit.merges}
    if not (chosen := [*matching(plan, units), *(unit for unit in plan.units if unit.source in merged)]):
        raise InputError(f"No unit matches '{units.pattern}'.", "`vllm-kiln plan --json` lists them.")
    return list(dict.fromkeys(chosen))


def rounds(ours: list[Unit], stock: list[Unit], seconds: Mapping[str, float]) -> list[tuple[list[str], list[str]]]:
    """The sources of each side, round by round. Units of like length share a round, so that its jobs end together."""
    longest_first = sorted((unit.source for unit in ours), key=lambda source: -seconds[source])
    total, done, place = sum(seconds[source] for source in longest_first), 0.0, {}
    for source in longest_first:
        place[source] = int(done / total * ROUNDS)
        done += seconds[source]
    place |= {source: place[unit.source] for unit in ours for source in unit.merges}

    def share(units: list[Unit], number: int) -> list[str]:
        return [unit.source for unit in units if place.get(unit.source, 0) == number]

    return [(share(ours, number), share(stock, number)) for number in sorted({*place.values()})]


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def unit_seconds(space: Workspace) -> dict[str, float]:
    """Each unit's wall time, from ninja's log."""
    edges = re.findall(
        r"^(\d+)\t(\d+)\t\d+\t\S+?\.dir/(\S+)\.o\t", (space.build / ".ninja_log").read_text(), re.MULTILINE
    )
    return {source: round((int(end) - int(start)) / 1000, 1) for start, end, source in edges}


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

    def make(self, goals: Iterable[str]) -> None:
        space, cpu, started = self.space, children_cpu_seconds(), time.monotonic()
        env = {**space.environment(), "MAX_JOBS": str(self.jobs), **self.variables}
        command = ["ninja", f"-j{env['MAX_JOBS']}", *goals]
        with space.log.open("ab") as log:
            if supervise(command, log, log, env, space.build, self._sample):
                raise BuildError(f"The build failed:\n{tail(space.log)}", f"The full log is {space.log}")
        self.cpu_seconds += children_cpu_seconds() - cpu
        self.wall_seconds += time.monotonic() - started

    def compile(self, sources: list[str]) -> None:
        if sources:
            self.make(f"{self.space.source / source}^" for source in sources)

    def kernels(self) -> set[Kernel]:
        objects = self.space.build.glob("CMakeFiles/*.dir/**/*.cu.o")
        return {kernel for file in objects for kernel in kernels(read_library(file.name, file))}

    def result(self) -> dict[str, object]:
        return {
            "cpu_seconds": round(self.cpu_seconds, 1),
            "wall_seconds": round(self.wall_seconds, 1),
            "peak_mib": self.peak >> 20,
            "jobs": self.jobs,
            "unit_seconds": unit_seconds(self.space),
        }


def compare(request: Request, cache: Cache, units: re.Pattern[str] | None) -> dict[str, object]:
    with cache.locked(f"bench/{request.profile.name}") as folder:
        shutil.rmtree(folder, ignore_errors=True)
        with planning.planned(request, ColdCache(cache.root, folder)) as ready, cache.locked("work/compile"):
            ours, turns = ready.workspace, contextlib.ExitStack()
            try:
                schedule, our_units = ready.schedule(), chosen_units(ready.plan, units, ready.plan)
                stock, stock_plan = configure_stock(ready, folder / "stock")
                write_schedule(ours.build / "build.ninja", ours.source, ready.costs, schedule)
                keeper = turns.enter_context(keeping_turns(ready.costs, schedule.turns_within))
                caching = {"CCACHE_DIR": str(cache.root / "ccache"), "CCACHE_RECACHE": "1"}
                kiln = Side(ours, schedule.jobs, {**caching, **keeper.variables})
                theirs = Side(stock, flat_jobs(ready, stock_plan), {})
                seconds = {unit: cost.cpu_seconds for unit, cost in ready.costs.items()}
                shares = rounds(our_units, chosen_units(stock_plan, units, ready.plan), seconds)
                for number, sources in enumerate(shares, 1):
                    reporter().step(f"Round {number} of {len(shares)}; the logs are {ours.log} and {stock.log}")
                    for side, share in list(zip((kiln, theirs), sources, strict=True))[:: 1 if number % 2 else -1]:
                        side.compile(share)
                if units is None:
                    kiln.make(ready.plan.targets)
                    theirs.make(stock_plan.targets)
                events = read_journal(ours.journal).items()
                measured = {
                    "unit_peak_mib": {unit: event.peak_mib for unit, event in events},
                    "unit_cpu_seconds": {unit: event.cpu_seconds for unit, event in events},
                }
                sides = {"stock": theirs.result(), "kiln": kiln.result() | measured}
                fates = kernels_by_fate(theirs.kernels(), kiln.kernels())
            finally:
                turns.close()
                ours.forget()
        shutil.rmtree(folder)
    return {
        "profile": request.profile.name,
        "vllm": ready.lock.vllm,
        "toolchain": ours.toolchain.pins.versions(),
        "units": units and units.pattern,
        **sides,
        "kernels": fates,
    }


@app.command()
def bench(
    profile: ProfileName = "thor",
    vllm: options.Vllm = None,
    units: Annotated[str | None, Option(metavar="REGEX", help="Compile only these sources, and link nothing.")] = None,
    release_wheel: Annotated[Path | None, Option(help="The wheel to take bundled CUTLASS from.")] = None,
    cutlass: options.Cutlass = None,
    out: Annotated[Path, Option(help="The folder for bench.json.")] = Path("dist"),
    jobs: Jobs = None,
    memory: options.Memory = None,
    cache_dir: CacheDir = None,
    json_: Json = False,
) -> None:
    """Time vLLM's own sources, built the stock way and ours. It takes as long as three builds."""
    try:
        pattern = re.compile(units) if units else None
    except re.error as error:
        raise InputError(f"--units is not a regular expression: {error}.", "Correct it.") from None
    request = Request(
        find_target(profile),
        vllm,
        release_wheel=release_wheel,
        cutlass=cutlass.value if cutlass else None,
        externals="none",
        jobs=jobs,
        memory_mib=options.memory_mib(memory),
    )
    out.mkdir(parents=True, exist_ok=True)
    with reporting():
        result = compare(request, Cache.at(cache_dir), pattern)
    write_atomically(out / "bench.json", json.dumps(result, indent=1) + "\n")
    if json_:
        print_json(result)
        return
    columns = ("cpu_seconds", "wall_seconds", "peak_mib", "jobs")
    print_table(("", *columns), ((side, *(str(result[side][key]) for key in columns)) for side in ("stock", "kiln")))
    say(f"{result['stock']['cpu_seconds'] / result['kiln']['cpu_seconds']:.2f} times ours", label="Stock CPU time")
    say(", ".join(f"{len(names):,} {FATES[fate]}" for fate, names in result["kernels"].items()), label="Kernels")


if __name__ == "__main__":
    main(app)
