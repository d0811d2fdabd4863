"""A cluster's folder: sccache's settings for the scheduler, each worker and the client, and our own `cluster.toml`."""

import os
import re
import secrets
from collections.abc import Mapping, Sequence
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

import psutil
import tomli_w
from pydantic import Field, PlainSerializer, PlainValidator

from vllm_kiln.base.documents import read_toml, validate
from vllm_kiln.base.errors import InputError
from vllm_kiln.base.files import has_pattern
from vllm_kiln.base.values import Frozen

SCHEDULER_PORT = 10600
WORKER_PORT = 10501
MAX_WORKERS = 256
CLIENT = "client.toml"
_DESCRIPTION = "cluster.toml"


class Address(NamedTuple):
    host: IPv4Address
    port: int

    @classmethod
    def parse(cls, text: object, default_port: int = 0) -> Self:
        if isinstance(text, cls):
            return text
        host, colon, port = str(text).strip().partition(":")
        try:
            address = cls(IPv4Address(host), int(port) if colon else default_port)
        except ValueError:
            raise ValueError(f"'{text}' is not an IPv4 address with a port, such as 10.0.0.5:{WORKER_PORT}") from None
        if address.host.is_unspecified or address.host.is_multicast or not 0 < address.port < 1 << 16:
            raise ValueError(f"'{text}' is not an address and port that another machine can connect to")
        return address

    def is_this_machine(self) -> bool:
        own = {address.address for addresses in psutil.net_if_addrs().values() for address in addresses}
        return self.host.is_loopback or str(self.host) in own

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


AddressField = Annotated[Address, PlainValidator(lambda text: Address.parse(text)), PlainSerializer(str)]


class Cluster(Frozen):
    format: Literal[1] = 1
    scheduler: AddressField
    workers: Annotated[tuple[AddressField, ...], Field(min_length=1, max_length=MAX_WORKERS)]
    # Of the smallest worker: sccache neither reports memory nor schedules by it.
    worker_memory_mib: Annotated[int, Field(gt=0)]

    @property
    def url(self) -> str:
        return f"http://{self.scheduler}"

    def members(self) -> dict[str, Address]:
        workers = {f"worker-{number}": address for number, address in enumerate(self.workers, 1)}
        return {"scheduler": self.scheduler} | workers


def _require_sound(addresses: Sequence[Address]) -> None:
    if twice := next((address for address in addresses if addresses.count(address) > 1), None):
        raise InputError(f"{twice} is given twice.", "Give the scheduler and each worker a port of its own.")
    if len({address.host.is_loopback for address in addresses}) > 1:
        raise InputError(
            "Some addresses are on loopback and some are not, so the machines could not all reach each other.",
            "Give --address and each --worker as the address that the other machines see.",
        )


def _make_settings(cluster: Cluster) -> dict[str, Mapping[str, object]]:
    client, worker = ({"type": "token", "token": secrets.token_hex(32)} for _ in range(2))
    # A worker starts in a folder of its own, with bubblewrap on its PATH, so its file suits any machine.
    sandbox = {"type": "overlay", "build_dir": "build", "bwrap_path": "bwrap"}
    of_workers = {"scheduler_url": cluster.url, "cache_dir": "toolchains", "builder": sandbox, "scheduler_auth": worker}
    return {
        **{f"{name}.toml": {"public_addr": str(address)} | of_workers for name, address in cluster.members().items()},
        "scheduler.toml": {"public_addr": str(cluster.scheduler), "client_auth": client, "server_auth": worker},
        CLIENT: {"dist": {"scheduler_url": cluster.url, "auth": client}},
        _DESCRIPTION: cluster.model_dump(),
    }


def _write_private(path: Path, text: str) -> None:
    path.unlink(missing_ok=True)  # An old file would keep its mode.
    with open(path, "x", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)) as stream:
        stream.write(text)


def _list_earlier_files(folder: Path) -> set[str]:
    try:
        members = read_cluster(folder).members()
    except InputError as error:
        message = f"{error.message} So the files there may not be vllm-kiln's."
        raise InputError(message, "Name a new or empty folder.") from None
    names = (CLIENT, _DESCRIPTION, *(f"{member}.toml" for member in members))
    return {name for name in names if has_pattern(folder / name, "scheduler|server_auth")}


def write_cluster(folder: Path, cluster: Cluster, force: bool = False) -> list[Path]:
    """Write the folder, and list the files of an earlier cluster that this removed or replaced."""
    _require_sound(list(cluster.members().values()))
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    described = (folder / _DESCRIPTION).exists()
    files = _make_settings(cluster)
    if not described and any(folder.iterdir()):
        raise InputError(f"{folder} holds other files.", "Name a new or empty folder.")
    if described and not force:
        raise InputError(
            f"{folder} already describes a cluster.",
            "Name another folder, or pass --force for new secrets, and then start every member again.",
        )
    ours = _list_earlier_files(folder) if described else set()
    for name in sorted(files.keys() - ours):
        if os.path.lexists(folder / name):
            raise InputError(f"{folder / name} is not of that cluster, and would be replaced.", "Move it away.")
    for name in ours - files.keys():
        (folder / name).unlink()
    if not os.path.lexists(folder / ".gitignore"):
        _write_private(folder / ".gitignore", "*\n")
    for name, settings in files.items():
        _write_private(folder / name, tomli_w.dumps(settings))
    return [folder / name for name in sorted(ours)]


def read_cluster(folder: Path) -> Cluster:
    path = folder / _DESCRIPTION
    if not path.is_file():
        raise InputError(
            f"{folder} does not describe a cluster: it has no {_DESCRIPTION}.",
            "Make one with `vllm-kiln cluster`, or name its folder with --cluster.",
        )
    return validate(Cluster, read_toml(path), path, "Correct it, or make a new folder with `vllm-kiln cluster`.")


def read_client_token(folder: Path) -> str:
    match read_toml(folder / CLIENT):
        case {"dist": {"auth": {"token": str(token)}}} if re.fullmatch(r"[!-~]+", token):
            return token
    raise InputError(f"{folder / CLIENT} has no usable token.", "Copy it again from where `vllm-kiln cluster` ran.")
