"""`explain`."""

import sys
from contextlib import nullcontext
from io import BufferedReader
from pathlib import Path
from typing import Annotated, cast

from typer import Argument, Exit, Option

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.files import user_path
from vllm_kiln.base.findings import has_errors
from vllm_kiln.cli.options import Json
from vllm_kiln.cli.output import print_findings, print_json
from vllm_kiln.diagnose.explain import explain_stream
from vllm_kiln.diagnose.logtext import require_text
from vllm_kiln.diagnose.signatures import load_catalogue


def _open(log: str) -> BufferedReader:
    try:
        return user_path(log).open("rb")
    except OSError as error:
        raise InputError(f"Cannot read {log}: {error.strerror}.", "Give a log file, or - for standard input.") from None


def explain(
    log: Annotated[str, Argument(help="A build or serve log, or - for standard input.")],
    signatures: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A TOML file of your own signatures. May be repeated.")
    ] = None,
    json: Json = False,
) -> None:
    """Name the root cause in a build or serve log, with its line and the remedy."""
    catalogue = load_catalogue(signatures or ())
    with nullcontext(cast(BufferedReader, sys.stdin.buffer)) if log == "-" else _open(log) as stream:
        require_text(stream.peek()[:4096])
        findings = explain_stream(stream, catalogue)
    ok = not has_errors(findings)
    if json:
        print_json({"ok": ok, "findings": findings})
    else:
        print_findings(findings)
    raise Exit(0 if ok else 1)
