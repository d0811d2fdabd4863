"""From what a log shows to findings: its root cause, with a remedy for that machine."""

import re
from pathlib import Path
from typing import BinaryIO

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.findings import Finding, has_errors
from vllm_kiln.diagnose.blame import Cause, causes, drop_contradicted, earlier_error, root_of, take_place
from vllm_kiln.diagnose.failed_kernel import kernel_verdict
from vllm_kiln.diagnose.logscan import Sightings, scan
from vllm_kiln.diagnose.logtext import BLOCK_BYTES, Quote, blocks
from vllm_kiln.diagnose.remedies import blanks, filled, profile_of
from vllm_kiln.diagnose.signatures import FIRST_ERROR, UNKNOWN, Catalogue, Signature, load_catalogue
from vllm_kiln.gpus.profile import Profile

_FRAME = re.compile(r'File "(?:[^"\n]*-packages/)?([^"\n]+)", line (\d+), in ([\w<>]+)')


def _finding(cause: Cause, seen: Sightings, profile: Profile | None, place: Signature | None = None) -> Finding:
    signature, quote, symptoms = cause
    lead = scene.lead if (scene := seen.scenes.get(signature.id)) else ""
    unexplained = signature.id == FIRST_ERROR
    if unexplained and place:
        signature = place
    message, remedy = signature.message, signature.remedy
    if signature.names_kernel and (verdict := kernel_verdict(lead, seen.facts, profile)):
        message, remedy = f"{message} {verdict.sentence}", verdict.remedy or remedy
    if unexplained and (frames := _FRAME.findall(lead)):
        path, line, function = frames[-1]
        message += f" The last frame before it is {function}, at {path}:{line}."
    others = [f"also {symptom}" for symptom in sorted(symptoms) if symptom.text != quote.text]
    if (first := earlier_error(seen, quote)) and first.line not in {it.line for it in (quote, *symptoms)}:
        others.append(f"earlier {first}")
    id_ = FIRST_ERROR if signature.id in UNKNOWN else signature.id
    evidence = dict.fromkeys((str(quote), *others))
    return Finding.of(signature.severity, id_, message, filled(remedy, blanks(seen.facts, profile)), evidence)


def _no_error(success: Quote | None) -> Finding:
    if success:
        return Finding.note("healthy", "The log ends with no failure.", evidence=(str(success),))
    message = (
        "The cause is not known: no signature matches, and the log shows neither an error nor a finished build, "
        "a finished install or a started server."
    )
    remedy = "Capture all of the output to its end (`COMMAND 2>&1 | tee LOG`), and explain that."
    return Finding.error(FIRST_ERROR, message, remedy)


def explain_stream(stream: BinaryIO, catalogue: Catalogue) -> list[Finding]:
    """The root cause first. Never empty: not knowing, and finding no failure, are findings too."""
    seen = scan(blocks(stream), catalogue)
    if seen.empty:
        raise InputError("The log is empty.", "Capture both output streams: COMMAND 2>&1 | tee LOG")
    signatures = {signature.id: signature for signature in catalogue.signature}
    drop_contradicted(seen, signatures)
    place = take_place(seen, signatures)
    if not (seen.success or seen.warned or seen.standing.keys() - UNKNOWN[2:]):
        seen.standing |= seen.bare
    profile = profile_of(seen.facts)
    findings = [_finding(cause, seen, profile, place) for cause in causes(seen, signatures, blame_warnings=True)]
    unknown = next((id_ for id_ in UNKNOWN if id_ in seen.standing), None)
    if unknown and not has_errors(findings):
        findings.insert(0, _finding(Cause(signatures[unknown], seen.standing[unknown], []), seen, profile, place))
    findings = findings or [_no_error(seen.success)]
    reported = {finding.id for finding in findings} | seen.standing.keys()
    passed = seen.warned | seen.survived
    for id_, quote in sorted(passed.items(), key=lambda item: item[1]):
        if id_ not in reported and not signatures[id_].weak and root_of(id_, passed, signatures) == id_:
            it = _finding(Cause(signatures[id_], quote, []), seen, profile)
            findings.append(Finding.note(id_, f"The run went on after this. {it.message}", it.remedy, [str(quote)]))
    return findings


def explain_file(path: Path, start: int = 0, profile: Profile | None = None) -> list[Finding]:
    """The recognised causes after byte `start`, root first. Lines are numbered from the top of the file.

    The caller has the failure itself to report, so a warning alone is never blamed for it.
    """
    catalogue = load_catalogue()
    with path.open("rb") as stream:
        sizes = (min(BLOCK_BYTES, start - done) for done in range(0, start, BLOCK_BYTES))
        skipped_lines = sum(stream.read(size).count(b"\n") for size in sizes)
        seen = scan(blocks(stream, skipped_lines), catalogue)
    signatures = {signature.id: signature for signature in catalogue.signature}
    drop_contradicted(seen, signatures)
    take_place(seen, signatures)
    known = (cause for cause in causes(seen, signatures, blame_warnings=False) if cause.signature.id not in UNKNOWN)
    return [_finding(cause, seen, profile or profile_of(seen.facts)) for cause in known]
