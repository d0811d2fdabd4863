"""What vLLM's Python files import from one another, and which of it is not there.

They are searched and not parsed: parsing a release's 70 MB takes many times as long as all the rest of `verify`.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from vllm_kiln.wheels.contents import Files

_STATEMENT = re.compile(
    rb"\n([ \t]*)(?:from +(\.+[\w.]*|vllm\b[\w.]*) +import +(\([^)]{0,65536}\)|[^\n]*)|import +(vllm\b[\w.]*))"
)
_TAKEN = re.compile(rb"(?:^|[(,])\s*(\w+)")
_REST_OF_LINE = re.compile(rb"[#;].*")
_MODULE_FILE = re.compile(r"vllm/(\w+/)*\w+\.(py|(abi3\.|cpython-[\w-]+\.)?so)")
# A module that has one of these can offer names that it never spells out.
_DYNAMIC = re.compile(rb"\ndef __getattr__|import \*|globals\(\)|sys\.modules\[")
# Each module's files. A folder with no __init__.py has none, and a library may have one for each Python.
_Modules = dict[str, tuple[str, ...]]


class Import(NamedTuple):
    importer: str
    module: str
    # What is taken from the module, if anything.
    name: str
    # At the top of its file, and not in a function or under an `if` or `try`.
    unconditional: bool

    @property
    def whole(self) -> str:
        return f"{self.module}.{self.name}" if self.name else self.module


@dataclass(frozen=True)
class Package:
    modules: _Modules
    imports: Mapping[str, tuple[Import, ...]]
    unresolved: tuple[Import, ...]
    # Those of the given names that stand anywhere in the code, as in a string that importlib is given.
    mentioned: frozenset[str]

    def find_loaded_with(self, modules: Iterable[str]) -> set[str]:
        """Find all the modules that Python runs in order to import these."""
        found = set()
        queue = list(modules)
        while queue:
            if (module := queue.pop()) and module not in found:
                found.add(module)
                queue.append(module.rpartition(".")[0])
                queue += (entry.whole for entry in self.imports.get(module, ()) if entry.unconditional)
        return found


def name_module(path: str) -> str:
    *folders, leaf = path.split("/")
    return ".".join([*folders, leaf.partition(".")[0]]).removesuffix(".__init__")


def _find_modules(paths: Iterable[str]) -> _Modules:
    modules: _Modules = {}
    for file in sorted(paths):
        if _MODULE_FILE.fullmatch(file):
            name = name_module(file)
            modules[name] = (*modules.get(name, ()), file)
            while name := name.rpartition(".")[0]:
                modules.setdefault(name, ())
    return modules


def find_imports(path: str, code: bytes) -> Iterator[Import]:
    importer = name_module(path)
    for indent, origin, names, plain in _STATEMENT.findall(b"\n" + code):
        module = (origin or plain).decode()
        if dots := len(module) - len(module.lstrip(".")):
            module = ".".join([*path.split("/")[:-dots], *filter(None, [module[dots:]])])
        for name in _TAKEN.findall(_REST_OF_LINE.sub(b"", names)) or [b""]:
            yield Import(importer, module, name.decode(), not indent)


def _find_unresolved(imports: Iterable[Import], modules: _Modules, files: Files) -> Iterator[Import]:
    wanted: dict[str, list[Import]] = defaultdict(list)
    for entry in imports:
        if entry.module not in modules:
            yield entry._replace(name="")
        elif entry.whole not in modules:
            wanted[entry.module].append(entry)
    for module, takers in wanted.items():
        if any(file.endswith(".so") for file in modules[module]):
            continue
        code = b"".join(map(files.text, modules[module]))
        is_package = any(file.endswith("/__init__.py") for file in modules[module])
        absent = {name for name in {entry.name for entry in takers} if name.encode() not in code}
        lacking = () if absent and _DYNAMIC.search(code) else absent
        for entry in takers:
            # `from . import x` in a package's own __init__.py is no sign that the package has an x.
            is_own = is_package and entry.importer == module
            if is_own or entry.name in lacking:
                yield entry


def read_package(files: Files, names: Collection[str]) -> Package:
    modules = _find_modules(files.names)
    imports = {}
    mentioned = set()
    for module, paths in modules.items():
        for path in (path for path in paths if path.endswith(".py")):
            code = files.text(path)
            imports[module] = tuple(find_imports(path, code))
            mentioned |= {name for name in names if name not in mentioned and name.encode() in code}
    unresolved = _find_unresolved(chain.from_iterable(imports.values()), modules, files)
    return Package(modules, imports, tuple(dict.fromkeys(unresolved)), frozenset(mentioned))
