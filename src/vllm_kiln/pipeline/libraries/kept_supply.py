"""The official libraries as the last build has left them, judged and made native, which the next one takes over."""

import pickle
import shutil
from contextlib import suppress

from vllm_kiln.host.trees import copy_tree
from vllm_kiln.pipeline.libraries.place import Supply
from vllm_kiln.pipeline.workspace.folder import Workspace

_FILES = "files"


def read_kept_supply(space: Workspace, key: str) -> Supply | None:
    # This very code wrote it, and the seal has checked it.
    with suppress(FileNotFoundError):
        supply: Supply = pickle.loads((space.supplied / key).read_bytes())
        return supply
    return None


def keep_supply(space: Workspace, key: str, supply: Supply) -> None:
    """Keep the staging folder, which holds the supplied libraries with their rewrite done, and nothing else yet."""
    shutil.rmtree(space.supplied, ignore_errors=True)
    space.staging.mkdir(exist_ok=True)
    shutil.copytree(space.staging, space.supplied / _FILES)
    (space.supplied / key).write_bytes(pickle.dumps(supply))


def stage_kept_supply(space: Workspace) -> None:
    copy_tree(space.supplied / _FILES, space.staging)
