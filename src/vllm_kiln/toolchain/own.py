"""The user's own torch and CUDA toolkit, which are checked and not trusted."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.values import Minor
from vllm_kiln.records.pins import OwnPin
from vllm_kiln.toolchain.own_cuda import OwnToolkit, open_toolkit
from vllm_kiln.toolchain.own_torch import OwnTorch, open_torch

_OPTIONS = {"torch": "--python", "python": "--python", "nvcc": "--cuda-home"}


@dataclass(frozen=True)
class Own:
    python: Path | None = None
    cuda_home: Path | None = None

    @cached_property
    def torch(self) -> OwnTorch | None:
        return open_torch(self.python) if self.python else None

    @cached_property
    def toolkit(self) -> OwnToolkit | None:
        return open_toolkit(self.cuda_home) if self.cuda_home else None

    def pins(self, cpu: str) -> tuple[OwnPin, ...]:
        return (*(self.torch.pins if self.torch else ()), *([self.toolkit.pin(cpu)] if self.toolkit else ()))


NOTHING_OWN = Own()


def choose_versions(own: Own, cuda: Minor | None, python: Minor | None) -> tuple[Minor | None, Minor | None]:
    """Choose the CUDA and Python to build for, given those that were asked for by number."""
    torch = own.torch
    if toolkit := own.toolkit:
        if cuda not in (None, toolkit.cuda):
            raise InputError(
                f"The build is for CUDA {cuda}, and {toolkit.home} is CUDA {toolkit.cuda}.",
                f"Give --cuda-home a CUDA {cuda} toolkit, or leave out the --cuda or the lock that asks for it.",
            )
        cuda = toolkit.cuda
    if torch is None:
        return cuda, python
    if cuda and cuda.major != torch.cuda.major:
        raise InputError(
            f"{torch} is for CUDA {torch.cuda}, and cannot load code from CUDA {cuda}.",
            f"Give --cuda-home a CUDA {torch.cuda.major} toolkit, or --python a torch for CUDA {cuda.major}."
            if toolkit
            else "Leave --cuda out.",
        )
    return cuda or torch.cuda, torch.environment.version


def require_pinned(own: Own, pinned: Sequence[OwnPin], cpu: str) -> None:
    """Require that what was given is what the pins, which may come from a lock, were made from."""
    wanted: dict[str, OwnPin] = {pin.name: pin for pin in pinned}
    for name, path in (("torch", own.python), ("nvcc", own.cuda_home)):
        option = _OPTIONS[name]
        if path and name not in wanted:
            raise InputError(f"The lock pins the {name} from PyPI, and {option} names another.", f"Leave {option} out.")
        if not path and name in wanted:
            message = f"The lock was made with the builder's own {wanted[name]}."
            raise InputError(message, f"Say where it is on this machine, with {option} PATH.")
    given: dict[str, OwnPin] = {pin.name: pin for pin in own.pins(cpu)}
    for part in dict.fromkeys((*wanted, *given)):
        if given.get(part) != wanted.get(part):
            ours = f"no {part} of its own"
            raise InputError(
                f"The lock has {wanted.get(part, ours)}, and {_OPTIONS[part]} gives {given.get(part, ours)}.",
                "Give the very files that the lock was made with, or build without the lock.",
            )
