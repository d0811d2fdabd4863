"""What a log says of the machine it came from: its GPU, CPU, Python, environment and release of vLLM."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from vllm_kiln.diagnose.logtext import Block
from vllm_kiln.gpus.matching import match_card
from vllm_kiln.policy.arch import Arch

# The words after the brand. The card's name is some of the first.
_CARD = rb"(?=([a-z0-9]++(?:[ _-][a-z0-9]++){0,4}))"
# Each pattern has the word that a block must hold for it to be tried. Underscores join the words of a name in the
# MoE tuning file that vLLM looks for, but also in those that a build copies, which say nothing of this GPU.
_NAMED = (
    (b"nvidia", re.compile(rb"nvidia " + _CARD)),
    (b"tesla", re.compile(rb"tesla " + _CARD)),
    (b"found", re.compile(rb"config file not found at [^\n]{0,300}?device_name=(?:nvidia|tesla)_" + _CARD)),
)
_NUMBERED = (
    (b"capability", re.compile(rb"device capability:? (\d\d?\.\d|\d{2,3})\b")),
    (b"capability", re.compile(rb"current capability: (\d{2,3})\b")),
    (b"capability", re.compile(rb"with cuda capability sm_(\d{2,3})\b")),
    (b"which", re.compile(rb"which is of (?:cuda|compute) capability (?:\(cc\) )?(\d\d?\.\d)")),
    (b"capability", re.compile(rb"gpu has compute capability (\d\d?\.\d)")),
    (b"supported", re.compile(rb"int8 not supported on sm(\d{2,3})")),
    (b"defined", re.compile(rb"value 'sm_(\d{2,3})a?' is not defined for option 'gpu-name'")),
)
_RELEASE = rb"(\d{1,3}\.\d{1,3}\.\d{1,3}(?:\.post\d)?)(?![\w.])"
_VLLM = (
    (b"llm", re.compile(rb"llm engine \(v" + _RELEASE)),
    (b"server", re.compile(rb"api server version " + _RELEASE)),
    (b"installed", re.compile(rb"installed vllm-" + _RELEASE)),
)
_FRAME = re.compile(rb'File "(/[\w./+-]{1,200}?)/lib/python(3\.\d\d?)/(?:site|dist)-packages/vllm/')


def _find_matches(patterns: tuple[tuple[bytes, re.Pattern[bytes]], ...], block: Block) -> Iterator[re.Match[bytes]]:
    return (match for word, pattern in patterns if word in block.words for match in pattern.finditer(block.folded))


@lru_cache(maxsize=256)
def _find_capability(text: bytes) -> str | None:
    words = re.split("[ _-]", text.decode())
    # The longest name first, since an RTX 6000 Ada is no plain RTX 6000.
    for count in range(len(words), 0, -1):
        profiles, unserved = match_card(" ".join(words[:count]))
        # Cards of several generations may share a name.
        if found := {str(profile.gpu.capability) for profile in profiles} or set(unserved.split()[:1]):
            return found.pop() if len(found) == 1 else None
    return None


def _find_gpus(block: Block) -> set[Arch]:
    named = {capability for match in _find_matches(_NAMED, block) if (capability := _find_capability(match[1]))}
    numbered = {match[1].decode() for match in _find_matches(_NUMBERED, block)}
    archs = (Arch.parse(text if "." in text else f"sm_{text}") for text in numbered or named)
    return {Arch(arch.capability.major, arch.capability.minor) for arch in archs}


@dataclass
class LogFacts:
    """Each fact is taken from the first block that states it."""

    gpus: set[Arch] = field(default_factory=set)
    arm: bool = False
    vllm: str | None = None
    python: str | None = None
    environment: str | None = None

    @property
    def gpu(self) -> Arch | None:
        """This is None for a log that names two kinds, since it does not say which one failed."""
        return next(iter(self.gpus)) if len(self.gpus) == 1 else None

    def read(self, block: Block) -> None:
        self.gpus = self.gpus or _find_gpus(block)
        self.arm = self.arm or b"aarch" in block.words or (b"gh" in block.words and b"nvidia gh200" in block.folded)
        self.vllm = self.vllm or next((match[1].decode() for match in _find_matches(_VLLM, block)), None)
        if not self.python and b"file" in block.words and (frame := _FRAME.search(block.text)):
            self.environment, self.python = map(bytes.decode, frame.groups())
