"""GCC, its sysroot, Python and ccache from conda-forge, with no conda installed."""

import asyncio
import itertools
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import rattler
from rattler.exceptions import SolverError

from vllm_kiln.base.errors import BuildError
from vllm_kiln.base.network import require_network
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.base.redaction import quote_login
from vllm_kiln.cache.store import Cache
from vllm_kiln.records.pins import CondaPackage
from vllm_kiln.toolchain.edits import is_conda_package_edited

SUBDIRS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}
# As a tool's last spec: the work can go on without it.
WITHOUT = ""
_REMEDY = "Check the network and VLLM_KILN_CONDA_CHANNEL, then run the same command again."


class UnsolvableError(BuildError):
    """The channel answered, and has no such packages, or none that fit together."""


def _find_channel() -> str:
    channel = os.environ.get("VLLM_KILN_CONDA_CHANNEL") or "https://conda.anaconda.org/conda-forge"
    return quote_login(channel.rstrip("/"))


def solve(cache: Cache, specs: Sequence[str], cpu: str) -> tuple[CondaPackage, ...]:
    try:
        records = asyncio.run(
            rattler.solve(
                [_find_channel()],
                specs,
                gateway=rattler.Gateway(cache_dir=cache.place("conda/repodata")),
                platforms=[rattler.Subdir(SUBDIRS[cpu]), rattler.Subdir("noarch")],
                virtual_packages=rattler.VirtualPackage.detect(),
            )
        )
    except Exception as error:  # rattler's exceptions have no common base.
        kind = UnsolvableError if isinstance(error, SolverError) else BuildError
        raise kind(f"conda-forge cannot supply {', '.join(specs)}: {error}", _REMEDY) from None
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


def _find_solution(cache: Cache, tools: Sequence[Sequence[str]], cpu: str) -> tuple[CondaPackage, ...] | None:
    for specs in itertools.product(*tools):
        # Any other failure stops the search: a bad connection must not choose the compiler.
        with suppress(UnsolvableError):
            return solve(cache, [spec for spec in specs if spec != WITHOUT], cpu)
    return None


def solve_preferring(cache: Cache, tools: Sequence[Sequence[str]], cpu: str) -> tuple[CondaPackage, ...]:
    """Solve for tools that are each a list of specs, best first. A later tool gives way before an earlier one."""
    if (packages := _find_solution(cache, tools, cpu)) is not None:
        return packages
    required = [specs for specs in tools if WITHOUT not in specs]
    lacking = [specs for specs in required if _find_solution(cache, [specs], cpu) is None]
    names = "; ".join(" or ".join(specs) for specs in lacking or required)
    cause = "has no usable build of" if lacking else "has no builds that fit together of"
    try:
        # Once more, for the solver's own account of why.
        return solve(cache, [specs[0] for specs in lacking or required], cpu)
    except UnsolvableError as error:
        raise UnsolvableError(
            f"For {SUBDIRS[cpu]}, {_find_channel()} {cause}: {names}\n{error.message.strip()}",
            "Set VLLM_KILN_CONDA_CHANNEL to a whole mirror of conda-forge, or unset it."
            + (" An x86-64 machine can also build the Arm profiles." if cpu == "aarch64" else ""),
        ) from None


def install(cache: Cache, packages: Sequence[CondaPackage], prefix: Path, cpu: str, copied: bool = False) -> None:
    """Install packages. A user's environment gets `copied` files, since an edit to a hard link reaches every other."""
    downloads = cache.place("conda/packages")
    require_network("the compilers")
    for package in packages:
        if is_conda_package_edited(unpacked := downloads / f"{package.name}-{package.version}-{package.build}"):
            get_reporter().warn(f"Files of {package.name} were edited in the cache, so they are fetched again.")
            shutil.rmtree(unpacked)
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
            f"{_find_channel()}/{package.subdir}/{package.file}",
            _find_channel(),
        )
        for package in packages
    ]
    try:
        asyncio.run(
            rattler.install(
                records,
                prefix,
                cache_dir=downloads,
                platform=rattler.Subdir(SUBDIRS[cpu]),
                execute_link_scripts=False,
                show_progress=False,
                config=rattler.Config.from_toml("allow-hard-links = false") if copied else None,
            )
        )
    except Exception as error:
        raise BuildError(f"Installing from conda-forge failed: {error}", _REMEDY) from None
