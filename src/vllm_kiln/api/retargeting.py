"""`retarget`."""

from pathlib import Path

from vllm_kiln.api.arguments import Models, PathLike, ProfileLike, working
from vllm_kiln.base.files import expand_user
from vllm_kiln.base.progress import Reporter
from vllm_kiln.base.values import ensure_list
from vllm_kiln.host.gpu import choose_driver, find_target
from vllm_kiln.host.machine import measure_capacity
from vllm_kiln.pipeline.finish.stage import Published
from vllm_kiln.pipeline.retarget import retarget_wheel
from vllm_kiln.sources.commits import UPSTREAM
from vllm_kiln.sources.official import fetch_named_wheel


def retarget(
    wheel: PathLike,
    profile: ProfileLike,
    out: PathLike | None = None,
    *,
    driver_cuda: str | None = None,
    jobs: int | None = None,
    rehearse: bool = False,
    for_model: Models = (),
    commit_wheels: str = UPSTREAM,
    cache_dir: PathLike | None = None,
    reporter: Reporter | None = None,
) -> Published:
    """Make a wheel, such as `vllm==X`, native for one GPU, and publish it in `out` or dist/PROFILE-retargeted."""
    target = find_target(profile)
    limits = measure_capacity(jobs)
    driver = choose_driver(target, driver_cuda)
    folder = expand_user(out or Path("dist", f"{target.name}-retargeted"))
    with working(cache_dir, reporter) as cache:
        path = fetch_named_wheel(cache, wheel, target.cpu, commit_wheels)
        return retarget_wheel(path, target, driver, limits, cache, folder, None, rehearse, ensure_list(for_model))
