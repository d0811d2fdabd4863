"""Pages and wheels by their URLs. A wheel is downloaded once."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING
from urllib.parse import parse_qs, unquote, urlsplit

from vllm_kiln.base.errors import BuildError, InputError, refusing
from vllm_kiln.base.files import hash_file, hash_text
from vllm_kiln.base.network import require_network
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.base.redaction import quote_login
from vllm_kiln.cache.store import Cache

if TYPE_CHECKING:
    import requests

MAX_BYTES = 16 << 30
_MAX_PAGE_BYTES = 16 << 20
_TIMEOUT_SECONDS = 60


class AbsentError(BuildError):
    """The server answers, and has no such file."""


@contextmanager
def _requesting(url: str) -> Iterator[requests.Response]:
    # Late, since they are slow to import and most commands fetch nothing.
    import requests
    from requests.adapters import HTTPAdapter, Retry

    remedy = "Check the address, the network and the proxy."
    try:
        with requests.Session() as session:
            retry = Retry(status=2, connect=0, read=0, status_forcelist=(500, 502, 503, 504), backoff_factor=0.2)
            session.mount(url.partition("//")[0], HTTPAdapter(max_retries=retry))
            verify = os.environ.get("SSL_CERT_FILE") or True
            with session.get(url, stream=True, timeout=_TIMEOUT_SECONDS, verify=verify) as reply:
                if reply.status_code in (404, 410):
                    raise AbsentError(f"Could not download {url}: {reply.status_code} {reply.reason}.", remedy)
                reply.raise_for_status()
                yield reply
    except requests.RequestException as error:
        raise BuildError(f"Could not download {url}: {error}", remedy) from None


def fetch_page(url: str) -> bytes | None:
    """Fetch up to 16 MiB of a page, or give None if there is no such page."""
    with suppress(AbsentError), _requesting(url) as reply:
        page = b""
        for block in reply.iter_content(1 << 20):
            if len(page := page + block) >= _MAX_PAGE_BYTES:
                break
        return page
    return None


def download(url: str, path: Path) -> None:
    with _requesting(url) as reply, path.open("wb") as file:
        get_reporter().step(f"Downloading {path.name}")
        for block in reply.iter_content(1 << 20):
            if file.write(block) and file.tell() > MAX_BYTES:
                raise InputError(f"{url} is over the limit of 16 GiB.", "Check the address.")


def name_wheel(url: str) -> str:
    remedy = "Give the address of a .whl file."
    with refusing(ValueError, f"{url} is not a URL.", remedy):
        path = urlsplit(url).path
    if not (name := PurePosixPath(unquote(path)).name).endswith(".whl"):
        raise InputError(f"{url} does not name a wheel.", remedy)
    return name


def fetch_wheel(cache: Cache, address: str) -> Path:
    """Download the wheel. As with pip, `#sha256=HASH` at the end of its address is checked."""
    url = quote_login(address.strip())
    name = name_wheel(url)

    def fill(folder: Path) -> None:
        require_network(name)
        download(url, folder / name)
        stated = parse_qs(urlsplit(url).fragment).get("sha256", ())
        if any(digest.lower() != hash_file(folder / name) for digest in stated):
            raise BuildError(f"{name} does not have the SHA-256 that its address states.", "Check the address.")

    return cache.ensure_checked(f"downloads/{hash_text(url)[:16]}", fill) / name
