"""The GPUs that will serve: this machine's, or the cards that the user names."""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.values import Minor
from vllm_kiln.gpus.matching import find_device
from vllm_kiln.gpus.names import spell_card
from vllm_kiln.gpus.profile import CardSize, Profile
from vllm_kiln.host.gpu import Hardware, choose_driver, find_target, is_auto, list_visible_gpus
from vllm_kiln.models.options import ServeOptions
from vllm_kiln.policy.arch import Arch

_STATED_MEMORY = re.compile(r"(?<![a-z\d])([1-9]\d{0,2}) ?gi?b?\b", re.IGNORECASE)
# What stays for the CPU where it shares the memory, as a share and in GiB: as a rule, and at the least.
_USUAL_RESERVE = (0.2, 3)
_LEAST_RESERVE = (0.1, 2)
_STEPS = 20
# A release that takes a fixed share needs that much free, and CUDA itself has some of it.
_MOST_SHARE = 0.95
# Of the memory that a Jetson or a Spark is sold with, Linux gets about this much.
_SHARE_OF_STATED = 0.93


@dataclass(frozen=True)
class Card:
    arch: Arch
    memory_gib: float
    in_recipes: str
    # Empty for one that is only named.
    uuid: str = ""


def _find_size(profile: Profile, name: str) -> CardSize | None:
    return next((size for size in profile.sizes if size.name.fullmatch(spell_card(name))), None)


def _imagine_card(profile: Profile, name: str) -> Card:
    """Take the card of that name or else the profile's largest, so that no model is refused unjustly."""
    size = _find_size(profile, name)
    largest = max([find_device(profile).memory_gib, *(each.memory_gib for each in profile.sizes)])
    memory: float = size.memory_gib if size else largest
    if stated := _STATED_MEMORY.search(name):
        memory = int(stated[1]) * (_SHARE_OF_STATED if profile.platform.shared_memory else 1)
    return Card(profile.gpu, memory, size.in_recipes if size else "")


def _name_cards(profile: Profile, name: str) -> list[Card]:
    parts = name.split("+")
    if len(parts) == 1 or (not profile.combines and "/" in name):
        return [_imagine_card(member, name) for member in profile.members]
    return [_imagine_card(member, part) for part in parts for member in find_target(part.strip()).members]


def _find_cards(profile: Profile, name: str, hardware: Hardware) -> list[Card]:
    """Take this machine's GPUs, unless the user names another card of their kind."""
    cards = []
    for gpu in list_visible_gpus(profile, hardware):
        member = profile.find_member(gpu.arch) or profile
        named = {_find_size(member, part) for part in name.split("+")} - {None}
        if not named or _find_size(member, gpu.name) in named:
            card = _imagine_card(member, gpu.name)
            cards.append(replace(card, memory_gib=gpu.memory_gib or card.memory_gib, uuid=gpu.uuid))
    if not cards and is_auto(name):
        raise InputError("CUDA_VISIBLE_DEVICES hides every GPU.", "Unset it, or name the GPUs to serve on in it.")
    return cards


@dataclass(frozen=True)
class Machine:
    profile: Profile
    driver: Minor
    # The largest first, and else in CUDA's order.
    cards: tuple[Card, ...]
    # The UUIDs of all that CUDA shows, of any profile, in its order.
    visible: tuple[str, ...] = ()
    # One card was named, and the user has not said how many there are.
    is_count_open: bool = False
    # Of a GPU's own memory, what vLLM takes unasked.
    default_share: float = 1

    @classmethod
    def describe_from(
        cls, name: str, hardware: Hardware, driver: str | None, count: int | None, memory_gib: float | None
    ) -> Self:
        """Describe the machine from what was given for --profile, --driver-cuda, --gpus and --gpu-memory."""
        profile = find_target(name)
        present = _find_cards(profile, name, hardware)
        cards = sorted(present or _name_cards(profile, name), key=lambda card: -round(card.memory_gib))
        if count:
            cards = [*cards, *[replace(cards[-1], uuid="")] * count][:count]
        if memory_gib:
            cards = [replace(card, memory_gib=memory_gib) for card in cards]
        if profile.platform.shared_memory and len(cards) > 1:
            raise InputError(f"A {profile.name} has one GPU.", advise_on_machines(len(cards)))
        visible = tuple(gpu.uuid for gpu in hardware.visible)
        is_open = not (present or count or len(cards) > 1 or profile.platform.shared_memory)
        return cls(profile, choose_driver(profile, driver, hardware), tuple(cards), visible, is_open)

    @classmethod
    def describe_for(cls, profile: Profile, hardware: Hardware) -> Self:
        cards = _find_cards(profile, profile.name, hardware) or [_imagine_card(profile.members[0], profile.name)]
        return cls(profile, profile.platform.driver_cuda, tuple(cards))

    @property
    def shares_memory(self) -> bool:
        return self.profile.platform.shared_memory

    def find_share(self, is_tight: bool) -> float:
        """Find the share of the memory that vLLM may take."""
        if not self.shares_memory:
            return max(self.default_share, _MOST_SHARE) if is_tight else self.default_share
        share, gib = _LEAST_RESERVE if is_tight else _USUAL_RESERVE
        free = 1 - max(share, gib / self.cards[0].memory_gib)
        return max(1, math.floor(round(free * _STEPS, 6))) / _STEPS

    def leave_room(self) -> ServeOptions:
        """Give the option that leaves the CPU its usual part of a shared memory."""
        share = f"{self.find_share(is_tight=False):g}"
        return ServeOptions.parse(["--gpu-memory-utilization", share] if self.shares_memory else [])

    def choose_devices(self, count: int) -> dict[str, str]:
        """Give the variable that selects the largest GPUs, unless CUDA puts them first anyway."""
        chosen = tuple(card.uuid for card in self.cards[:count])
        is_needless = not all(chosen) or chosen == self.visible[: len(chosen)]
        return {} if is_needless else {"CUDA_VISIBLE_DEVICES": ",".join(chosen)}

    def __str__(self) -> str:
        sizes = Counter(round(card.memory_gib) for card in self.cards).items()
        memory = " and ".join(f"{count} x {gib} GiB" if count > 1 else f"{gib} GiB" for gib, count in sizes)
        return f"{self.profile.title}, with {memory} and a CUDA {self.driver} driver"


def advise_on_machines(count: int) -> str:
    return (
        f"To join {count} machines, run `setup` on each, and end it with -- --tensor-parallel-size {count} "
        f"--nnodes {count} --master-addr FIRST_MACHINE --node-rank N, with --headless on all but the first."
    )
