"""Errors that reach the user as a cause and a next step, never as a traceback."""

import copyreg
import traceback
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

from vllm_kiln.base.findings import Finding
from vllm_kiln.base.redaction import redact


class KilnError(Exception):
    id = "failed"
    exit_code = 1

    def __init__(self, message: str, remedy: str, findings: Iterable[Finding] = ()) -> None:
        self.message = redact(message)
        self.remedy = redact(remedy)
        super().__init__(self.message)
        self.findings = tuple(findings)

    def __reduce__(self) -> tuple[object, ...]:
        # An exception is otherwise unpickled by calling its class with the message alone.
        return copyreg.__newobj__, (type(self), self.message), vars(self)  # type: ignore[attr-defined]

    def list_findings(self) -> tuple[Finding, ...]:
        """List its causes, and then itself."""
        return (*self.findings, Finding.error(self.id, self.message, self.remedy))


class InputError(KilnError):
    """The usage is bad, the request impossible or the input unreadable."""

    id = "bad-input"
    exit_code = 2


class BuildError(KilnError):
    """A download, a tool or the machine let the work down."""

    id = "build-failed"


class GateError(KilnError):
    """The plan or the wheel does not meet the profile."""

    id = "gate-failed"


class InternalError(KilnError):
    """Something failed that nothing here foresaw."""

    id = "internal-error"


@contextmanager
def refusing(kinds: type[Exception] | tuple[type[Exception], ...], message: str, remedy: str) -> Iterator[None]:
    """Turn these errors into an InputError. A message that ends in a colon goes on with the error's own words."""
    try:
        yield
    except kinds as error:
        raise InputError(f"{message} {error}." if message.endswith(":") else message, remedy) from None


def convert_error(error: Exception) -> KilnError:
    if isinstance(error, KilnError):
        return error
    if isinstance(error, OSError):
        unusable = FileNotFoundError | PermissionError | NotADirectoryError | IsADirectoryError | FileExistsError
        kind = InputError if isinstance(error, unusable) else BuildError
        return kind(f"{error}.", "Check that path, its permissions and the free disk space.")
    if isinstance(error, UnicodeError):
        return InputError(f"An argument, a name or a file is not UTF-8 text: {error}.", "Write it in UTF-8.")
    # Before Python 3.13, pathlib has no OSError for this.
    if isinstance(error, RuntimeError) and str(error).startswith("Symlink loop"):
        return InputError(f"{error}.", "Mend that link, or give another path.")
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in reversed(frames) if "/vllm_kiln/" in frame.filename), frames[-1])
    remedy = f"This is a bug in vllm-kiln, met at {frame.filename}:{frame.lineno}. Please report it."
    return InternalError(f"{type(error).__name__}: {error}", remedy)


def suggest_closest(word: str, choices: Iterable[str]) -> str:
    close = get_close_matches(word, list(choices), n=1)
    return f"Did you mean '{close[0]}'? " if close else ""


def suggest_choices(word: str, choices: Collection[str]) -> str:
    """Write the remedy for a word that is none of the choices."""
    return f"{suggest_closest(word, choices)}Choose from {', '.join(choices)}."
