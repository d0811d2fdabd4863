"""A wheel by its URL, downloaded once."""

import os
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

from vllm_kiln.base.errors import BuildError, InputError, refusing
from vllm_kiln.base.files import hash_file, hash_text
from vllm_kiln.base.network import require_network
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.base.redaction import quote_login
from vllm_kiln.cache.store import Cache

MAX_BYTES = 16 << 30
_TIMEOUT_SECONDS = 60


def _download(url: str, path: Path) -> None:
    import requests  # Late, since it is slow to import and most commands fetch nothing.

    verify = os.environ.get("SSL_CERT_FILE") or True
    try:
        with requests.get(url, stream=True, timeout=_TIMEOUT_SECONDS, verify=verify) as reply, path.open("wb") as file:
            reply.raise_for_status()
            for block in reply.iter_content(1 << 20):
                if file.write(block) and file.tell() > MAX_BYTES:
                    raise InputError(f"{url} is over the limit of 16 GiB.", "Check the address.")
    except requests.RequestException as error:
        remedy = "Check the address, the network and the proxy."
        raise BuildError(f"Could not download {url}: {error}", remedy) from None


def fetch_wheel(cache: Cache, address: str) -> Path:
    """Download the wheel. As with pip, `#sha256=HASH` at the end of its address is checked."""
    url = quote_login(address.strip())
    remedy = "Give the address of a .whl file."
    with refusing(ValueError, f"{url} is not a URL.", remedy):
        parts = urlsplit(url)
    if not (name := PurePosixPath(unquote(parts.path)).name).endswith(".whl"):
        raise InputError(f"{url} does not name a wheel.", remedy)

    def fill(folder: Path) -> None:
        require_network(name)
        get_reporter().step(f"Downloading {name}")
        _download(url, folder / name)
        if any(stated.lower() != hash_file(folder / name) for stated in parse_qs(parts.fragment).get("sha256", ())):
            raise BuildError(f"{name} does not have the SHA-256 that its address states.", "Check the address.")

    return cache.ensure_checked(f"downloads/{hash_text(url)[:16]}", fill) / name
