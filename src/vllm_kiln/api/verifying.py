"""`verify`."""

from collections.abc import Sequence
from pathlib import Path

from vllm_kiln.api.arguments import PathLike, ProfileLike, working
from vllm_kiln.base.errors import InputError
from vllm_kiln.base.files import expand_user
from vllm_kiln.base.progress import Reporter
from vllm_kiln.cache.store import Cache
from vllm_kiln.host.environment import locate_python
from vllm_kiln.host.gpu import choose_driver, find_target
from vllm_kiln.kernels import verify as judging
from vllm_kiln.kernels.linkage import Providers
from vllm_kiln.kernels.subject import Subject, find_site_packages, open_subject
from vllm_kiln.kernels.verify import Check
from vllm_kiln.records.report import Report
from vllm_kiln.sources.commits import UPSTREAM
from vllm_kiln.sources.official import fetch_named_wheel


def _find_torch(subject: Subject, python: Path | None, load: bool) -> tuple[Providers | None, Path | None]:
    """Find the torch to check symbols against and, if its code may be run, the interpreter."""
    site = find_site_packages(python, "torch") if python else subject.site_packages
    providers = Providers.installed(site) if site else None
    if python and not providers:
        raise InputError(f"torch is not installed in {python}.", "Give --python an environment that has torch.")
    if not load:
        return providers, None
    if not providers or not site:
        raise InputError("--load needs torch.", "Give --python an environment that has torch.")
    if not (interpreter := locate_python(python or site)):
        raise InputError(f"--load needs a Python, and there is none in {python or site}.", "Give its path to --python.")
    return providers, interpreter


def verify_each(
    cache: Cache,
    subject: PathLike,
    profiles: Sequence[ProfileLike],
    driver_cuda: str | None,
    strict: bool,
    python: PathLike | None,
    load: bool,
    commit_wheels: str = UPSTREAM,
) -> list[Report]:
    """Make a report for each profile, in their order. Each wheel is unpacked once."""
    targets = list(map(find_target, profiles))
    drivers = [choose_driver(profile, driver_cuda) for profile in targets]
    paths = [fetch_named_wheel(cache, subject, profile.cpu, commit_wheels) for profile in targets]
    reports = {}
    for path in dict.fromkeys(paths):
        with cache.scratch() as scratch, open_subject(path, scratch) as opened:
            providers, interpreter = _find_torch(opened, expand_user(python) if python else None, load)
            for number, profile in enumerate(targets):
                if paths[number] == path:
                    check = Check(profile, drivers[number], strict, providers, interpreter)
                    reports[number] = judging.verify(opened, check)
    return [reports[number] for number in sorted(reports)]


def verify(
    subject: PathLike,
    profile: ProfileLike,
    *,
    driver_cuda: str | None = None,
    strict: bool = False,
    python: PathLike | None = None,
    load: bool = False,
    commit_wheels: str = UPSTREAM,
    cache_dir: PathLike | None = None,
    reporter: Reporter | None = None,
) -> Report:
    """Say what a wheel, a library, an environment, `vllm==X` or `vllm@COMMIT` will do on a GPU."""
    with working(cache_dir, reporter) as cache:
        return verify_each(cache, subject, [profile], driver_cuda, strict, python, load, commit_wheels)[0]
