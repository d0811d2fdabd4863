"""Sparing the first start its FlashInfer compile: prebuilt kernels where they exist, and else a compile now."""

import csv
import io
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from packaging.version import Version

from vllm_kiln.base.errors import BuildError
from vllm_kiln.base.files import replacing, write_atomically
from vllm_kiln.base.process import capture, run
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.base.redaction import quote_login
from vllm_kiln.base.values import Minor
from vllm_kiln.cache.store import Cache
from vllm_kiln.host.environment import Environment, open_environment, read_or_empty
from vllm_kiln.host.machine import Capacity
from vllm_kiln.host.variables import HEAVY_JOB_MIB, LIGHT_JOB_MIB, count_jit_jobs
from vllm_kiln.policy.arch import Arch, Status
from vllm_kiln.records.rehearsal import Recipe
from vllm_kiln.toolchain import pypi
from vllm_kiln.wheels.contents import read_blocks
from vllm_kiln.wheels.record import hash_for_record

INDEX = "https://flashinfer.ai/whl"
PACKAGE = "flashinfer-python"
_PREBUILT = "flashinfer-jit-cache"
# Modules made of CUTLASS's templates.
_HEAVY = re.compile("cutlass|gemm|moe|mla|fmha")


def _list_arch_packages(environment: Environment, gpus: Sequence[Arch]) -> list[str]:
    """List the packages for these GPUs. Newer releases have one for each arch, which the first package only names."""
    metadata = read_or_empty(environment.packages[_PREBUILT].info / "METADATA")
    listed = re.findall(rf"(?m)^Requires-Dist: ({_PREBUILT}-sm(\d+[af]?) ?==\S+)", metadata)
    offered = {Arch.parse(f"sm_{sm}"): requirement for requirement, sm in listed}
    usable = ([arch for arch in offered if arch.rate_sass_on(gpu) != Status.ABSENT] for gpu in gpus)
    return [offered[max(archs)] for archs in usable if archs]


def install_prebuilt(cache: Cache, environment: Environment, cuda: Minor, gpus: Sequence[Arch], index: str) -> None:
    """Install the prebuilt kernels. They only save time, so an index that lacks them is no error."""
    version = Version(environment.packages[PACKAGE].version).public
    # An older minor's kernels serve too, and FlashInfer does not build for each.
    labels = [f"cu{cuda.major}{minor}" for minor in dict.fromkeys((cuda.minor, 0))]

    def install(folder: str, *wanted: str) -> bool:
        where = f"--default-index={quote_login(index.rstrip('/'))}/{folder}"
        options = ("--python", environment.python, "--no-deps", where)
        try:
            pypi.pip_install(cache, environment.prefix, *options, *wanted, failure="")
        except BuildError:
            return False
        return True

    get_reporter().step(f"Asking {index} for FlashInfer's prebuilt kernels")
    if not (label := next((label for label in labels if install(label, f"{_PREBUILT}=={version}+{label}")), None)):
        get_reporter().warn(f"{index} cannot be reached, or has no {_PREBUILT} {version} for CUDA {cuda}.")
        return
    providers = _list_arch_packages(open_environment(environment.python), gpus)
    if not install("", f"flashinfer-cubin=={version}") or (providers and not install(label, *providers)):
        get_reporter().warn(f"Some of FlashInfer's prebuilt kernels could not be installed from {index}.")


def count_jobs(recipe: Recipe, room: Capacity) -> int:
    """Count the jobs that fit in all of the free memory, since no server is running yet."""
    return count_jit_jobs(room, HEAVY_JOB_MIB if _HEAVY.search(recipe.name) else LIGHT_JOB_MIB)


def _add_to_record(environment: Environment, library: Path) -> None:
    """List the library in RECORD, so that an upgrade of FlashInfer, which would load it unchecked, removes it."""
    record = environment.packages[PACKAGE].info / "RECORD"
    row = io.StringIO()
    name = library.resolve().relative_to(record.parent.parent.resolve())
    csv.writer(row, lineterminator="\n").writerow((name, hash_for_record(read_blocks(library)), library.stat().st_size))
    write_atomically(record, read_or_empty(record).rstrip("\n") + "\n" + row.getvalue())


def compile_ahead(
    cache: Cache, environment: Environment, recipes: Sequence[Recipe], variables: Mapping[str, str], room: Capacity
) -> None:
    """Compile into the folder in which FlashInfer looks for modules that were built ahead of time."""
    for recipe in recipes:
        with cache.locked("work/compile"):
            jobs = count_jobs(recipe, room)
            ninja = ("ninja", "-C", recipe.folder)
            get_reporter().step(f"Compiling FlashInfer's {recipe.name}: {recipe.units} units, with {jobs} jobs")
            if capture([*ninja, f"-j{jobs}"], variables).returncode:
                # Alone, in case a unit was killed for memory.
                remedy = "Run the same command with --update, or pass --no-kernels to leave this to the first start."
                run([*ninja, "-j1"], f"Compiling FlashInfer's {recipe.name} failed", remedy, variables)
        with replacing(recipe.destination) as partial:
            shutil.copy(recipe.library, partial)
        _add_to_record(environment, recipe.destination)
