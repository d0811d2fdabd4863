"""`rehearse`."""

from collections import Counter
from typing import Annotated

from typer import Argument, Exit, Option

from vllm_kiln.api import rehearsing
from vllm_kiln.cli.options import CacheDir, DriverCuda, Json, ProfileName
from vllm_kiln.cli.output import print_findings, print_json, print_table, reporting, say, style_word
from vllm_kiln.policy.known import unmangle
from vllm_kiln.records.rehearsal import Rehearsal

_MODEL_HELP = "A Hugging Face name, a folder, a config.json or sample:NAME. May be repeated. Default: the samples."
_VERDICTS = {"starts": "starts", "fails": "DOES NOT START", "not-shown": "not shown"}


def print_rehearsal(report: Rehearsal) -> None:
    for model, result in report.models.items():
        say(_VERDICTS[result.verdict], label=model)
        groups: dict[tuple[str, str], list[str]] = {}
        for kernel in sorted(result.kernels, key=lambda kernel: not kernel.library.startswith("vllm/")):
            groups.setdefault((kernel.family, kernel.status), []).append(unmangle(kernel.name))
        rows = (
            (family, style_word(status), str(len(names)), Counter(names).most_common(1)[0][0])
            for (family, status), names in groups.items()
        )
        print_table(("Family", "Status", "Kernels", "Such as"), rows)
    print_findings(report.findings)
    started = f"{len(report.started)} of {len(report.models)} models"
    say(f"{report.subject} starts {started} on a simulated {report.profile} with a CUDA {report.driver_cuda} driver.")
    if undecided := [name for name, result in report.models.items() if result.verdict == "not-shown"]:
        say(f"The simulated GPU could not show whether these start: {', '.join(undecided)}.")


def rehearse(
    subject: Annotated[str, Argument(help="A wheel, an environment's folder or python, a URL or vllm==X.")],
    profile: ProfileName,
    serve_options: Annotated[
        list[str] | None, Argument(metavar="[-- OPTIONS]", help="Options of `vllm serve`, for every model.")
    ] = None,
    model: Annotated[list[str] | None, Option("--model", "-m", metavar="MODEL", help=_MODEL_HELP)] = None,
    driver_cuda: DriverCuda = None,
    eager: Annotated[
        bool, Option("--eager", help="As vLLM's --enforce-eager: quicker, with no torch.compile or CUDA graphs.")
    ] = False,
    timeout: Annotated[
        int | None, Option(min=1, metavar="SECONDS", help="The limit for each model. Default: 900, or 7200 under qemu.")
    ] = None,
    cache_dir: CacheDir = None,
    json: Json = False,
    memory: Annotated[
        float | None,
        Option(metavar="GIB", min=0.5, max=1e6, help="The engine's memory limit. Default: 90% of what is available."),
    ] = None,
) -> None:
    """Start the real engine on a simulated GPU, and see whether every launch finds its code."""
    with reporting() as reporter:
        report = rehearsing.rehearse(
            subject,
            profile,
            model or (),
            serve_options=serve_options or (),
            driver_cuda=driver_cuda,
            eager=eager,
            timeout=timeout,
            memory_mib=round(memory * 1024) if memory else None,
            cache_dir=cache_dir,
            reporter=reporter,
        )
    (print_json if json else print_rehearsal)(report)
    raise Exit(0 if report.ok else 1)
