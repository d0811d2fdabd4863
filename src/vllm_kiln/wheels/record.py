"""Holding a wheel's files, packed or installed, against its RECORD."""

import base64
import csv
import hashlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from vllm_kiln.wheels.contents import Files

_ALGORITHMS = ("sha256", "sha384", "sha512")


class Fault(NamedTuple):
    text: str
    # An installed file has other content, as when it was patched on purpose.
    edited: bool = False


def hash_for_record(blocks: Iterable[bytes], algorithm: str = "sha256") -> str:
    digest = hashlib.new(algorithm)
    for block in blocks:
        digest.update(block)
    return f"{algorithm}={base64.urlsafe_b64encode(digest.digest()).decode().rstrip('=')}"


def read_hashes(files: Files) -> dict[str, str]:
    """Read what the RECORD says of each file."""
    rows = csv.reader(files.text(f"{files.info}/RECORD").decode(errors="replace").splitlines())
    return {row[0]: "".join(row[1:2]) for row in rows if row and not row[0].endswith("/")}


def find_record_faults(files: Files) -> Iterator[Fault]:
    record = f"{files.info}/RECORD"
    if record not in files.names:
        # Conda and Debian install with none.
        yield from () if files.is_installed else [Fault("there is no RECORD")]
        return
    try:
        hashes = read_hashes(files)
    except csv.Error as error:
        yield Fault(f"the RECORD cannot be read ({error})")
        return
    if files.is_installed:
        # An installer also lists bytecode, with no hash, and scripts, which lie elsewhere.
        hashes = {name: text for name, text in hashes.items() if text and name.split("/")[0] in ("vllm", files.info)}
    # RECORD's signatures have its name as their stem.
    for name in sorted(name for name in {*hashes, *files.names} if not name.startswith(record)):
        algorithm = hashes.get(name, "").partition("=")[0]
        if name not in files.names:
            yield Fault(f"{name} is in the RECORD and not in the {'environment' if files.is_installed else 'wheel'}")
        elif name not in hashes:
            yield from (() if files.is_installed else [Fault(f"{name} does not match the RECORD, which lacks it")])
        elif algorithm not in _ALGORITHMS or hash_for_record(files.blocks(name), algorithm) != hashes[name]:
            yield Fault(f"{name} does not match the RECORD", edited=files.is_installed)
