"""Gate 2's check that the wheel has the files of its source."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from vllm_kiln.base.findings import Finding, sample
from vllm_kiln.wheels.archive import open_wheel


@dataclass(frozen=True)
class SourceFiles:
    # Each file of the patched source's package, by its name in the wheel.
    present: Mapping[str, Path]
    # Those that the official wheel's source has, and this one has not.
    deleted: frozenset[str] = frozenset()


def source_findings(wheel: Path, files: SourceFiles) -> Iterator[Finding]:
    with open_wheel(wheel) as archive:
        packed = set(archive.namelist())
        shared = packed & files.present.keys()
        faults = {
            "lacks files of the source": files.present.keys() - packed,
            "has files that the source has deleted": packed & files.deleted,
            "has files with other content than the source's": {
                name for name in shared if archive.read(name) != files.present[name].read_bytes()
            },
        }
    for fault, names in faults.items():
        if names:
            remedy = "If a patch or the source's setup.py does that, correct it. Otherwise, please report it."
            yield Finding.error("differs-from-source", f"The wheel {fault}.", remedy, sample(sorted(names)))
