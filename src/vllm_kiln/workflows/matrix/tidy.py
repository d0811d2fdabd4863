"""After a cell: keep its log, count what it compiled, and give its work folder back to the disk."""

import os
import re
import shutil
from itertools import chain, count
from pathlib import Path

from vllm_kiln.base.files import has_pattern, replacing
from vllm_kiln.base.findings import Finding
from vllm_kiln.base.redaction import redact
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.target import Target
from vllm_kiln.pipeline.workspace.folder import UNFINISHED, name_work_folder
from vllm_kiln.pipeline.workspace.journal import read_journal
from vllm_kiln.workflows.matrix.outcome import CellOutcome

_TIMELINE = r'\A\{"traceEvents": \[(\]\}\Z|.*"peak_mib")'


def _is_written_since(path: Path, started: float) -> bool:
    return path.exists() and path.stat().st_mtime >= started


def _keep(source: Path, wanted: Path, mark: str) -> Path:
    """Copy it to the wanted name or, where a file without our mark has that, to a numbered one."""
    names = chain([wanted], (wanted.with_stem(f"{wanted.stem}-{number}") for number in count(2)))
    destination = next(path for path in names if not os.path.lexists(path) or has_pattern(path, mark))
    with (
        source.open(encoding="utf-8", errors="replace") as lines,
        replacing(destination) as partial,
        partial.open("w", encoding="utf-8") as copy,
    ):
        copy.writelines(map(redact, lines))
    return destination


def _point_to_log(finding: Finding, old: Path, log: Path) -> Finding:
    return finding.model_copy(update={"remedy": finding.remedy.replace(str(old), str(log))})


def tidy(outcome: CellOutcome, target: Target, cache: Cache, log: Path, started: float) -> CellOutcome:
    """Clear the work folder away. Finished units are in ccache, so even a failed cell loses none of them."""
    with cache.locked(name_work_folder(target, cache)) as root:
        if not root.exists():
            return outcome
        events = read_journal(root / "units.jsonl", started).values()
        outcome = outcome.copy_with(units_compiled=sum(event.status == 0 and not event.cached for event in events))
        if _is_written_since(root / "build.log", started):
            kept = _keep(root / "build.log", log, rf"/work/{re.escape(target.profile.name)}-\d[^/\s]*/(src|build)")
            findings = tuple(_point_to_log(finding, root / "build.log", kept) for finding in outcome.findings)
            outcome = outcome.copy_with(log=kept, findings=findings)
        if _is_written_since(root / "timeline.json", started):
            _keep(root / "timeline.json", log.with_name("timeline.json"), _TIMELINE)
        # A build that was stopped, and is not the one that has just failed, keeps its folder to resume in.
        marker = root / UNFINISHED
        if not marker.exists() or (outcome.status == "failed" and _is_written_since(marker, started)):
            shutil.rmtree(root)
    return outcome
