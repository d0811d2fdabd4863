"""Kinds of failure, read from TOML: what the tools print, what it means and what to do."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PlainValidator

from vllm_kiln.base.documents import read_toml, validate
from vllm_kiln.base.errors import InputError, suggest_closest
from vllm_kiln.base.findings import Severity
from vllm_kiln.base.values import Frozen
from vllm_kiln.diagnose.signature_phrases import Phrase
from vllm_kiln.policy.families import Releases

BUILTIN = Path(__file__).with_name("catalogue")
# Signatures that recognise a failure but not its cause, the most telling one first.
FIRST_ERROR = "unknown"
WRAPPER = "unknown-wrapped"
UNKNOWN = (FIRST_ERROR, WRAPPER, "unknown-exit")
_REMEDY = "Correct the file; docs/explain.md describes the format."

Phrases = tuple[Annotated[Phrase, PlainValidator(Phrase.parse)], ...]


class Rule(Frozen):
    any: Phrases = Field(min_length=1)
    near: Phrases = ()
    unless_near: Phrases = ()
    exact_case: bool = False
    loose: bool = False


class Signature(Frozen):
    id: str = Field(pattern=r"^[a-z0-9]+(-[a-z0-9]+)*$")
    message: str = Field(min_length=1)
    remedy: str = Field(min_length=1)
    severity: Severity = "error"
    follows: tuple[str, ...] = ()
    weak: bool = False
    silent: bool = False
    match: tuple[Rule, ...] = Field(min_length=1)
    gpus: Releases = ""
    elsewhere: Phrases = ()
    names_kernel: bool = False
    raised_in: tuple[str, ...] = ()

    @property
    def phrases(self) -> list[Phrase]:
        return [phrase for rule in self.match for phrase in rule.any]


class Catalogue(Frozen):
    format: Literal[1]
    success: Phrases = ()
    signature: tuple[Signature, ...] = ()
    harmless: Phrases = ()


def _read(path: Path) -> Catalogue:
    data = read_toml(path)
    if data.get("format") != 1:
        raise InputError(f"{path} is not a signature file of format 1.", "Begin it with `format = 1`.")
    return validate(Catalogue, data, path, _REMEDY)


@cache
def _read_builtin() -> list[Catalogue]:
    return [_read(path) for path in sorted(BUILTIN.glob("*.toml"))]


def _check(signatures: Sequence[Signature], path: Path, known: Sequence[str]) -> None:
    ids = [signature.id for signature in signatures]
    for signature in signatures:
        if ids.count(signature.id) > 1:
            raise InputError(f"{path} defines '{signature.id}' twice.", "Give one signature several `match` tables.")
        for cause in signature.follows:
            if cause not in ids and cause not in known:
                hint = suggest_closest(cause, [*ids, *known])
                raise InputError(f"{path}: '{signature.id}' follows '{cause}', which is no signature.", hint + _REMEDY)


def load_catalogue(extra: Sequence[Path] = ()) -> Catalogue:
    """Load our signatures and the user's. A later file wins a tie, and replaces a signature of the same id."""
    signatures: list[Signature] = []
    files: list[Catalogue] = []
    # The built-in files count as one, in the order of their names, so they may refer to one another.
    for source, parts in ((BUILTIN, _read_builtin()), *((path, [_read(path)]) for path in extra)):
        added = [signature for part in parts for signature in part.signature]
        _check(added, source, [signature.id for signature in signatures])
        replaced = {signature.id for signature in added}
        signatures = [*added, *(earlier for earlier in signatures if earlier.id not in replaced)]
        files += parts
    success = tuple(phrase for file in files for phrase in file.success)
    harmless = tuple(phrase for file in files for phrase in file.harmless)
    return Catalogue.model_construct(format=1, success=success, signature=tuple(signatures), harmless=harmless)
