"""Which release of WSL this machine runs under."""

import re
from pathlib import Path

from vllm_kiln.host.environment import ask

Release = tuple[int, ...]


def parse_release(text: str) -> Release:
    """Read the three numbers that start a version, or none."""
    match = re.match(r"(\d{1,6})\.(\d{1,6})\.(\d{1,6})", text)
    return tuple(map(int, match.groups())) if match else ()


def ask_wsl_release(root: Path) -> Release:
    """Ask wslinfo, which knows from WSL 2.2.3 on. A container has none."""
    wslinfo = root / "usr/bin/wslinfo"
    return parse_release(ask([wslinfo, "--wsl-version"]).stdout) if wslinfo.exists() else ()
