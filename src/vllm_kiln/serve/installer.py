"""uv at work on one environment, with a note of the index that each package came from."""

import csv
import io
import tomllib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from vllm_kiln.base.files import write_atomically
from vllm_kiln.cache.store import Cache
from vllm_kiln.host.environment import Environment
from vllm_kiln.serve.packages import Package, read_packages
from vllm_kiln.toolchain import pypi
from vllm_kiln.toolchain.edits import find_installed_records

# A table of `[[packages]]` in a pylock.toml.
Entry = dict[str, Any]


def write_rows(package: Package, rows: Iterable[Sequence[object]]) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    write_atomically(package.info / "RECORD", text.getvalue())


@dataclass(frozen=True)
class Installer:
    cache: Cache
    environment: Environment
    # For each package that it has installed, the options that chose the index.
    origins: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def read_packages(self) -> dict[str, Package]:
        return read_packages(self.environment)

    def install(self, *arguments: str | Path, index: tuple[str, ...] = (), failure: str) -> None:
        prefix = self.environment.prefix
        before = find_installed_records(prefix).items()
        pypi.pip_install(self.cache, prefix, "--python", self.environment.python, *index, *arguments, failure=failure)
        for record, _ in find_installed_records(prefix).items() - before:
            self.origins[canonicalize_name(record.parent.stem.rpartition("-")[0])] = index

    def remove(self, names: Collection[str]) -> None:
        """Remove those that are installed, but no file that another package has too."""
        packages = self.read_packages() if names else {}
        if not (leaving := [name for name in names if name in packages]):
            return
        staying = {row[0] for package in packages.values() if package.name not in leaving for row in package.rows}
        for name in leaving:
            write_rows(packages[name], (row for row in packages[name].rows if row[0] not in staying))
        arguments = ("pip", "uninstall", f"--python={self.environment.python}", *leaving)
        pypi.run_uv(self.cache, *arguments, failure=f"Removing {', '.join(leaving)} failed")

    def resolve(self, requirements: Sequence[str], *options: str, failure: str) -> str:
        """Have uv pin these requirements alone, without what they need."""
        with pypi.writing_list(requirements) as listing:
            arguments = (f"--python={self.environment.python}", "--no-deps", "--no-header", "--no-annotate", *options)
            return pypi.run_uv(self.cache, "pip", "compile", *arguments, listing, failure=failure)

    def look_up(self, requirements: Sequence[str], *options: str, failure: str) -> list[Entry]:
        """Find the files of these packages. If the index answers and lacks one, find none."""
        try:
            text = self.resolve(requirements, "--format=pylock.toml", *options, failure=failure)
        except pypi.UnsatisfiableError:
            return []
        return list(tomllib.loads(text).get("packages", ()))
