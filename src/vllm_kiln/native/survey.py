"""What an official wheel offers one profile: the libraries to take, and what assembling their PTX will not mend."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from vllm_kiln.base.findings import Finding
from vllm_kiln.cache.store import Cache
from vllm_kiln.kernels.elf import Library
from vllm_kiln.kernels.subject import Subject, require_sound_files
from vllm_kiln.kernels.verify import Check, verify
from vllm_kiln.native.assembling import plan_rewrite
from vllm_kiln.native.rewrite import Rewrite, is_wanted
from vllm_kiln.policy.parts import LeftOut
from vllm_kiln.records.manifest import Origin
from vllm_kiln.records.report import Report

# The findings that assembling takes away.
_MENDED = ("ptx-too-new", "ptx-jit")


@dataclass(frozen=True)
class Survey:
    check: Check
    taken: Sequence[Library]
    # Those that are for other GPUs, by name.
    dropped: tuple[str, ...]
    report: Report

    @property
    def faults(self) -> list[Finding]:
        errors = (finding for finding in self.report.findings if finding.severity == "error")
        return [finding for finding in errors if finding.id not in _MENDED]

    def plan_rewrite(self, cache: Cache, left_out: LeftOut) -> Rewrite:
        return plan_rewrite(cache, self.taken, self.check.profile, self.check.driver, left_out)

    def find_origins(self, rewrite: Rewrite) -> dict[str, Origin]:
        assembled = {edit.library.name: Origin.RELEASE_ASSEMBLED for edit in rewrite.assemblies}
        return {library.name: Origin.RELEASE for library in self.taken} | assembled


def survey_wheel(wheel: Subject, check: Check, compiled: Collection[str] | None = None) -> Survey:
    """Judge an unpacked wheel, and delete the libraries that are not taken from it.

    A build names the files that it has `compiled` itself. Only what the others hold is then judged, and not whether
    the wheel is whole.
    """
    require_sound_files(wheel)
    offered = [library for library in wheel.libraries if library.file.name not in (compiled or ())]
    taken = tuple(library for library in offered if is_wanted(library, check.profile))
    part = Subject(wheel.name, taken, torch=wheel.torch, patches=wheel.patches, left_out=wheel.left_out)
    check = replace(check, strict=True, inherited=True, python=None)
    report = verify(wheel if compiled is None else part, check)
    for library in wheel.libraries:
        if library not in taken:
            library.file.unlink()
    return Survey(check, taken, tuple(library.name for library in offered if library not in taken), report)
