"""The terminal: results on stdout, progress on stderr, and users' text never read as markup."""

import json
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager

from pydantic_core import to_jsonable_python
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from vllm_kiln.base.findings import Finding
from vllm_kiln.base.network import using_network
from vllm_kiln.base.progress import Reporter, reporting_to
from vllm_kiln.base.redaction import redact

_PLAIN_INTERVAL_SECONDS = 60
STYLES = {
    **dict.fromkeys(("error", "fails", "absent", "hollow", "failed", "crashed", "timed-out"), "bold red"),
    **dict.fromkeys(("warning", "slow to start", "unknown", "jit", "unread", "skipped", "not-run"), "yellow"),
    **dict.fromkeys(("works", "native", "compatible", "passed", "built", "unchanged", "planned"), "green"),
}


def _make_console(stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    piped = not (stream and stream.isatty())
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=200 if piped else None)


out = _make_console()
err = _make_console(stderr=True)


def _make_printable(text: str) -> str:
    """Take out secrets, and the escape codes that names from a wheel could hold."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", redact(text))


def say(text: str, console: Console = out, label: str = "") -> None:
    prefix = (f"{label}: " if label else "", STYLES.get(label, "bold"))
    console.print(Text.assemble(prefix, _make_printable(text)), soft_wrap=True)


def warn(text: str) -> None:
    say(text, err, "warning")


def style_word(word: str, rest: str = "") -> Text:
    return Text.assemble((word, STYLES.get(word, "")), rest)


def _redact_all(value: object) -> object:
    match value:
        case str():
            return redact(value)
        case dict():
            return {_redact_all(key): _redact_all(item) for key, item in value.items()}
        case list():
            return list(map(_redact_all, value))
    return value


def print_json(value: object) -> None:
    print(json.dumps(_redact_all(to_jsonable_python(value)), indent=2))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*(_make_printable(cell) if isinstance(cell, str) else cell for cell in row))
    out.print(table)


def print_findings(findings: Iterable[Finding], console: Console = out) -> None:
    for finding in findings:
        say(finding.message, console, finding.severity)
        for line in finding.evidence:
            say(f"    {line}", console)
        if finding.remedy:
            say(f"  -> {finding.remedy}", console)


def format_duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{minutes} min" if minutes < 90 else f"{minutes // 60} h {minutes % 60} min"


class TerminalReporter(Reporter):
    """Show a progress bar on a terminal. Elsewhere, print a line when the count changes, and once a minute."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._bar: Progress | None = None
        self._last = ("", -1, 0.0)

    def _print_line(self, text: str) -> None:
        elapsed = int(time.monotonic() - self._started)
        say(f"[{elapsed // 60:3d}:{elapsed % 60:02d}] {text}", err)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def step(self, text: str) -> None:
        self.close()
        self._print_line(text)

    def warn(self, text: str) -> None:
        warn(text)

    def advance(self, what: str, done: int, total: int, seconds_left: float | None) -> None:
        left = f"about {format_duration(seconds_left)} left" if seconds_left else ""
        if err.is_terminal:
            if not self._bar:
                self._bar = Progress(BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), console=err)
                self._bar.add_task("")
                self._bar.start()
            self._bar.update(self._bar.task_ids[0], completed=done, total=total, description=f"{what}  {left}")
        elif (what, done) != self._last[:2] or time.monotonic() - self._last[2] > _PLAIN_INTERVAL_SECONDS:
            self._last = (what, done, time.monotonic())
            self._print_line(f"{done}/{total} {what}" + (f", {left}" if left else ""))


@contextmanager
def reporting(offline: bool = False) -> Iterator[Reporter]:
    with closing(TerminalReporter()) as reporter, reporting_to(reporter), using_network(not offline):
        yield reporter
