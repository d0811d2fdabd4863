"""What a build will compile: each unit, and its archs."""

from vllm_kiln.base.values import Frozen
from vllm_kiln.policy.arch import ArchField

# The folder of the units that each compile some of one source's kernels.
PIECES = "csrc/pieces"


class Unit(Frozen):
    source: str
    library: str
    family: str
    cuda: bool
    sass: tuple[ArchField, ...] = ()
    ptx: tuple[ArchField, ...] = ()
    # vLLM's sources that this unit includes, if it is one of ours.
    merges: tuple[str, ...] = ()
    # The policy has never seen this source, and `family` is only that of its library.
    unknown: bool = False
    # An external project's own script compiles it. `library` is then CMake's target, since the script names the file.
    scripted: bool = False

    @property
    def sources(self) -> tuple[str, ...]:
        return self.merges or (self.source,)


class Plan(Frozen):
    """Units stand in link order, which is also the order of a library's containers."""

    targets: tuple[str, ...]
    units: tuple[Unit, ...]
