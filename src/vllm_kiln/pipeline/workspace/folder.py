"""The folder in which one target is built: a patched copy of the source, CMake's files and the logs."""

import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.version import Version

from vllm_kiln.base.errors import BuildError, InputError
from vllm_kiln.base.files import Subpath, hash_file, hash_text
from vllm_kiln.base.process import COMPILER_HEAP, Command, redact_log, run, supervise
from vllm_kiln.cache.store import Cache
from vllm_kiln.diagnose.explain import explain_file
from vllm_kiln.gpus.target import VERSION_VARIABLE, Target
from vllm_kiln.pipeline.workspace.emptied import keep_registrations
from vllm_kiln.pipeline.workspace.launcher import HOST_UNITS, PTX_FOLDER
from vllm_kiln.pipeline.workspace.tree import Tree
from vllm_kiln.policy.parts import NOTHING_LEFT_OUT, LeftOut
from vllm_kiln.records.lock import TakenWheel
from vllm_kiln.sources.compiled import hash_compiled_inputs
from vllm_kiln.toolchain.layout import Toolchain, quote_for_cmake
from vllm_kiln.toolchain.pypi import make_uv_environment

DISK_GIB = 4
UNFINISHED = "unfinished"
# Upstream's level without its -g. In a .cu file the host code only launches kernels, and -O1 does for that.
# None of these reaches device code, which nvcc always optimises in full.
FLAGS = {"compile": "-O2 -DNDEBUG", "link": "-s", "compile_cuda": "-Xcompiler=-O1 -DNDEBUG"}
DEBUG_FLAGS = {"compile": "-O2 -g -DNDEBUG", "link": ""}
_SCRIPTS = tuple(
    Path(__file__).with_name(f"{name}.py") for name in ("launcher", "stub_linker", "script_compiler", "merge_check")
)
_IGNORED = ("TORCH_CUDA_ARCH_LIST", "CUDA_HOME", "CUDA_PATH", "CC", "CXX", "CFLAGS", "CXXFLAGS", "LDFLAGS")
_IGNORED_PREFIXES = ("NVCC_", "CMAKE_", "VLLM_USE_PRECOMPILED", "VLLM_CUTLASS_")


def _name_series(target: Target) -> str:
    """Name the profile and the release that starts the series, so that a new commit or tag finds the same folder."""
    version = Version(target.vllm)
    return f"{target.profile.name}-{version.major}.{version.minor}.0"


def name_work_folder(target: Target, cache: Cache) -> str:
    return f"work/{_name_series(target)}" + ("-cold" if cache.is_cold else "")


def list_stray_variables() -> list[str]:
    return sorted(name for name in os.environ if name in _IGNORED or name.startswith(_IGNORED_PREFIXES))


def require_plain_path(cache: Cache) -> None:
    if unsafe := re.search(r"[^\w./+@-]", str(cache.root)):
        raise InputError(
            f"The cache path {cache.root} holds {unsafe[0]!r}, which vLLM's build does not quote.",
            "Choose a path of letters, digits and ._-+@ with --cache-dir or VLLM_KILN_CACHE.",
        )


class Layout:
    """A layout adds the external projects to a work folder. By default it adds nothing."""

    def lay_out(self, space: "Workspace") -> None:
        """Write their files, before CMake runs."""

    def get_cmake_settings(self, space: "Workspace") -> dict[str, object]:
        return {}

    def get_variables(self, space: "Workspace") -> dict[str, str]:
        return {}


