"""The catalogue of signatures, for a reader who has no log at hand."""

from collections.abc import Iterator
from dataclasses import dataclass

from vllm_kiln.diagnose.logfacts import LogFacts
from vllm_kiln.diagnose.remedies import fill_remedy
from vllm_kiln.diagnose.signatures import UNKNOWN, Catalogue


@dataclass(frozen=True)
class KnownCause:
    id: str
    message: str
    remedy: str
    phrases: list[str]


def find_known_causes(catalogue: Catalogue, words: str = "") -> Iterator[KnownCause]:
    """Find the causes that have all of these words, and then the symptoms with several causes that have them."""
    for signature in sorted(catalogue.signature, key=lambda signature: signature.weak):
        remedy = fill_remedy(signature.remedy, LogFacts())
        phrases = list(dict.fromkeys(phrase.describe() for phrase in signature.phrases))
        text = " ".join((signature.id, signature.message, remedy, *phrases)).casefold()
        if signature.id not in UNKNOWN and all(word in text for word in words.casefold().split()):
            yield KnownCause(signature.id, signature.message, remedy, phrases)
