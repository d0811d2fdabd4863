"""Asking the scheduler what it offers."""

from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from vllm_kiln.base.errors import BuildError, InputError
from vllm_kiln.base.files import expand_user
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.cache.store import Cache
from vllm_kiln.distribute.config import CLIENT, Address, read_client_token, read_cluster
from vllm_kiln.distribute.programs import provision_sccache, require_x86

_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class Offer:
    workers: int
    cores: int
    worker_memory_mib: int
    shares_this_machine: bool = False


def fetch_offer(folder: Path) -> Offer:
    import requests  # Late, since it is slow to import and most builds have no workers.

    folder = expand_user(folder)
    cluster = read_cluster(folder)
    bearer = {"Authorization": f"Bearer {read_client_token(folder)}"}
    api = f"{cluster.url}/api/v1/scheduler"
    try:
        with requests.Session() as session:
            session.trust_env = False  # The token is for the scheduler, not for a proxy.
            session.max_redirects = 0
            status = session.get(f"{api}/status", headers={"Accept": "application/json"}, timeout=_TIMEOUT_SECONDS)
            workers, cores = (int(status.json()[key]) for key in ("num_servers", "num_cpus"))
            # The status is public. A request for a job is checked for its token first, then refused for being empty.
            job = session.post(f"{api}/alloc_job", headers=bearer, timeout=_TIMEOUT_SECONDS)
    except (requests.RequestException, ValueError, LookupError, TypeError):
        raise BuildError(
            f"No sccache scheduler answers at {cluster.scheduler}.",
            "Start it on that machine with `vllm-kiln cluster DIR --start scheduler`, and check the firewall.",
        ) from None
    if job.status_code == HTTPStatus.UNAUTHORIZED:
        raise InputError(
            f"The scheduler at {cluster.scheduler} refuses the token in {folder / CLIENT}.",
            "Use the folder that the scheduler was started from. After `cluster --force`, start every member again.",
        )
    if not workers:
        raise BuildError(
            f"The scheduler at {cluster.scheduler} has no worker.",
            "Start one, as root, with `vllm-kiln cluster DIR --start worker-1`, and read what it prints.",
        )
    return Offer(workers, cores, cluster.worker_memory_mib, any(map(Address.is_this_machine, cluster.workers)))


def probe_cluster(folder: Path, cache: Cache) -> None:
    """Fail now, before anything large is fetched, if the cluster cannot take work."""
    require_x86()
    offer = fetch_offer(folder)
    get_reporter().step(f"The cluster offers {offer.cores} cores on {offer.workers} workers")
    if missing := max(0, len(read_cluster(expand_user(folder)).workers) - offer.workers):
        get_reporter().warn(f"{missing} of the cluster's workers have not joined the scheduler.")
    provision_sccache(cache)
