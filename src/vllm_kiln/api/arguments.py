"""What the API's functions have in common."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from vllm_kiln.base.network import using_network
from vllm_kiln.base.progress import Reporter, reporting_to
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.profile import Profile

# A name, `auto`, the path of a TOML file, or the profile itself.
ProfileLike = str | Path | Profile
PathLike = str | Path
# One model or several, each by its name or its path.
Models = PathLike | Sequence[PathLike]


@contextmanager
def working(cache_dir: PathLike | None, reporter: Reporter | None, offline: bool = False) -> Iterator[Cache]:
    with reporting_to(reporter), using_network(not offline):
        yield Cache.at(cache_dir)
