"""The launcher's record of each unit's start and end."""

import json
from collections.abc import Collection, Iterable
from pathlib import Path

from pydantic import ValidationError

from vllm_kiln.base.files import write_atomically
from vllm_kiln.base.values import Frozen


class Event(Frozen):
    unit: str
    object: str
    start: float
    # Zero while it runs.
    end: float = 0
    status: int | None = None
    cpu_seconds: float = 0
    peak_mib: int = 0
    cached: bool = False
    # Made through sccache, whose processes the costs above leave out.
    distributed: bool = False
    output: str = ""


def read_journal(path: Path, since: float = 0) -> dict[str, Event]:
    """Read the latest event of each unit that started at or after `since`."""
    events = {}
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            event = Event.model_validate_json(line)
        except ValidationError:
            continue  # Still being written, or cut short by a kill.
        if event.start >= since:
            events[event.unit] = event
    return events


def carry_over(path: Path, build: Path, units: Collection[str], outdated: Collection[Path]) -> None:
    """Remove the `outdated` objects, and those of other `units`. To the next build, the rest count as cached."""
    free = {"start": 0, "end": 0, "cpu_seconds": 0, "peak_mib": 0, "cached": True}
    events = read_journal(path).values()
    gone = {*outdated, *(build / event.object for event in events if event.unit not in units or event.status != 0)}
    for object_ in gone:
        object_.unlink(missing_ok=True)
    kept = (event.model_copy(update=free) for event in events if build / event.object not in gone)
    write_atomically(path, "".join(f"{event.model_dump_json()}\n" for event in kept))


def write_timeline(events: Iterable[Event], path: Path) -> None:
    """Write Chrome's trace format, which Perfetto opens, with a row for each job slot."""
    finished = sorted((event for event in events if event.end), key=lambda event: event.start)
    slots: list[float] = []
    spans = []
    for event in finished:
        slot = next((number for number, end in enumerate(slots) if end <= event.start), len(slots))
        slots[slot : slot + 1] = [event.end]
        spans.append(
            {
                "name": event.unit,
                "ph": "X",
                "pid": 1,
                "tid": slot + 1,
                "ts": round((event.start - finished[0].start) * 1e6),
                "dur": int((event.end - event.start) * 1e6),
                "args": event.model_dump(include={"cpu_seconds", "peak_mib", "cached", "distributed", "status"}),
            }
        )
    write_atomically(path, json.dumps({"traceEvents": spans}))
