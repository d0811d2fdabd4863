"""Compiling one of FlashInfer's modules unit by unit, with each object kept in the cache for any environment."""

import re
import shlex
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from vllm_kiln.base.files import hash_file, hash_text
from vllm_kiln.base.process import COMPILER_HEAP, capture, run
from vllm_kiln.cache.checksums import fingerprint_tree
from vllm_kiln.cache.store import Cache
from vllm_kiln.host.environment import Environment
from vllm_kiln.records.rehearsal import Recipe
from vllm_kiln.serve.flashinfer import add_module

KIND = "flashinfer"
_REMEDY = (
    "Run the same command again, which keeps the finished units, or pass --no-kernels to leave this to the first start."
)
_OBJECT = "unit.o"


@dataclass(frozen=True)
class Unit:
    command: str
    output: Path
    # Its name in the cache, which stands for all that goes into it.
    entry: str


@dataclass(frozen=True)
class Module:
    recipe: Recipe
    folder: Path
    units: tuple[Unit, ...]
    # The commands that make the library of the objects.
    linking: tuple[str, ...]


@dataclass(frozen=True)
class ModuleCompiler:
    cache: Cache
    environment: Environment
    variables: Mapping[str, str]
    # The GPUs, as the names of the cache's entries start.
    label: str
    _fingerprints: dict[Path, str] = field(default_factory=dict)

    @cached_property
    def _compiler_versions(self) -> list[str]:
        """nvcc is only a driver, and finds its GCC through the variables."""
        programs = (
            f"{self.variables.get('CUDA_HOME', '/usr/local/cuda')}/bin/nvcc",
            self.variables.get("CC", "gcc"),
            self.variables.get("CXX", "c++"),
        )
        return [capture([program, "--version"], self.variables).stdout for program in programs]

    def _fingerprint(self, path: Path) -> str:
        if path not in self._fingerprints:
            files = fingerprint_tree(path) if path.is_dir() else {}
            # The toolkit's folder links to the headers of torch's.
            files |= {
                name: self._fingerprint_link(path / name) for name, text in files.items() if text.startswith("->")
            }
            self._fingerprints[path] = hash_file(path) if path.is_file() else hash_text(ascii(files))
        return self._fingerprints[path]

    def _fingerprint_link(self, link: Path) -> str:
        return hash_file(link) if link.is_file() else hash_text(ascii(fingerprint_tree(link)))

    def _list_inputs(self, words: list[str], folder: Path) -> Iterator[Path]:
        """List the folders of the headers, and that of the source, which has those that FlashInfer wrote for it."""
        for before, word in pairwise(words):
            if before in ("-I", "-isystem", "-include"):
                yield folder / word
            elif word.startswith("-I") and word != "-I":
                yield folder / word[2:]
            elif before == "-c":
                yield (folder / word).parent

    def _describe_unit(self, recipe: Recipe, folder: Path, command: str) -> Unit:
        words = shlex.split(command)
        environment = self.environment
        # FlashInfer's own cache, in which it writes sources, is two folders above a module's.
        places = {environment.prefix, environment.base_prefix, recipe.folder.parents[1]}
        paths = sorted({str(path) for place in places for path in (place, place.resolve())}, key=len, reverse=True)
        anywhere = re.sub("|".join(f"{re.escape(path)}(?=/)" for path in paths), "", command)
        inputs = [self._fingerprint(path) for path in self._list_inputs(words, folder)]
        key = hash_text(ascii([anywhere, inputs, self._compiler_versions]))[:16]
        return Unit(command, folder / words[words.index("-o") + 1], f"{KIND}/{self.label}-{recipe.name[:120]}-{key}")

    def read(self, recipe: Recipe, folder: Path) -> Module:
        """Ask ninja for the recipe's commands, and have them write in `folder`, where nothing old can be."""
        shutil.copytree(recipe.folder, folder, ignore=shutil.ignore_patterns("*.o", "*.so", "*.d", ".ninja*"))
        text = run(
            ["ninja", "-C", folder, "-t", "commands"],
            f"ninja cannot read FlashInfer's {recipe.name}",
            _REMEDY,
            self.variables,
        )
        for path in {recipe.folder.resolve(), recipe.folder}:
            text = text.replace(f"{path}/", "./")
        commands = text.strip().splitlines()
        compiles = [command for command in commands if {"-c", "-o"} <= set(command.split())]
        units = tuple(self._describe_unit(recipe, folder, command) for command in compiles)
        return Module(recipe, folder, units, tuple(command for command in commands if command not in compiles))

    def _run(self, module: Module, command: str) -> None:
        failure = f"Compiling FlashInfer's {module.recipe.name} failed"
        run(["/bin/sh", "-c", command], failure, _REMEDY, {**self.variables, **COMPILER_HEAP}, module.folder)

    def provide(self, module: Module, unit: Unit) -> None:
        """Put the unit's object in its place, and compile it first unless the cache has it."""

        def fill(entry: Path) -> None:
            self._run(module, unit.command)
            shutil.copyfile(unit.output, entry / _OBJECT)

        unit.output.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(self.cache.ensure_checked(unit.entry, fill) / _OBJECT, unit.output)

    def link(self, module: Module) -> None:
        """Link it with this environment's libraries, into the folder in which FlashInfer looks for built modules."""
        for unit in module.units:
            self.provide(module, unit)
        for command in module.linking:
            self._run(module, command)
        add_module(self.environment, module.folder / module.recipe.library.name, module.recipe.destination)
