"""The Python code that vLLM runs for a model's architecture, read from the source at hand."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from vllm_kiln.wheels.imports import find_imports

_MODELS = "vllm.model_executor.models"
_MODEL_PACKAGES = (f"{_MODELS}.", "vllm.models.")
# Every model imports these, and they name every other.
_SHARED = {f"{_MODELS}.{name}" for name in ("registry", "config", "interfaces", "interfaces_base", "utils", "adapters")}


def _list_files(tree: Path, module: str) -> Iterator[Path]:
    """List a module's files. A package counts whole, since its __init__.py may choose a module by name."""
    path = tree.joinpath(*module.split("."))
    yield from sorted(path.rglob("*.py")) if path.is_dir() else filter(Path.is_file, [path.with_suffix(".py")])


def _find_registered(tree: Path, architecture: str) -> list[str]:
    entry = re.compile(rf'"{re.escape(architecture)}":\s*\(\s*"([\w.]+)"')
    registry = "".join(file.read_text("utf-8", "replace") for file in _list_files(tree, f"{_MODELS}.registry"))
    return [name if name.startswith("vllm.") else f"{_MODELS}.{name}" for name in entry.findall(registry)]


def read_model_code(tree: Path, architectures: Sequence[str]) -> str | None:
    """Read their modules, and all the model code that those import. Give None if one of them is not registered."""
    roots = [_find_registered(tree, name) for name in architectures]
    waiting = [file for modules in roots for module in modules for file in _list_files(tree, module)]
    if not all(roots) or not waiting:
        return None
    code: dict[Path, bytes] = {}
    while waiting:
        if (file := waiting.pop()) in code:
            continue
        code[file] = file.read_bytes()
        for entry in find_imports(file.relative_to(tree).as_posix(), code[file]):
            for name in (entry.module, entry.whole):
                if name.startswith(_MODEL_PACKAGES) and name not in _SHARED:
                    waiting += _list_files(tree, name)
    return b"\n".join(code.values()).decode(errors="replace")
