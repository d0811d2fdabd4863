"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

PROFILE = Option("--profile", "-p", help="A target from `profiles`, a card, `auto` or a TOML file. Join two with +.")
ProfileName = Annotated[str, PROFILE]
Json = Annotated[bool, Option("--json", help="Print one JSON document on stdout.")]
CacheDir = Annotated[
    Path | None, Option("--cache-dir", help="Default: VLLM_KILN_CACHE, or vllm-kiln in the user's cache.")
]
Python = Annotated[str | None, Option("--python", metavar="X.Y", help="Default: the platform's.")]
DriverCuda = Annotated[
    str | None, Option("--driver-cuda", metavar="X.Y", help="As nvidia-smi shows it. Default: the platform's.")
]
Jobs = Annotated[int | None, Option("--jobs", "-j", min=1, help="Most jobs at once. Default: MAX_JOBS, or all cores.")]
CommitWheels = Annotated[str, Option("--commit-wheels", metavar="URL", help="Where vLLM's wheels for each commit are.")]
Offline = Annotated[bool, Option("--offline", help="Use only what an earlier run fetched.")]
