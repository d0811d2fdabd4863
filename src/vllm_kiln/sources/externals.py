"""The projects that vLLM's CMake would clone, fetched at its pins or from where the user says."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from vllm_kiln.base.errors import BuildError, InputError, suggest_closest
from vllm_kiln.base.files import expand_user
from vllm_kiln.base.redaction import quote_login, redact
from vllm_kiln.cache.store import Cache
from vllm_kiln.host.git import run_git
from vllm_kiln.host.trees import copy_tree, hash_tree, require_digest
from vllm_kiln.records.pins import ExternalPin
from vllm_kiln.sources.compiled import is_compiled_input
from vllm_kiln.sources.mirror import SHORT_HASH, WHOLE_HASH
from vllm_kiln.sources.remote import clone_once
from vllm_kiln.sources.urls import split_url
from vllm_kiln.sources.vllm import Source

FOLDER = "folder"
DECLARATIONS = "cmake/external_projects"
_ALIASES = {"flash_attention": "vllm_flash_attn", "flash_attn": "vllm_flash_attn"}
_FOR_AMD = re.compile(r"[/:]ROCm\w*/", re.IGNORECASE)
_OWN_FILE = re.compile(r"(?:\$\{(?:CMAKE|CMAKE_CURRENT|PROJECT)_SOURCE_DIR\}/)?((?:[\w-]+/)+[\w.-]+\.\w+)")


@dataclass(frozen=True)
class Declaration:
    """This is what one file in cmake/external_projects asks for."""

    name: str
    url: str | None
    ref: str | None
    submodules: tuple[str, ...]
    # How CMake is told of a copy: FetchContent's own setting or, where that has no effect, vLLM's.
    cmake_variable: str | None
    # The file's words, without its comments and its pin.
    rules: tuple[str, ...] = ()

    @property
    def file(self) -> str:
        return f"{DECLARATIONS}/{self.name}.cmake"

    @property
    def helpers(self) -> list[str]:
        """These are vLLM's own files that go into the project, such as FlashKDA's bindings and DeepGEMM's script."""
        paths = {match[1] for word in self.rules if (match := _OWN_FILE.fullmatch(word))}
        return sorted(filter(is_compiled_input, paths))

    def has_pin_of(self, other: "Declaration") -> bool:
        """Say whether both ask for one revision. A hash names the same in any repository, and a tag does not."""
        if not self.ref:
            return self == other
        if other.ref and WHOLE_HASH.fullmatch(other.ref):
            return other.ref == self.ref or (bool(SHORT_HASH.fullmatch(self.ref)) and other.ref.startswith(self.ref))
        return (self.url, self.ref) == (other.url, other.ref)


@dataclass(frozen=True)
class External:
    pin: ExternalPin
    tree: Path
    cmake_variable: str | None

    def copy_to(self, destination: Path) -> None:
        copy_tree(self.tree, destination)
        if self.pin.origin == FOLDER:
            require_digest(self.tree, self.pin.revision)


def parse_declaration(name: str, cmake: str) -> Declaration:
    cmake = re.sub(r"^\s*#.*", "", cmake, flags=re.MULTILINE)
    # Where ROCm has its own value, CUDA's comes last.
    variables = dict(re.findall(r'set\((\w+)\s+"([^"$]+)"', cmake))

    def find_value(keyword: str, variable_ending: str) -> str | None:
        if match := re.search(rf'{keyword}\s+"?([^\s")]+)', cmake):
            return variables.get(match[1][2:-1]) if match[1].startswith("${") else match[1]
        return next((text for key, text in variables.items() if key.endswith(variable_ending)), None)

    submodules = re.search(r"GIT_SUBMODULES\s+([^)\n]*)", cmake)
    content = re.search(r"FetchContent_Declare\(\s*([\w-]+)", cmake)
    own = re.search(r"ENV\{(\w+_SRC_DIR)\}", cmake)
    url = find_value("GIT_REPOSITORY", "_GIT")
    ref = find_value("GIT_TAG", "_TAG")
    return Declaration(
        name=name,
        url=url,
        ref=ref,
        rules=tuple(word for word in re.findall(r'[^\s"()]+|["()]', cmake) if word not in (url, ref)),
        submodules=tuple(submodules[1].replace('"', "").split()) if submodules else (".",),
        cmake_variable=f"FETCHCONTENT_SOURCE_DIR_{content[1].upper()}" if content else own and own[1],
    )


