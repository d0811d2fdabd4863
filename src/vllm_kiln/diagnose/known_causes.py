"""The catalogue of signatures, for a reader who has no log at hand."""

from dataclasses import dataclass

from vllm_kiln.base.errors import InputError
from vllm_kiln.diagnose.logfacts import LogFacts
from vllm_kiln.diagnose.remedies import blanks, filled
from vllm_kiln.diagnose.signatures import UNKNOWN, Catalogue


@dataclass(frozen=True)
class KnownCause:
    id: str
    message: str
    remedy: str
    phrases: list[str]

    def has_words(self, words: str) -> bool:
        text = " ".join((self.id, self.message, self.remedy, *self.phrases)).casefold()
        return all(word in text for word in words.casefold().split())


def list_known_causes(catalogue: Catalogue) -> list[KnownCause]:
    """List the signatures that name a cause, and then those of symptoms with several causes."""
    values = blanks(LogFacts(), None)
    causes = []
    for signature in sorted(catalogue.signature, key=lambda signature: signature.weak):
        if signature.id not in UNKNOWN:
            phrases = dict.fromkeys(phrase.readable() for rule in signature.match for phrase in rule.any)
            causes.append(KnownCause(signature.id, signature.message, filled(signature.remedy, values), list(phrases)))
    return causes


def search_known_causes(catalogue: Catalogue, words: str) -> list[KnownCause]:
    if words.strip() and (causes := [cause for cause in list_known_causes(catalogue) if cause.has_words(words)]):
        return causes
    raise InputError(
        f"No known cause has all of the words '{words}'.",
        "Try fewer words, with no paths or numbers. `vllm-kiln explain --list` prints every cause.",
    )
