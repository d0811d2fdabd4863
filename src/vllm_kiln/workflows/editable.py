"""`install --editable`: an environment that runs a checkout's Python, with libraries that follow its kernels."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from email.parser import BytesHeaderParser
from pathlib import Path

from vllm_kiln.base.files import hash_text
from vllm_kiln.cache.store import Cache
from vllm_kiln.host.environment import read_or_empty
from vllm_kiln.kernels.subject import CHECKOUT_LINK, find_checkout, find_site_packages
from vllm_kiln.pipeline.build import carry_out, compile_and_stage
from vllm_kiln.pipeline.planned import Planned
from vllm_kiln.pipeline.request import Request
from vllm_kiln.records.lock import LOCK, BuildLock
from vllm_kiln.serve.checkout import Checkout
from vllm_kiln.serve.disk import require_disk_for_environment
from vllm_kiln.serve.install import require_room_for
from vllm_kiln.wheels.pack import find_info_folder, list_files, write_wheel
from vllm_kiln.workflows.install import Outcome


class EditableRequest(Request):
    @property
    def is_editable(self) -> bool:
        return True


@dataclass(frozen=True)
class Refreshed:
    # The files in the checkout that have changed.
    changed: list[str]
    # None if the environment needed no change.
    outcome: Outcome | None


def _hash_needs(info: Path, lock: BuildLock) -> str:
    """Hash what the environment rests on. The version is not among it, since each commit changes that."""
    metadata = BytesHeaderParser().parsebytes((info / "METADATA").read_bytes())
    requires = [metadata.get_all(name) for name in ("Requires-Dist", "Requires-Python")]
    built = (lock.profile.digest(), lock.left_out.names, lock.compilation.toolchain.digest())
    return hash_text(repr((requires, read_or_empty(info / "entry_points.txt"), built)))


def install_editable(
    cache: Cache, request: EditableRequest, venv: Path, update: bool, install: Callable[[Path], Outcome]
) -> Refreshed:
    """Compile what has changed in the checkout that the request names, and pack no library.

    `install` is given a wheel of the metadata alone, if the environment is new, needs other packages or is to `update`.
    """
    checkout = Checkout(Path(request.vllm or "").resolve())
    site = find_site_packages(venv, "vllm") if venv.is_dir() else None
    is_refresh = site is not None and find_checkout(site) == checkout.root
    if require_room_for(venv, request.profile, update or is_refresh) or update:
        require_disk_for_environment(cache, venv)

    def refresh(ready: Planned, folder: Path) -> tuple[list[str], Path | None]:
        staged, _ = compile_and_stage(ready)
        info = find_info_folder(staged.folder)
        made = {name: file for name, file in list_files(staged.folder).items() if not name.startswith(info.name)}
        changed = checkout.place(made, request.profile.name)
        link = f"# {_hash_needs(info, ready.lock)}\n{checkout.root}\n"
        if site and not update and read_or_empty(site / CHECKOUT_LINK) == link:
            return changed, None
        shutil.copytree(info, folder / "tree" / info.name)
        (folder / "tree" / info.name / LOCK).write_text(ready.lock.text(), encoding="utf-8")
        (folder / "tree" / CHECKOUT_LINK).write_text(link, encoding="utf-8")
        write_wheel(folder / "tree", folder / staged.wheel_name)
        return changed, folder / staged.wheel_name

    with cache.scratch() as scratch:
        changed, wheel = carry_out(request, cache, lambda ready: refresh(ready, scratch))
        return Refreshed(changed, install(wheel) if wheel else None)