def read_declarations(source: Source) -> list[Declaration]:
    names = {file.relative_to(source.tree).as_posix() for file in source.tree.glob(f"{DECLARATIONS}/*")}
    files = filter(re.compile(rf"{DECLARATIONS}/[^/]+\.cmake").fullmatch, sorted(names | source.edits.keys()))
    return [parse_declaration(Path(name).stem, source.text(name)) for name in files if source.has(name)]


def list_project_names(*sources: Source) -> tuple[str, ...]:
    return tuple(sorted({project.name for source in sources for project in read_declarations(source)}))


def parse_overrides(settings: Iterable[str], declared: Iterable[Declaration]) -> dict[str, str]:
    """Parse each `--external NAME=WHERE`."""
    names = [project.name for project in declared]
    overrides = {}
    for setting in settings:
        word, _, where = (part.strip() for part in setting.partition("="))
        name = word.lower().replace("-", "_")
        name = name if name in names else _ALIASES.get(name, name)
        if name not in names or not where:
            raise InputError(
                f"--external is '{setting}', and not NAME=URL or NAME=FOLDER for a project of this vLLM.",
                f"{suggest_closest(name, names) if where else ''}The names are {', '.join(names)}.",
            )
        overrides[name] = where
    return overrides


def _list_submodules(project: Declaration, tree: Path) -> list[str]:
    """List the paths that vLLM asks for, without those for AMD's GPUs, which flash-attention has."""
    if not (tree / ".gitmodules").exists():
        return []
    if project.submodules != (".",):
        return list(project.submodules)
    listing = run_git("config", "--file=.gitmodules", "--null", "--list", cwd=tree)
    settings = dict(entry.partition("\n")[::2] for entry in listing.split("\0"))
    paths = {key.removesuffix("path"): path for key, path in settings.items() if key.endswith(".path")}
    # .gitmodules may still list one that the commit no longer has.
    present = {module: path for module, path in paths.items() if (tree / path).is_dir()}
    return [path for module, path in present.items() if not _FOR_AMD.search(settings.get(f"{module}url", ""))]


def _clone(cache: Cache, project: Declaration, url: str | None, ref: str | None) -> External:
    if not url or not ref:
        raise BuildError(
            f"cmake/external_projects/{project.name}.cmake names no repository and commit that can be read.",
            f"Give them with --external {project.name}=URL@REF.",
        )

    def add_submodules(tree: Path) -> None:
        if paths := _list_submodules(project, tree):
            update = ("submodule", "update", "--init", "--recursive", "--depth=1", "--", *paths)
            run_git("-c", f"remote.origin.url={quote_login(url)}", *update, cwd=tree)

    pin = ExternalPin(name=project.name, origin=f"{redact(url)}@{ref}", revision="")
    try:
        entry = f"externals/{pin.digest()[:16]}"
        tree, commit = clone_once(cache, entry, project.name, url, ref, add_submodules, pinned=ref == project.ref)
    except BuildError as error:
        remedy = f"Point it at a mirror or a folder with --external {project.name}=WHERE."
        raise BuildError(
            f"Could not fetch {project.name} at {ref} from {redact(url)}. {error.message}",
            "Give all 40 digits of its hash." if SHORT_HASH.fullmatch(ref) else remedy,
        ) from None
    return External(pin.model_copy(update={"revision": commit}), tree, project.cmake_variable)


def fetch_external(cache: Cache, project: Declaration, overrides: Mapping[str, str]) -> External:
    if not (where := overrides.get(project.name)):
        return _clone(cache, project, project.url, project.ref)
    if remote := split_url(where):
        url, ref = remote
        return _clone(cache, project, url, project.ref if ref == "HEAD" and not where.endswith("@HEAD") else ref)
    if not (tree := expand_user(where).resolve()).is_dir():
        raise InputError(f"--external: {where} is neither a git URL nor a folder.", "Check the path.")
    pin = ExternalPin(name=project.name, origin=FOLDER, revision=hash_tree(tree))
    return External(pin, tree, project.cmake_variable)
