"""`bench`."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from vllm_kiln.base.errors import refusing
from vllm_kiln.base.files import write_atomically
from vllm_kiln.cache.store import Cache
from vllm_kiln.cli.build_options import make_request, taking_build_options
from vllm_kiln.cli.options import CacheDir, Json, ProfileName
from vllm_kiln.cli.output import print_json, print_table, reporting, say
from vllm_kiln.pipeline.options import Trait
from vllm_kiln.workflows.bench.run import Benchmark, run_benchmark

_SAMPLES = 4
_FATES = {
    "same": "with the same code",
    "changed": "with other code",
    "other_arch": "for another arch",
    "only_stock": "only in stock",
    "only_kiln": "only in ours",
}


def _print_benchmark(result: Benchmark) -> None:
    columns = ("cpu_seconds", "wall_seconds", "peak_mib", "jobs")
    sides = {"stock": result.stock, "kiln": result.kiln}
    print_table(("", *columns), ((name, *(str(getattr(side, key)) for key in columns)) for name, side in sides.items()))
    say(f"{result.stock.cpu_seconds / result.kiln.cpu_seconds:.2f} times ours", label="Stock CPU time")
    say(", ".join(f"{len(names):,} {_FATES[fate]}" for fate, names in result.kernels.items()), label="Kernels")
    for name, libraries in (result.attention_estimate or {}).items():
        parts = (
            f"{part['cpu_seconds']:,} s for {part['units']} {key.upper()} units" for key, part in libraries.items()
        )
        say(" and ".join(parts) or "nothing to assemble", label=f"FlashAttention, {name} (an estimate)")
    recipes = {"": result.whole_wheel_estimate, " with FA3 patched out": result.whole_wheel_without_fa3_estimate}
    for recipe, whole in recipes.items():
        if whole:
            times = whole["stock"] / whole["kiln"]
            say(f"stock{recipe} takes {times:.1f} times our CPU time", label="Whole wheel (an estimate)")


@taking_build_options(Trait.BENCH)
def bench(
    profile: ProfileName = "thor",
    units: Annotated[str | None, Option(metavar="REGEX", help="Compile only these sources, and link nothing.")] = None,
    samples: Annotated[
        int | None,
        Option(min=0, help=f"Units to time of each FlashAttention library. Default: {_SAMPLES}, or 0 with --units."),
    ] = None,
    out: Annotated[Path, Option(help="The folder for bench.json.")] = Path("dist"),
    cache_dir: CacheDir = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Time vLLM's own sources, built the stock way and ours. It takes as long as three builds."""
    with refusing(re.error, "--units is not a regular expression:", "Correct it."):
        pattern = re.compile(units) if units else None
    request = make_request(profile, options)
    out.mkdir(parents=True, exist_ok=True)
    with reporting():
        wanted = (0 if pattern else _SAMPLES) if samples is None else samples
        result = run_benchmark(request, Cache.at(cache_dir), pattern, wanted)
    write_atomically(out / "bench.json", result.model_dump_json(indent=1) + "\n")
    (print_json if json else _print_benchmark)(result)
