"""Replays a build's measured units on machines that are not here: `simulate.py MANIFEST`. Every figure is an estimate.

It compares our schedule with a stock build on one large machine, and gives the time on 2, 4 and 8 workers.
The stock units are those of vLLM 0.35.0 for Thor, in the order of ninja's file. With --bench, both sides' units and
seconds are those of that one run, of any release. MANIFEST is then optional, since the run has our peaks too.
"""

import argparse
import heapq
import json
import sys
from pathlib import Path

from vllm_kiln.base.errors import KilnError
from vllm_kiln.distribute.client import Offer
from vllm_kiln.host.machine import Capacity
from vllm_kiln.pipeline.compile.budgets import LocalBudget
from vllm_kiln.pipeline.compile.costs import REFERENCE, UNKNOWN, Cost, name_unit, read_costs
from vllm_kiln.pipeline.compile.schedule import Schedule, replay_turns, schedule_on_cluster
from vllm_kiln.workflows.bench.sides import count_safe_jobs

STOCK = Path(__file__).parent / "data/stock-thor-units.tsv"


def retime(costs: dict[str, Cost], measured: dict[str, float]) -> dict[str, Cost]:
    if missing := costs.keys() - measured.keys():
        sys.exit(f"The bench did not compile {min(missing)}. Give a whole bench of the same profile and release.")
    return {unit: Cost(measured[unit], cost.peak_mib) for unit, cost in costs.items()}


def list_stock_costs(known: dict[str, Cost], measured: dict[str, float]) -> dict[str, Cost]:
    """List the bench's units in the table's order. One that the table lacks comes last, and is taken to be small."""
    order = [unit for unit in known | measured if unit in measured]
    return {unit: Cost(measured[unit], known.get(unit, UNKNOWN).peak_mib) for unit in order}


def rename_units(figures: dict[str, float]) -> dict[str, float]:
    return {name_unit(source): value for source, value in figures.items()}


def parse_size(text: str) -> Capacity:
    cores, gib = map(int, text.split("x"))
    if min(cores, gib) < 1:
        raise ValueError(text)
    return Capacity(cores, gib * 1024)


def describe(machine: Capacity) -> str:
    return f"{machine.cores} cores and {machine.memory_mib // 1024} GiB"


def replay_in_order(costs: dict[str, Cost], jobs: int) -> float:
    free_at = [0.0] * jobs
    for cost in costs.values():
        heapq.heapreplace(free_at, free_at[0] + cost.cpu_seconds)
    return max(free_at)


def format_cells(schedule: Schedule) -> str:
    return f"{schedule.jobs} ({schedule.heavy_jobs} heavy) | {schedule.peak_mib:,} | {schedule.seconds:,.0f}"


def print_against_stock(ours: dict[str, Cost], stock: dict[str, Cost], machine: Capacity) -> None:
    """Print a table whose first two rows give both sides the same seconds, so that the machine's speed cancels out."""
    replays = {
        "The stock build's, for both": (stock, {unit: stock.get(unit, ours[unit]) for unit in ours}),
        "Our build's, for both": ({unit: ours[unit] for unit in (*stock, *ours) if unit in ours}, ours),
        "Each build's own": (stock, ours),
    }
    print(f"Simulated, on {describe(machine)}. Stock has the largest safe MAX_JOBS:\n")
    print("| Units | MAX_JOBS | Stock seconds | Our jobs | Worst MiB | Our seconds | Times sooner |")
    print("|---" * 7 + "|")
    for label, (flat, scheduled) in replays.items():
        jobs = count_safe_jobs(flat, machine)
        seconds = replay_in_order(flat, jobs)
        schedule = replay_turns(scheduled, LocalBudget(machine))
        print(f"| {label} | {jobs} | {seconds:,.0f} | {format_cells(schedule)} | {seconds / schedule.seconds:.2f} |")
    if unknown := len(ours.keys() - stock.keys()):
        print(f"\n{unknown} units are not in the stock table, and keep our costs in every row.")


def print_on_workers(ours: dict[str, Cost], client: Capacity, worker: Capacity) -> None:
    print(f"\nEstimated, for a client of {describe(client)}, and workers of {describe(worker)}:\n")
    print("| Workers | Jobs | Worst MiB on the client | Seconds |\n|---|---|---|---|")
    print(f"| none | {format_cells(replay_turns(ours, LocalBudget(client)))} |")
    for count in (2, 4, 8):
        offer = Offer(count, count * worker.cores, worker.memory_mib)
        print(f"| {count} | {format_cells(schedule_on_cluster(ours, client, offer))} |")
    seconds, longest = max((cost.cpu_seconds, unit) for unit, cost in ours.items())
    print(f"\nNo cluster beats the longest unit: {seconds:,.0f} s, for {longest}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path, nargs="?", help="Of a cold build on one machine.")
    parser.add_argument("--bench", type=Path, metavar="FILE", help="A bench.json for Thor.")
    for option, default in (("--machine", "14x32"), ("--client", "4x32"), ("--worker", "4x32")):
        parser.add_argument(option, type=parse_size, default=default, metavar="CORESxGIB", help=f"Default: {default}.")
    arguments = parser.parse_args()
    stock = read_costs(STOCK)
    bench = arguments.bench and json.loads(arguments.bench.read_bytes())
    if bench and bench.get("units"):
        sys.exit("That bench compiled only some units. Give a whole bench, made without --units.")
    if arguments.manifest:
        units = json.loads(arguments.manifest.read_bytes())["units"]
        if not units or any(unit.get("cached") or unit.get("distributed") for unit in units):
            parser.error("the manifest is not of a cold, local build, so it lacks the units' costs")
        ours = {name_unit(unit["source"]): Cost(unit["cpu_seconds"], unit["peak_mib"]) for unit in units}
    elif bench:
        measured = bench["kiln"].get("unit_peak_mib", {})
        ours = {}
        known = read_costs(REFERENCE) | {name_unit(unit): Cost(0, peak) for unit, peak in measured.items()}
        for unit in map(name_unit, bench["kiln"]["unit_seconds"]):
            ours[unit] = known.get(unit) or parser.error(f"{unit} is not in the shipped table; give a manifest too")
    else:
        parser.error("give a manifest, --bench, or both")
    if bench:
        our_seconds = bench["kiln"].get("unit_cpu_seconds") or bench["kiln"]["unit_seconds"]
        ours = retime(ours, rename_units(our_seconds))
        stock = list_stock_costs(stock, rename_units(bench["stock"]["unit_seconds"]))
    try:
        print_against_stock(ours, stock, arguments.machine)
        print_on_workers(ours, arguments.client, arguments.worker)
    except KilnError as error:
        sys.exit(error.message)


if __name__ == "__main__":
    main()
