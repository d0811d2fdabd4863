"""The architectures and quantisation methods that a vLLM has, read from its own source."""

import ast
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from vllm_kiln.base.findings import Finding
from vllm_kiln.base.values import ensure_list
from vllm_kiln.models.config import CONFIG, ModelFiles, find_schemes, list_methods
from vllm_kiln.models.scheme import normalise

_REGISTRY = "vllm/model_executor/models/registry.py"
_METHODS = "vllm/model_executor/layers/quantization/__init__.py"
_SUFFIXES = "vllm/config/model.py"
# vLLM takes these for methods of another name.
_RENAMED = {"auto_round": "inc"}
_NEWER = "Try a newer vLLM, with --vllm latest or --vllm https://github.com/vllm-project/vllm@main"


def _list_assignments(code: str) -> Iterator[tuple[str, ast.expr]]:
    with suppress(SyntaxError, ValueError, RecursionError):
        for node in ast.parse(code).body:
            match node:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                    yield name, value


def _list_strings(node: ast.AST) -> list[str]:
    return [part.value for part in ast.walk(node) if isinstance(part, ast.Constant) and isinstance(part.value, str)]


@dataclass(frozen=True)
class Support:
    """A set that is empty could not be read."""

    vllm: str
    architectures: frozenset[str]
    # Those that it has given up: the last release of each, or the address of its plugin.
    former: dict[str, str]
    # vLLM converts a model from one task to another, where the names differ only in these endings.
    suffixes: tuple[str, ...]
    methods: frozenset[str]

    @classmethod
    def read(cls, vllm: str, read: Callable[[str], str]) -> Self:
        architectures = set()
        former = {}
        for _, table in _list_assignments(read(_REGISTRY)):
            for entry in zip(table.keys, table.values, strict=True) if isinstance(table, ast.Dict) else ():
                match entry:
                    case ast.Constant(str(name)), ast.Constant(str(where)):
                        former[name] = where
                    case ast.Constant(str(name)), _:
                        architectures.add(name)
        suffixes = re.findall(r'\("(\w+)", \("(?:generate|pooling)"', read(_SUFFIXES))
        literal = dict(_list_assignments(read(_METHODS))).get("QuantizationMethods")
        methods = map(normalise, _list_strings(literal) if literal else ())
        return cls(vllm, frozenset(architectures), former, tuple(suffixes), frozenset(methods))

    def _has_architecture(self, name: str) -> bool:
        stems = [name.removesuffix(suffix) for suffix in self.suffixes if name.endswith(suffix)]
        return not self.architectures.isdisjoint([name, *(stem + end for stem in stems for end in self.suffixes)])

    def check_architecture(self, files: ModelFiles, name: str) -> Iterator[Finding]:
        stated = list(map(str, ensure_list(files[CONFIG].get("architectures") or ())))
        if not self.architectures or not stated or any(map(self._has_architecture, stated)):
            return
        message = f"vLLM {self.vllm} does not have the architecture {stated[0]:.100} of {name}."
        if (where := self.former.get(stated[0], "")).startswith("http"):
            remedy = f"It has moved to a plugin, which --with git+{where} installs."
        elif where:
            remedy = f"The last release that has it is --vllm {where}."
        else:
            trust = " --trust-remote-code, if you trust the model's own code" * ("auto_map" in files[CONFIG])
            remedy = f"{_NEWER}. Or let Transformers try it: end the command with -- --model-impl transformers{trust}."
        yield Finding.error("model-unknown-architecture", message, remedy)

    def check_methods(self, files: ModelFiles, name: str, asked: str = "") -> Iterator[Finding]:
        """`asked` is the user's --quantization."""
        plugin = next((scheme.plugin for scheme in find_schemes(files, name) if scheme.plugin), "")
        wanted = [*list_methods(files), *({normalise(asked)} - {"", "none"})]
        for method in dict.fromkeys(wanted) if self.methods else ():
            if self.methods.isdisjoint([method, _RENAMED.get(method)]) and not method.startswith("modelopt"):
                other = f"Choose an AWQ, FP8 or NVFP4 copy of the model. {_NEWER}, or add its plugin with --with."
                yield Finding.error(
                    "model-unknown-method",
                    f"vLLM {self.vllm} does not have the quantisation method '{method:.40}' for {name}.",
                    f"Add --with {plugin}, which brings it." if plugin else other,
                )
