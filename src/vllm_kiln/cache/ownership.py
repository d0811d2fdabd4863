"""Whose a cache folder is: ours, or the user's, in which case the cache goes in a subfolder."""

import re
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from vllm_kiln.base.files import PARTIAL, has_pattern, write_atomically
from vllm_kiln.cache.kinds import KINDS

TAG = "CACHEDIR.TAG"
# The cache's name inside a folder of the user's.
SUBFOLDER = "vllm-kiln-cache"
_MAKER = "This file is a cache directory tag created by vllm-kiln."
_TAG_TEXT = f"Signature: 8a477f597d28d172789f06886806bc55\n# {_MAKER}\n# See https://bford.info/cachedir/\n"


def find_default_root() -> Path:
    return user_cache_path("vllm-kiln")


def _is_free(folder: Path) -> bool:
    """Say whether it holds nothing of the user's. A kind may have been linked to a shared folder beforehand."""
    entries = folder.iterdir() if folder.is_dir() else ()
    unlinked = (entry for entry in entries if not (entry.name in KINDS and entry.is_symlink()))
    return all(entry.name == "lost+found" or PARTIAL.fullmatch(entry.name) for entry in unlinked)


def is_all_ours(root: Path) -> bool:
    # The tag comes last, since another process may write it meanwhile.
    return root == find_default_root().resolve() or _is_free(root) or has_pattern(root / TAG, re.escape(_MAKER))


def find_root(folder: Path) -> Path:
    """Find where the cache lies, given the folder that the user named."""
    return folder if is_all_ours(folder) else folder / SUBFOLDER


def claim(root: Path) -> None:
    """Tag it, unless anything in it may be the user's: backup tools skip a tagged folder."""
    if not (root / TAG).exists() and is_all_ours(root):
        with suppress(PermissionError):  # A cache that is only read needs none.
            write_atomically(root / TAG, _TAG_TEXT)
