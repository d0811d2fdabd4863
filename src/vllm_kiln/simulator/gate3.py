"""Gate 3, when it is asked for: a wheel is published only if a model starts with it, and none fails."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from vllm_kiln.base.errors import GateError
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.cache.store import Cache
from vllm_kiln.records.rehearsal import Rehearsal
from vllm_kiln.simulator.models import Model, open_models
from vllm_kiln.simulator.run import Setting, rehearse, require_devices
from vllm_kiln.simulator.runtime import name_wheel_entry


def _hide_path(model: Model) -> Model:
    """Name a model by its folder alone: a manifest is published, and a path would tell of the build machine."""
    if not (path := Path(model.name)).exists():
        return model
    return replace(model, name=(path if path.is_dir() else path.parent).resolve().name)


def prepare_gate_3(cache: Cache, setting: Setting, wanted: Sequence[str | Path]) -> Callable[[Path], Rehearsal]:
    """Make the check before the wheel, so that a wrong model or profile is refused at once."""
    require_devices(setting.profile)
    models = list(map(_hide_path, open_models(wanted)))

    def check(wheel: Path) -> Rehearsal:
        report = rehearse(cache, wheel, setting, models)
        # Nightly builds would pile them up.
        with cache.locked(name_wheel_entry(wheel)) as unpacked:
            shutil.rmtree(unpacked)
        if not (report.ok and report.started):
            outcome = "was not shown to start" if report.ok else "does not start"
            raise GateError(
                f"Gate 3: the wheel {outcome} on a simulated {report.profile}, so it was not published.",
                f"It is kept for inspection at {wheel}",
                (finding for finding in report.findings if finding.severity != "note"),
            )
        for name in (name for name in report.models if name not in report.started):
            get_reporter().warn(f"It is not shown whether {name} starts. The manifest says why.")
        get_reporter().step(f"Gate 3 passed: {len(report.started)} models start")
        return report

    return check
