"""What a unit costs to compile: shipped measurements, refined by each build on this machine."""

import csv
import io
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from vllm_kiln.base.errors import InputError, choose_from
from vllm_kiln.base.files import shipped, write_atomically
from vllm_kiln.base.progress import reporter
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


def unit_key(source: str) -> str:
    """Releases move sources in and out of this folder, at no change in cost."""
    return PurePosixPath(*(part for part in PurePosixPath(source).parts if part != "libtorch_stable")).as_posix()


def _read(path: Path) -> dict[str, Cost]:
    rows = csv.DictReader(path.read_text("utf-8-sig").splitlines(), delimiter="\t") if path.exists() else ()
    return {row["source"]: Cost(float(row["cpu_seconds"]), int(row["peak_mib"])) for row in rows}


def _measured(path: Path) -> dict[str, Cost]:
    """Nothing, from a table that is damaged: the next build measures again."""
    with suppress(ValueError, LookupError, TypeError, csv.Error):
        table = _read(path)
        if all(0 <= value < _MOST_MEASURED for cost in table.values() for value in (cost.cpu_seconds, cost.peak_mib)):
            return table
    reporter().warn(f"{path} is damaged, so the shipped costs are used.")
    return {}


def to_table(costs: Mapping[str, Cost]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t", lineterminator="\n")
    writer.writerow(("source", "cpu_seconds", "peak_mib"))
    writer.writerows((source, round(cost.cpu_seconds, 1), cost.peak_mib) for source, cost in sorted(costs.items()))
    return text.getvalue()


def _read_shipped(profile: Profile) -> dict[str, Cost]:
    """Read the profile's table, over the reference. One that names none takes that of a shipped one for its GPU."""
    names = (candidate.costs for candidate in (profile, *match_gpu(profile.gpu, profile.cpu)) if candidate.costs)
    tables = {path.stem: path for path in shipped("profiles").glob("costs/*.tsv")}
    if (name := next(names, "")) and name not in tables:
        raise InputError(f"The profile {profile.name} has costs = '{name}'.", choose_from(name, sorted(tables)))
    return _read(REFERENCE) | (_read(tables[name]) if name else {})


def _guess(unit: Unit, family: Family) -> Cost:
    if unit.scripted:
        return _SCRIPTED
    if family.external and not unit.cuda:
        return _ALL_OF_TORCH
    if family.name == "fa2":
        return _FA2_SPLIT if "_split_" in PurePosixPath(unit.source).name else _FA2
    return _UNKNOWN_GEMM if family.external or (family.gemm and family.arch_set == "cutlass") else UNKNOWN


def reference_costs(units: Iterable[Unit], profile: Profile, vllm: str) -> dict[str, Cost]:
    """By one table, and so the same on every machine and for every GPU."""
    return _by_tables(units, profile, vllm, {profile.gpu: _read(REFERENCE)})


def _by_tables(
    units: Iterable[Unit], profile: Profile, vllm: str | None, tables: Mapping[Arch, Mapping[str, Cost]]
) -> dict[str, Cost]:
    families, units = profile.catalogue, list(units)
    on_all_of_torch = _OLDER_LIBRARIES if vllm and covers(_OLDER_RELEASES, vllm) else ()

    def apart(unit: Unit, source: str, unlisted: Cost | None = None) -> Cost:
        guess = _guess(unit, families[unit.family])
        gpus = [gpu for gpu in tables if any(arch.sass_on(gpu) != Status.ABSENT for arch in unit.sass)]
        each = [tables[gpu].get(unit_key(source), unlisted or guess) for gpu in gpus or [profile.gpu]]
        # nvcc compiles for one arch after another.
        cost = Cost(sum(it.cpu_seconds for it in each), max(it.peak_mib for it in each))
        if unit.library.partition(".")[0] in on_all_of_torch:
            return Cost(cost.cpu_seconds + _ALL_OF_TORCH.cpu_seconds, cost.peak_mib + _ALL_OF_TORCH.peak_mib)
        return cost

    def estimate_unit(unit: Unit) -> Cost:
        each = [apart(unit, source) for source in unit.sources]
        if unit.source.startswith(f"{PIECES}/"):
            count = sum(it.merges == unit.merges for it in units)
            of_gemm = _HALF if count == 2 else _THIRD
            time, memory = of_gemm if families[unit.family].gemm else (1 / count, _PIECE_MEMORY)
            return apart(unit, unit.source, Cost(each[0].cpu_seconds * time, round(each[0].peak_mib * memory)))
        if len(each) == 1:
            return each[0]
        seconds = sum(it.cpu_seconds for it in each) * _MERGED_TIME
        return Cost(seconds, max(it.peak_mib for it in each) + round(seconds * _MERGED_MIB_A_SECOND))

    return {unit.source: estimate_unit(unit) for unit in units}


def estimate(
    units: Iterable[Unit], profile: Profile, cache: Cache, name: str, vllm: str | None = None
) -> dict[str, Cost]:
    measured_here = _measured(cache.root / "costs" / name)
    tables = {member.gpu: _read_shipped(member) for member in profile.members}
    listed = _by_tables(units, profile, vllm, tables).items()
    return {unit: measured_here.get(unit_key(unit), cost) for unit, cost in listed}


def remember(measured: Mapping[str, Cost], cache: Cache, name: str) -> None:
    with cache.locked(f"costs/{name}") as path:
        write_atomically(path, to_table(_measured(path) | {unit_key(unit): cost for unit, cost in measured.items()}))
