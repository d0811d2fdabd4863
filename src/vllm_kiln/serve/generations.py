"""An environment's folder: each install makes a generation in it, and one link says which of them serves.

`bin`, `lib` and the rest are links through `kiln/current`, so replacing that link changes all of them in one step.
A generation is a whole virtual environment that never moves, so a server that was started from it keeps its files.
"""

import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.files import Subpath
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.serve import moving
from vllm_kiln.serve.packages import list_loose_files, list_owned_files
from vllm_kiln.serve.pylock import PYLOCK, WHEELS
from vllm_kiln.serve.record import RECORD

CONFIG = "pyvenv.cfg"
# Installers write into these, and cannot make one behind a link.
_FOLDERS = ("lib", "bin", "include", "share", "etc")
_SWITCHED = (*_FOLDERS, "lib64", CONFIG, RECORD, PYLOCK, WHEELS, "kiln/cuda")
# In a generation that is finished. It names the one to go back to, and is a link since even a full disk takes that.
_PREVIOUS = "kiln/previous"
_NONE = Path("none")


def _is_finished(generation: Path) -> bool:
    return (generation / _PREVIOUS).is_symlink()


def _is_running(generation: Path) -> bool:
    wanted = os.fsencode(f"{generation}/")
    for process in Path("/proc").glob("[0-9]*"):
        # Another user's process shows only its command.
        with suppress(OSError):
            if any(wanted in (process / file).read_bytes() for file in ("cmdline", "maps")):
                return True
    return False


