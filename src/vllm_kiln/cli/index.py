"""`index`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vllm_kiln.base.files import expand_user
from vllm_kiln.cli.options import Json
from vllm_kiln.cli.output import print_json, say, warn
from vllm_kiln.workflows.index.catalogue import FILES, Build, WheelFacts
from vllm_kiln.workflows.index.pages import make_index_url, make_install_lines
from vllm_kiln.workflows.index.publish import GRACE_MINUTES, publish_index

Builds = Sequence[tuple[Build, WheelFacts]]


def _find_nightly(builds: Builds) -> tuple[Build, WheelFacts] | None:
    return next(((build, facts) for build, facts in builds if build.nightly), None)


def _describe_offer(base: str, build: Build, facts: WheelFacts) -> dict[str, object]:
    url = make_index_url(base, build.index)
    return {"url": url, "install": make_install_lines(url, facts.version)}


def _describe_profile(base: str, builds: Builds) -> dict[str, object]:
    nightly = _find_nightly(builds)
    return _describe_offer(base, *builds[0]) | {
        "nightly": nightly and _describe_offer(base, *nightly),
        "builds": [build.model_dump(mode="json") | {"commit": facts.commit or None} for build, facts in builds],
    }


def _print_install_lines(label: str, base: str, build: Build, facts: WheelFacts) -> None:
    lines = make_install_lines(make_index_url(base, build.index), facts.version)
    say("".join(f"\n  {line}" for line in lines.values()), label=label)


def index(
    results: Annotated[
        list[Path] | None,
        Argument(help="Result folders, folders of them, or wheels. Default: dist, or none with --gone."),
    ] = None,
    out: Annotated[Path, Option(help="The folder to serve.")] = Path("dist/index"),
    keep: Annotated[
        int, Option(min=1, help="How many releases of each profile stay listed, and as many nightlies.")
    ] = 5,
    base_url: Annotated[
        str | None, Option(metavar="URL", help="Where it will be served. Default: the last one given.")
    ] = None,
    wheel_url: Annotated[
        str | None,
        Option(metavar="URL", help="Where you will store the folders of files/. Default: the last one given."),
    ] = None,
    gone: Annotated[
        list[str] | None, Option(metavar="SHA256", help="A wheel that is no longer stored. May be repeated.")
    ] = None,
    grace: Annotated[
        int, Option(min=0, max=525_600, metavar="MINUTES", help="How long a wheel outlives its listing.")
    ] = GRACE_MINUTES,
    json: Json = False,
) -> None:
    """Add wheels to a static package index, with a page that shows what is in each."""
    paths = [expand_user(path) for path in results or ([] if gone else [Path("dist")])]
    done = publish_index(paths, expand_user(out), keep, base_url, grace, wheel_url, gone or ())
    for finding in done.list_warnings():
        warn(f"{finding.message} {finding.remedy}")
    for wheel in done.skipped:
        warn(f"Passing over {wheel}, which has no manifest.")
    base = done.catalogue.base_url or f"{done.out.resolve().as_uri()}/"
    profiles = {name: builds for name, builds in done.catalogue.group_by_profile().items() if builds}
    changed = {"added": [build.name for build in done.added], "dropped": [build.name for build in done.dropped]}
    if json:
        listed = {name: _describe_profile(base, builds) for name, builds in profiles.items()}
        files = {"damaged": [build.name for build in done.damaged], "skipped": done.skipped, "removed": done.removed}
        print_json({"ok": True, "out": done.out, "profiles": listed, **changed, **files})
        return
    for label, names in (*changed.items(), ("removed", done.removed)):
        for name in names:
            say(str(name), label=label)
    if not done.added:
        say("There is no new wheel.")
    if waiting := len(done.catalogue.leaving):
        say(f"Dropped wheels still on disk: {waiting}. A run {grace} minutes after their drop deletes them.")
    for name, builds in profiles.items():
        if not builds[0][0].nightly:
            _print_install_lines(name, base, *builds[0])
        if nightly := _find_nightly(builds):
            commit = f", of commit {nightly[1].commit[:12]}" if nightly[1].commit else ""
            _print_install_lines(f"{name} nightly{commit}", base, *nightly)
    if done.catalogue.wheel_url and done.added:
        say(f"Store each new folder of {done.out / FILES} at {done.catalogue.wheel_url} before you serve the pages.")
    say(f"The front page is {done.out / 'index.html'}")
