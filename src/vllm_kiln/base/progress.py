"""How the stages say what they are doing. As with logging, whoever starts the work chooses who listens."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from vllm_kiln.base.redaction import redact


class Reporter:
    """This listener shows nothing. The command line overrides its methods."""

    def step(self, text: str) -> None:
        """Say that a stage begins."""

    def warn(self, text: str) -> None:
        """Say something that the user should know, and that does not stop the work."""

    def advance(self, what: str, done: int, total: int, seconds_left: float | None) -> None:
        """Say that `done` of `total` pieces of a long stage are finished."""


class _Redacting(Reporter):
    def __init__(self, listener: Reporter) -> None:
        self._listener = listener

    def step(self, text: str) -> None:
        self._listener.step(redact(text))

    def warn(self, text: str) -> None:
        self._listener.warn(redact(text))

    def advance(self, what: str, done: int, total: int, seconds_left: float | None) -> None:
        self._listener.advance(what, done, total, seconds_left)


REPORTER: ContextVar[Reporter] = ContextVar("reporter")


def get_reporter() -> Reporter:
    return _Redacting(REPORTER.get(Reporter()))


@contextmanager
def reporting_to(listener: Reporter | None) -> Iterator[None]:
    token = REPORTER.set(listener or Reporter())
    try:
        yield
    finally:
        REPORTER.reset(token)
