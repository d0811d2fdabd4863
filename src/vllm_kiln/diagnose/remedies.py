"""Remedies as commands that run: their blanks filled from what the log says."""

import os
import re
from functools import cache

from vllm_kiln.diagnose.logfacts import LogFacts
from vllm_kiln.gpus.profile import Profile, read_profiles

_BLANK = re.compile(r"\{(profile|python|release|newest)\}")
_load_profiles = cache(read_profiles)


def guess_profile(facts: LogFacts) -> Profile | None:
    """Find the shipped profile for the log's GPU. Its CPU and its Python choose among several."""
    fitting = [profile for profile in _load_profiles() if facts.gpu and profile.gpu.capability == facts.gpu.capability]
    if facts.arm:
        fitting = [profile for profile in fitting if profile.cpu == "aarch64"]

    def rank(profile: Profile) -> tuple[bool, bool, int]:
        return (profile.cpu == "aarch64") != facts.arm, str(profile.platform.python) != facts.python, len(profile.name)

    return min(fitting, key=rank, default=None)


def fill_remedy(remedy: str, facts: LogFacts, profile: Profile | None = None) -> str:
    """Fill in the blanks. Other braces stay, as in a remedy that holds JSON."""
    newest = (profile or _load_profiles()[0]).vllm
    python = f"{facts.environment}/bin/python"
    values = {
        "profile": profile.name if profile else "auto",
        # The log may be from a container or another machine, and then its paths mean nothing here.
        "python": python if facts.environment and os.access(python, os.F_OK) else '"$(command -v python3)"',
        "release": f"vllm=={facts.vllm or newest}",
        "newest": f"vllm=={newest}",
    }
    return _BLANK.sub(lambda match: values[match[1]], remedy)