@dataclass(frozen=True)
class Workspace:
    root: Path
    cache: Cache
    target: Target
    toolchain: Toolchain
    cutlass: Path
    flags: Mapping[str, str] = field(default_factory=lambda: FLAGS)
    # In place of the target's own, where a partial build says so.
    variables: Mapping[str, str] = field(default_factory=dict)
    externals: Layout = field(default_factory=Layout)
    left_out: LeftOut = NOTHING_LEFT_OUT

    source = Subpath("root", "src")
    build = Subpath("root", "build")
    staging = Subpath("root", "staging")
    installed = Subpath("root", "installed")
    packaging = Subpath("root", "packaging")
    supplied = Subpath("root", "supplied")
    earlier_wheel = Subpath("root", "earlier.whl")
    log = Subpath("root", "build.log")
    journal = Subpath("root", "units.jsonl")
    ptx = Subpath("cache.compiled", "ptx")
    state = Subpath("root", "state.json")
    # The sources that are emptied, as they were.
    _whole = Subpath("root", "whole")

    @property
    def costs_name(self) -> str:
        return f"{_name_series(self.target)}.tsv"

    @property
    def linked(self) -> Toolchain:
        """Reach the toolchain through a link here, so that commands read the same for every release and cache."""
        return replace(self.toolchain, root=self.root / "toolchain")

    @property
    def launcher(self) -> tuple[str | Path, ...]:
        return (self.toolchain.python, "-I", "-S", self.root / "launcher.py", self.journal, self.source)

    @property
    def link_flags(self) -> list[str]:
        return [*self.flags["link"].split(), str(self.toolchain.compat_object)]

    def forget(self) -> None:
        """Make the next build start from nothing."""
        self.state.unlink(missing_ok=True)

    def describe_setting(self) -> str:
        """Give a text that changes with the tools, their settings and the variables, but not with the version."""
        variables = {name: value for name, value in self.variables.items() if name != VERSION_VARIABLE}
        return repr((self.toolchain.root, self.cutlass, self.cache.compiled, self._format_settings(), variables))

    def list_header_wheels(self, taken: Iterable[TakenWheel]) -> list[str]:
        """List the hashes of the official wheels whose headers are compiled. CMake is told only where those lie."""
        settings = self.externals.get_cmake_settings(self)
        return [wheel.sha256 for wheel in taken if any(f"{name}_SOURCE_DIR" in settings for name in wheel.projects)]

    def prepare(self, tree: Tree) -> None:
        """Make the folder anew."""
        self.forget()
        shutil.rmtree(self.root, ignore_errors=True)
        self.root.mkdir(parents=True)
        self.linked.root.symlink_to(self.toolchain.root)
        self.build.mkdir()
        (self.root / "cutlass").symlink_to(self.cutlass)
        tree.write(self.source, tree.fingerprints)
        for script in _SCRIPTS:
            shutil.copy(script, self.root)
        self.externals.lay_out(self)
        (self.root / "settings.cmake").write_text(self._format_settings())

    def ask_ninja(self, tool: str, *arguments: str) -> str:
        command = ["ninja", "-C", str(self.build), "-t", tool, *arguments]
        return run(command, f"ninja cannot list the build's {tool}", f"Delete {self.root}.", self.environment())

    def read_dependencies(self) -> dict[Path, set[Path]]:
        """Read the files that each object was compiled from."""
        records = re.findall(r"(?m)^(\S.*): #deps .*\n((?: +.*\n)*)", self.ask_ninja("deps"))
        names = {line for _, lines in records for line in lines.splitlines()}
        paths = {name: Path(os.path.normpath(self.build / name.strip())) for name in names}
        return {self.build / object_: {paths[name] for name in lines.splitlines()} for object_, lines in records}

    def list_read_by_ninja(self) -> set[str]:
        """List the source's files that a compiler has read, or that a custom command depends on."""
        if not (self.build / "build.ninja").exists():
            return set()
        # ccache gives paths from the build folder, and CMake gives whole ones.
        listed = (self.ask_ninja("deps") + self.ask_ninja("targets", "rule") + "\n").replace(str(self.root), "..")
        return {os.path.normpath(name) for name in set(re.findall(rf"\.\./{self.source.name}/(.+)", listed))}

    def hash_compiled_inputs(self, targets: Iterable[str]) -> str:
        """Hash the compiled inputs as they are now, and how this folder has them compiled, wherever it lies."""
        settings = self._format_settings()
        # setup.py and CMake can read any file, such as vllm/envs.py, so their outcome counts too.
        if (self.build / "build.ninja").exists():
            # CMake's first run asks the linker for more lists of what it read than a later run does.
            commands = " ".join(self.ask_ninja("commands", *targets).split())
            settings += re.sub(r"-Wl,--dependency-file=\S+ *", "", commands)
        settings = settings.replace(str(self.root), "").replace(str(self.toolchain.root), "")
        parts = (hash_compiled_inputs(self.source), *map(hash_file, _SCRIPTS), settings)
        return hash_text(repr(parts))

    def empty(self, sources: Iterable[str]) -> None:
        """Leave units out by taking their code away. All others keep their flags, and so their place in ccache."""
        for path in {self.source / name for name in sources}:
            (whole := self._whole / path.relative_to(self.source)).parent.mkdir(parents=True, exist_ok=True)
            status = path.rename(whole).stat()
            path.write_bytes(keep_registrations(whole.read_bytes()))
            # Each run empties it again, which ninja must not take for an edit.
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    def refill(self) -> None:
        """Undo `empty`, so that CMake and the choice of groups always see the whole source."""
        for whole in [file for file in self._whole.rglob("*") if file.is_file()]:
            whole.replace(self.source / whole.relative_to(self._whole))

    def compile_as_host_code(self, units: Iterable[str]) -> None:
        """Have the launcher compile them as C++. As CUDA, even an empty source takes two seconds."""
        (self.root / HOST_UNITS).write_text("\n".join(units))

    def run(self, command: Command, env: Mapping[str, str], tick: Callable[[], None] = lambda: None) -> int:
        """Run a command in the source folder, with its output in the log, and give its exit status."""
        with self.log.open("ab", buffering=0) as log:
            log.write(os.fsencode(f"# vllm-kiln, in {self.source}\n"))
            start = log.tell()
            try:
                return supervise(command, log, log, env, self.source, tick)
            finally:
                redact_log(self.log, start)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Add to a failure the causes that `explain` finds in what the block logs."""
        start = self.log.stat().st_size if self.log.exists() else 0
        try:
            yield
        except BuildError as error:
            findings = explain_file(self.log, start, self.target.profile)
            error.findings = tuple(finding for finding in findings if finding.severity == "error")
            raise

    def _format_settings(self) -> str:
        settings = self.cmake_settings().items()
        return "".join(f'set({name} {quote_for_cmake(value)} CACHE STRING "" FORCE)\n' for name, value in settings)

    def _choose_flags(self, language: str) -> str:
        flags = self.flags.get(f"compile_{language.lower()}", self.flags["compile"])
        if "-g" not in flags.split():
            return flags
        # Debug information names the build's folders, which must not reach the wheel.
        option = f"{'-Xcompiler=' if language == 'CUDA' else ''}-fdebug-prefix-map"
        return f"{flags} {option}={self.root}=/kiln {option}={self.toolchain.root}=/kiln/toolchain"

    def cmake_settings(self) -> dict[str, object]:
        settings = self.linked.cmake_settings() | {
            "CMAKE_SKIP_RPATH": "ON",
            # The schedule is written into build.ninja, and a regeneration would undo it.
            "CMAKE_SUPPRESS_REGENERATION": "ON",
            "CMAKE_CXX_SCAN_FOR_MODULES": "OFF",
            "CMAKE_MODULE_LINKER_FLAGS": " ".join(self.link_flags),
        }
        for language in ("CXX", "CUDA"):
            settings[f"CMAKE_{language}_FLAGS_RELWITHDEBINFO"] = self._choose_flags(language)
            settings[f"CMAKE_{language}_COMPILER_LAUNCHER"] = ";".join(map(str, self.launcher))
            if self.left_out:
                linker = (*self.launcher[:3], self.root / "stub_linker.py", self.left_out)
                settings[f"CMAKE_{language}_LINKER_LAUNCHER"] = ";".join(map(str, linker))
        return settings | self.externals.get_cmake_settings(self)

    def environment(self) -> dict[str, str]:
        return {
            **make_uv_environment(self.cache),
            **self.linked.environment(),
            **self.externals.get_variables(self),
            **self.target.environment(),
            **self.variables,
            **COMPILER_HEAP,
            "SOURCE_DATE_EPOCH": "315532800",
            "CMAKE_ARGS": f"-C {self.root / 'settings.cmake'}",
            PTX_FOLDER: str(self.ptx),
            "KILN_BUILD_DIR": str(self.build),
            "VLLM_CUTLASS_SRC_DIR": str(self.root / "cutlass"),
            # setuptools-scm must not find a repository that happens to hold the cache.
            "GIT_CEILING_DIRECTORIES": str(self.root),
            "SETUPTOOLS_SCM_IGNORE_VCS_ROOTS": os.pathsep.join(map(str, self.root.parents)),
            "PYTHONHASHSEED": "0",
            "CCACHE_DIR": str(self.cache.compiled / "ccache"),
            # Paths below the cache become relative, in the hash and in __FILE__ alike.
            "CCACHE_BASEDIR": str(self.cache.root),
            "CCACHE_NOHASHDIR": "1",
            "CCACHE_DEPEND": "1",
            "CCACHE_COMPILERCHECK": f"string:{self.toolchain.pins.hash_compilers()}",
            "CCACHE_MAXSIZE": "10G",
            "CCACHE_REMOTE_STORAGE": "" if self.cache.is_cold else os.environ.get("CCACHE_REMOTE_STORAGE", ""),
        }
