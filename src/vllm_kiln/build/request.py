"""What the user asked to have built, and the source that it names."""

from dataclasses import dataclass
from pathlib import Path

from vllm_kiln.cache import Cache, require_disk
from vllm_kiln.errors import InputError
from vllm_kiln.machine import requested_jobs
from vllm_kiln.model import Minor
from vllm_kiln.sources.cutlass import UPSTREAM, Route
from vllm_kiln.sources.index import Index
from vllm_kiln.sources.vllm import Source, open_source
from vllm_kiln.targets.profile import Profile
from vllm_kiln.targets.resolve import Target, require_python, resolve
from vllm_kiln.toolchain.pins import require_buildable

_SOURCE_DISK_GIB = 1


@dataclass(frozen=True)
class Request:
    profile: Profile
    vllm: str | None = None
    cuda: Minor | None = None
    python: Minor | None = None
    release_wheel: Path | None = None
    cutlass: Route | None = None
    cutlass_url: str = UPSTREAM
    patches: tuple[Path, ...] = ()
    skip_patches: tuple[str, ...] = ()
    jobs: int | None = None
    memory_mib: int | None = None


def open_request(request: Request, cache: Cache) -> tuple[Target, Source]:
    """Refuse what is impossible before anything is downloaded, then fetch the source."""

    def target_for(version: str) -> Target:
        target = resolve(request.profile, version, request.cuda, request.python)
        require_buildable(target)
        return target

    requested_jobs(request.jobs)
    wanted = (request.vllm or request.profile.vllm).strip()
    if "/" in wanted or wanted.startswith((".", "~")) or wanted.endswith(".tar.gz") or Path(wanted).is_dir():
        path = Path(wanted).expanduser()
        if not path.exists():
            raise InputError(f"{wanted} does not exist.", "Give --vllm a release, `latest`, a folder or a .tar.gz.")
    else:
        index = Index(cache)
        version = target_for(index.latest("vllm") if wanted.lower() == "latest" else wanted).vllm
        require_disk(cache.root, _SOURCE_DISK_GIB)
        path = index.sdist("vllm", version)
    source = open_source(path, cache)
    target = target_for(source.version)
    require_python(target.vllm, source.requires_python, target.python)
    return target, source
