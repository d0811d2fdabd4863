"""Which files of a vLLM source can reach its libraries."""

import re
from pathlib import Path

from vllm_kiln.host.trees import hash_member, list_tree_files
from vllm_kiln.sources.vllm import Source

# Named are the files that cannot, so that a folder which upstream adds counts until it is known not to.
_BESIDE_THE_BUILD = re.compile(
    r"(tests|docs|examples|benchmarks|recipes|docker|requirements|tools/pre_commit|vllm\.egg-info|\.[^/]+)/.+"
    r"|\.[^/]+|[^/]+\.ya?ml|.+\.md|PKG-INFO|setup\.cfg|MANIFEST\.in|LICENSE|DCO"
)
_NATIVE = re.compile(r".+(\.(c|cc|cpp|cxx|cu|cuh|h|hh|hpp|inc|inl|cmake)|/CMakeLists\.txt)")


def is_compiled_input(path: str) -> bool:
    if path.startswith("vllm/"):
        return bool(_NATIVE.fullmatch(path))
    return not _BESIDE_THE_BUILD.fullmatch(path)


def hash_compiled_inputs(tree: Path) -> dict[str, str]:
    """Give the SHA-256 of each compiled input, by its path."""
    return {name: hash_member(tree, name) for name in sorted(list_tree_files(tree)) if is_compiled_input(name)}


def find_changed_inputs(source: Source, other: Source) -> set[str]:
    names = {*source.edits, *other.edits} if source.sha256 == other.sha256 else {*source.files(), *other.files()}
    return {name for name in names if is_compiled_input(name) and source.content(name) != other.content(name)}
