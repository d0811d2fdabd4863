"""Putting what a build has made into a developer's checkout, where vLLM looks for it and git does not show it."""

import filecmp
import json
import os
import re
import shutil
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.files import replacing, write_atomically
from vllm_kiln.base.findings import sample
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.host.git import run_git
from vllm_kiln.wheels.archive import is_binary

_HEADING = b"# Made by `vllm-kiln install --editable`."


def _describe(file: Path) -> list[int] | None:
    status = file.lstat() if os.path.lexists(file) else None
    return status and [status.st_size, status.st_mtime_ns]


@dataclass(frozen=True)
class Checkout:
    root: Path

    def __post_init__(self) -> None:
        if not (self.root / ".git").exists():
            remedy = "Give --editable the top folder of a clone of vLLM. For any other source, use `build`."
            raise InputError(f"{self.root} is not a git checkout.", remedy)
        if "\n" in str(self.root):
            raise InputError(f"{self.root!r} has a line break, which Python's path cannot hold.", "Rename that folder.")
        # Now, and not after the compile: git itself says if it distrusts the folder's owner, as in a container.
        run_git("rev-parse", "--git-dir", cwd=self.root)

    def _locate(self, name: str) -> Path:
        return self.root / run_git("rev-parse", "--git-path", name, cwd=self.root).strip()

    @cached_property
    def _notes(self) -> Path:
        """This folder is in git's own, so it goes with the checkout."""
        return self._locate("vllm-kiln")

    def _list(self, *options: str) -> set[str]:
        return set(filter(None, run_git("ls-files", "-z", *options, "--", "vllm", cwd=self.root).split("\0")))

    def _read_placed(self) -> tuple[str, dict[str, list[int]]]:
        """Read the profile of the last run, and the files that it placed. Without a sound note, none is ours."""
        try:
            note = json.loads((self._notes / "placed.json").read_bytes())
            return str(note["profile"]), dict(note["files"])
        except (OSError, ValueError, LookupError, TypeError):
            return "", {}

    def _exclude(self, names: Collection[str]) -> None:
        """Have git ignore those of the files that vLLM's .gitignore does not name."""
        patterns = [os.fsencode("/" + re.sub(r"([\\*?\[ ])", r"\\\1", name)) for name in sorted(names)]
        file = self._locate("info/exclude")
        file.parent.mkdir(exist_ok=True)
        with file.open("ab") as stream:
            stream.write(b"\n".join([b"", _HEADING, *patterns, b""]))

    def _set_aside(self, names: Collection[str]) -> None:
        folder = self._notes / time.strftime("saved-%Y%m%d-%H%M%S")
        for name in sorted(names):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(self.root / name, folder / name)
        listed = ", ".join(sample(sorted(names)))
        get_reporter().warn(f"Files that vllm-kiln did not write were in the way ({listed}). They are now in {folder}")

    def place(self, made: Mapping[str, Path], profile: str) -> list[str]:
        """Write the files that differ, and name them. Nothing that git tracks changes, and nothing is lost."""
        tracked = self._list("--cached")
        made = {name: file for name, file in made.items() if name not in tracked}
        earlier_profile, placed = self._read_placed()
        if earlier_profile not in ("", profile):
            get_reporter().warn(f"The checkout's libraries were for {earlier_profile}, and are now for {profile}.")
        ours = {name for name, facts in placed.items() if name not in tracked and _describe(self.root / name) == facts}
        folders = {str(folder) for name in made for folder in Path(name).parents[:-1]}
        # vLLM's own editable install links a folder to flash-attention's source, which must not be written to.
        if links := {folder for folder in folders - tracked if (self.root / folder).is_symlink()}:
            self._set_aside({link for link in links if not any(link.startswith(f"{other}/") for other in links)})
        changed = [
            name
            for name, file in made.items()
            if not (self.root / name).is_file() or not filecmp.cmp(file, self.root / name, shallow=False)
        ]
        # git would not list what lies in another repository, such as a clone of DeepGEMM.
        present = {name for name in changed if os.path.lexists(self.root / name)}
        # A library of another build would be loaded with ours, or in their place.
        strangers = {name for name in self._list("--others", "--ignored", "--exclude-standard") if is_binary(name)}
        if in_the_way := (present | (strangers - made.keys())) - ours:
            self._set_aside(in_the_way)
        for name in ours - made.keys():
            (self.root / name).unlink()
        try:
            for name in changed:
                # By a rename, since a running server has the old library mapped.
                with replacing(self.root / name) as partial:
                    shutil.move(made[name], partial)
        finally:
            written = {name: facts for name in made if (facts := _describe(self.root / name))}
            write_atomically(self._notes / "placed.json", json.dumps({"profile": profile, "files": written}))
            if shown := made.keys() & self._list("--others", "--exclude-standard"):
                self._exclude(shown)
        return sorted(changed)
