"""What an update keeps unasked: the environment's models, and its vLLM."""

import re
from collections.abc import Sequence
from pathlib import Path

from packaging.utils import parse_wheel_filename
from packaging.version import Version

from vllm_kiln.base.errors import InputError, KilnError, refusing
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.models.options import ServeOptions
from vllm_kiln.policy.releases import parse_release
from vllm_kiln.serve.pylock import WHEELS
from vllm_kiln.serve.record import RECORD, InstallRecord
from vllm_kiln.workflows.setup.line import Wanted, open_wanted


def open_earlier(
    record: InstallRecord | None, named: Sequence[Wanted], options: Sequence[str], narrow: bool
) -> list[Wanted]:
    """Open the other models that the environment serves. `install` warns of any that cannot be read.

    The user's `options` are for these if no model is named.
    """
    if narrow and record and not record.python:
        message = "Release 0.1.0 made this environment and did not record its models, whose kernels must stay."
        raise InputError(message, "Leave --narrow out, or choose a new --venv.")
    added = ServeOptions.parse(() if named else options)
    earlier = []
    for model in record.models if record else ():
        if any(model.name == wanted.name for wanted in named):
            continue
        try:
            earlier.append(open_wanted(model.name, (ServeOptions.parse(model.options) | added).words))
        except KilnError as error:
            if narrow:
                message = f"The environment serves {model.name}, whose kernels must stay. {error.message}"
                raise type(error)(message, f"{error.remedy} Or leave --narrow out.") from None
    return earlier


def _is_plain_release(version: Version, profile: Profile) -> bool:
    """Say whether it is upstream's wheel of a release, or ours with nothing changed."""
    ours = re.escape(str(Version(f"0+{profile.version_label}").local)) + r"\.(cu\d+|retargeted)(\.partial.*)?"
    return not version.is_prerelease and (not version.local or bool(re.fullmatch(ours, version.local)))


def find_earlier_vllm(venv: Path, record: InstallRecord, profile: Profile, wants_new_wheel: bool) -> str | None:
    """Find the --vllm for an update that names none. Only an older release moves on, to the profile's."""
    # Release 0.1.0 recorded a path.
    kept = venv / WHEELS / Path(record.wheel).name
    with refusing(ValueError, f"{venv / RECORD} does not name a wheel:", "Give --vllm."):
        version = parse_wheel_filename(kept.name)[1]
    is_whole = {"partial", "editable"}.isdisjoint((version.local or "").split("."))
    is_usable = is_whole and kept.is_file() and record.profile.gpus == profile.gpus
    if _is_plain_release(version, record.profile):
        if Version(version.public) < parse_release(profile.vllm):
            return None
        return str(kept) if is_usable and version.local and not wants_new_wheel else version.public
    if not is_usable:
        raise InputError(
            f"{venv} has vLLM {version}, which is no plain release, and this update needs another wheel of it.",
            f"Name its source again, as you did before, or give --vllm {profile.vllm} to take that release instead.",
        )
    return str(kept)
