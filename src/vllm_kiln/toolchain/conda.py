"""GCC, its sysroot, Python and ccache from conda-forge, with no conda installed."""

import asyncio
import os
from collections.abc import Sequence
from pathlib import Path

import rattler

from vllm_kiln.cache import Cache
from vllm_kiln.errors import BuildError
from vllm_kiln.model import Frozen
from vllm_kiln.process import redact

SUBDIRS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}
_REMEDY = "Check the network and VLLM_KILN_CONDA_CHANNEL, then run the same command again."


class CondaPackage(Frozen):
    name: str
    version: str
    build: str
    subdir: str
    file: str
    sha256: str


def _channel() -> str:
    return (os.environ.get("VLLM_KILN_CONDA_CHANNEL") or "https://conda.anaconda.org/conda-forge").rstrip("/")


def solve(cache: Cache, specs: Sequence[str], cpu: str) -> tuple[CondaPackage, ...]:
    try:
        records = asyncio.run(
            rattler.solve(
                [_channel()],
                specs,
                gateway=rattler.Gateway(cache_dir=cache.root / "conda/repodata"),
                platforms=[rattler.Subdir(SUBDIRS[cpu]), rattler.Subdir("noarch")],
                virtual_packages=rattler.VirtualPackage.detect(),
            )
        )
    except Exception as error:  # rattler's exceptions have no common base.
        raise BuildError(redact(f"conda-forge cannot supply {', '.join(specs)}: {error}"), _REMEDY) from None
    packages = (
        CondaPackage(
            name=record.name.normalized,
            version=str(record.version),
            build=str(record.build),
            subdir=str(record.subdir),
            file=record.file_name,
            sha256=(record.sha256 or b"").hex(),
        )
        for record in records
    )
    return tuple(sorted(packages, key=lambda package: package.name))


def install(cache: Cache, packages: Sequence[CondaPackage], prefix: Path, cpu: str) -> None:
    cache.require_network("the compilers")
    records = [
        rattler.RepoDataRecord(
            rattler.PackageRecord(
                package.name,
                package.version,
                rattler.BuildString(package.build),
                0,
                package.subdir,
                sha256=bytes.fromhex(package.sha256),
            ),
            package.file,
            f"{_channel()}/{package.subdir}/{package.file}",
            _channel(),
        )
        for package in packages
    ]
    try:
        asyncio.run(
            rattler.install(
                records,
                prefix,
                cache_dir=cache.root / "conda/packages",
                platform=rattler.Subdir(SUBDIRS[cpu]),
                execute_link_scripts=False,
                show_progress=False,
            )
        )
    except Exception as error:
        raise BuildError(redact(f"Installing from conda-forge failed: {error}"), _REMEDY) from None
