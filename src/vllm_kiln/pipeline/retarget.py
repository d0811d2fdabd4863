"""An existing wheel made native for one GPU, with no C++ compiled."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from vllm_kiln.base.errors import GateError, InputError, refusing
from vllm_kiln.base.files import require_disk
from vllm_kiln.base.findings import sample
from vllm_kiln.base.values import Minor
from vllm_kiln.cache.checksums import is_sound, record_checksum
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.host.machine import Capacity
from vllm_kiln.kernels.subject import read_wheel
from vllm_kiln.kernels.verify import Check, suggest_build
from vllm_kiln.models.architectures import read_model_code
from vllm_kiln.models.fit import choose_left_out, find_needed
from vllm_kiln.models.hub import read_models
from vllm_kiln.native.assembler import warn_of_ptxas
from vllm_kiln.native.assembling import apply_rewrite
from vllm_kiln.native.survey import survey_wheel
from vllm_kiln.pipeline.finish.deliver import require_writable
from vllm_kiln.pipeline.finish.stage import Built, Published, finish
from vllm_kiln.pipeline.libraries.place import Supply
from vllm_kiln.records.lock import Pinned, RetargetLock, read_commit_label
from vllm_kiln.simulator.gate3 import prepare_gate_3
from vllm_kiln.simulator.run import Setting
from vllm_kiln.wheels.pack import COMPRESSOR, relabel

_DISK_GIB = 3


def _read_tags(wheel: Path) -> list[str]:
    message = f"{wheel.name} is not named like a wheel, so its platform is unknown."
    with refusing(InvalidWheelFilename, message, "Give it back its first name."):
        return sorted(map(str, parse_wheel_filename(wheel.name)[3]))


def retarget_wheel(
    wheel: Path,
    profile: Profile,
    driver: Minor,
    capacity: Capacity,
    cache: Cache,
    out: Path,
    locked: RetargetLock | None = None,
    rehearse: bool = False,
    for_model: Sequence[str | Path] = (),
) -> Published:
    require_writable(out)
    require_disk(cache.root, _DISK_GIB)
    tags = _read_tags(wheel)
    gate3 = prepare_gate_3(cache, Setting(profile, driver), for_model) if rehearse else None
    models = read_models(for_model)
    with cache.locked(f"work/{profile.name}-retarget") as root:
        tree = root / "staging"
        shutil.rmtree(tree, ignore_errors=True)
        subject = read_wheel(wheel, tree, everything=True)
        survey = survey_wheel(subject, Check(profile, driver))
        if survey.faults:
            shutil.rmtree(tree)
            raise GateError(
                f"{wheel.name} cannot be made native for {profile.name}: assembling PTX does not mend the above.",
                f"Build from source: {suggest_build(profile, subject.vllm)}",
                survey.faults,
            )
        if needed := find_needed(subject.left_out, models, profile, partial(read_model_code, tree)):
            shutil.rmtree(tree)
            raise InputError(
                f"{wheel.name} was made for other models, and lacks {', '.join(sample(needed.names))}.",
                f"Retarget the official wheel in its place: vllm=={subject.vllm}",
            )
        unused, _ = choose_left_out(models, profile, subject.vllm)
        rewrite = survey.plan_rewrite(cache, locked.left_out if locked else unused)
        rewrite = replace(rewrite, assembler=locked.assembler) if locked else rewrite
        warn_of_ptxas(rewrite.assembler, rewrite.assembled_for)
        apply_rewrite(cache, rewrite, capacity)
        # What the wheel lacked before, it lacks still.
        lacking = subject.left_out | rewrite.left_out
        ending = f".partial{lacking.label}" if lacking else ""
        commit = f".g{label}" if (label := read_commit_label(wheel.name)) else ""
        version = str(Version(f"{subject.vllm}+{profile.version_label}{commit}.retargeted{ending}"))
        relabel(tree, version, tags)
        lock = locked or RetargetLock(
            profile=profile,
            vllm=subject.vllm,
            driver_cuda=driver,
            release_wheel=Pinned.of(wheel),
            assembler=rewrite.assembler,
            left_out=lacking,
            partial_label=lacking.label,
        )
        name = "-".join(["vllm", version, *wheel.name.split("-")[-3:]])
        supply = Supply(survey.find_origins(rewrite), dropped=survey.dropped)
        # Most of its members serve the next retarget as they are.
        last = root / f"vllm-last-{COMPRESSOR}.whl"
        built = Built(compressed=last if not locked and is_sound(last) else None)
        published = finish(tree, name, lock, survey.check, supply, out, gate3, built)
        record_checksum(shutil.copyfile(published.wheel, last))
        return published
