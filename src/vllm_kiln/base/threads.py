"""Work in several threads that an error or Ctrl-C does not have to wait for."""

from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from threading import Event
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_ABANDONED: ContextVar[Event] = ContextVar("abandoned")


def stop_if_abandoned() -> None:
    """Raise if this thread's work is no longer wanted. Whatever waits long in one of the threads calls this."""
    if _ABANDONED.get(Event()).is_set():
        raise CancelledError


class Threads(ThreadPoolExecutor):
    """Each reports, and is offline, as its caller is. The end of the `with` block kills the tools that still run."""

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self._abandoned = Event()

    def submit(
        self, work: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Future[Result]:
        context = self.make_context()
        return super().submit(lambda: context.run(work, *args, **kwargs))

    def make_context(self) -> Context:
        """Copy the caller's context, for work that is abandoned with these threads."""
        context = copy_context()
        context.run(_ABANDONED.set, self._abandoned)
        return context

    def abandon_if_failed(self, run: Future[object]) -> None:
        if not run.cancelled() and run.exception():
            self._abandoned.set()

    def __exit__(self, *_: object) -> None:
        self._abandoned.set()
        self.shutdown(cancel_futures=True)


def run_concurrently(here: Callable[[], object], *beside: Callable[[], object]) -> None:
    """Run all at once. Only the first has the caller's thread, so the others should spend their time in tools."""
    with Threads(len(beside)) as threads:
        runs = [threads.submit(work) for work in beside]
        for run in runs:
            run.add_done_callback(threads.abandon_if_failed)
        # The work that failed has the error to show, and not those that it stopped.
        with suppress(CancelledError):
            threads.make_context().run(here)
        for run in runs:
            with suppress(CancelledError):
                run.result()
