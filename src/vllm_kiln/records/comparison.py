"""How a wheel's kernels compare with those of the official wheel."""

from vllm_kiln.base.values import Frozen


class Comparison(Frozen):
    wheel: str
    same: int
    # Mangled names: kernels with other code, and those that only one of the two sources has.
    different: tuple[str, ...]
    # By cause: kernels whose bytes differ in a way that is understood.
    explained: dict[str, tuple[str, ...]]
    not_compared: dict[str, int]

    def summary(self) -> str:
        compared = self.same + len(self.different) + sum(map(len, self.explained.values()))
        return f"{self.same} of {compared} kernels are the same"
