"""Finding finished wheels, and holding each against its manifest and lock."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from vllm_kiln.base.errors import InputError, refusing
from vllm_kiln.base.redaction import redact
from vllm_kiln.records.lock import LOCK, Lock
from vllm_kiln.records.manifest import MANIFEST
from vllm_kiln.records.stored import REBUILD, find_record_prefix, read_published
from vllm_kiln.wheels.archive import find_dist_info, open_wheel, read_headers
from vllm_kiln.workflows.index.catalogue import CATALOGUE, FamilyFacts, WheelFacts
from vllm_kiln.workflows.matrix import STATE

MAX_DEPTH = 4


@dataclass(frozen=True)
class Result:
    wheel: Path
    sha256: str
    profile: str
    facts: WheelFacts
    metadata: bytes
    # The manifest and the lock, by file name.
    records: dict[str, bytes]
    # It is what a cell of a matrix stands at now.
    is_current: bool

    @property
    def is_nightly(self) -> bool:
        return bool(self.facts.commit) or Version(self.facts.version).is_prerelease


def _find_wheels(folder: Path, depth: int = MAX_DEPTH) -> Iterator[Path]:
    if (folder / CATALOGUE).exists():  # The default index lies among the default results.
        return
    for path in sorted(folder.iterdir()):
        if path.suffix == ".whl" and path.is_file():
            yield path
        elif depth and path.is_dir() and not path.name.startswith("."):
            yield from _find_wheels(path, depth - 1)


def _read_version(wheel: Path) -> str:
    with refusing(InvalidWheelFilename, f"{wheel.name} is not named as a wheel is:", REBUILD):
        version = parse_wheel_filename(wheel.name)[1]
    if not version.local:
        raise InputError(f"{wheel.name} has no local version, so installers cannot tell it from PyPI's.", REBUILD)
    return str(version)


def _describe_toolchain(lock: Lock) -> dict[str, str]:
    tools = {"ptxas": ", ".join(package.version for package in lock.assembler)} if lock.assembler else {}
    if lock.kind == "build":
        made = lock.compilation
        tools["CUTLASS"] = f"{made.cutlass.route} {made.cutlass.revision[:8]}"
        return made.toolchain.versions() | tools | {pin.name: pin.revision[:8] for pin in made.externals}
    return tools


def _read_result(wheel: Path, prefix: str) -> Result:
    manifest, lock = read_published(wheel, prefix)
    with open_wheel(wheel) as archive:
        requires_python = read_headers(archive, "METADATA").get("Requires-Python")
        metadata = archive.read(f"{find_dist_info(archive)}/METADATA")
    profile = lock.profile
    report = manifest.verification
    origin = lock.compilation.source if lock.kind == "build" else lock.release_wheel
    patches = lock.compilation.patches if lock.kind == "build" else ()
    rehearsed = manifest.rehearsal.models if manifest.rehearsal else {}
    titles = {name: profile.catalogue[name].title for name in profile.catalogue.names()}
    facts = WheelFacts(
        version=_read_version(wheel),
        size=wheel.stat().st_size,
        requires_python=requires_python and str(requires_python),
        metadata_sha256=hashlib.sha256(metadata).hexdigest(),
        title=profile.title,
        gpu=", ".join(member.gpu.sm for member in profile.members),
        cpu=profile.cpu,
        driver_cuda=str(lock.driver_cuda),
        torch_index=profile.platform.torch_index and redact(profile.platform.torch_index),
        vllm=manifest.vllm,
        commit=lock.commit,
        source=origin.sha256,
        toolchain=_describe_toolchain(lock),
        patches={patch.name: patch.sha256 for patch in patches},
        families={
            name: FamilyFacts(
                title=titles.get(name, name),
                status=family.verdict if family.verdict == "left out" else family.status,
                kernels=family.kernels,
                refused=family.refused,
            )
            for name, family in report.families.items()
        },
        features={name: feature.verdict for name, feature in report.features.items()},
        started=tuple(name for name, model in rehearsed.items() if model.started),
        comparison=manifest.comparison,
    )
    records = {name: wheel.with_name(prefix + name).read_bytes() for name in (MANIFEST, LOCK)}
    is_current = not prefix and wheel.with_name(STATE).is_file()
    return Result(wheel, manifest.wheel.sha256, profile.name, facts, metadata, records, is_current)


def read_results(paths: Sequence[Path]) -> tuple[list[Result], list[Path]]:
    """Read the distinct wheels, oldest first. List apart those in folders that have no manifest."""
    found = []
    strangers = []
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist.", "Give a wheel or a folder from `build` or `retarget`.")
        for wheel in _find_wheels(path) if path.is_dir() else [path]:
            if (prefix := find_record_prefix(wheel)) is not None:
                found.append(_read_result(wheel, prefix))
            elif wheel == path:
                raise InputError(f"{wheel} has no manifest beside it.", "Give a wheel from `build` or `retarget`.")
            else:
                strangers.append(wheel)
    if paths and not found:
        message = f"There is no wheel with a manifest in {', '.join(map(str, paths))}."
        raise InputError(message, "Run `vllm-kiln build` first, or name the folder that it wrote.")
    found.sort(key=lambda result: result.wheel.stat().st_mtime_ns)
    distinct = {result.sha256: result for result in found}
    distinct |= {result.sha256: result for result in found if result.is_current}
    return list(distinct.values()), strangers
