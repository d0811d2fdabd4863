"""`plan` and `build`."""

from pathlib import Path

from vllm_kiln.api.arguments import PathLike, ProfileLike, working
from vllm_kiln.base.files import expand_user
from vllm_kiln.base.findings import Finding
from vllm_kiln.base.progress import Reporter
from vllm_kiln.base.values import Frozen
from vllm_kiln.gpus.target import VERSION_VARIABLE
from vllm_kiln.host.gpu import find_target
from vllm_kiln.pipeline.build import build_wheel
from vllm_kiln.pipeline.finish.stage import Published
from vllm_kiln.pipeline.libraries.externals import Decision
from vllm_kiln.pipeline.planned import FamilyPlan
from vllm_kiln.pipeline.planning import planning
from vllm_kiln.pipeline.request import Request
from vllm_kiln.records.manifest import Reused
from vllm_kiln.records.pins import CutlassPin, ExternalPin, ExternalsRoute
from vllm_kiln.records.plan import Unit


class ExternalsPlan(Frozen):
    route: ExternalsRoute
    wheel: str | None
    # The official wheel's libraries that are for other GPUs.
    left_out: tuple[str, ...]
    # Those that are compiled.
    projects: tuple[ExternalPin, ...]
    decisions: dict[str, Decision]


class BuildPlan(Frozen):
    """This is a plan that has passed gate 1, as `plan --json` prints it."""

    ok: bool = True
    profile: str
    vllm: str
    # The wheel's own.
    version: str
    toolchain: dict[str, str]
    cutlass: CutlassPin
    externals: ExternalsPlan
    families: dict[str, FamilyPlan]
    units: tuple[Unit, ...]
    jobs: int
    heavy_jobs: int
    expected_seconds: int
    expected_peak_mib: int
    reused: Reused | None
    findings: tuple[Finding, ...]


def _as_request(wanted: Request | ProfileLike) -> Request:
    return wanted if isinstance(wanted, Request) else Request(find_target(wanted))


def plan(
    request: Request | ProfileLike,
    *,
    cache_dir: PathLike | None = None,
    offline: bool = False,
    reporter: Reporter | None = None,
) -> BuildPlan:
    """Fetch everything and go as far as gate 1. A profile alone asks for its default build."""
    with working(cache_dir, reporter, offline) as cache, planning(_as_request(request), cache) as ready:
        schedule = ready.schedule()
        externals = ready.inputs.externals
        compilation = ready.lock.compilation
        return BuildPlan(
            profile=ready.lock.profile.name,
            vllm=ready.lock.vllm,
            version=compilation.environment[VERSION_VARIABLE],
            toolchain=compilation.toolchain.versions(),
            cutlass=compilation.cutlass,
            externals=ExternalsPlan(
                route=externals.route,
                wheel=externals.wheel.name if externals.wheel else None,
                left_out=ready.supply.dropped,
                projects=compilation.externals,
                decisions=dict(externals.decisions),
            ),
            families=ready.describe_families(),
            units=ready.plan.units,
            jobs=schedule.jobs,
            heavy_jobs=schedule.heavy_jobs,
            expected_seconds=round(ready.estimate_seconds()),
            expected_peak_mib=schedule.peak_mib,
            reused=ready.reused,
            findings=ready.notes,
        )


def build(
    request: Request | ProfileLike,
    out: PathLike | None = None,
    *,
    cache_dir: PathLike | None = None,
    offline: bool = False,
    reporter: Reporter | None = None,
) -> Published:
    """Compile vLLM, and publish the wheel in `out`, or in dist/PROFILE, if it passes gate 2."""
    request = _as_request(request)
    with working(cache_dir, reporter, offline) as cache:
        return build_wheel(request, cache, expand_user(out or Path("dist", request.profile.name)))
