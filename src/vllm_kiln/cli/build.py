"""`plan` and `build`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from vllm_kiln.api import building
from vllm_kiln.base.errors import InputError
from vllm_kiln.base.files import expand_user
from vllm_kiln.cli.build_options import make_request, taking_build_options
from vllm_kiln.cli.options import PROFILE, CacheDir, Json, Offline
from vllm_kiln.cli.output import format_duration, print_findings, print_json, print_table, reporting, say
from vllm_kiln.cli.verify import print_published, print_reused
from vllm_kiln.records.stored import read_lock


def _print_plan(plan: building.BuildPlan) -> None:
    rows = ((name, str(family.units), ", ".join(family.archs), family.origin) for name, family in plan.families.items())
    print_table(("Family", "Units", "Archs", "From"), rows)
    if decisions := plan.externals.decisions.items():
        print_table(("Project", "From", "Why"), ((name, choice.origin, choice.reason) for name, choice in decisions))
    say(plan.version, label="Version")
    say(f"{plan.cutlass.route}, from {plan.cutlass.origin}", label="CUTLASS")
    origins = ", ".join(dict.fromkeys(choice.where for _, choice in decisions if choice.where))
    say(plan.externals.route + (f", from {origins}" if origins else ""), label="Externals")
    if plan.reused:
        print_reused(plan.reused)
    else:
        say(f"{plan.jobs}, of which {plan.heavy_jobs} may be heavy", label="Jobs")
    memory = f"{plan.expected_peak_mib / 1024:.1f} GiB"
    say(f"about {format_duration(plan.expected_seconds)} for what is still to compile, and {memory}", label="Expected")
    print_findings(plan.findings)


@taking_build_options()
def plan_or_build(
    context: Context,
    profile: Annotated[str | None, PROFILE] = None,
    out: Annotated[Path | None, Option(help="Where `build` puts its results. Default: dist/PROFILE.")] = None,
    offline: Offline = False,
    cache_dir: CacheDir = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Both commands take the same options, so that a plan is of the very build that follows."""
    lock = None if options["locked"] is None else read_lock(expand_user(options["locked"]))
    if (wanted := lock.profile if lock and profile is None else profile) is None:
        raise InputError("Missing option --profile.", "Choose one from `vllm-kiln profiles`, or give --locked.")
    request = make_request(wanted, options | {"locked": lock})
    with reporting() as reporter:
        if context.info_name == "plan":
            plan = building.plan(request, cache_dir=cache_dir, offline=offline, reporter=reporter)
            (print_json if json else _print_plan)(plan)
        else:
            published = building.build(request, out, cache_dir=cache_dir, offline=offline, reporter=reporter)
            print_published(*published, json)
