"""What a wheel says about the environment that it needs."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

from vllm_kiln.base.errors import InputError, refusing
from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.base.values import Minor
from vllm_kiln.gpus.target import make_pytorch_index_url
from vllm_kiln.policy.releases import find_release
from vllm_kiln.records.lock import BuildLock, Lock
from vllm_kiln.records.pins import ToolchainPins
from vllm_kiln.records.stored import read_carried_lock
from vllm_kiln.wheels.archive import open_wheel, read_headers


@dataclass(frozen=True)
class WheelNeeds:
    path: Path
    version: Version
    requires_python: SpecifierSet
    # The one Python that it loads in, unless it uses the stable ABI.
    only_python: Minor | None
    requires: tuple[Requirement, ...]
    extras: frozenset[str]
    lock: Lock | None

    @property
    def toolchain(self) -> ToolchainPins | None:
        """This is known of a wheel that vllm-kiln compiled."""
        return self.lock.compilation.toolchain if isinstance(self.lock, BuildLock) else None

    @property
    def pypi_cuda(self) -> Minor | None:
        """This is the CUDA of the torch that PyPI has for this release."""
        with suppress(InputError):
            return find_release(self.version).cuda
        return None

    @property
    def cuda(self) -> Minor | None:
        if self.toolchain:
            return self.toolchain.cuda
        label = re.search(r"\bcu(\d\d)(\d)\b", self.version.local or "")
        return Minor(int(label[1]), int(label[2])) if label else self.pypi_cuda

    @property
    def torch_index(self) -> str | None:
        """This is PyTorch's own index, for a wheel of another CUDA major than PyPI's torch."""
        if self.cuda and self.pypi_cuda and self.cuda.major != self.pypi_cuda.major:
            return make_pytorch_index_url(self.cuda)
        return None


def read_wheel_needs(path: Path) -> WheelNeeds:
    with open_wheel(path) as archive:
        metadata = read_headers(archive, "METADATA")
    message = f"The name or the METADATA of {path} is not a wheel's:"
    with refusing(ValueError, message, "Give it back the name that it was built with, or download it again."):
        _, version, _, tags = parse_wheel_filename(path.name)
        requires = tuple(Requirement(str(line)) for line in metadata.get_all("Requires-Dist", []))
        requires_python = SpecifierSet(str(metadata.get("Requires-Python", "")))
    lock = read_carried_lock(path)
    if not any(tag.platform == "any" or tag.platform.endswith(get_host_cpu()) for tag in tags):
        raise InputError(
            f"{path.name} is not for this machine's {get_host_cpu()} CPU.",
            "Copy it to the machine that will serve, and run `vllm-kiln install` there.",
        )
    abi = re.fullmatch(r"cp3(\d+)", next(iter(tags)).abi)
    only_python = Minor(3, int(abi[1])) if abi else None
    extras = frozenset(canonicalize_name(str(extra)) for extra in metadata.get_all("Provides-Extra", []))
    return WheelNeeds(path.absolute(), version, requires_python, only_python, requires, extras, lock)
