"""Which shipped profile a GPU, a card's name or a user's word means."""

import os
import re
from pathlib import Path

from vllm_kiln.base.errors import InputError, suggest_closest
from vllm_kiln.base.files import expand_user
from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.base.values import Minor
from vllm_kiln.gpus.combining import combine_profiles
from vllm_kiln.gpus.names import UNSERVED_CARDS, parse_arch_name, spell_card
from vllm_kiln.gpus.profile import Device, Profile, read_profile, read_profiles
from vllm_kiln.policy.arch import Arch

_TOML = re.compile(r"\.toml\Z", re.IGNORECASE)


def match_gpu(gpu: Arch, cpu: str, driver: Minor | None = None) -> list[Profile]:
    """Find the shipped profiles for this GPU, with those for this CPU first, and then those for the newest driver."""

    def suits_driver(profile: Profile) -> bool:
        # A card's driver can be upgraded; a Jetson's comes with its JetPack, and each has its own profile.
        return not driver or not profile.platform.shared_memory or profile.platform.driver_cuda.major <= driver.major

    fitting = (profile for profile in read_profiles() if profile.find_member(gpu) and suits_driver(profile))
    return sorted(fitting, key=lambda profile: (profile.cpu == cpu, profile.platform.driver_cuda), reverse=True)


def fit_profile(gpu: Arch, cpu: str, driver: Minor | None) -> Profile | None:
    """Take the best match, and give it this CPU: a GB200 is a B200 on Arm."""
    return next((profile.model_copy(update={"cpu": cpu}) for profile in match_gpu(gpu, cpu, driver)), None)


def find_device(profile: Profile) -> Device:
    """Find what to simulate: the profile's own device, or that of a shipped profile for its GPU."""
    for candidate in (profile, *match_gpu(profile.gpu, profile.cpu)):
        if candidate.device:
            return candidate.device
    raise InputError(f"The profile {profile.name} does not describe its GPU.", "Add [device]: see docs/profiles.md.")


def match_card(name: str) -> tuple[list[Profile], str]:
    """Find the profiles that a card's name may mean. For a card that none serves, give its compute capability."""
    card = spell_card(name)
    profiles = read_profiles()
    by_pattern = [profile for profile in profiles if any(pattern.fullmatch(card) for pattern in profile.cards)]
    by_device = (profile for profile in profiles if profile.device and spell_card(profile.device.name) == card)
    unserved = (gpu for pattern, gpu in UNSERVED_CARDS.items() if re.fullmatch(pattern, card))
    return by_pattern or list(by_device), next(unserved, "")


def _match_arch_or_card(name: str) -> list[Profile]:
    if arch := parse_arch_name(name):
        capability = str(arch)
        same = match_gpu(arch, get_host_cpu())
        # An arch does not tell an H100 from a GH200, and this machine's CPU does.
        fitting = [profile for profile in same if profile.cpu == get_host_cpu()] or same
    else:
        fitting, capability = match_card(name)
    if capability and not fitting:
        raise InputError(
            f"There is no profile for '{name}', which is compute capability {capability}.",
            "Write one as docs/profiles.md describes, and give the path of its TOML file.",
        )
    return fitting


def _spell_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


def _find_shipped(name: str) -> Profile:
    known = {word: profile for profile in read_profiles() for word in (profile.name, *profile.aliases)}
    for word, profile in known.items():
        if _spell_name(word) == _spell_name(name):
            return profile
    if len(fitting := _match_arch_or_card(name)) == 1:
        return fitting[0]
    if fitting:
        choices = " or ".join(f"{profile.name} ({profile.title})" for profile in fitting)
        raise InputError(f"'{name}' could mean several profiles.", f"Choose {choices}.")
    names = ", ".join(profile.name for profile in read_profiles())
    raise InputError(
        f"There is no profile '{name}'.",
        f"{suggest_closest(name.lower(), known)}Choose from {names}, name a card, or give the path of a TOML file.",
    )


def find_profile(name: str, folder: Path = Path()) -> Profile:
    """Find a profile by its name, a card's or an arch's, or by the path of a TOML file from `folder`.

    `+` joins several, unless it is part of a file's path.
    """
    parts = [part.strip() for part in name.split("+")]
    is_list = len(parts) > 1 and all(part and ("/" not in part or _TOML.search(part)) for part in parts)
    if is_list and not os.path.exists(folder / expand_user(name)):  # noqa: PTH110 - Path's raises for a long name.
        return combine_profiles(find_profile(part, folder) for part in parts)
    return read_profile(folder / expand_user(name)) if "/" in name or _TOML.search(name) else _find_shipped(name)
