"""`verify` and `retarget`."""

from collections import Counter
from collections.abc import Sequence
from itertools import repeat
from pathlib import Path
from typing import Annotated

from rich.text import Text
from typer import Argument, Exit, Option

from vllm_kiln.api.verifying import verify_each
from vllm_kiln.cache.store import Cache
from vllm_kiln.cli.options import CacheDir, CommitWheels, DriverCuda, Jobs, Json, ProfileName
from vllm_kiln.cli.output import format_duration, print_findings, print_json, print_table, reporting, say, style_word
from vllm_kiln.gpus.profile import read_profiles
from vllm_kiln.policy.known import unmangle
from vllm_kiln.records.comparison import Comparison
from vllm_kiln.records.manifest import Manifest, Reused
from vllm_kiln.records.report import Report
from vllm_kiln.sources.commits import UPSTREAM


def _split_by_gpu(report: Report) -> list[Report]:
    return [report.model_copy(update={"profile": name, **dict(gpu)}) for name, gpu in report.gpus.items()] or [report]


def _describe_family(report: Report, name: str) -> Text:
    if not (result := report.families.get(name)):
        return Text("-")
    if result.verdict == "left out":
        return Text("left out on purpose")
    return style_word(result.status, f" ({result.kernels})" + (", unused" if result.refused else ""))


def _describe_feature(report: Report, name: str) -> Text:
    result = report.features[name]
    return style_word(result.verdict, f" ({result.note})" if result.note else "")


def print_reports(reports: Sequence[Report]) -> None:
    shown = [column for report in reports for column in _split_by_gpu(report)]
    columns = [f"{report.profile}, driver {report.driver_cuda}" for report in shown]
    families = dict.fromkeys(name for report in reports for name in report.families)
    heading = ("Family (kernels)", *columns)
    print_table(heading, ((name, *map(_describe_family, shown, repeat(name))) for name in families))
    if features := reports[0].features:
        print_table(("Feature", *columns), ((name, *map(_describe_feature, shown, repeat(name))) for name in features))
    for report in reports:
        if compilers := report.compilers.items():
            say(", ".join(f"CUDA {version} ({count} kernels)" for version, count in compilers), label="Compiled by")
        print_findings(report.findings)
        say(f"{report.subject} {'passes' if report.ok else 'FAILS'} for {report.profile}.\n")


def print_reused(reused: Reused) -> None:
    whose = "an earlier build" if reused.origin == "build" else "the official wheel"
    say(f"every library, from {whose} ({reused.wheel.name})", label="Reused")


def _print_comparison(comparison: Comparison) -> None:
    say(f"{comparison.summary()} as in {comparison.wheel}", label="Compared")
    for reason, names in comparison.explained.items():
        say(f"{len(names)}, since {reason}", label="Explained")
    for name, count in Counter(map(unmangle, comparison.different)).items():
        say(f"{name} ({count})", label="Different")
    for reason, count in comparison.not_compared.items():
        say(f"{count}, since {reason}", label="Not compared")


def print_published(wheel: Path, manifest: Manifest, json: bool) -> None:
    if json:
        print_json({"ok": True, "wheel": wheel, "manifest": manifest, "findings": manifest.verification.findings})
        return
    print_reports([manifest.verification])
    if units := manifest.units:
        slowest = ", ".join(f"{Path(unit.source).name} ({format_duration(unit.cpu_seconds)})" for unit in units[:3])
        say(slowest, label="Slowest units")
        say(f"{sum(unit.cached for unit in units)} of {len(units)} units", label="Cache hits")
    if manifest.reused:
        print_reused(manifest.reused)
    if manifest.comparison:
        _print_comparison(manifest.comparison)
    if manifest.rehearsal and manifest.rehearsal.started:
        say(f"{', '.join(manifest.rehearsal.started)}, on a simulated GPU that ran no kernel", label="Started")
    say(f"{wheel} ({manifest.size / 1e6:.0f} MB)", label="Wheel")


def verify(
    subject: Annotated[str, Argument(help="A wheel, a library, an environment, a URL, vllm==X or vllm@COMMIT.")],
    profiles: Annotated[
        list[str], Option("--profile", "-p", help="A target or TOML file. Repeat it, use commas, or give `all`.")
    ],
    driver_cuda: DriverCuda = None,
    strict: Annotated[bool, Option("--strict", help="Fail on any PTX that the driver must compile.")] = False,
    python: Annotated[Path | None, Option(help="An environment whose torch the libraries are checked against.")] = None,
    load: Annotated[bool, Option("--load", help="Run the libraries' code, to see which ops they register.")] = False,
    commit_wheels: CommitWheels = UPSTREAM,
    cache_dir: CacheDir = None,
    json: Json = False,
) -> None:
    """Say what a vLLM wheel will do on a GPU, with no GPU and no torch."""
    names = [part for name in profiles for part in ([name] if Path(name).is_file() else name.split(","))]
    targets = read_profiles() if [name.lower() for name in names] == ["all"] else names
    with reporting():
        ordered = verify_each(Cache.at(cache_dir), subject, targets, driver_cuda, strict, python, load, commit_wheels)
    ok = all(report.ok for report in ordered)
    if not json:
        print_reports(ordered)
    elif len(ordered) == 1:
        print_json(ordered[0])
    else:
        print_json({"ok": ok, "profiles": {report.profile: report for report in ordered}})
    raise Exit(0 if ok else 1)


def retarget(
    wheel: Annotated[str, Argument(help="A wheel, a URL, vllm==X or vllm@COMMIT.")],
    profile: ProfileName,
    out: Annotated[Path | None, Option(help="The folder for the results. Default: dist/PROFILE-retargeted.")] = None,
    driver_cuda: DriverCuda = None,
    jobs: Jobs = None,
    cache_dir: CacheDir = None,
    json: Json = False,
    rehearse: Annotated[
        bool, Option("--rehearse", help="Gate 3: publish the wheel only if vLLM starts with it on a simulated GPU.")
    ] = False,
    for_model: Annotated[
        list[Path] | None,
        Option(metavar="MODEL", help="Assemble only the kernels that this model can launch. May be repeated."),
    ] = None,
    commit_wheels: CommitWheels = UPSTREAM,
) -> None:
    """Make an existing wheel native for one GPU, with no C++ compiled."""
    # Here, so that `verify` does not wait for the toolchain's modules to be imported.
    from vllm_kiln.api import retargeting

    with reporting() as reporter:
        published = retargeting.retarget(
            wheel,
            profile,
            out,
            driver_cuda=driver_cuda,
            jobs=jobs,
            rehearse=rehearse,
            for_model=for_model or (),
            commit_wheels=commit_wheels,
            cache_dir=cache_dir,
            reporter=reporter,
        )
    print_published(*published, json)
