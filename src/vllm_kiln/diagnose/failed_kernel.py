"""Which kernel a failure names, and whether that kernel belongs on the log's GPU."""

import re
from typing import NamedTuple

from vllm_kiln.diagnose.logfacts import LogFacts
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.policy.arch import Arch, Status
from vllm_kiln.policy.families import CORE, HELPERS, MOE, Family, covers, read_families

# An op, a mangled symbol, or the function of a traceback's frame.
_NAME = re.compile(r"\b_\w*C\w*(?:::|\.)\w+|\b_Z\w+|(?<=, in )\w+|(?<=No compiled )\w+|(?<=no attribute ')\w+")
_GUARD = re.compile(r"only supports sm_?(\d{2,3}[af]?)\b")
_NO_REBUILD = (
    "No rebuild will help. Choose another kernel with --attention-backend, --linear-backend or --moe-backend, "
    "or use a newer vLLM."
)


class Verdict(NamedTuple):
    """This is a sentence for the finding's message, and the remedy if the signature's own would not help."""

    sentence: str
    remedy: str | None = None


def _is_of(family: Family, name: str) -> bool:
    if name.replace(".", "::") in family.ops or any(op.endswith(f"::{name}") for op in family.ops):
        return True
    if family.name in (CORE, MOE, HELPERS):
        return False
    patterns = (family.kernel, family.source, family.library)
    return family.name in name or any(pattern and pattern.search(name) for pattern in patterns)


def _find_families(text: str) -> list[Family]:
    """Find the families of the last two names, the error's and the innermost frame's. One op may serve several."""
    for name in reversed(_NAME.findall(text)[-2:]):
        if found := [family for family in read_families().family if _is_of(family, name)]:
            return found
    return []


def _is_called(family: Family, gpu: Arch, profile: Profile | None) -> bool | None:
    if family.called_on:
        return covers(family.called_on, str(gpu.capability))
    if profile and family.name in profile.reachable:
        return True
    return False if profile and family.external else None


def judge_kernel(text: str, facts: LogFacts, profile: Profile | None) -> Verdict | None:
    """Judge the kernel that is named in `text`, which ends with the failure's own line."""
    gpu = profile.gpu if profile else facts.gpu
    if not gpu:
        return None
    if (guard := _GUARD.search(text)) and (code := Arch.parse(f"sm_{guard[1]}")).rate_sass_on(gpu) == Status.ABSENT:
        return Verdict(f"This one admits {code.sm}, and the log's GPU is {gpu.sm}.")
    families = _find_families(text)
    called = {family.name: _is_called(family, gpu, profile) for family in families}
    if family := next((family for family in families if called[family.name]), None):
        if reason := family.find_refusal(gpu, facts.vllm):
            return Verdict(f"The log names {family.title}, which vLLM refuses on {gpu.sm}: {reason}.", _NO_REBUILD)
        return Verdict(f"The log names {family.title}, which runs on its GPU, {gpu.sm}, when it is compiled for it.")
    if families and None not in called.values():
        return Verdict(f"The log names {families[0].title}, which is not made for its GPU, {gpu.sm}.", _NO_REBUILD)
    return None
