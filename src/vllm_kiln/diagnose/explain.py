"""From what a log shows to findings: its root cause, with a remedy for that machine."""

import re
from pathlib import Path
from typing import BinaryIO

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.findings import Finding, has_errors
from vllm_kiln.diagnose.blame import Cause, drop_contradicted, find_earlier_error, find_root, list_causes, take_place
from vllm_kiln.diagnose.failed_kernel import judge_kernel
from vllm_kiln.diagnose.logscan import LogMatches, scan
from vllm_kiln.diagnose.logtext import BLOCK_BYTES, Quote, read_blocks
from vllm_kiln.diagnose.remedies import fill_remedy, guess_profile
from vllm_kiln.diagnose.signatures import FIRST_ERROR, UNKNOWN, Catalogue, Signature, load_catalogue
from vllm_kiln.gpus.profile import Profile

_FRAME = re.compile(r'File "(?:[^"\n]*-packages/)?([^"\n]+)", line (\d+), in ([\w<>]+)')


def _make_finding(cause: Cause, seen: LogMatches, profile: Profile | None, place: Signature | None = None) -> Finding:
    id_, quote, symptoms = cause
    lead = context.lead if (context := seen.contexts.get(id_)) else ""
    signature = place if place and id_ == FIRST_ERROR else seen.signatures[id_]
    message = signature.message
    remedy = signature.remedy
    if signature.names_kernel and (verdict := judge_kernel(lead, seen.facts, profile)):
        message += f" {verdict.sentence}"
        remedy = verdict.remedy or remedy
    if id_ == FIRST_ERROR and (frames := _FRAME.findall(lead)):
        path, line, function = frames[-1]
        message += f" The last frame before it is {function}, at {path}:{line}."
    others = [f"also {symptom}" for symptom in sorted(symptoms) if symptom.text != quote.text]
    if (first := find_earlier_error(seen, quote)) and first.line not in {shown.line for shown in (quote, *symptoms)}:
        others.append(f"earlier {first}")
    reported_id = FIRST_ERROR if signature.id in UNKNOWN else signature.id
    evidence = dict.fromkeys((str(quote), *others))
    return Finding.of(signature.severity, reported_id, message, fill_remedy(remedy, seen.facts, profile), evidence)


def _report_no_error(success: Quote | None) -> Finding:
    if success:
        return Finding.note("healthy", "The log ends with no failure.", evidence=(str(success),))
    message = (
        "The cause is not known: no signature matches, and the log shows neither an error nor a finished build, "
        "a finished install or a started server."
    )
    remedy = "Capture all of the output to its end (`COMMAND 2>&1 | tee LOG`), and explain that."
    return Finding.error(FIRST_ERROR, message, remedy)


def explain_stream(stream: BinaryIO, catalogue: Catalogue) -> list[Finding]:
    """Give the root cause first. There is always a finding, even if it is that nothing is known, or nothing failed."""
    seen = scan(read_blocks(stream), catalogue)
    if seen.empty:
        raise InputError("The log is empty.", "Capture both output streams: COMMAND 2>&1 | tee LOG")
    drop_contradicted(seen)
    place = take_place(seen)
    if not (seen.success or seen.warned or seen.standing.keys() - UNKNOWN[2:]):
        seen.standing |= seen.bare
    profile = guess_profile(seen.facts)
    findings = [_make_finding(cause, seen, profile, place) for cause in list_causes(seen, blame_warnings=True)]
    unknown = next((id_ for id_ in UNKNOWN if id_ in seen.standing), None)
    if unknown and not has_errors(findings):
        findings.insert(0, _make_finding(Cause(unknown, seen.standing[unknown]), seen, profile, place))
    findings = findings or [_report_no_error(seen.success)]
    reported = {finding.id for finding in findings} | seen.standing.keys()
    passed = seen.warned | seen.survived
    for id_, quote in sorted(passed.items(), key=lambda item: item[1]):
        if id_ not in reported and not seen.signatures[id_].weak and find_root(seen, id_, passed) == id_:
            past = _make_finding(Cause(id_, quote), seen, profile)
            findings.append(Finding.note(id_, f"The run went on after this. {past.message}", past.remedy, [str(quote)]))
    return findings


def explain_file(path: Path, start: int = 0, profile: Profile | None = None) -> list[Finding]:
    """Give the recognised causes after byte `start`, root first. Lines are numbered from the top of the file.

    The caller has the failure itself to report, so a warning alone is never blamed for it.
    """
    with path.open("rb") as stream:
        sizes = (min(BLOCK_BYTES, start - done) for done in range(0, start, BLOCK_BYTES))
        skipped_lines = sum(stream.read(size).count(b"\n") for size in sizes)
        seen = scan(read_blocks(stream, skipped_lines), load_catalogue())
    drop_contradicted(seen)
    take_place(seen)
    known = (cause for cause in list_causes(seen, blame_warnings=False) if cause.id not in UNKNOWN)
    return [_make_finding(cause, seen, profile or guess_profile(seen.facts)) for cause in known]
