"""`verify` and `retarget`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.text import Text
from typer import Argument, Exit, Option

from vllm_kiln.cache import Cache
from vllm_kiln.cli.options import CacheDir, DriverCuda, Jobs, Json, ProfileName, minor
from vllm_kiln.cli.output import duration, print_findings, print_json, print_table, reporting, say, styled
from vllm_kiln.errors import InputError
from vllm_kiln.files import user_path
from vllm_kiln.kernels import verify as verifying
from vllm_kiln.kernels.linkage import Providers
from vllm_kiln.kernels.subject import Subject, find_site_packages, open_subject
from vllm_kiln.kernels.verify import Check, Report
from vllm_kiln.machine import capacity
from vllm_kiln.smoke.host import python_of
from vllm_kiln.sources.index import Index
from vllm_kiln.targets.detect import find_target
from vllm_kiln.targets.profile import Profile, builtin_profiles
from vllm_kiln.targets.resolve import parse_release

if TYPE_CHECKING:
    from vllm_kiln.publish.records import Manifest, Reused


def _locate(wanted: str, profile: Profile, cache: Cache) -> Path:
    """A path as it is, or `vllm==X` as the index's wheel for the profile's CPU."""
    spelled = wanted.replace(" ", "").lower()
    if spelled.startswith("vllm=="):
        return Index(cache).wheel("vllm", str(parse_release(spelled)), profile.cpu)
    return user_path(wanted)


def _torch_at_hand(subject: Subject, python: Path | None, load: bool) -> tuple[Providers | None, Path | None]:
    """The torch to check symbols against and, if its code may be run, the interpreter."""
    site = find_site_packages(python, "torch") if python else subject.site_packages
    providers = Providers.installed(site) if site else None
    if python and not providers:
        raise InputError(f"torch is not installed in {python}.", "Give --python an environment that has torch.")
    if not load:
        return providers, None
    if not providers or not site:
        raise InputError("--load needs torch.", "Give --python an environment that has torch.")
    if not (interpreter := python_of(python or site)):
        raise InputError(f"--load needs a Python, and there is none in {python or site}.", "Give its path to --python.")
    return providers, interpreter


def print_reports(reports: Sequence[Report]) -> None:
    def family_cell(report: Report, name: str) -> Text:
        if not (result := report.families.get(name)):
            return Text("-")
        if result.verdict == "left out":
            return Text("left out on purpose")
        return styled(result.status, f" ({result.kernels})" + (", unused" if result.refused else ""))

    def feature_cell(report: Report, name: str) -> Text:
        result = report.features[name]
        return styled(result.verdict, f" ({result.note})" if result.note else "")

    columns = [f"{report.profile}, driver {report.driver_cuda}" for report in reports]
    families = dict.fromkeys(name for report in reports for name in report.families)
    print_table(("Family (kernels)", *columns), ((it, *(family_cell(r, it) for r in reports)) for it in families))
    if features := reports[0].features:
        print_table(("Feature", *columns), ((it, *(feature_cell(r, it) for r in reports)) for it in features))
    for report in reports:
        print_findings(report.findings)
        say(f"{report.subject} {'passes' if report.ok else 'FAILS'} for {report.profile}.\n")


def print_reused(reused: "Reused") -> None:
    whose = "an earlier build" if reused.origin == "build" else "the release"
    say(f"every library, from {whose} ({reused.wheel.name})", label="Reused")


def print_published(wheel: Path, manifest: "Manifest", json: bool) -> None:
    if json:
        print_json({"ok": True, "wheel": wheel, "manifest": manifest, "findings": manifest.verification.findings})
        return
    print_reports([manifest.verification])
    if units := manifest.units:
        slowest = ", ".join(f"{Path(unit.source).name} ({duration(unit.cpu_seconds)})" for unit in units[:3])
        say(slowest, label="Slowest units")
        say(f"{sum(unit.cached for unit in units)} of {len(units)} units", label="Cache hits")
    if manifest.reused:
        print_reused(manifest.reused)
    say(f"{wheel} ({manifest.size / 1e6:.0f} MB)", label="Wheel")


def verify(
    subject: Annotated[str, Argument(help="A wheel, a library, an environment's folder or python, or vllm==X.")],
    profiles: Annotated[
        list[str],
        Option("--profile", "-p", help="A target or TOML file. Repeat it, use commas, or give `all`."),
    ],
    driver_cuda: DriverCuda = None,
    strict: Annotated[bool, Option("--strict", help="Fail on any PTX that the driver must compile.")] = False,
    python: Annotated[Path | None, Option(help="An environment whose torch the libraries are checked against.")] = None,
    load: Annotated[bool, Option("--load", help="Run the libraries' code, to see which ops they register.")] = False,
    cache_dir: CacheDir = None,
    json: Json = False,
) -> None:
    """Say what a vLLM wheel will do on a GPU, with no GPU and no torch."""
    names = [part for name in profiles for part in ([name] if Path(name).is_file() else name.split(","))]
    targets = builtin_profiles() if [name.lower() for name in names] == ["all"] else list(map(find_target, names))
    driver = minor("--driver-cuda", driver_cuda)
    reports = {}
    with reporting() as reporter:
        cache = Cache.open(cache_dir, reporter)
        paths = [_locate(subject, profile, cache) for profile in targets]
        for path in dict.fromkeys(paths):
            with open_subject(path, cache.root / "scratch") as opened:
                providers, interpreter = _torch_at_hand(opened, python, load)
                for number, profile in enumerate(targets):
                    if paths[number] == path:
                        check = Check(profile, driver or profile.platform.driver_cuda, strict, providers, interpreter)
                        reports[number] = verifying.verify(opened, check)
    ordered = [reports[number] for number in sorted(reports)]
    ok = all(report.ok for report in ordered)
    if not json:
        print_reports(ordered)
    elif len(ordered) == 1:
        print_json(ordered[0])
    else:
        print_json({"ok": ok, "profiles": {report.profile: report for report in ordered}})
    raise Exit(0 if ok else 1)


def retarget(
    wheel: Annotated[str, Argument(help="A wheel, or vllm==X.")],
    profile: ProfileName,
    out: Annotated[Path | None, Option(help="The folder for the results. Default: dist/PROFILE-retargeted.")] = None,
    driver_cuda: DriverCuda = None,
    jobs: Jobs = None,
    cache_dir: CacheDir = None,
    json: Json = False,
) -> None:
    """Make an existing wheel native for one GPU, with no C++ compiled."""
    # Here, so that `verify` does not wait for the build machinery to be imported.
    from vllm_kiln.build import retarget as retargeting

    target = find_target(profile)
    driver = minor("--driver-cuda", driver_cuda) or target.platform.driver_cuda
    limits = capacity(jobs)
    with reporting() as reporter:
        cache = Cache.open(cache_dir, reporter)
        folder = out or Path("dist", f"{target.name}-retargeted")
        published, manifest = retargeting.retarget(_locate(wheel, target, cache), target, driver, limits, cache, folder)
    print_published(published, manifest, json)
