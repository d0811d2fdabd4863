"""Whether the work may use the network, and which package index it asks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from vllm_kiln.base.errors import BuildError
from vllm_kiln.base.redaction import quote_login

OFFLINE = ContextVar("offline", default=False)


@contextmanager
def using_network(allowed: bool) -> Iterator[None]:
    token = OFFLINE.set(not allowed)
    try:
        yield
    finally:
        OFFLINE.reset(token)


def require_network(what: str) -> None:
    if OFFLINE.get():
        raise BuildError(f"--offline was given, and the cache lacks {what}.", "Run `plan` once without it.")


def get_index_url() -> str:
    settings = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL")
    chosen = (os.environ[name] for name in settings if os.environ.get(name))
    return quote_login(next(chosen, "https://pypi.org/simple/"))