@dataclass(frozen=True)
class Generations:
    # As the user wrote it.
    venv: Path

    extras = Subpath("root", "kiln")
    # conda-forge's Python and GCC, which all generations share.
    base = Subpath("extras", "base")
    _folder = Subpath("extras", "generations")
    _link = Subpath("extras", "current")
    _lock = Subpath("extras", "install.lock")
    _saved = Subpath("extras", "saved")

    @property
    def root(self) -> Path:
        return self.venv.resolve()

    @property
    def has_environment(self) -> bool:
        return (self.root / CONFIG).is_file() or self._link.is_dir()

    @property
    def is_vacant(self) -> bool:
        """The folder holds nothing, or only what a first install left when it was stopped."""
        if not self.root.is_dir():
            return not self.root.exists()
        names = {entry.name for entry in self.root.iterdir() if not self._is_linked(entry.name)} - {"lost+found"}
        is_ours = self._lock.exists() or (self.extras.is_dir() and not any(self.extras.iterdir()))
        return not names or (names == {self.extras.name} and is_ours and not self.has_environment)

    def find_current(self) -> Path | None:
        return self._folder / self._link.readlink().name if self._link.is_symlink() and self._link.is_dir() else None

    def find_previous(self) -> Path | None:
        current = self.find_current()
        if self._link.is_symlink() and not current:
            # The user has deleted the one that served.
            return max(filter(_is_finished, self._list_generations()), key=lambda each: int(each.name), default=None)
        name = (current / _PREVIOUS).readlink() if current and _is_finished(current) else _NONE
        return self._folder / name if _is_finished(self._folder / name) else None

    def require_whole(self) -> None:
        """Refuse a folder in which an install would cost the user the environment that is left."""
        if _is_finished(self.root):
            raise InputError(f"{self.venv} is a part of {self.root.parents[2]}.", "Give --venv that folder.")
        if not self.has_environment and (left := self.find_previous()):
            raise InputError(
                f"The generation that served in {self.venv} is gone, and {left} is left.",
                f"Go back to that with `vllm-kiln install --rollback --venv {self.venv}`, or delete {self.venv}.",
            )

    def _make_link_text(self, name: str) -> Path:
        return Path(os.path.relpath(self._link / name, (self.root / name).parent))

    def _is_linked(self, name: str) -> bool:
        return (self.root / name).is_symlink() and (self.root / name).readlink() == self._make_link_text(name)

    def _describe_origin(self) -> moving.Origin:
        return moving.Origin(tuple(filter(None, (self.find_current(), self._link, self.root, self.venv))), _SWITCHED)

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Hold the folder against other installs. If it gets no environment, it is left as it was found."""
        absent = [folder for folder in (self.extras, self.root) if not folder.exists()]
        while True:
            self.extras.mkdir(parents=True, exist_ok=True)
            with self._lock.open("ab") as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    get_reporter().step(f"Waiting for another vllm-kiln that is installing into {self.venv}")
                    fcntl.flock(lock, fcntl.LOCK_EX)
                # The one before us may have failed, and removed the file.
                if not os.fstat(lock.fileno()).st_nlink:
                    continue
                try:
                    yield
                except Exception:
                    # After Ctrl-C the lock stays, to mark as ours what conda's threads may still be writing.
                    if not self.has_environment:
                        self._lock.unlink()
                        for folder in (self._folder, *absent):
                            with suppress(OSError):
                                folder.rmdir()
                    raise
                return

    @contextmanager
    def adding(self) -> Iterator[Path]:
        """Give the folder of a new generation, which goes with the block unless it has become the current one."""
        self._tidy()
        # Where the file system cannot exchange two entries, a kill can fall between a move and its link.
        self._add_links(name for name in _SWITCHED if (self._link / name).exists())
        numbers = (int(folder.name) for folder in self._list_generations())
        generation = self._folder / str(max(numbers, default=0) + 1)
        try:
            (generation / "kiln").mkdir(parents=True)
            (generation / "kiln/base").symlink_to(os.path.relpath(self.base, generation / "kiln"))
            yield generation
        finally:
            self._tidy()

    def copy_current(self, generation: Path) -> None:
        """Fill a generation with a copy of the environment, which may be one that has no generations yet."""
        current = self.find_current()
        sources = {entry.name: entry for entry in current.iterdir() if entry.name != "kiln"} if current else {}
        for name in _SWITCHED:
            sources[name] = self.root / name if (self.root / name).exists() or not current else current / name
        moving.copy_environment(sources, generation, self._describe_origin())
        self._detach(generation)

    def _detach(self, generation: Path) -> None:
        """Copy each package's folder that is a link to elsewhere, since an installer would delete the files there."""
        folders = {Path(folder) for folder in set(map(os.path.dirname, list_owned_files(generation)))}
        for folder in sorted(folders.union(*(folder.parents for folder in folders))):
            is_inner_link = folder.is_symlink() and generation in folder.parents and folder.is_dir()
            if is_inner_link and not (target := folder.resolve()).is_relative_to(generation):
                name = self.venv / folder.relative_to(generation)
                get_reporter().warn(f"{name} is a link to {target}, which stays as it is. The update has a copy of it.")
                folder.unlink()
                moving.copy_entry(target, folder, generation, self._describe_origin())

    def copy_loose_files(self, generation: Path) -> None:
        """Give a generation that is no copy the files that the user has put among the packages."""
        for name in list_loose_files(self.root, _FOLDERS):
            if not (generation / name).exists():
                (generation / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(self.root / name, generation / name)

    def _point_to(self, generation: Path) -> None:
        moving.replace_link(self._link, generation.relative_to(self.extras))

    def _add_links(self, names: Iterable[str]) -> None:
        for name in names:
            if not os.path.lexists(self.root / name):
                (self.root / name).symlink_to(self._make_link_text(name))

    def _adopt(self, name: str, current: Path) -> None:
        """Move a real file or folder into the current generation, and leave a link. Its path never stops working."""
        place = current / name
        if place.is_symlink():
            place.unlink()
        elif place.exists():
            self._save(current, Path(name))
        moving.move_behind_link(self.root, name, place, self._make_link_text(name), self._describe_origin())

    def switch_to(self, generation: Path, previous: Path | None = None) -> None:
        """Make a generation the current one. `--rollback` then leads to `previous`, or else to the one it replaces."""
        current = self.find_current()
        if not current and self.has_environment:
            moving.replace_link((current := self._folder / "0") / _PREVIOUS, _NONE)
            self._point_to(current)
        for name in _SWITCHED:
            if current and os.path.lexists(self.root / name) and not self._is_linked(name):
                self._adopt(name, current)
        for name in _FOLDERS:
            for each in filter(None, (current, generation)):
                (each / name).mkdir(exist_ok=True)
        # A package may have put files anywhere below its prefix.
        self._add_links([*_SWITCHED, *(entry.name for entry in generation.iterdir() if entry.is_dir())])
        moving.replace_link(generation / _PREVIOUS, Path((previous or current or _NONE).name))
        if current:
            # Or a power cut could leave the link, and not the files.
            moving.flush_disk(self.extras)
        self._point_to(generation)

    def roll_back(self) -> None:
        if self.find_previous():
            with self.holding():
                if previous := self.find_previous():
                    return self.switch_to(previous)
        raise InputError(
            f"{self.venv} has no earlier state to go back to.",
            "`--rollback` undoes an `--update`. To make an environment from its lock, use `--locked`.",
        )

    def _list_generations(self) -> list[Path]:
        return [folder for folder in self._folder.glob("*") if folder.name.isdecimal()]

    def _save(self, generation: Path, name: Path) -> None:
        """Keep a file of the user's that would be lost."""
        place = self._saved / generation.name / name
        place.parent.mkdir(parents=True, exist_ok=True)
        (generation / name).replace(place)
        get_reporter().warn(f"The environment no longer has {name} as it once was. It is kept as {place}")

    def _remove(self, generation: Path, current: Path | None) -> None:
        if current and _is_finished(generation):
            if _is_running(generation):
                return
            # What lies behind a link is not removed.
            folders = {entry.name for entry in generation.iterdir() if not entry.is_symlink()} - {"kiln"}
            for name in list_loose_files(generation, folders):
                if not moving.is_same_file(generation / name, current / name):
                    self._save(generation, name)
            (generation / _PREVIOUS).unlink()
        shutil.rmtree(generation)

    def list_unneeded(self) -> set[Path]:
        return set(self._list_generations()) - {self.find_current(), self.find_previous()}

    def _tidy(self) -> None:
        """Remove what stopped installs left, and the generations that nothing leads to or runs from."""
        current = self.find_current()
        for generation in self.list_unneeded():
            try:
                self._remove(generation, current)
            except OSError as error:
                get_reporter().warn(f"{generation} is no longer needed, and could not be removed: {error}")
        if not self.has_environment:
            shutil.rmtree(self.base, ignore_errors=True)
            self._link.unlink(missing_ok=True)
            for name in filter(self._is_linked, {*_SWITCHED, *(entry.name for entry in self.root.iterdir())}):
                (self.root / name).unlink()
