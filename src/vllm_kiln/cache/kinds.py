"""The kinds of entry in the cache, and how one of ours is told from a stranger of a like name."""

import re
from pathlib import Path
from typing import NamedTuple

from vllm_kiln.base.files import PARTIAL

COMPLETE = ".complete"
# The folder in an entry for what is learnt after it was made, which its checksum leaves out.
NOTES = ".notes"
SIGNATURE = b"vllm-kiln"
TRASH = ".kiln-trash-"
# What `clean` renames an entry to before it removes it, with the kind.
TRASHED = re.compile(rf"{re.escape(TRASH)}(\w+)-[0-9a-f]{{32}}")
KINDS = {
    "work": "build folders and their logs",
    "reproduce": "rebuilds",
    "bench": "benchmark builds",
    "ccache": "compiled units",
    "libraries": "libraries of the last builds",
    "ptx": "compiled units' PTX, for `build --compare`",
    "cubins": "assembled PTX",
    "retargeted": "wheels that `setup` has retargeted",
    "flashinfer": "FlashInfer's compiled units",
    "toolchains": "compilers, Python and torch",
    "assemblers": "ptxas and fatbinary",
    "tools": "other programs",
    "uv": "Python packages",
    "conda": "conda-forge's packages",
    "downloads": "release files",
    "sources": "unpacked sources",
    "git": "clones",
    "cutlass": "CUTLASS headers",
    "externals": "flash-attention and the like",
    "pins": "chosen tool versions",
    "costs": "measured times and memory",
    "rehearsals": "environments, tools and logs of `rehearse`",
    "scratch": "unpacked wheels",
}
# Other tools fill these, and nothing in them says on whose behalf.
BORROWED = ("ccache", "uv", "conda/packages", "conda/repodata")
_HASH = r"[0-9a-f]{16}"
_RELEASE_FILE = rf"(vllm|flashinfer.python)-\d.*\.(whl|tar\.gz)|\..+\.sha256|{PARTIAL.pattern}"


class _Form(NamedTuple):
    name: str
    # Where a person might choose such a name too, one of these must be inside, unless nothing is.
    holds: tuple[str, ...] = ()
    holds_only: str = ""
    locked: bool = True


_WORK_FILES = ("launcher.py", "toolchain", "staging", "build.log", "unfinished")
_FORMS = {
    "work": (
        _Form(r".+-\d+\.\d+.*", _WORK_FILES),
        _Form(r".+-retarget", ("staging", "vllm-*.whl")),
        _Form(r"packed-compilers|cluster-worker-\d+"),
    ),
    "bench": (_Form(r".+", ("ccache", "cubins", "stock")),),
    **dict.fromkeys(
        ("reproduce", "libraries", "sources", "git", "cutlass", "externals", "rehearsals"), (_Form(_HASH),)
    ),
    "toolchains": (_Form(rf"{_HASH}(-[0-9a-f]{{8}})?"),),
    "assemblers": (_Form(r"\d+\.\d+\.\d+(-[\d.]+)?", ("nvidia",)),),
    "tools": (_Form(r"sccache-[\d.]+|bubblewrap", ("bin", "conda-meta")),),
    "downloads": (_Form(r"(vllm|flashinfer-python)-\d.*", holds_only=_RELEASE_FILE),),
    "flashinfer": (_Form(rf"sm_.+-{_HASH}"),),
    "pins": (_Form(rf"{_HASH}\.json"),),
    "costs": (_Form(r".+-\d+\.\d+.*\.tsv"),),
    "cubins": (_Form(r"[0-9a-f]{64}\.fatbin", locked=False), _Form(r"tmp[a-z0-9_]{8}", ("unit.ptx",), locked=False)),
    "ptx": (_Form(r"[0-9a-f]{64}\.zip", locked=False),),
    "scratch": (_Form(r"kiln-[0-9a-f]{32}", locked=False),),
}


def locate_lock(path: Path) -> Path:
    return path.with_name(f"{path.name}.lock")


def is_lock(path: Path) -> bool:
    """Say whether this is a lock of ours, which is empty, unlike a uv.lock or a Cargo.lock."""
    return path.suffix == ".lock" and path.is_file() and path.stat().st_size == 0


def is_signed(path: Path) -> bool:
    return (path / COMPLETE).is_file() and (path / COMPLETE).read_bytes().startswith(SIGNATURE)


def _has_form(path: Path, form: _Form) -> bool:
    if not re.fullmatch(form.name, path.name) or (form.locked and not is_lock(locate_lock(path))):
        return False
    if not path.is_dir():
        return not (form.holds or form.holds_only)
    if form.holds_only:
        return all(re.fullmatch(form.holds_only, child.name) for child in path.iterdir())
    return not form.holds or not any(path.iterdir()) or any(any(path.glob(pattern)) for pattern in form.holds)


def is_ours(kind: str, path: Path) -> bool:
    """Say whether we made an entry. A home folder may well have a `work` or a `git`, so the kind proves nothing."""
    if TRASHED.fullmatch(path.name) or PARTIAL.fullmatch(path.name) or is_signed(path):
        return True
    return any(_has_form(path, form) for form in _FORMS.get(kind, ()))


def may_write(path: Path) -> bool:
    """Say whether a name that we chose is free or ours. The lock is made first, so even half an entry has one."""
    return not path.exists() or is_lock(locate_lock(path)) or is_signed(path)
