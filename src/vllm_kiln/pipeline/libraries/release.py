"""External projects as official wheels have them, with their PTX assembled for the target."""

import re
import shutil
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_kiln.kernels.portability import check_portability
from vllm_kiln.kernels.subject import read_wheel_libraries
from vllm_kiln.kernels.verify import Check
from vllm_kiln.native.assembling import plan_rewrite
from vllm_kiln.native.survey import Survey, survey_wheel
from vllm_kiln.pipeline.libraries.official import Changes
from vllm_kiln.pipeline.libraries.place import Place, Supply
from vllm_kiln.pipeline.workspace.folder import Workspace
from vllm_kiln.records.lock import Pinned, TakenWheel
from vllm_kiln.records.plan import Plan
from vllm_kiln.wheels.archive import find_dist_info, is_binary, open_wheel, unpack

# vLLM's Rust programs, which are decided like a project.
RUST = "rust"
_THIRD_PARTY = "vllm/third_party"
_EXTERNAL = re.compile(rf"({_THIRD_PARTY}/[^/]+|vllm/vllm_flash_attn)/")
_TOP = re.compile(rf"(?:{_THIRD_PARTY}|vllm)/([^/]+)")


def find_owner(member: str, projects: Iterable[str]) -> str | None:
    """Find the project that a wheel's file belongs to. Each has its name in its folder's or its library's."""
    if not (top := _TOP.match(member)) or top[1].endswith(".py"):
        return None
    if top[1] == "vllm-rs" or top[1].startswith("_rust_"):
        return RUST
    squashed = top[1].replace("_", "").lower()
    owners = (name for name in projects if name != RUST and name.replace("_", "").lower() in squashed)
    return max(owners, key=len, default=None)


@dataclass(frozen=True)
class Share:
    """This is an official wheel, and the projects that are taken from it."""

    wheel: Path
    projects: tuple[str, ...]
    # Of main. A release's wheel has none.
    commit: str = ""
    # It is the wheel that the source is held against, and also gives the files that are no project's.
    is_base: bool = False

    def pin(self) -> TakenWheel:
        return TakenWheel(**dict(Pinned.of(self.wheel)), commit=self.commit, projects=self.projects)


@dataclass(frozen=True)
class FromWheels(Place):
    shares: tuple[Share, ...]
    # Every project that this source or the base wheel's declares.
    declared: tuple[str, ...] = ()
    # How the source differs from the base wheel's, if that could be looked at.
    changes: Changes | None = None

    def _is_taken(self, share: Share, member: str) -> bool:
        if owner := find_owner(member, self.declared):
            return owner in share.projects
        if is_binary(member):
            # One of vLLM's own that the plan lacks may be one that this source no longer has.
            return share.is_base and not (
                self.changes and "CMakeLists.txt" in self.changes.files and member.count("/") == 1
            )
        # Unless the wheel's own source is known, the externals are told by their folders.
        return share.is_base and bool((self.changes and self.changes.knows_release) or _EXTERNAL.match(member))

    def _find_deepgemm(self, space: Workspace) -> tuple[Path, Path] | None:
        """Find the wheel with DeepGEMM's headers, which one of vLLM's units for 10.x includes, and their folder."""
        wheel = next((share.wheel for share in self.shares if "deepgemm" in share.projects), None)
        is_needed = "sm100_fused" in space.target.profile.families
        return (wheel, space.root / "headers" / wheel.stem.replace("+", ".")) if wheel and is_needed else None

    def lay_out(self, space: Workspace) -> None:
        if found := self._find_deepgemm(space):
            with open_wheel(found[0]) as wheel:
                names = (name for name in wheel.namelist() if name.startswith(f"{_THIRD_PARTY}/deep_gemm/include/"))
                unpack(wheel, names, found[1])

    def get_cmake_settings(self, space: Workspace) -> dict[str, object]:
        return {"deepgemm_SOURCE_DIR": found[1] / _THIRD_PARTY} if (found := self._find_deepgemm(space)) else {}

    def _survey(self, share: Share, space: Workspace, plan: Plan, check: Check) -> Survey:
        # Apart from the staging folder, since every wheel has libraries of the same names.
        shutil.rmtree(scratch := space.staging / "unpacked", ignore_errors=True)
        compiled = {unit.library for unit in plan.units}
        wheel = read_wheel_libraries(
            share.wheel, scratch, lambda name: self._is_taken(share, name) and Path(name).name not in compiled
        )
        libraries = []
        for library in wheel.libraries:
            (file := space.staging / library.name).parent.mkdir(parents=True, exist_ok=True)
            libraries.append(replace(library, file=library.file.rename(file)))
        shutil.rmtree(scratch, ignore_errors=True)
        return survey_wheel(replace(wheel, libraries=tuple(libraries)), check, compiled)

    def stage_libraries(self, space: Workspace, plan: Plan, check: Check) -> Supply:
        surveys = [self._survey(share, space, plan, check) for share in self.shares]
        taken = [library for survey in surveys for library in survey.taken]
        rewrite = plan_rewrite(space.cache, taken, check.profile, check.driver, space.left_out)
        return Supply(
            {name: origin for survey in surveys for name, origin in survey.find_origins(rewrite).items()},
            [family for survey in surveys for family in survey.report.families],
            rewrite,
            tuple(name for survey in surveys for name in survey.dropped),
            (*(fault for survey in surveys for fault in survey.faults), *check_portability(taken)),
        )

    def stage_files(self, space: Workspace, present: Collection[str]) -> None:
        for share in self.shares:
            with open_wheel(share.wheel) as wheel:
                info = find_dist_info(wheel)
                rest = (name for name in wheel.namelist() if not (name in present or name.startswith(info)))
                unpack(
                    wheel, (name for name in rest if not is_binary(name) and self._is_taken(share, name)), space.staging
                )
