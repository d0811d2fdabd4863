"""`retarget`."""

from pathlib import Path

from vllm_kiln.api.arguments import Models, PathLike, ProfileLike, working
from vllm_kiln.api.verifying import locate
from vllm_kiln.base.files import expand_user
from vllm_kiln.base.progress import Reporter
from vllm_kiln.base.values import ensure_list
from vllm_kiln.host.gpu import choose_driver, find_target
from vllm_kiln.host.machine import measure_capacity
from vllm_kiln.pipeline.finish.stage import Published
from vllm_kiln.pipeline.retarget import retarget_wheel


def retarget(
    wheel: PathLike,
    profile: ProfileLike,
    out: PathLike | None = None,
    *,
    driver_cuda: str | None = None,
    jobs: int | None = None,
    rehearse: bool = False,
    for_model: Models = (),
    cache_dir: PathLike | None = None,
    reporter: Reporter | None = None,
) -> Published:
    """Make a wheel, or `vllm==X`, native for one GPU, and publish it in `out`, or in dist/PROFILE-retargeted."""
    target = find_target(profile)
    limits = measure_capacity(jobs)
    driver = choose_driver(target, driver_cuda)
    folder = expand_user(out or Path("dist", f"{target.name}-retargeted"))
    with working(cache_dir, reporter) as cache:
        path = locate(wheel, target.cpu, cache)
        return retarget_wheel(path, target, driver, limits, cache, folder, None, rehearse, ensure_list(for_model))
