"""The options of `vllm serve`, as far as is needed to join those of a recipe, our own and the user's."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

_FLAG = re.compile(r"--?([A-Za-z][^=\s]*)(=.*)?", re.DOTALL)
_SHORT = {
    "tp": "tensor-parallel-size",
    "pp": "pipeline-parallel-size",
    "dp": "data-parallel-size",
    "ep": "enable-expert-parallel",
    "n": "nnodes",
    "q": "quantization",
    "sc": "speculative-config",
    "cc": "compilation-config",
    "ac": "attention-config",
}


@dataclass(frozen=True)
class ServeOption:
    # In one spelling, which a switch shares with its opposite. A key inside a JSON option is the `field`.
    name: str
    field: str
    words: tuple[str, ...]

    @property
    def value(self) -> str:
        return self.words[0].partition("=")[2] or "".join(self.words[1:2])

    def replaces(self, earlier: "ServeOption") -> bool:
        """Say whether vLLM would pass over the earlier one. Only two different fields add up."""
        return self.name == earlier.name and (self.field == earlier.field or not (self.field and earlier.field))


@dataclass(frozen=True)
class ServeOptions:
    options: tuple[ServeOption, ...] = ()

    @classmethod
    def parse(cls, words: Iterable[str]) -> Self:
        groups: list[list[str]] = []
        for word in words:
            if _FLAG.fullmatch(word) or not groups:
                groups.append([])
            groups[-1].append(word)
        options = []
        for group in groups:
            name, _, field = group[0].lstrip("-").partition("=")[0].partition(".")
            name = name.replace("_", "-").removeprefix("no-")
            options.append(ServeOption(_SHORT.get(name, name), field, tuple(group)))
        return cls(tuple(options))

    @property
    def words(self) -> tuple[str, ...]:
        return tuple(word for option in self for word in option.words)

    def __iter__(self) -> Iterator[ServeOption]:
        return iter(self.options)

    def __contains__(self, name: str) -> bool:
        return any(option.name == name for option in self)

    def __or__(self, later: Self) -> Self:
        """Join them so that the later ones win."""
        kept = (option for option in self if not any(other.replaces(option) for other in later))
        return type(self)((*kept, *later))

    def get(self, name: str) -> str:
        return next((option.value for option in reversed(self.options) if option.name == name), "")

    def matching(self, pattern: str) -> list[ServeOption]:
        return [option for option in self if re.search(pattern, option.name)]

    def without(self, unwanted: Iterable[ServeOption]) -> Self:
        dropped = set(unwanted)
        return type(self)(tuple(option for option in self if option not in dropped))
