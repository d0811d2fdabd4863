"""One pass over a log: where each signature first shows, before and after the log's last success."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from vllm_kiln.diagnose.logfacts import LogFacts
from vllm_kiln.diagnose.logtext import Block, Quote
from vllm_kiln.diagnose.signature_phrases import Phrase
from vllm_kiln.diagnose.signatures import FIRST_ERROR, UNKNOWN, WRAPPER, Catalogue, Rule, Signature

NEAR_BYTES = 4000
# On a log of one line, a traceback's `File "` or an escaped newline ends the reach of the level before it.
_LOG_LEVEL = re.compile(
    rb'(WARNING|INFO|DEBUG)(?: \d\d-\d\d | - |\[XFORMERS)|(?:ERROR|CRITICAL)(?: \d\d-\d\d | - )|File "|\\n'
)
_NEXT_ERROR = re.compile(rb"Traceback \(most|[a-z](?:Error|Exception): ")
# What opens an error's message, in Python, pydantic, CMake, a handler that logs it or a server's JSON, and what shows
# that it has ended.
_MESSAGE_EDGE = re.compile(
    rb"(Error ?[:(]|Exception[:(]|[Ee]rror[:,] |CMake Error|(?:Error|Exception) (?:during|while|when|in worker) "
    rb"""|following error|message\\?['"]: ?\\?['"])|File \\?"|Traceback|\n\s*\n"""
)
_MESSAGE_BYTES = 400
# A text up to this size may be one message, quoted without its exception.
_EXCERPT_BYTES = 2000
_FRAMES_BYTES = 1000
# Between an exception's type and the phrase that makes it a wrapper.
_TYPE_GAP_BYTES = 4


class ErrorContext(NamedTuple):
    """This is the text that leads up to an error, with the error's line, and the offset at which its message ends."""

    lead: str
    reach: int


@dataclass
class LogMatches:
    """Matches are kept by id: as `survived` before a success, and after it as `warned` if vLLM logged and went on."""

    signatures: Mapping[str, Signature]
    standing: dict[str, Quote] = field(default_factory=dict)
    warned: dict[str, Quote] = field(default_factory=dict)
    survived: dict[str, Quote] = field(default_factory=dict)
    success: Quote | None = None
    empty: bool = True
    contexts: dict[str, ErrorContext] = field(default_factory=dict)
    # Signatures of whose `elsewhere` phrases one has occurred.
    corroborated: set[str] = field(default_factory=set)
    facts: LogFacts = field(default_factory=LogFacts)
    # What counts only in a text with neither an error nor a success, such as a message quoted on its own.
    bare: dict[str, Quote] = field(default_factory=dict)


def _find_positions(phrases: Sequence[Phrase], block: Block) -> list[int]:
    return sorted(match.start() for phrase in phrases for match in phrase.find(block))


def _is_near(positions: Sequence[int], position: int) -> bool:
    index = bisect_left(positions, position - NEAR_BYTES)
    return index < len(positions) and positions[index] <= position + NEAR_BYTES


def _is_only_logged(block: Block, position: int) -> bool:
    """Say whether this is at most a warning, as vLLM logs even whole tracebacks when an optional part is missing."""
    levels = _LOG_LEVEL.findall(block.text, block.find_line_start(position), position + 20)
    return bool(levels and levels[-1])


def _is_in_error(block: Block, position: int) -> bool:
    edges = _MESSAGE_EDGE.findall(block.text, max(0, position - _MESSAGE_BYTES), position)
    return bool(edges and edges[-1])


def _find_spans(rule: Rule, block: Block, start: int) -> Iterator[tuple[int, int]]:
    """Find the rule's matches in the block, in no order."""
    spans = [match.span() for phrase in rule.any for match in phrase.find(block, start, rule.exact_case)]
    near = _find_positions(rule.near, block) if spans else []
    unless = _find_positions(rule.unless_near, block) if spans else []
    for start, end in spans:
        if start < block.end and (not rule.near or _is_near(near, start)) and not _is_near(unless, start):
            yield start, end


def _keep_outside(spans: list[tuple[int, int]], phrases: Sequence[Phrase], block: Block) -> list[tuple[int, int]]:
    """Keep the spans that no match of these phrases touches."""
    covered = sorted(match.span() for phrase in phrases for match in phrase.find(block)) if spans else []
    starts = [start for start, _ in covered]
    ends = [0, *accumulate((end for _, end in covered), max)]
    return [(start, end) for start, end in spans if ends[bisect_right(starts, end + _TYPE_GAP_BYTES)] <= start]


def _read_context(block: Block, start: int, end: int, quote: Quote) -> ErrorContext:
    following = _NEXT_ERROR.search(block.text, end, end + NEAR_BYTES)
    lead = block.text[max(0, start - _FRAMES_BYTES) : start].decode(errors="replace")
    return ErrorContext(f"{lead}\n{quote.text}", block.offset + (following.start() if following else end + NEAR_BYTES))


def _find_counted_spans(rule: Rule, block: Block, start: int, harmless: Sequence[Phrase]) -> list[tuple[int, int]]:
    spans = list(_find_spans(rule, block, start))
    if not rule.loose:
        return spans
    return _keep_outside([span for span in spans if _is_in_error(block, span[0])], harmless, block)


def _record(seen: LogMatches, signature: Signature, block: Block, success_at: int, harmless: Sequence[Phrase]) -> None:
    id_ = signature.id
    if success_at >= 0:
        for found in (seen.standing, seen.warned):
            if id_ in found:
                seen.survived.setdefault(id_, found.pop(id_))
    if id_ in seen.standing:
        return
    first = max(block.start, success_at) if id_ in seen.survived else block.start
    spans = sorted(span for rule in signature.match for span in _find_counted_spans(rule, block, first, harmless))
    if signature.weak and not signature.silent:
        spans = [span for span in spans if span[0] < success_at or not _is_only_logged(block, span[0])]
    # An error that only passes on another is not the first one.
    wrappers = seen.signatures[WRAPPER].phrases if id_ == FIRST_ERROR else ()
    real = _keep_outside(spans, (*harmless, *wrappers), block)
    # A known cause that shows only in a source line or a caught error counts as a warning.
    for start, end in real or ([] if id_ in UNKNOWN else spans):
        if start < success_at:
            found = seen.survived
        elif signature.silent or (real and not _is_only_logged(block, start)):
            seen.standing[id_] = block.quote(start, end)
            seen.contexts[id_] = _read_context(block, start, end, seen.standing[id_])
            return
        else:
            found = seen.warned
        if id_ not in found:
            found[id_] = block.quote(start, end)


def _record_bare(seen: LogMatches, signature: Signature, block: Block, harmless: Sequence[Phrase]) -> None:
    """Count every line, whatever its level. In an excerpt, loose phrases count without an exception's name."""
    if signature.id in UNKNOWN or signature.id in seen.bare:
        return
    excerpt = len(block.text) <= _EXCERPT_BYTES
    spans = sorted(
        span
        for rule in signature.match
        if (excerpt if rule.loose else signature.weak)
        for span in _find_spans(rule, block, block.start)
        if not (rule.loose and _is_only_logged(block, span[0]))
    )
    if span := min(_keep_outside(spans, harmless, block), default=None):
        seen.bare[signature.id] = quote = block.quote(*span)
        seen.contexts.setdefault(signature.id, _read_context(block, *span, quote))


def scan(blocks: Iterable[Block], catalogue: Catalogue) -> LogMatches:
    seen = LogMatches({signature.id: signature for signature in catalogue.signature})
    for block in blocks:
        seen.empty = seen.empty and not block.words
        seen.facts.read(block)
        matches = (match for phrase in catalogue.success for match in phrase.find(block, block.start))
        success = max((match.span() for match in matches if match.start() < block.end), default=None)
        if success:
            seen.success = block.quote(*success)
        for signature in catalogue.signature:
            success_at = success[0] if success and not signature.silent else -1
            _record(seen, signature, block, success_at, catalogue.harmless)
            if signature.id not in seen.corroborated and _find_positions(signature.elsewhere, block):
                seen.corroborated.add(signature.id)
        if not seen.success and FIRST_ERROR not in seen.standing:
            for signature in catalogue.signature:
                _record_bare(seen, signature, block, catalogue.harmless)
    return seen
