"""`plan` and `build`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from vllm_kiln.build import pipeline
from vllm_kiln.build.request import Request
from vllm_kiln.cache import Cache
from vllm_kiln.cli.options import CacheDir, Cuda, Jobs, Json, ProfileName, Python, minor
from vllm_kiln.cli.output import duration, print_json, print_table, reporting, say
from vllm_kiln.cli.verify import print_published
from vllm_kiln.sources.cutlass import UPSTREAM
from vllm_kiln.targets.profile import find_profile


class CutlassRoute(StrEnum):
    PINNED = "pinned"
    BUNDLED = "bundled"


Vllm = Annotated[str | None, Option(help="A release, `latest`, a folder or a .tar.gz. Default: the profile's.")]
ReleaseWheel = Annotated[Path | None, Option(help="The wheel to take externals from. Default: the index's.")]
Cutlass = Annotated[
    CutlassRoute | None,
    Option(case_sensitive=False, help="Default: pinned if git can reach it, else bundled."),
]
CutlassUrl = Annotated[str, Option(help="Where to clone the pinned CUTLASS from.")]
Patches = Annotated[list[Path] | None, Option("--patch", help="A diff to apply to vLLM. May be repeated.")]
SkipPatches = Annotated[list[str] | None, Option("--skip-patch", help="One of our patches to leave out.")]
Memory = Annotated[
    float | None,
    Option(metavar="GIB", min=0.5, max=1e6, help="The memory budget. Default: what is available."),
]


def _request(
    profile: str,
    vllm: str | None,
    cuda: str | None,
    python: str | None,
    release_wheel: Path | None,
    cutlass: CutlassRoute | None,
    cutlass_url: str,
    patches: list[Path] | None,
    skip_patches: list[str] | None,
    jobs: int | None,
    memory: float | None,
) -> Request:
    return Request(
        profile=find_profile(profile),
        vllm=vllm,
        cuda=minor("--cuda", cuda),
        python=minor("--python", python),
        release_wheel=release_wheel,
        cutlass=cutlass.value if cutlass else None,
        cutlass_url=cutlass_url,
        patches=tuple(patches or ()),
        skip_patches=tuple(skip_patches or ()),
        jobs=jobs,
        memory_mib=round(memory * 1024) if memory and memory > 0 else None,
    )


def _print_plan(ready: pipeline.Planned, json: bool) -> None:
    schedule, externals, compilation = ready.schedule, ready.externals, ready.lock.compilation
    assert compilation
    seconds = schedule.seconds + externals.rewrite.cpu_seconds / schedule.jobs
    families = ready.families()
    if json:
        print_json(
            {
                "ok": True,
                "profile": ready.lock.profile.name,
                "vllm": ready.lock.vllm,
                "toolchain": compilation.toolchain.versions(),
                "cutlass": compilation.cutlass,
                "externals": {"route": "release", "left_out": externals.left_out},
                "families": families,
                "units": ready.plan.units,
                "jobs": schedule.jobs,
                "heavy_jobs": schedule.heavy_jobs,
                "expected_seconds": round(seconds),
                "expected_peak_mib": schedule.peak_mib,
                "findings": [],
            }
        )
        return
    print_table(
        ("Family", "Units", "Archs", "From"),
        ((name, str(it.units), ", ".join(it.archs), it.origin) for name, it in families.items()),
    )
    say(f"{compilation.cutlass.route}, from {compilation.cutlass.origin}", label="CUTLASS")
    say(f"release, from {externals.wheel.name}", label="Externals")
    say(f"{schedule.jobs}, of which {schedule.heavy_jobs} may be heavy", label="Jobs")
    say(
        f"about {duration(seconds)} with a cold cache, and {schedule.peak_mib / 1024:.1f} GiB",
        label="Expected",
    )


def plan(
    profile: ProfileName,
    vllm: Vllm = None,
    cuda: Cuda = None,
    python: Python = None,
    release_wheel: ReleaseWheel = None,
    cutlass: Cutlass = None,
    cutlass_url: CutlassUrl = UPSTREAM,
    patches: Patches = None,
    skip_patches: SkipPatches = None,
    jobs: Jobs = None,
    memory: Memory = None,
    cache_dir: CacheDir = None,
    json: Json = False,
) -> None:
    """Configure the build and hold it against the profile (gate 1), compiling nothing."""
    request = _request(
        profile, vllm, cuda, python, release_wheel, cutlass, cutlass_url, patches, skip_patches, jobs, memory
    )
    with reporting() as reporter, pipeline.planned(request, Cache.open(cache_dir, reporter)) as ready:
        _print_plan(ready, json)


def build(
    profile: ProfileName,
    vllm: Vllm = None,
    out: Annotated[Path | None, Option(help="The folder for the results. Default: dist/PROFILE.")] = None,
    cuda: Cuda = None,
    python: Python = None,
    release_wheel: ReleaseWheel = None,
    cutlass: Cutlass = None,
    cutlass_url: CutlassUrl = UPSTREAM,
    patches: Patches = None,
    skip_patches: SkipPatches = None,
    jobs: Jobs = None,
    memory: Memory = None,
    cache_dir: CacheDir = None,
    json: Json = False,
) -> None:
    """Compile vLLM for one GPU, and publish the wheel if its kernels are all there."""
    request = _request(
        profile, vllm, cuda, python, release_wheel, cutlass, cutlass_url, patches, skip_patches, jobs, memory
    )
    with reporting() as reporter:
        cache = Cache.open(cache_dir, reporter)
        wheel, manifest = pipeline.build(request, cache, out or Path("dist", request.profile.name))
    print_published(wheel, manifest, json)
