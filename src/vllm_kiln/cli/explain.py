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
from vllm_kiln.cli.output import print_findings, print_json, say
from vllm_kiln.diagnose.explain import explain_stream
from vllm_kiln.diagnose.known_causes import list_known_causes, search_known_causes
from vllm_kiln.diagnose.logtext import require_text
from vllm_kiln.diagnose.signatures import Catalogue, load_catalogue


def _open(log: str) -> BufferedReader:
    try:
        return user_path(log).open("rb")
    except OSError as error:
        raise InputError(f"Cannot read {log}: {error.strerror}.", "Give a log file, or - for standard input.") from None


def _explain_log(log: str, catalogue: Catalogue, json: bool) -> bool:
    with nullcontext(cast(BufferedReader, sys.stdin.buffer)) if log == "-" else _open(log) as stream:
        require_text(stream.peek()[:4096])
        findings = explain_stream(stream, catalogue)
    ok = not has_errors(findings)
    if json:
        print_json({"ok": ok, "findings": findings})
    else:
        print_findings(findings)
    return ok


def explain(
    log: Annotated[str | None, Argument(help="A build or serve log, or - for standard input.")] = None,
    list_all: Annotated[bool, Option("--list", help="Print the id and message of each known cause.")] = False,
    search: Annotated[
        str | None, Option(metavar="WORDS", help="Print the known causes that have all these words, with remedies.")
    ] = None,
    signatures: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A TOML file of your own signatures. May be repeated.")
    ] = None,
    json: Json = False,
) -> None:
    """Name the root cause in a build or serve log, with its line and the remedy."""
    if [log is not None, list_all, search is not None].count(True) != 1:
        raise InputError(
            "Give exactly one of LOG, --list and --search.",
            'LOG is a file, or - for standard input. Put several words in quotes: --search "kernel image".',
        )
    catalogue = load_catalogue(signatures or ())
    if log is not None:
        raise Exit(0 if _explain_log(log, catalogue, json) else 1)
    causes = list_known_causes(catalogue) if search is None else search_known_causes(catalogue, search)
    if json:
        print_json({"ok": True, "signatures": causes})
        return
    for cause in causes:
        say(cause.message, label=cause.id)
        if not list_all:
            say("".join(f"    {phrase}\n" for phrase in cause.phrases) + f"  -> {cause.remedy}\n")
