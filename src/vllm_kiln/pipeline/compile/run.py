"""The long stage: setup.py's compile, with progress, a log, and a second try for a unit that ran out of memory."""

import re
import shutil
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from vllm_kiln.base.errors import BuildError
from vllm_kiln.base.process import Command, read_tail
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.distribute.daemon import Daemon
from vllm_kiln.pipeline.compile.costs import Cost
from vllm_kiln.pipeline.compile.schedule import Schedule, order_units
from vllm_kiln.pipeline.compile.turn_keeper import Chore, keeping_turns
from vllm_kiln.pipeline.workspace.folder import Workspace
from vllm_kiln.pipeline.workspace.journal import Event, read_journal
from vllm_kiln.pipeline.workspace.launcher import DISTRIBUTOR, NEEDS_PTX, is_derived
from vllm_kiln.records.plan import PIECES, Plan
from vllm_kiln.sources.vllm import PACKAGE

OUT_OF_MEMORY = re.compile(r"signal 9|\bKilled\b|out of memory|bad_alloc|cannot allocate memory", re.IGNORECASE)


class MergeError(BuildError):
    """Only units that we merged have failed, and their sources may well compile apart."""

    def __init__(self, error: BuildError, failed: list[Event]) -> None:
        super().__init__(error.message, error.remedy)
        self.reasons = {event.unit: _quote_errors(event.output, 1) for event in failed}


class PieceError(BuildError):
    """A source that we split has failed, and may well compile whole."""

    def __init__(self, error: BuildError, piece: Path) -> None:
        super().__init__(error.message, error.remedy)
        # Its first line names the patch that made it.
        self.patch = piece.read_text().splitlines()[0].removeprefix("// ")


def _is_out_of_memory(event: Event) -> bool:
    return event.status in (-9, 137) or bool(OUT_OF_MEMORY.search(event.output))


def _quote_errors(output: str, most: int = 20) -> str:
    lines = output.strip().splitlines()
    first = next((number for number, line in enumerate(lines) if re.search(r"\b(error|fatal)\b", line)), 0)
    return "\n".join(line[:400] for line in lines[first : first + most])


def _report_progress(
    workspace: Workspace, costs: Mapping[str, Cost], jobs: int, started: float, chore_seconds: float = 0
) -> None:
    events = read_journal(workspace.journal)
    done = {unit: event for unit, event in events.items() if event.status == 0 and unit in costs}
    compiled = [event for event in done.values() if not event.cached]
    # How this machine compares with the estimates; the constant steadies the first minutes.
    pace = (sum(event.end - event.start for event in compiled) + 60) / (
        sum(costs[event.unit].cpu_seconds for event in compiled) + 60
    )
    running = {unit: time.time() - run.start for unit, run in events.items() if not run.end and run.start >= started}
    left = [max(5, cost.cpu_seconds * pace - running.get(unit, 0)) for unit, cost in costs.items() if unit not in done]
    get_reporter().advance(
        "units", len(done), len(costs), sum(left) / max(1, min(jobs, len(left))) + chore_seconds / jobs
    )


def compile_libraries(
    workspace: Workspace,
    plan: Plan,
    costs: Mapping[str, Cost],
    schedule: Schedule,
    daemon: Daemon | None,
    chores: Sequence[Chore],
    needs_ptx: bool,
) -> None:
    """Have setup.py compile the plan and install it in `workspace.installed`. `chores` take turns with its units."""
    order_units(workspace.build / "build.ninja", workspace.source, costs)
    env = workspace.environment() | {"KILN_TARGETS": " ".join(plan.targets)} | ({NEEDS_PTX: "1"} if needs_ptx else {})
    shutil.rmtree(workspace.installed, ignore_errors=True)
    (workspace.installed / PACKAGE).mkdir(parents=True)
    build_ext: Command = [workspace.toolchain.python, "setup.py", "build_ext", "--build-lib", workspace.installed]

    def attempt(command: Command, through: Daemon | None = None, beside: Sequence[Chore] = ()) -> list[Event] | None:
        """Run the command. Give None if it ends well, and otherwise the units that failed."""
        started = time.time()

        def tick() -> None:
            if through:
                through.require_alive()
            _report_progress(workspace, costs, schedule.jobs, started, keeper.count_chore_seconds())

        workers = {DISTRIBUTOR: str(through.distributor)} if through else {}
        with keeping_turns(costs, schedule.budget, beside) as keeper:
            if not workspace.run(command, {**env, **workers, **keeper.variables}, tick):
                return None
        return [event for event in read_journal(workspace.journal, started).values() if event.status]

    while (failed := attempt(build_ext, daemon, chores)) is not None:
        # A worker that runs out of memory says nothing, so only a local compile can tell whose fault it is.
        final = [event for event in failed if not event.distributed and not _is_out_of_memory(event)]
        if final or not failed:
            raise _make_error(workspace, final)
        for event in failed:
            cause = "failed in the cluster" if event.distributed else "ran out of memory"
            get_reporter().warn(f"{event.unit} {cause}; compiling it {'here' if event.distributed else 'again'} alone.")
            # By its source, since ninja does not know the object that a project's own script makes.
            goal = f"{workspace.source / event.unit}^"
            if (again := attempt(["ninja", "-C", workspace.build, "-j1", goal])) is not None:
                raise _make_error(workspace, again)
    _report_progress(workspace, costs, schedule.jobs, time.time())


def _make_error(workspace: Workspace, failed: list[Event]) -> BuildError:
    remedy = f"The full log is {workspace.log}\nFinished units are kept: the same command resumes."
    if not failed:
        return BuildError(f"The build failed outside the compiler:\n{read_tail(workspace.log)}", remedy)
    event = min(failed, key=lambda one: (is_derived(workspace.source, one.unit), one.unit.startswith(f"{PIECES}/")))
    if _is_out_of_memory(event):
        return BuildError(f"{event.unit} ran out of memory even alone.", f"Free memory or add swap. {remedy}")
    error = BuildError(f"{event.unit} failed to compile:\n{_quote_errors(event.output)}", remedy)
    if event.unit.startswith(f"{PIECES}/"):
        return PieceError(error, workspace.source / event.unit)
    return MergeError(error, failed) if is_derived(workspace.source, event.unit) else error
