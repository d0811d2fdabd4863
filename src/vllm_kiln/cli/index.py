"""`index`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vllm_kiln.base.files import user_path
from vllm_kiln.cli.options import Json
from vllm_kiln.cli.output import err, print_json, say
from vllm_kiln.workflows.index.pages import index_url, install_lines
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
    done = publish_index([user_path(path) for path in results or [Path("dist")]], user_path(out), keep, base_url, grace)
    for wheel in done.skipped:
        say(f"Passing over {wheel}, which has no manifest.", err, "warning")
    base = done.catalogue.base_url or f"{done.out.resolve().as_uri()}/"
    profiles = {name: builds for name, builds in done.catalogue.by_profile().items() if builds}
    urls = {name: index_url(base, builds[0][0].index) for name, builds in profiles.items()}
    lines = {name: install_lines(urls[name], builds[0][1].version) for name, builds in profiles.items()}
    if json:
        listed = {
            name: {"url": urls[name], "install": lines[name], "builds": [build for build, _ in builds]}
            for name, builds in profiles.items()
        }
        added, dropped = ([build.name for build in builds] for builds in (done.added, done.dropped))
        changes = {"added": added, "dropped": dropped, "skipped": done.skipped, "removed": done.removed}
        print_json({"ok": True, "out": done.out, "profiles": listed, **changes})
        return
    for label, builds in (("added", done.added), ("dropped", done.dropped)):
        for build in builds:
            say(build.name, label=label)
    for path in done.removed:
        say(str(path), label="removed")
    if not done.added:
        say("There is no new wheel.")
    if waiting := len(done.catalogue.leaving):
        say(f"Dropped wheels still on disk: {waiting}. A run {grace} minutes after their drop deletes them.")
    for name, commands in lines.items():
        say("".join(f"\n  {command}" for command in commands.values()), label=name)
    say(f"The front page is {done.out / 'index.html'}")
