"""`reproduce`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.files import hash_file
from vllm_kiln.cache.store import Cache
from vllm_kiln.cli.build_options import make_request, taking_build_options
from vllm_kiln.cli.options import CacheDir, Json, Offline
from vllm_kiln.cli.output import print_findings, print_json, reporting, say
from vllm_kiln.pipeline.options import Trait
from vllm_kiln.records.stored import read_lock
from vllm_kiln.workflows.reproduce import reproduce_wheel


@taking_build_options(Trait.REPRODUCE)
def reproduce(
    wheel: Annotated[Path, Argument(help="A wheel that vllm-kiln built or retargeted.")],
    out: Annotated[Path | None, Option(help="For the second wheel. Default: dist/PROFILE-reproduced.")] = None,
    offline: Offline = False,
    cache_dir: CacheDir = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Build a wheel again from its lock, with no compiler cache, and compare the two.

    The options of `build` here say where the lock's inputs are, if they were local or have moved.
    """
    if wheel.suffix.lower() != ".whl":
        raise InputError(f"{wheel} is not a wheel.", "To build from a lock alone, use `build --locked`.")
    lock = read_lock(wheel)
    request = make_request(lock.profile, options | {"locked": lock})
    with reporting(offline):
        folder = out or Path("dist", f"{lock.profile.name}-reproduced")
        again, findings = reproduce_wheel(wheel, lock, request, Cache.at(cache_dir), folder)
    if json:
        hashes = {"original": hash_file(wheel), "reproduced": hash_file(again)}
        print_json({"ok": not findings, "wheel": again, "sha256": hashes, "findings": findings})
    else:
        print_findings(findings)
        say(
            f"{again} differs from {wheel}."
            if findings
            else f"Reproduced: both wheels have SHA-256 {hash_file(again)}."
        )
    raise Exit(1 if findings else 0)
