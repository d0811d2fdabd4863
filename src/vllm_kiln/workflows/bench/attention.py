"""What FlashAttention adds to each side of the benchmark, estimated from a sample of its real units.

A stock build compiles FA2 and FA3, whatever the GPU. Ours assembles the official wheel's PTX.
"""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from vllm_kiln.base.errors import BuildError
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.native.assembler import provision_assembler
from vllm_kiln.native.assembling import assemble_ahead
from vllm_kiln.pipeline.libraries.official import fetch_release_wheel
from vllm_kiln.pipeline.libraries.release import FromWheels, Share
from vllm_kiln.pipeline.planned import Planned
from vllm_kiln.sources.externals import fetch_external, parse_overrides, read_declarations
from vllm_kiln.workflows.bench.sides import Side, configure_stock, measure_children

Item = TypeVar("Item")
# By library: its `units`, how many were `sampled`, and the `cpu_seconds` of all.
Estimate = dict[str, dict[str, int]]


class Attention(NamedTuple):
    by_side: dict[str, Estimate]
    # The libraries that stock compiles, and whose samples failed.
    failed: tuple[str, ...] = ("fa2", "fa3")

    def add_to(self, own_seconds: Mapping[str, float], *libraries: str) -> dict[str, int] | None:
        """Give each side's total with these libraries, or None if the lack of one would understate it."""
        if not {*libraries}.isdisjoint(self.failed):
            return None
        return {
            side: round(own_seconds[side] + sum(estimate[name]["cpu_seconds"] for name in estimate.keys() & libraries))
            for side, estimate in self.by_side.items()
        }


def _pick_evenly(items: Sequence[Item], count: int) -> list[Item]:
    """Pick the middle one of each of `count` equal stretches."""
    count = min(count, len(items))
    return [items[(2 * number + 1) * len(items) // (2 * count)] for number in range(count)]


def _warn(what: str, error: BuildError) -> None:
    get_reporter().warn(f"{what} not estimated. {error.message}\n{error.remedy}")


def _estimate_stock(ready: Planned, folder: Path, samples: int, external: Sequence[str]) -> tuple[Estimate, list[str]]:
    """Estimate the libraries whose samples compile, and name the others."""
    declared = read_declarations(ready.inputs.source)
    fetch = partial(fetch_external, ready.workspace.cache, overrides=parse_overrides(external, declared))
    stock, _ = configure_stock(ready, folder, *(fetch(project) for project in declared if "flash_attn" in project.name))
    # From ninja's file, since a plan has only what the GPU can use.
    statements = (stock.build / "build.ninja").read_text()
    estimate = {}
    failed = []
    for name in ("fa2", "fa3"):
        if objects := sorted(re.findall(rf"(?m)^build (\S*/_vllm_{name}_C\.dir/\S+\.cu\.o):", statements)):
            sample = _pick_evenly(objects, samples)
            get_reporter().step(
                f"Compiling {len(sample)} of {len(objects)} {name.upper()} units; the log is {stock.log}"
            )
            try:
                seconds = Side(stock, 1, {}).make(sample) / len(sample) * len(objects)
                estimate[name] = {"units": len(objects), "sampled": len(sample), "cpu_seconds": round(seconds)}
            except BuildError as error:
                _warn(f"{name.upper()}, and a whole wheel with it, are", error)
                failed.append(name)
    if not estimate:
        raise BuildError("No unit of FlashAttention was compiled.", f"The log is {stock.log}")
    return estimate, failed


def _estimate_ours(ready: Planned, samples: int) -> Estimate:
    space = ready.workspace
    wheel = fetch_release_wheel(space.cache, ready.inputs.request.release_wheel, ready.inputs.source, space.target)
    rewrite = FromWheels((Share(wheel, (), is_base=True),)).stage_libraries(space, ready.plan, ready.check).rewrite
    if not (edits := [edit for edit in rewrite.assemblies if "fa2" in edit.families]):
        return {}
    provision_assembler(space.cache, rewrite.assembler)
    sample = _pick_evenly(edits, samples)
    get_reporter().step(f"Assembling {len(sample)} of {len(edits)} FA2 units")
    before = measure_children()
    for edit in sample:
        assemble_ahead(space.cache, rewrite, edit)
    scale = sum(edit.ptx_bytes for edit in edits) / sum(edit.ptx_bytes for edit in sample)
    seconds = (measure_children() - before) * scale
    return {"fa2": {"units": len(edits), "sampled": len(sample), "cpu_seconds": round(seconds)}}


def estimate_attention(ready: Planned, folder: Path, samples: int, external: Sequence[str]) -> Attention:
    """Estimate both sides, or warn if nothing of FlashAttention can be fetched and compiled."""
    try:
        stock, failed = _estimate_stock(ready, folder, samples, external)
        return Attention({"stock": stock, "kiln": _estimate_ours(ready, samples)}, tuple(failed))
    except BuildError as error:
        _warn("The whole wheel is", error)
        return Attention({})
