"""The external projects as the official wheel has them, with their PTX assembled for the target."""

import re
import shutil
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from vllm_kiln.kernels.portability import check_portability
from vllm_kiln.kernels.subject import read_wheel
from vllm_kiln.kernels.verify import Check
from vllm_kiln.native.survey import survey_wheel
from vllm_kiln.pipeline.libraries.place import Place, Supply
from vllm_kiln.pipeline.workspace.folder import Workspace
from vllm_kiln.records.plan import Plan
from vllm_kiln.wheels.archive import find_dist_info, open_wheel, unpack

_THIRD_PARTY = "vllm/third_party"
_EXTERNAL = re.compile(rf"({_THIRD_PARTY}/[^/]+|vllm/vllm_flash_attn)/")


@dataclass(frozen=True, kw_only=True)
class FromRelease(Place):
    route = "release"

    wheel: Path = field()

    def _find_headers(self, space: Workspace) -> Path | None:
        """Find a folder for the wheel's copy of DeepGEMM's headers, which one of vLLM's units for 10.x includes."""
        return space.root / "headers" / self.wheel.stem if "sm100_fused" in space.target.profile.families else None

    def lay_out(self, space: Workspace) -> None:
        if headers := self._find_headers(space):
            with open_wheel(self.wheel) as wheel:
                names = (name for name in wheel.namelist() if name.startswith(f"{_THIRD_PARTY}/deep_gemm/include/"))
                unpack(wheel, names, headers)

    def get_cmake_settings(self, space: Workspace) -> dict[str, object]:
        return {"deepgemm_SOURCE_DIR": headers / _THIRD_PARTY} if (headers := self._find_headers(space)) else {}

    def stage_libraries(self, space: Workspace, plan: Plan, check: Check) -> Supply:
        survey = survey_wheel(read_wheel(self.wheel, space.staging), check, {unit.library for unit in plan.units})
        for info in space.staging.glob("*.dist-info"):
            shutil.rmtree(info)
        rewrite = survey.plan_rewrite(space.cache, space.left_out)
        faults = (*survey.faults, *check_portability(survey.taken))
        return Supply(survey.find_origins(rewrite), list(survey.report.families), rewrite, survey.dropped, faults)

    def stage_files(self, space: Workspace, present: Collection[str]) -> None:
        # Unless the wheel's own source is known, the externals are told by their folders.
        knows_release = self.changes and self.changes.knows_release
        with open_wheel(self.wheel) as wheel:
            info = find_dist_info(wheel)
            rest = (name for name in wheel.namelist() if name not in present and not name.startswith(info))
            unpack(wheel, (name for name in rest if knows_release or _EXTERNAL.match(name)), space.staging)
