"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from vllm_kiln.errors import InputError
from vllm_kiln.model import Minor

ProfileName = Annotated[str, Option("--profile", "-p", help="A target from `profiles`, `auto`, or a TOML file.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document on stdout.")]
CacheDir = Annotated[
    Path | None, Option("--cache-dir", help="Default: VLLM_KILN_CACHE, or vllm-kiln in the user's cache.")
]
Cuda = Annotated[str | None, Option("--cuda", metavar="X.Y", help="Default: that of the torch that vLLM pins.")]
Python = Annotated[str | None, Option("--python", metavar="X.Y", help="Default: the platform's.")]
DriverCuda = Annotated[
    str | None,
    Option("--driver-cuda", metavar="X.Y", help="As nvidia-smi shows it. Default: the platform's."),
]
Jobs = Annotated[int | None, Option("--jobs", "-j", min=1, help="Most jobs at once. Default: MAX_JOBS, or all cores.")]


def minor(option: str, text: str | None) -> Minor | None:
    try:
        return None if text is None else Minor.parse(text)
    except ValueError:
        example = "3.12" if option == "--python" else "13.0"
        raise InputError(f"{option} is '{text}', which is not a version.", f"Write it like {example}.") from None
