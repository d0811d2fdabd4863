"""`index`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vllm_kiln.base.files import expand_user
from vllm_kiln.cli.options import Json
from vllm_kiln.cli.output import print_json, say, warn
from vllm_kiln.workflows.index.pages import make_index_url, make_install_lines
from vllm_kiln.workflows.index.publish import GRACE_MINUTES, publish_index


def index(
    results: Annotated[
        list[Path] | None, Argument(help="Result folders, folders of them, or wheels. Default: dist.")
    ] = None,
    out: Annotated[Path, Option(help="The folder to serve.")] = Path("dist/index"),
    keep: Annotated[int, Option(min=1, help="How many builds of each profile stay listed.")] = 5,
    base_url: Annotated[
        str | None, Option(metavar="URL", help="Where it will be served. Default: the last one given.")
    ] = None,
    grace: Annotated[
        int, Option(min=0, max=525_600, metavar="MINUTES", help="How long a wheel outlives its listing.")
    ] = GRACE_MINUTES,
    json: Json = False,
) -> None:
    """Add wheels to a static package index, with a page that shows what is in each."""
    done = publish_index(
        [expand_user(path) for path in results or [Path("dist")]], expand_user(out), keep, base_url, grace
    )
    for wheel in done.skipped:
        warn(f"Passing over {wheel}, which has no manifest.")
    base = done.catalogue.base_url or f"{done.out.resolve().as_uri()}/"
    profiles = {name: builds for name, builds in done.catalogue.group_by_profile().items() if builds}
    urls = {name: make_index_url(base, builds[0][0].index) for name, builds in profiles.items()}
    lines = {name: make_install_lines(urls[name], builds[0][1].version) for name, builds in profiles.items()}
    changed = {"added": [build.name for build in done.added], "dropped": [build.name for build in done.dropped]}
    if json:
        listed = {
            name: {"url": urls[name], "install": lines[name], "builds": [build for build, _ in builds]}
            for name, builds in profiles.items()
        }
        files = {"skipped": done.skipped, "removed": done.removed}
        print_json({"ok": True, "out": done.out, "profiles": listed, **changed, **files})
        return
    for label, names in (*changed.items(), ("removed", done.removed)):
        for name in names:
            say(str(name), label=label)
    if not done.added:
        say("There is no new wheel.")
    if waiting := len(done.catalogue.leaving):
        say(f"Dropped wheels still on disk: {waiting}. A run {grace} minutes after their drop deletes them.")
    for name, commands in lines.items():
        say("".join(f"\n  {command}" for command in commands.values()), label=name)
    say(f"The front page is {done.out / 'index.html'}")
