"""Whether the disk has room for an environment, asked before the work that a full one would waste."""

import fcntl
import shutil
import tempfile
from pathlib import Path

from vllm_kiln.base.files import GIB, find_existing
from vllm_kiln.cache.prune import measure_disk_bytes
from vllm_kiln.cache.store import Cache
from vllm_kiln.serve.generations import Generations
from vllm_kiln.toolchain.pypi import DiskFullError

# torch, its CUDA libraries and vLLM's other dependencies, rounded down.
_PACKAGES_BYTES = 8 * GIB
_FICLONE = 0x40049409


def _shares_blocks(folder: Path) -> bool:
    """Say whether a copy takes no room here, as on Btrfs and XFS."""
    try:
        with tempfile.TemporaryFile(dir=folder) as source, tempfile.TemporaryFile(dir=folder) as copy:
            fcntl.ioctl(copy, _FICLONE, source.fileno())
    except OSError:
        return False
    return True


def _require(folder: Generations, needed: int, purpose: str) -> None:
    # An install begins by removing what a stopped one left.
    free = shutil.disk_usage(find_existing(folder.root)).free + measure_disk_bytes(folder.list_unneeded())
    if needed <= free:
        return
    remedy = "Free some space, or give --venv a folder on a larger disk."
    if previous := folder.find_previous():
        remedy += f" You may delete {previous}, if you can do without `--rollback`."
    message = f"{folder.venv} needs {needed / GIB:.1f} GiB for {purpose}, and has {free / GIB:.1f} GiB free."
    raise DiskFullError(f"Too little disk: {message}", remedy)


def require_disk_for_copy(folder: Generations) -> None:
    if not _shares_blocks(folder.root):
        _require(folder, measure_disk_bytes([(folder.root / "lib").resolve()]), "the copy that an update works on")


def require_disk_for_environment(cache: Cache, venv: Path) -> None:
    """Check for an environment with vLLM's real dependencies, whether that is a new one or an update."""
    folder = Generations(venv)
    if any(folder.root.glob("lib/*/site-packages/torch")):
        require_disk_for_copy(folder)
        return
    disk = find_existing(folder.root)
    is_with_cache = disk.stat().st_dev == find_existing(cache.root).stat().st_dev
    downloads = _PACKAGES_BYTES * (is_with_cache and not any(cache.root.glob("uv/archive-*/*/torch")))
    copies = _PACKAGES_BYTES * (not (is_with_cache and _shares_blocks(disk)))
    _require(folder, downloads + copies, "its packages" + f" and their downloads in {cache.root}" * bool(downloads))
