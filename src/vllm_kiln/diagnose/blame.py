"""Of all that a log shows, which are causes, and which are their symptoms."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vllm_kiln.diagnose.logscan import LogMatches
from vllm_kiln.diagnose.logtext import Quote
from vllm_kiln.diagnose.signatures import FIRST_ERROR, UNKNOWN, Signature
from vllm_kiln.policy.families import covers

# An error further back than this is more likely one that a server outlived, such as a bad request.
_SAME_CRASH_BYTES = 1 << 16
# Two matches that begin this close together are in the name of one exception.
_SAME_ERROR_BYTES = 32
_FRAME_PATH = re.compile(r'([\w./-]+\.py)\\?",')
# Frames that only pass a call on to a compiled kernel.
_DISPATCHERS = ("torch/_ops.py", "vllm/_custom_ops.py")


class Cause(NamedTuple):
    id: str
    quote: Quote
    symptoms: Sequence[Quote] = ()


def find_root(seen: LogMatches, id_: str, found: Mapping[str, Quote]) -> str:
    chain = [id_]
    while earlier := [cause for cause in seen.signatures[chain[-1]].follows if cause in found]:
        cause = min(earlier, key=lambda other: found[other].offset)
        if cause in chain:  # A user's signatures may follow one another in a ring.
            return min(chain[chain.index(cause) :], key=lambda other: found[other].offset)
        chain.append(cause)
    return chain[-1]


def _forget(seen: LogMatches, id_: str) -> None:
    for found in (seen.standing, seen.warned, seen.survived, seen.bare):
        found.pop(id_, None)


def drop_contradicted(seen: LogMatches) -> None:
    """Forget the matches of signatures that are for another GPU, or that the rest of the log does not bear out."""
    gpu = seen.facts.gpu
    for id_, signature in seen.signatures.items():
        other_gpu = gpu and signature.gpus and not covers(signature.gpus, str(gpu))
        if other_gpu or (signature.elsewhere and id_ not in seen.corroborated):
            _forget(seen, id_)


def take_place(seen: LogMatches) -> Signature | None:
    """Find the signature for the code that raised the first error, and forget all such, since they are no causes."""
    first = seen.standing.get(FIRST_ERROR)
    paths = _FRAME_PATH.findall(seen.contexts[FIRST_ERROR].lead.rpartition("\n")[0]) if first else []
    path = next((path for path in reversed(paths) if not path.endswith(_DISPATCHERS)), "")
    places = []
    for id_, signature in seen.signatures.items():
        if signature.raised_in:
            quote = seen.standing.get(id_)
            same_error = first and quote and abs(quote.offset - first.offset) < _SAME_ERROR_BYTES
            if same_error and any(part in path for part in signature.raised_in):
                places.append(signature)
            _forget(seen, id_)
    return next(iter(places), None)


def find_earlier_error(seen: LogMatches, quote: Quote) -> Quote | None:
    """Find the log's first error, if that is another one than `quote`, shortly before it."""
    first = seen.standing.get(FIRST_ERROR)
    if first and seen.contexts[FIRST_ERROR].reach <= quote.offset < first.offset + _SAME_CRASH_BYTES:
        return first
    return None


def list_causes(seen: LogMatches, blame_warnings: bool) -> list[Cause]:
    """List the causes with their symptoms: errors first, in the order of the log."""
    signatures = seen.signatures
    found = seen.survived | seen.warned | seen.standing
    # What was only a warning is blamed if one of its symptoms follows, or if the log has no error of its own.
    failed = any(signatures[id_].severity == "error" for id_ in seen.standing if id_ not in UNKNOWN[1:])
    blamed = seen.warned | seen.standing if blame_warnings and not failed else seen.standing
    symptoms: dict[str, list[Quote]] = {}
    for id_ in signatures:
        if id_ in blamed and id_ not in UNKNOWN:
            symptoms.setdefault(find_root(seen, id_, found), []).append(found[id_])

    weak_ones = [id_ for id_ in symptoms if signatures[id_].weak and id_ in seen.contexts]
    order = list(signatures)

    def rank(id_: str) -> tuple[bool, bool, int, int]:
        signature = signatures[id_]
        quote = found[id_]
        # Weak signatures that match in one message tie, so that a narrow one can win over a broad one.
        on_line = (other for other in weak_ones if signature.weak and found[other].line == quote.line)
        starts = (found[other].offset for other in on_line if quote.offset < seen.contexts[other].reach)
        return signature.severity != "error", signature.weak, min((quote.offset, *starts)), order.index(id_)

    roots: list[str] = []
    for id_ in sorted(symptoms, key=rank):
        weak = signatures[id_].weak
        if weak and not roots and find_earlier_error(seen, found[id_]):
            # When one worker fails, the others fail after it in ways that have many causes.
            roots = [FIRST_ERROR]
            symptoms[FIRST_ERROR] = []
        explained = weak and roots and signatures[roots[0]].severity == "error"
        tied = [root for root in roots if found[root].offset == found[id_].offset]
        if explained or tied:
            symptoms[(tied or roots)[0]] += symptoms[id_]
        else:
            roots.append(id_)
    return [Cause(id_, found[id_], symptoms[id_]) for id_ in roots]
