"""The options of `vllm serve`, as far as is needed to join those of a recipe, our own and the user's."""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from vllm_kiln.base.redaction import redact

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

    @property
    def flag(self) -> str:
        return self.words[0].partition("=")[0]

    @property
    def secret_variable(self) -> str:
        """This names the shell's variable that stands for its value, if that is a key, a token or the like."""
        name = self.field.rpartition(".")[2] or self.name
        # vLLM takes the start of an option's name for the whole.
        name = next((whole for whole in ("hf-token", "api-key") if whole.startswith(name) and len(name) > 3), name)
        if not self.value or redact(example := f"--{name} value") == example:
            return ""
        return "VLLM_API_KEY" if name == "api-key" else re.sub(r"[^A-Z0-9]", "_", name.upper())

    def __str__(self) -> str:
        if not self.secret_variable:
            return shlex.join(self.words)
        # A shell would make file names of ***, and vLLM would take each for a key. With :? it stops instead.
        return f'{shlex.quote(self.flag)} "${{{self.secret_variable}:?}}"'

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

    def format_command(self, model: str, variables: Mapping[str, str] | None = None) -> str:
        settings = (f"{name}={shlex.quote(value)}" for name, value in (variables or {}).items())
        return " ".join([*settings, "vllm serve", shlex.quote(model), *map(str, self)])

    def get(self, name: str) -> str:
        return next((option.value for option in reversed(self.options) if option.name == name), "")

    def matching(self, pattern: str) -> list[ServeOption]:
        return [option for option in self if re.search(pattern, option.name)]

    def without(self, unwanted: Iterable[ServeOption]) -> Self:
        dropped = set(unwanted)
        return type(self)(tuple(option for option in self if option not in dropped))
