"""The launcher's record of each unit's start and end."""

from pathlib import Path

from pydantic import ValidationError

from vllm_kiln.model import Frozen


class Event(Frozen):
    unit: str
    object: str
    start: float
    end: float | None = None
    status: int | None = None
    cpu_seconds: float = 0
    peak_mib: int = 0
    cached: bool = False
    output: str = ""


def read_journal(path: Path, since: float = 0) -> dict[str, Event]:
    """The latest event of each unit that started at or after `since`."""
    events = {}
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            event = Event.model_validate_json(line)
        except ValidationError:
            continue  # Still being written, or cut short by a kill.
        if event.start >= since:
            events[event.unit] = event
    return events
