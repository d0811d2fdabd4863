"""The last stages, which a build and a retarget share: pack, gate 2, compare, gate 3, publish."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from vllm_kiln.base.files import hash_text
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.kernels.verify import Check
from vllm_kiln.pipeline.finish.deliver import deliver
from vllm_kiln.pipeline.finish.gate2 import SourceFiles, check_wheel
from vllm_kiln.pipeline.finish.sbom import write_sbom
from vllm_kiln.pipeline.libraries.place import Supply
from vllm_kiln.records.comparison import Comparison
from vllm_kiln.records.lock import LOCK, Lock, Pinned
from vllm_kiln.records.manifest import Manifest, Origin, Reused, UnitCost
from vllm_kiln.records.plan import Plan
from vllm_kiln.records.rehearsal import Rehearsal
from vllm_kiln.wheels.archive import is_binary
from vllm_kiln.wheels.pack import find_info_folder, list_files, pack_files

Gate3 = Callable[[Path], Rehearsal]


class Published(NamedTuple):
    """This wheel has passed gate 2. Its lock and its manifest lie beside it."""

    wheel: Path
    manifest: Manifest


class Built(NamedTuple):
    """This is what a build knows of its wheel. A retarget has none of it."""

    plan: Plan | None = None
    files: SourceFiles | None = None
    units: Sequence[UnitCost] = ()
    reused: Reused | None = None
    compare: Callable[[Path], Comparison] | None = None
    # A wheel of ours whose members serve, as they are, for the files that have not changed.
    compressed: Path | None = None


def _publish(wheel: Path, lock: Lock, manifest: Manifest, out: Path) -> Published:
    published = deliver(wheel, lock, manifest, out)
    wheel.unlink()
    return Published(published, manifest)


def finish(
    tree: Path, name: str, lock: Lock, check: Check, supply: Supply, out: Path, gate3: Gate3 | None, built: Built
) -> Published:
    """Pack `tree` and the source's files as a wheel of this name, and publish that in `out` if it passes."""
    get_reporter().step("Packing the wheel")
    (find_info_folder(tree) / LOCK).write_text(lock.text(), encoding="utf-8")
    write_sbom(lock, find_info_folder(tree))
    own = Origin.EARLIER_BUILD if built.reused else Origin.COMPILED
    files = {**(built.files.present if built.files else {}), **list_files(tree)}
    libraries = sorted(filter(is_binary, files))
    origins = {library: supply.origins.get(library, own) for library in libraries}
    pack_files(files, find_info_folder(tree).name, wheel := tree.with_name(name), built.compressed)
    shutil.rmtree(tree)
    report = check_wheel(wheel, check, built.plan, built.files)
    get_reporter().step(f"Gate 2 passed: {sum(family.kernels for family in report.families.values())} kernels")
    manifest = Manifest(
        wheel=Pinned.of(wheel),
        size=wheel.stat().st_size,
        lock_sha256=hash_text(lock.text()),
        profile=lock.profile.name,
        vllm=lock.vllm,
        origins=origins,
        left_out=supply.dropped,
        verification=report,
        units=tuple(built.units),
        reused=built.reused,
        comparison=built.compare(wheel) if built.compare else None,
        rehearsal=gate3(wheel) if gate3 else None,
    )
    return _publish(wheel, lock, manifest, out)


def publish_again(kept: Path, lock: Lock, manifest: Manifest, out: Path, gate3: Gate3 | None) -> Published:
    """Publish the very wheel that an earlier build has made of the same inputs, and that has passed gate 2 then."""
    get_reporter().step("No input has changed, so the earlier wheel is published again")
    wheel = kept.replace(kept.with_name(manifest.wheel.name))
    origins = {
        library: Origin.EARLIER_BUILD if origin == Origin.COMPILED else origin
        for library, origin in manifest.origins.items()
    }
    update = {"origins": origins, "units": (), "comparison": None, "rehearsal": gate3(wheel) if gate3 else None}
    return _publish(wheel, lock, manifest.model_copy(update=update), out)
