"""The names of cards and archs, as people type them."""

import re

from vllm_kiln.policy.arch import Arch

_BRAND_OR_MEMORY = re.compile(r"nvidia|geforce|tesla|\b([dh]gx|tm|r)\b|\b\d{1,3} ?gi?b?\b")
_VARIANT = re.compile(
    r"(ti|super|d|v2|fe|oem|laptop|mobile|maxq|gpu|series|generation|sff|pcie|sxm\d?|nvl|hbm\de?"
    r"|workstation|server|founders|edition)+$"
)
_ARCH = re.compile(r"(?:sm|compute|cc)?[ _-]?(\d{1,2})\.?(\d)[af]?")
# Longer than any card's name. It bounds what the patterns can cost.
_MOST_LETTERS = 100
# The compute capability of cards that no profile serves, for the message.
UNSERVED_CARDS = {
    r"(gtx)?10[5-8]0|p(4|40)": "6.1",
    r"v100s?|titanv": "7.0",
    r"(rtx)?20[6-8]0|rtx20|(gtx)?16[356]0|quadrortx\d000|titanrtx|t4g?": "7.5",
    r"gb200": "10.0 with an aarch64 CPU",
    r"gb300": "10.3 with an aarch64 CPU",
}


def spell_card(name: str) -> str:
    """Write it in lower case with no spaces or hyphens, and without its brand, memory size and endings such as Ti."""
    words = re.sub(r"[\s_()®™-]+", " ", name[:_MOST_LETTERS].lower())
    # SFF stands before the generation, where the other endings stand after it.
    return _VARIANT.sub("", _BRAND_OR_MEMORY.sub("", words).replace(" sff ", " ").replace(" ", ""))


def parse_arch_name(name: str) -> Arch | None:
    """Read `sm_110`, `sm110a`, `12.1` or `89`."""
    match = _ARCH.fullmatch(name.strip().lower())
    return Arch(int(match[1]), int(match[2])) if match else None
