"""`rehearse`."""

from collections.abc import Sequence
from pathlib import Path

from vllm_kiln.api.arguments import ProfileLike, as_profile, working
from vllm_kiln.api.verifying import locate
from vllm_kiln.documents import minor
from vllm_kiln.progress import Reporter
from vllm_kiln.records.rehearsal import Rehearsal
from vllm_kiln.rehearse import run
from vllm_kiln.rehearse.models import open_models


def rehearse(
    subject: str | Path,
    profile: ProfileLike,
    models: Sequence[str | Path] = (),
    *,
    driver_cuda: str | None = None,
    eager: bool = False,
    timeout: int | None = None,
    memory_mib: int | None = None,
    cache_dir: Path | None = None,
    reporter: Reporter | None = None,
) -> Rehearsal:
    """Start each model in a wheel, an environment or `vllm==X`, on a simulated GPU. A failure is in the report."""
    target = as_profile(profile)
    driver = minor("--driver-cuda", driver_cuda) or target.platform.driver_cuda
    setting = run.Setting(target, driver, eager, timeout, memory_mib)
    with working(cache_dir, reporter) as cache:
        opened = open_models(models)
        return run.rehearse(cache, locate(subject, target.cpu, cache), setting, opened)
