"""Running the scheduler or a worker in the foreground."""

import os
from pathlib import Path
from typing import IO

from vllm_kiln.base.documents import read_toml
from vllm_kiln.base.errors import BuildError, InputError, suggest_closest
from vllm_kiln.base.process import run, supervise
from vllm_kiln.cache.store import Cache
from vllm_kiln.distribute.programs import provision_bubblewrap, provision_sccache

_ENVIRONMENT = {"PATH": "/usr/bin:/bin", "SCCACHE_NO_DAEMON": "1", "SCCACHE_LOG": "info"}


def require_sandbox(cache: Cache) -> Path:
    """Find bubblewrap, and show that it works."""
    if os.geteuid():
        raise InputError("A worker must run as root, to mount its sandboxes.", "Run the same command with sudo.")
    program = provision_bubblewrap(cache)
    run(
        [program, "--ro-bind", "/", "/", "--unshare-pid", "--unshare-net", "--proc", "/proc", "true"],
        "bubblewrap cannot make a sandbox here",
        "Run the worker outside a container, or in one that may create namespaces.",
    )
    return program


def run_member(folder: Path, name: str, cache: Cache, log: IO[bytes]) -> None:
    """Run it until it is stopped, or fails."""
    members = sorted(path.stem for pattern in ("scheduler.toml", "worker-*.toml") for path in folder.glob(pattern))
    if name not in members:
        raise InputError(
            f"{folder} has no settings for a scheduler or worker named '{name}'.",
            f"{suggest_closest(name, members)}Copy its file from the folder that `vllm-kiln cluster` wrote.",
        )
    settings = folder.resolve() / f"{name}.toml"
    # sccache would quote a faulty line, which may hold a token.
    address = str(read_toml(settings).get("public_addr"))
    program = provision_sccache(cache) / "sccache-dist"
    if name == "scheduler":
        status = supervise([program, "scheduler", "--config", settings], log, log, _ENVIRONMENT)
    else:
        env = _ENVIRONMENT | {"PATH": f"{require_sandbox(cache).parent}:{_ENVIRONMENT['PATH']}"}
        with cache.locked(f"work/cluster-{name}") as home:
            home.mkdir(exist_ok=True)
            status = supervise([program, "server", "--config", settings], log, log, env, home)
    raise BuildError(
        f"The {name} stopped, with status {status}.",
        f"Its reason is above. {address} must be an address of this machine, with the port free.",
    )
