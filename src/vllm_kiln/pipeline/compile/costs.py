"""What a unit costs to compile: shipped measurements, refined by each build on this machine."""

import csv
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from vllm_kiln.base.errors import InputError, suggest_choices
from vllm_kiln.base.files import find_shipped, write_atomically
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.matching import match_gpu
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.policy.arch import Arch, Status
from vllm_kiln.policy.families import Family, covers
from vllm_kiln.records.plan import PIECES, Unit


@dataclass(frozen=True)
class Cost:
    cpu_seconds: float
    peak_mib: int


# For a unit never measured: near the worst that is known of its kind, and for a GEMM no less.
_UNKNOWN_GEMM = Cost(200, 11_318)
UNKNOWN = Cost(40, 1024)
_FA2 = Cost(120, 4608)
# Those that split the keys hold more instances, and must start first.
_FA2_SPLIT = Cost(240, 4608)
_SCRIPTED = Cost(100, 3072)
# The tables are of units on torch's stable ABI. In these libraries of older releases, each also parses all of torch.
_OLDER_RELEASES = "<0.27"
_OLDER_LIBRARIES = ("_C", "_moe_C")
_ALL_OF_TORCH = Cost(75, 2400)
# A merged unit takes this part of its sources' times, and more memory than the largest of them the longer it runs.
_MERGED_TIME = 0.55
_MERGED_MIB_A_SECOND = 4
# Of a GEMM source's time and memory, the most that a piece takes if no table lists it: of two pieces, and of more.
_HALF = (0.7, 0.81)
_THIRD = (0.55, 0.68)
# The pieces of any other source share its time evenly.
_PIECE_MEMORY = 0.6
EMPTIED = Cost(0.2, 256)
# Measured for Thor. It also decides which sources are merged, for every GPU.
REFERENCE = Path(__file__).with_name("costs.tsv")
# Seconds or MiB: no unit comes near it.
_MOST_MEASURED = 1 << 20


def name_unit(source: str) -> str:
    """Name a source as the tables do: without a folder that releases move it in and out of, at no change in cost."""
    return PurePosixPath(*(part for part in PurePosixPath(source).parts if part != "libtorch_stable")).as_posix()


def read_costs(path: Path) -> dict[str, Cost]:
    rows = csv.DictReader(path.read_text("utf-8-sig").splitlines(), delimiter="\t") if path.exists() else ()
    return {name_unit(row["source"]): Cost(float(row["cpu_seconds"]), int(row["peak_mib"])) for row in rows}


def _read_measured(path: Path) -> dict[str, Cost]:
    """Read this machine's table. A damaged one counts as empty, and the next build measures again."""
    with suppress(ValueError, LookupError, TypeError, csv.Error):
        table = read_costs(path)
        if all(0 <= value < _MOST_MEASURED for cost in table.values() for value in (cost.cpu_seconds, cost.peak_mib)):
            return table
    get_reporter().warn(f"{path} is damaged, so the shipped costs are used.")
    return {}


def _read_shipped(profile: Profile) -> dict[str, Cost]:
    """Read the profile's table, over the reference. One that names none takes that of a shipped one for its GPU."""
    names = (candidate.costs for candidate in (profile, *match_gpu(profile.gpu, profile.cpu)) if candidate.costs)
    tables = {path.stem: path for path in find_shipped("profiles").glob("costs/*.tsv")}
    if (name := next(names, "")) and name not in tables:
        raise InputError(f"The profile {profile.name} has costs = '{name}'.", suggest_choices(name, sorted(tables)))
    return read_costs(REFERENCE) | (read_costs(tables[name]) if name else {})


def _guess(unit: Unit, family: Family) -> Cost:
    if unit.scripted:
        return _SCRIPTED
    if family.external and not unit.cuda:
        return _ALL_OF_TORCH
    if family.name == "fa2":
        return _FA2_SPLIT if "_split_" in PurePosixPath(unit.source).name else _FA2
    return _UNKNOWN_GEMM if family.external or (family.gemm and family.arch_set == "cutlass") else UNKNOWN


def _add_in_series(costs: Collection[Cost]) -> Cost:
    return Cost(sum(cost.cpu_seconds for cost in costs), max(cost.peak_mib for cost in costs))


def estimate_by_reference(units: Collection[Unit], profile: Profile, vllm: str) -> dict[str, Cost]:
    """Estimate by one table, so that the result is the same on every machine and for every GPU."""
    return _estimate_by_tables(units, profile, vllm, {profile.gpu: read_costs(REFERENCE)})


def _estimate_by_tables(
    units: Collection[Unit], profile: Profile, vllm: str | None, tables: Mapping[Arch, Mapping[str, Cost]]
) -> dict[str, Cost]:
    families = profile.catalogue
    on_all_of_torch = _OLDER_LIBRARIES if vllm and covers(_OLDER_RELEASES, vllm) else ()

    def estimate_source(unit: Unit, source: str, unlisted: Cost | None = None) -> Cost:
        default = unlisted or _guess(unit, families[unit.family])
        gpus = [gpu for gpu in tables if any(arch.rate_sass_on(gpu) != Status.ABSENT for arch in unit.sass)]
        # nvcc compiles for one arch after another.
        cost = _add_in_series([tables[gpu].get(name_unit(source), default) for gpu in gpus or [profile.gpu]])
        if unit.library.partition(".")[0] in on_all_of_torch:
            return Cost(cost.cpu_seconds + _ALL_OF_TORCH.cpu_seconds, cost.peak_mib + _ALL_OF_TORCH.peak_mib)
        return cost

    def estimate_unit(unit: Unit) -> Cost:
        whole = _add_in_series([estimate_source(unit, source) for source in unit.sources])
        if unit.source.startswith(f"{PIECES}/"):
            count = sum(other.merges == unit.merges for other in units)
            of_gemm = _HALF if count == 2 else _THIRD
            time, memory = of_gemm if families[unit.family].gemm else (1 / count, _PIECE_MEMORY)
            return estimate_source(unit, unit.source, Cost(whole.cpu_seconds * time, round(whole.peak_mib * memory)))
        if len(unit.sources) == 1:
            return whole
        seconds = whole.cpu_seconds * _MERGED_TIME
        return Cost(seconds, whole.peak_mib + round(seconds * _MERGED_MIB_A_SECOND))

    return {unit.source: estimate_unit(unit) for unit in units}


def estimate(
    units: Collection[Unit], profile: Profile, cache: Cache, name: str, vllm: str | None = None
) -> dict[str, Cost]:
    measured_here = _read_measured(cache.root / "costs" / name)
    tables = {member.gpu: _read_shipped(member) for member in profile.members}
    listed = _estimate_by_tables(units, profile, vllm, tables).items()
    return {unit: measured_here.get(name_unit(unit), cost) for unit, cost in listed}


def remember(measured: Mapping[str, Cost], cache: Cache, name: str) -> None:
    with cache.locked(f"costs/{name}") as path:
        table = sorted((_read_measured(path) | {name_unit(unit): cost for unit, cost in measured.items()}).items())
        rows = (f"{source}\t{cost.cpu_seconds:.1f}\t{cost.peak_mib}\n" for source, cost in table)
        write_atomically(path, "source\tcpu_seconds\tpeak_mib\n" + "".join(rows))
