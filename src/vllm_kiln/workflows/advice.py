"""The cheapest way to a wheel that runs one model on one GPU."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.values import Minor
from vllm_kiln.cache.store import Cache
from vllm_kiln.kernels.subject import read_wheel
from vllm_kiln.kernels.verify import Check
from vllm_kiln.models.fit import choose_left_out
from vllm_kiln.models.hub import read_models
from vllm_kiln.native.survey import survey_wheel
from vllm_kiln.pipeline.planning import planning
from vllm_kiln.pipeline.request import Request
from vllm_kiln.policy.releases import parse_release
from vllm_kiln.sources.index import Index

Route = Literal["official", "retarget", "build"]


@dataclass(frozen=True)
class Advice:
    route: Route
    reason: str
    # For making the wheel. Installing it takes a few minutes more.
    seconds: int
    official: Path | None = None


def _advise_build(cache: Cache, request: Request, reason: str) -> Advice:
    """Plan it first, since the advice must not be to wait hours for a failure."""
    with planning(request, cache) as ready:
        return Advice("build", reason, round(ready.estimate_seconds()))


def advise(cache: Cache, request: Request, driver: Minor, needed: set[str]) -> Advice:
    """Choose the route. `request` is the build to fall back on, and `needed` the families that the model may launch."""
    profile = request.profile
    version = str(parse_release(request.vllm or profile.vllm))
    try:
        wheel = Index(cache).fetch_wheel("vllm", version, profile.cpu)
    except InputError as error:
        return _advise_build(cache, request, error.message)
    with cache.scratch() as scratch:
        survey = survey_wheel(read_wheel(wheel, scratch), Check(profile, driver))
        families = survey.report.families.items()
        used = {name: family.verdict for name, family in families if name in needed and not family.refused}
        failing = [name for name, verdict in used.items() if verdict == "fails"]
        slow = [name for name, verdict in used.items() if verdict == "slow to start"]
        # A fault that is no family's own stops every model. Code that could not be read is no sign of one.
        if not failing and all(fault.id.startswith(("kernels-", "unread")) for fault in survey.faults):
            jit = f" The driver will compile {', '.join(slow)} from PTX when they are first used." if slow else ""
            return Advice("official", f"The official wheel has every kernel that the model needs.{jit}", 0, wheel)
        if not survey.faults:
            unused, _ = choose_left_out(read_models(request.for_model), profile, version)
            seconds = survey.plan_rewrite(cache, unused).cpu_seconds / request.measure_capacity().cores
            reason = f"The official wheel has {', '.join(failing)} only as PTX that a CUDA {driver} driver cannot use."
            return Advice("retarget", reason, round(seconds), wheel)
    reason = f"The official wheel does not fit, and cannot be mended. {survey.faults[0].message}"
    return _advise_build(cache, request, reason)
