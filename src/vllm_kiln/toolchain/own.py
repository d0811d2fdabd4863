"""The user's own torch and CUDA toolkit, which are checked and not trusted."""

from dataclasses import dataclass
from pathlib import Path

from vllm_kiln.model import Minor


@dataclass(frozen=True)
class Own:
    python: Path | None = None
    cuda_home: Path | None = None


def own_versions(own: Own, cuda: Minor | None, python: Minor | None) -> tuple[Minor | None, Minor | None]:
    """The CUDA and Python to build for, given those that were asked for by number."""
    return cuda, python
