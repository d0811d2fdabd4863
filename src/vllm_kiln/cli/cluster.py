"""`cluster`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vllm_kiln.base.documents import validate
from vllm_kiln.base.errors import InputError, refusing
from vllm_kiln.base.files import expand_user
from vllm_kiln.cache.store import Cache
from vllm_kiln.cli.options import CacheDir, Json
from vllm_kiln.cli.output import err, print_json, reporting, say, warn
from vllm_kiln.distribute.config import MAX_WORKERS, SCHEDULER_PORT, WORKER_PORT, Address, Cluster, write_cluster
from vllm_kiln.distribute.member import run_member

_WORKER_MEMORY_GIB = 16


def _parse_address(option: str, text: str, default_port: int) -> Address:
    with refusing(ValueError, f"{option}:", "Give the machine's own address in numbers, not its name."):
        return Address.parse(text, default_port)


def _describe(address: str | None, count: int | None, listed: list[str] | None, memory_gib: float | None) -> Cluster:
    if count and listed:
        raise InputError("--workers and --worker were both given.", "Give one --worker for each, or only their number.")
    scheduler = _parse_address("--address", "127.0.0.1" if address is None else address, SCHEDULER_PORT)
    beside = [f"{scheduler.host}:{scheduler.port + number}" for number in range(1, (count or 1) + 1)]
    workers = [_parse_address("--worker", text, WORKER_PORT) for text in listed or beside]
    memory_mib = (memory_gib or _WORKER_MEMORY_GIB) * 1024 // 1
    values = {"scheduler": scheduler, "workers": workers, "worker_memory_mib": memory_mib}
    return validate(Cluster, values, "The cluster", "Correct the options.")


def _print_commands(folder: Path, described: Cluster, json: bool) -> None:
    members = described.members()
    starts = {name: shlex.join(["vllm-kiln", "cluster", str(folder), "--start", name]) for name in members}
    build = shlex.join(["vllm-kiln", "build", "--profile", "PROFILE", "--distribute", "--cluster", str(folder)])
    if not described.scheduler.host.is_loopback:
        warn("The scheduler takes its tokens over plain HTTP. Keep the cluster on a network that you trust.")
    if json:
        listed = {name: {"address": str(address), "start": starts[name]} for name, address in members.items()}
        print_json({"ok": True, "folder": folder, "members": listed, "build": build})
        return
    say(f"Wrote {folder}. Its files hold secrets: copy them privately, and only where they are needed.")
    for name, address in members.items():
        user = "" if name == "scheduler" else ", as root"
        say(f"on {address.host}{user}, with {name}.toml\n  {starts[name]}", label=name)
    say(f"with cluster.toml and client.toml\n  {build}", label="client")


def cluster(
    folder: Annotated[Path, Argument(metavar="[DIR]", help="The cluster's folder.")] = Path("cluster"),
    address: Annotated[
        str | None, Option(metavar="IP[:PORT]", help=f"The scheduler's. Default: 127.0.0.1:{SCHEDULER_PORT}.")
    ] = None,
    worker: Annotated[
        list[str] | None,
        Option(metavar="IP[:PORT]", help=f"A worker's; port {WORKER_PORT} unless given. May be repeated."),
    ] = None,
    workers: Annotated[
        int | None, Option(min=1, max=MAX_WORKERS, help="This many workers on the scheduler's machine. Default: 1.")
    ] = None,
    worker_memory: Annotated[
        float | None,
        Option(
            metavar="GIB", min=1, max=1e6, help=f"What the smallest worker has free. Default: {_WORKER_MEMORY_GIB}."
        ),
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace the cluster in DIR, with new secrets.")] = False,
    start: Annotated[
        str | None, Option(metavar="NAME", help="Run `scheduler`, or a worker such as `worker-1`, until stopped.")
    ] = None,
    cache_dir: CacheDir = None,
    json: Json = False,
) -> None:
    """Write the settings of a cluster for `build --distribute`, or start one of its members."""
    folder = expand_user(folder)
    if start is None:
        for path in write_cluster(folder, described := _describe(address, workers, worker, worker_memory), force):
            say(str(path), err, "replaced" if path.exists() else "removed")
        _print_commands(folder, described, json)
    elif any((address, worker, workers, worker_memory, force)):
        raise InputError("--start takes its settings from the folder.", "Write the folder first, without --start.")
    else:
        with reporting():
            run_member(folder, start, Cache.at(cache_dir), sys.stderr.buffer)
