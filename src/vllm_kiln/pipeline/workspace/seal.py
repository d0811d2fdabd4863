"""What a work folder held when we last left it. If that has changed, it is made again, and ccache refills it."""

import json
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from vllm_kiln.base.errors import BuildError
from vllm_kiln.base.files import write_atomically
from vllm_kiln.base.findings import sample
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.cache.checksums import fingerprint_tree
from vllm_kiln.pipeline.workspace.folder import Workspace

_SEAL = "seal.json"
# Every run writes these afresh.
_PASSING = re.compile(
    r"staging|installed|unfinished|seal\.json|timeline\.json|sccache|tmp\w+|[^/]+\.(log|whl|partial)"
    r"|src/(build|[^/]+\.egg-info|vllm/_version\.py)"
)
_MADE = re.compile(r"(build|supplied|units\.jsonl)(/.*)?", re.DOTALL)
# Once CMake has run, nothing of ours changes these. A merged unit that fails is removed.
_SHIPPED = re.compile(r"src(/(vllm|csrc)(/(?!merged/).*)?)?", re.DOTALL)


def _name_changes(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    return ", ".join(sample(sorted({name for name, _ in before.items() ^ now.items()})))


def _drop_all_but_objects(build: Path) -> None:
    """Have ninja make the rest again. It notices a changed object, and not a changed library."""
    for library in build.rglob("*.so"):
        if not library.is_symlink():
            library.unlink()
    # It knows a script's library only by a marker file, and runs any command that its log lacks.
    if (log := build / ".ninja_log").exists():
        log.write_bytes(b"".join(re.findall(rb"(?m)^(?:#.*|.*\.o\t\w+)\n", log.read_bytes())))


@dataclass
class Seal:
    space: Workspace
    _shipped: dict[str, str] = field(default_factory=dict)

    def _fingerprint(self, with_made: bool) -> dict[str, str]:
        return fingerprint_tree(
            self.space.root, lambda name: not _PASSING.fullmatch(name) and (with_made or not _MADE.fullmatch(name))
        )

    def _write(self, files: Mapping[str, str], closed: bool) -> None:
        write_atomically(self.space.root / _SEAL, json.dumps({"closed": closed, "files": files}))

    def check(self) -> None:
        try:
            record = json.loads((self.space.root / _SEAL).read_bytes())
            closed = record["closed"]
            before = dict(record["files"])
        except (OSError, ValueError, LookupError, TypeError):
            self.space.forget()
            return
        if changes := _name_changes(before, self._fingerprint(closed)):
            get_reporter().warn(f"The work folder has changed since its last use ({changes}), so it is made again.")
            self.space.forget()
            return
        if not closed:
            # After a kill nothing vouches for what was made.
            _drop_all_but_objects(self.space.build)
            shutil.rmtree(self.space.supplied, ignore_errors=True)
        self._write({name: value for name, value in before.items() if not _MADE.fullmatch(name)}, closed=False)

    def settle(self) -> None:
        """Record the source, which is now as it will be compiled and packed."""
        self._write(files := self._fingerprint(with_made=False), closed=False)
        self._shipped = {name: value for name, value in files.items() if _SHIPPED.fullmatch(name)}

    def require_unchanged(self) -> None:
        now = fingerprint_tree(self.space.root, lambda name: _SHIPPED.fullmatch(name) and not _PASSING.fullmatch(name))
        # A file that the build itself has added is no damage.
        if changes := _name_changes(self._shipped, {name: now[name] for name in now.keys() & self._shipped}):
            raise BuildError(
                f"The work folder changed during the build ({changes}), so the wheel would not match its lock.",
                "Run the same command again. To change vLLM, use --patch, or give --vllm a folder.",
            )

    def close(self) -> None:
        # The source keeps its earlier record, so that an edit during this run is not taken for ours.
        self._write(self._fingerprint(with_made=True) | self._shipped, closed=True)


@contextmanager
def sealing(space: Workspace) -> Iterator[Seal]:
    """Check the folder, and record it again at the end. This goes around every use, from before `prepare`."""
    seal = Seal(space)
    seal.check()
    try:
        yield seal
    finally:
        with suppress(OSError):  # It then counts as killed.
            seal.close()
