"""Finding installed files that are not as their packages have them.

uv and rattler unpack a package once, and trust that copy ever after. An edit reaches it through any hard link.
"""

import csv
import json
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from vllm_kiln.base.files import hash_file
from vllm_kiln.wheels.contents import read_blocks
from vllm_kiln.wheels.record import hash_for_record


def find_installed_records(folder: Path) -> dict[Path, int]:
    """Find each RECORD of an environment or a folder of packages, with the time at which it was put there."""
    patterns = ("*.dist-info/RECORD", "lib/python3*/site-packages/*.dist-info/RECORD")
    return {record: record.stat().st_ctime_ns for pattern in patterns for record in folder.glob(pattern)}


def find_edited_packages(records: Collection[Path]) -> list[str]:
    # Packages can share a file, and the last to be installed wins.
    owners: defaultdict[Path, dict[str, str]] = defaultdict(dict)
    for record in records:
        for name, digest, *_ in filter(None, csv.reader(record.read_text("utf-8").splitlines())):
            if digest.startswith("sha256="):
                owners[record.parent.parent / name][digest.rstrip("=")] = record.parent.name.partition("-")[0]
    edited = (file for file in owners if file.is_file() and hash_for_record(read_blocks(file)) not in owners[file])
    return sorted({package for file in edited for package in owners[file].values()})


def is_conda_package_edited(unpacked: Path) -> bool:
    listing = unpacked / "info/paths.json"
    paths = json.loads(listing.read_bytes())["paths"] if listing.is_file() else ()
    files = ((unpacked / path["_path"], path.get("sha256")) for path in paths if path["path_type"] == "hardlink")
    return any(digest and not (file.is_file() and hash_file(file) == digest) for file, digest in files)
