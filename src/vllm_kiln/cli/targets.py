"""`profiles` and `resolve`."""

from typing import Annotated

from typer import Option

from vllm_kiln.api import resolving
from vllm_kiln.cli.options import Json, ProfileName, Python
from vllm_kiln.cli.output import err, print_findings, print_json, print_table, reporting, say
from vllm_kiln.gpus.profile import read_profiles
from vllm_kiln.gpus.target import ARCH_SETS

_CUDA_HELP = "The compiler's series. Default: upstream's, or the next that has no known fault."


def profiles(json: Json = False) -> None:
    """List the targets."""
    if json:
        print_json({"profiles": read_profiles()})
        return
    rows = (
        (row.name, row.title, row.gpu.sm, row.cpu, str(row.platform.driver_cuda), row.vllm, ", ".join(row.aliases))
        for row in read_profiles()
    )
    print_table(("Profile", "Target", "GPU", "CPU", "Driver's CUDA", "vLLM", "Also called"), rows)


def resolve(
    profile: ProfileName,
    vllm: Annotated[str | None, Option(help="A release. Default: the profile's.")] = None,
    cuda: Annotated[str | None, Option(metavar="X.Y", help=_CUDA_HELP)] = None,
    python: Python = None,
    for_model: Annotated[
        list[str] | None,
        Option(metavar="MODEL", help="Also show what a build for this model leaves out. May be repeated."),
    ] = None,
    json: Json = False,
) -> None:
    """Show a profile's versions, arch sets and build variables. At most a model's config is fetched."""
    with reporting():
        target = resolving.resolve(profile, vllm=vllm, cuda=cuda, python=python, for_model=for_model or ())
    print_findings(target.findings, err)
    facts = {
        "profile": target.profile.name,
        "cpu": target.profile.cpu,
        "vllm": target.vllm,
        "cuda": str(target.cuda),
        "python": str(target.python),
        "driver_cuda": str(target.profile.platform.driver_cuda),
        "torch_cuda_arch_list": target.torch_cuda_arch_list,
    }
    sets = {name: [str(arch) for arch in target.archs.named(name)] for name in ARCH_SETS}
    families = [family.name for family in target.profile.list_needed(target.vllm)]
    findings = target.profile.check_omissions(target.vllm)
    partial = {"left_out": target.left_out, "left_out_parts": target.left_out_parts} if for_model else {}
    if json:
        details = {"arch_sets": sets, "families": families, "env": target.environment()}
        print_json({**facts, **details, **partial, "findings": [*findings, *target.findings]})
        return
    for name, value in facts.items():
        say(value, label=name)
    for name, archs in sets.items():
        say(", ".join(archs) or "none", label=f"{name} archs")
    say(", ".join(families), label="families")
    for name, left_out in partial.items():
        say(", ".join(left_out) or "none", label=name)
    say(" ".join(f"{name}={value}" for name, value in target.environment().items()), label="env")
    print_findings(findings)
