"""`explain`."""

import sys
from contextlib import nullcontext
from io import BufferedReader
from pathlib import Path
from typing import Annotated, cast

from typer import Argument, Exit, Option

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.files import expand_user
from vllm_kiln.base.findings import has_errors
from vllm_kiln.cli.options import Json
from vllm_kiln.cli.output import print_findings, print_json, say
from vllm_kiln.diagnose.explain import explain_stream
from vllm_kiln.diagnose.known_causes import find_known_causes
from vllm_kiln.diagnose.logtext import require_text
from vllm_kiln.diagnose.signatures import Catalogue, load_catalogue


def _open(log: str) -> BufferedReader:
    try:
        return expand_user(log).open("rb")
    except OSError as error:
        raise InputError(f"Cannot read {log}: {error.strerror}.", "Give a log file, or - for standard input.") from None


def _explain_log(log: str, catalogue: Catalogue, json: bool) -> None:
    with nullcontext(cast(BufferedReader, sys.stdin.buffer)) if log == "-" else _open(log) as stream:
        require_text(stream.peek()[:4096])
        findings = explain_stream(stream, catalogue)
    if json:
        print_json({"ok": not has_errors(findings), "findings": findings})
    else:
        print_findings(findings)
    raise Exit(1 if has_errors(findings) else 0)


def _look_up(words: str, catalogue: Catalogue, json: bool) -> None:
    """Print the causes that have these words in full or, given no words, a line for every cause."""
    if not (causes := list(find_known_causes(catalogue, words))):
        remedy = "Try fewer words, with no paths or numbers. `vllm-kiln explain --list` prints every cause."
        raise InputError(f"No known cause has all of the words '{words}'.", remedy)
    if json:
        print_json({"ok": True, "signatures": causes})
        return
    for cause in causes:
        say(cause.message, label=cause.id)
        if words:
            say("".join(f"    {phrase}\n" for phrase in cause.phrases) + f"  -> {cause.remedy}\n")


def explain(
    log: Annotated[str | None, Argument(metavar="LOG", help="A build or serve log, or - for standard input.")] = None,
    list_all: Annotated[bool, Option("--list", help="Print the id and message of each known cause.")] = False,
    search: Annotated[str | None, Option(metavar="WORDS", help="Print the known causes with all these words.")] = None,
    signatures: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A TOML file of your own signatures. May be repeated.")
    ] = None,
    json: Json = False,
) -> None:
    """Name the root cause in a build or serve log, with its line and the remedy."""
    words = (search or "").strip()
    if [log is not None, list_all, bool(words)].count(True) != 1:
        remedy = 'LOG is a file, or - for standard input. Put several words in quotes: --search "kernel image".'
        raise InputError("Give exactly one of LOG, --list and --search WORDS.", remedy)
    catalogue = load_catalogue(signatures or ())
    if log is None:
        _look_up(words, catalogue, json)
    else:
        _explain_log(log, catalogue, json)
