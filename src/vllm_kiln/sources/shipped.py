"""Our own patches. Each is a folder in `patches/`, which docs/patches.md describes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from pydantic import Field

from vllm_kiln.base.documents import read_toml, validate
from vllm_kiln.base.errors import BuildError, InputError, suggest_choices
from vllm_kiln.base.files import find_shipped, hash_text
from vllm_kiln.base.values import Frozen
from vllm_kiln.policy.families import Releases, covers
from vllm_kiln.records.code import read_shipped_files
from vllm_kiln.sources.compiled import is_compiled_input
from vllm_kiln.sources.patches import Patch, find_effects, list_touched_paths, require_diff
from vllm_kiln.sources.patching import apply_patch

# What may be true of a build.
Circumstance = Literal["externals-compiled", "externals-not-compiled", "several-gpus"]


class PatchFile(Frozen):
    summary: str
    reason: str
    order: int = Field(ge=0, lt=1000)
    releases: Releases
    opt_in: bool = False
    when: Circumstance | None = None
    # It changes no library, and is needed even where nothing is compiled.
    packaging: bool = False


@dataclass(frozen=True)
class ShippedPatch:
    name: str
    stated: PatchFile
    # What it adds, by its path in vLLM's source.
    files: Mapping[str, bytes]
    # What it changes in upstream's own files.
    diff: Patch | None

    @property
    def sha256(self) -> str:
        return hash_text(repr((self.files, self.diff and self.diff.content)))

    @property
    def effects(self) -> list[str]:
        return find_effects(b"\n".join(self.files.values()))

    def find_edited_inputs(self) -> set[str]:
        """Find the compiled inputs of upstream's that it changes."""
        return set(filter(is_compiled_input, list_touched_paths(self.diff))) if self.diff else set()

    def apply(self, tree: Path, vllm: str) -> str:
        outcome = "already present"
        if self.diff:
            require_diff(self.diff)
            outcome = apply_patch(self.diff, tree, vllm)
        for name, content in self.files.items():
            if not (file := tree / name).exists():
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content)
                outcome = "applied"
            elif file.read_bytes() != content:
                message = f"The patch '{self.name}' adds {name}, and the source has another file of that name."
                raise BuildError(message, f"Rename that file, or pass --skip-patch {self.name}.")
        return outcome


def read_shipped_patch(folder: Path) -> ShippedPatch:
    path = folder / "patch.toml"
    stated = validate(PatchFile, read_toml(path), path, "Correct the file; docs/patches.md lists the keys.")
    files = read_shipped_files(folder / "files")
    own = read_shipped_files(folder)
    if "rules.cmake" in own:
        # `cmake-hooks` includes the modules in the order of their names.
        files[f"cmake/kiln/{stated.order:03}-{folder.name}.cmake"] = own["rules.cmake"]
    diff = Patch(folder.name, own["upstream.diff"], anchored=True) if "upstream.diff" in own else None
    return ShippedPatch(folder.name, stated, files, diff)


@cache
def read_shipped_patches() -> Mapping[str, ShippedPatch]:
    """Read every shipped patch, in their order."""
    patches = (read_shipped_patch(path.parent) for path in sorted(find_shipped("patches").glob("*/patch.toml")))
    return {patch.name: patch for patch in sorted(patches, key=lambda patch: patch.stated.order)}


def require_patch_names(names: Collection[str]) -> None:
    for name in sorted({*names} - read_shipped_patches().keys()):
        raise InputError(f"There is no patch '{name}'.", suggest_choices(name, read_shipped_patches()))


def choose_patches(vllm: str, skipped: Collection[str] = (), added: Collection[str] = ()) -> list[ShippedPatch]:
    """Choose the patches for a release. Which of them a build takes also depends on their `when`."""
    require_patch_names([*skipped, *added])
    patches = read_shipped_patches()
    for name in added:
        if not covers(releases := patches[name].stated.releases, vllm):
            raise InputError(f"The patch '{name}' is for vLLM {releases}, not {vllm}.", "Leave it out.")
    wanted = (patch for patch in patches.values() if not patch.stated.opt_in or patch.name in added)
    return [patch for patch in wanted if patch.name not in skipped and covers(patch.stated.releases, vllm)]
