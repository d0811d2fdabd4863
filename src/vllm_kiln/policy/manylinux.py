"""What a manylinux tag promises, as auditwheel's policy states it."""

import json
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from packaging.version import Version

from vllm_kiln.base.values import Minor

# The sysroot that everything is compiled against, and so the wheel's manylinux tag.
GLIBC = Minor(2, 28)


class Manylinux(NamedTuple):
    # The newest symbol version of GLIBC, GLIBCXX and CXXABI.
    versions: dict[str, Version]
    libraries: frozenset[str]


@cache
def _read_policies() -> dict[str, Manylinux]:
    # Its data alone, since importing auditwheel's code would add a tenth of a second to `verify`.
    policies = json.loads((files("auditwheel") / "policy/manylinux-policy.json").read_bytes())
    found = {}
    for policy in policies:
        # These three series are the same for both of our CPUs.
        if symbols := policy["symbol_versions"].get("x86_64"):
            series = ("GLIBC", "GLIBCXX", "CXXABI")
            newest = {name: max(Version(text) for text in symbols[name] if text[0].isdigit()) for name in series}
            found[policy["name"]] = Manylinux(newest, frozenset(policy["lib_whitelist"]))
    return found


def read_our_policy() -> Manylinux:
    return _read_policies()[f"manylinux_{GLIBC.major}_{GLIBC.minor}"]


def find_symbol_limits(glibc: Minor, glibcxx: str) -> dict[str, Version]:
    """Find a system's newest symbol versions. Its CXXABI is that of the last policy whose GLIBCXX it has."""
    limits = {"GLIBC": Version(str(glibc)), "GLIBCXX": Version(glibcxx)}
    met = [policy.versions for policy in _read_policies().values() if policy.versions["GLIBCXX"] <= limits["GLIBCXX"]]
    return limits | ({"CXXABI": max(versions["CXXABI"] for versions in met)} if met else {})
