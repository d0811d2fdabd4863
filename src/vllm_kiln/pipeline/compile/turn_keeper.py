"""Gives out turns during a build: to the launchers that ninja starts, and to work that runs beside them."""

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from socketserver import StreamRequestHandler, ThreadingUnixStreamServer
from threading import Condition, Thread

from vllm_kiln.base.threads import Threads
from vllm_kiln.pipeline.compile.budgets import MOST_WAITING, Budget
from vllm_kiln.pipeline.compile.costs import UNKNOWN, Cost
from vllm_kiln.pipeline.compile.schedule import choose_starters
from vllm_kiln.pipeline.workspace.launcher import TURNS

# Units that ninja starts together arrive in any order, and the first must not take the memory of a longer one.
_GATHERING_SECONDS = 0.2

Chore = tuple[Cost, Callable[[], object]]


class _Turns:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._changed = Condition()
        self._waiting: dict[object, Cost] = {}
        self._running: dict[object, Cost] = {}
        self._stopped = False

    def _start_next(self) -> None:
        for key in () if self._stopped else choose_starters(self._waiting, self._running.values(), self._budget):
            self._running[key] = self._waiting.pop(key)
        self._changed.notify_all()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    @contextmanager
    def taking_turn(self, cost: Cost) -> Iterator[bool]:
        """Wait for a turn, and give False if the build stops first."""
        key = object()

        def is_decided() -> bool:
            return key in self._running or self._stopped

        with self._changed:
            self._waiting[key] = cost
            if not self._changed.wait_for(is_decided, _GATHERING_SECONDS):
                self._start_next()
                self._changed.wait_for(is_decided)
            granted = key in self._running
        try:
            yield granted
        finally:
            with self._changed:
                self._running.pop(key, None)
                self._start_next()


@dataclass(frozen=True)
class TurnKeeper:
    # For ninja's environment.
    variables: Mapping[str, str]
    chores: Mapping[Future[None], Cost]

    def count_chore_seconds(self) -> float:
        """Count the seconds of the unfinished chores, or raise the error of one that has failed."""
        for chore in filter(Future.done, self.chores):
            chore.result()
        return sum(cost.cpu_seconds for chore, cost in self.chores.items() if not chore.done())


@contextmanager
def keeping_turns(costs: Mapping[str, Cost], budget: Budget, chores: Sequence[Chore] = ()) -> Iterator[TurnKeeper]:
    """Give out turns until a unit fails or the block ends. Chores that have not started by then are dropped."""
    turns = _Turns(budget)

    class LauncherHandler(StreamRequestHandler):
        def handle(self) -> None:
            unit = self.rfile.readline().decode(errors="replace").removesuffix("\n")
            with suppress(ConnectionError), turns.taking_turn(costs.get(unit, UNKNOWN)) as granted:
                if granted:
                    self.wfile.write(b"\n")
                    if not self.rfile.read():
                        turns.stop()

    def run_chore(cost: Cost, work: Callable[[], object]) -> None:
        with turns.taking_turn(cost) as granted:
            if granted:
                work()

    class TurnServer(ThreadingUnixStreamServer):
        daemon_threads = True
        request_queue_size = budget.jobs + MOST_WAITING

    # An abstract address, since a socket's path must be shorter than a work folder's may be.
    name = f"vllm-kiln-{uuid.uuid4().hex}"
    # With more threads than job slots, a chore is always waiting when a turn ends.
    with Threads(budget.jobs + 1) as pool, TurnServer(f"\0{name}", LauncherHandler) as server:
        Thread(target=server.serve_forever, args=(_GATHERING_SECONDS,), daemon=True).start()
        try:
            variables = {TURNS: name, "MAX_JOBS": str(budget.jobs + MOST_WAITING)}
            yield TurnKeeper(variables, {pool.submit(run_chore, *chore): chore[0] for chore in chores})
        finally:
            turns.stop()
            server.shutdown()
        # Chores that have started are finished, unless an error or Ctrl-C ends the block.
        pool.shutdown()
