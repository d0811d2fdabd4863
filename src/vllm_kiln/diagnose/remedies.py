"""Remedies as commands that run: their blanks filled from what the log says."""

import os
import re
from collections.abc import Mapping
from functools import cache

from vllm_kiln.diagnose.logfacts import LogFacts
from vllm_kiln.gpus.profile import Profile, builtin_profiles

_BLANK = re.compile(r"\{(profile|python|release|newest)\}")
_profiles = cache(builtin_profiles)


def profile_of(facts: LogFacts) -> Profile | None:
    """The shipped profile for the log's GPU. Its CPU and its Python choose among several."""
    fitting = [it for it in _profiles() if facts.gpu and it.gpu.capability == facts.gpu.capability]
    if facts.arm:
        fitting = [it for it in fitting if it.cpu == "aarch64"]

    def misfit(profile: Profile) -> tuple[bool, bool, int]:
        return (profile.cpu == "aarch64") != facts.arm, str(profile.platform.python) != facts.python, len(profile.name)

    return min(fitting, key=misfit, default=None)


def _python(facts: LogFacts) -> str:
    """The log may be from a container or another machine, and then its paths mean nothing here."""
    named = f"{facts.environment}/bin/python"
    return named if facts.environment and os.access(named, os.F_OK) else '"$(command -v python3)"'


def blanks(facts: LogFacts, profile: Profile | None) -> dict[str, str]:
    newest = (profile or _profiles()[0]).vllm
    return {
        "profile": profile.name if profile else "auto",
        "python": _python(facts),
        "release": f"vllm=={facts.vllm or newest}",
        "newest": f"vllm=={newest}",
    }


def filled(remedy: str, values: Mapping[str, str]) -> str:
    """Other braces stay, as in a remedy that holds JSON."""
    return _BLANK.sub(lambda match: values[match[1]], remedy)
