"""FlashInfer's kernels in an environment: prebuilt ones from its index, and the modules that were compiled ahead."""

import re
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path

from packaging.version import Version

from vllm_kiln.base.errors import BuildError
from vllm_kiln.base.files import replacing
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.base.redaction import quote_login
from vllm_kiln.base.values import Minor
from vllm_kiln.host.environment import Environment
from vllm_kiln.policy.arch import Arch, Status
from vllm_kiln.serve.installer import Installer, write_rows
from vllm_kiln.serve.packages import Package, read_packages
from vllm_kiln.toolchain import pypi
from vllm_kiln.wheels.contents import read_blocks
from vllm_kiln.wheels.record import hash_for_record

INDEX = "https://flashinfer.ai/whl"
PACKAGE = "flashinfer-python"
# A module is compiled against these too.
INTERFACES = ("torch", "apache-tvm-ffi")
_PREBUILT = "flashinfer-jit-cache"
_CUBINS = "flashinfer-cubin"
# Where FlashInfer looks for built modules. Older releases look only in the second, if it exists.
_MODULES = ("flashinfer/data/aot/", "flashinfer_jit_cache/")


def is_prebuilt(name: str) -> bool:
    return name == _CUBINS or name.startswith(_PREBUILT)


def _list_arch_packages(prebuilt: Package, gpus: Sequence[Arch]) -> list[str]:
    """List the packages for these GPUs. Newer releases have one for each arch, which the first package only names."""
    matches = ((re.fullmatch(rf"{_PREBUILT}-sm(\d+[af]?)", need.name), need) for need in prebuilt.requires)
    offered = {Arch.parse(f"sm_{match[1]}"): f"{need.name}{need.specifier}" for match, need in matches if match}
    usable = ([arch for arch in offered if arch.rate_sass_on(gpu) != Status.ABSENT] for gpu in gpus)
    return [offered[max(archs)] for archs in usable if archs]


def remove_stale_prebuilt(installer: Installer, cuda: Minor | None, chosen: Collection[str]) -> None:
    """Remove the kernels of another FlashInfer, which it would refuse, or run in the place of its own source's."""
    packages = installer.read_packages()
    if not (flashinfer := packages.get(PACKAGE)):
        return

    def is_stale(package: Package) -> bool:
        version = Version(package.version)
        is_other_cuda = cuda and re.match(r"cu\d", version.local or "") and f"cu{cuda.major}" not in str(version)
        is_other_source = package.name != _CUBINS and flashinfer.direct_url and PACKAGE in installer.origins
        return bool(version.public != Version(flashinfer.version).public or is_other_cuda or is_other_source)

    installer.remove(
        [name for name in packages if is_prebuilt(name) and name not in chosen and is_stale(packages[name])]
    )


def install_prebuilt(installer: Installer, cuda: Minor, gpus: Sequence[Arch], index: str) -> None:
    """Install the prebuilt kernels. They only save time, so an index that lacks them is no error."""
    flashinfer = installer.read_packages()[PACKAGE]
    version = Version(flashinfer.version).public
    # An older minor's kernels serve too, and FlashInfer does not build for each.
    labels = [f"cu{cuda.major}{minor}" for minor in dict.fromkeys((cuda.minor, 0))]

    def install(folder: str, *wanted: str) -> bool:
        where = f"--default-index={quote_login(index.rstrip('/'))}/{folder}"
        try:
            installer.install("--no-deps", *wanted, index=(where,), failure="Installing FlashInfer's kernels failed")
        except pypi.UnsatisfiableError:
            return False
        return True

    get_reporter().step(f"Asking {index} for FlashInfer's prebuilt kernels")
    try:
        # A FlashInfer from git may have other kernels than the release of its version.
        if flashinfer.direct_url:
            is_whole = install("", f"{_CUBINS}=={version}")
        elif label := next((label for label in labels if install(label, f"{_PREBUILT}=={version}+{label}")), None):
            providers = _list_arch_packages(installer.read_packages()[_PREBUILT], gpus)
            is_whole = all([install("", f"{_CUBINS}=={version}"), not providers or install(label, *providers)])
        else:
            get_reporter().warn(f"{index} has no {_PREBUILT} {version} for CUDA {cuda}.")
            return
    except pypi.DiskFullError:
        raise
    except BuildError:
        get_reporter().warn(f"FlashInfer's prebuilt kernels could not be fetched from {index}.")
        return
    if not is_whole:
        get_reporter().warn(f"{index} lacks some of the prebuilt kernels of FlashInfer {version}.")


def add_module(environment: Environment, library: Path, destination: Path) -> None:
    """List the module in RECORD, so that an upgrade of FlashInfer, which would load it unchecked, removes it."""
    package = read_packages(environment)[PACKAGE]
    name = str(destination.resolve().relative_to(package.info.parent.resolve()))
    with replacing(destination) as partial:
        shutil.copy(library, partial)
    row = (name, hash_for_record(read_blocks(destination)), destination.stat().st_size)
    write_rows(package, [*(other for other in package.rows if other[0] != name), row])


def remove_modules(environment: Environment) -> None:
    """Remove the modules that were compiled ahead. FlashInfer knows them by name alone, whatever GPU they are for."""
    package = read_packages(environment).get(PACKAGE)
    if package and (modules := [row for row in package.rows if row[0].startswith(_MODULES)]):
        for name, *_ in modules:
            (package.info.parent / name).unlink(missing_ok=True)
        write_rows(package, (row for row in package.rows if row not in modules))
