"""The wheels that vLLM publishes for each commit of main."""

import re
import zipfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import urljoin

from pydantic import BaseModel, TypeAdapter, ValidationError

from vllm_kiln.base.errors import BuildError
from vllm_kiln.base.files import hash_text
from vllm_kiln.base.network import require_network
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.base.redaction import quote_login, redact
from vllm_kiln.cache.store import Cache
from vllm_kiln.records.lock import read_commit_label
from vllm_kiln.sources.links import AbsentError, download, fetch_page, name_wheel

UPSTREAM = "https://wheels.vllm.ai"
NIGHTLY = "nightly"
# vLLM's default variant has been for this CUDA since before the oldest release that we build.
_VARIANT = re.compile(rb'href="(cu13\d)/"')


class _Listed(BaseModel):
    package_name: str
    platform_tag: str
    path: str


@dataclass(frozen=True)
class CommitWheels:
    cache: Cache
    cpu: str
    url: str = UPSTREAM

    def _name_entry(self, commit: str) -> str:
        return f"downloads/{hash_text(repr((redact(self.url).rstrip('/'), commit, self.cpu)))[:16]}"

    def is_at_hand(self, commit: str) -> bool:
        return self.cache.has(self._name_entry(commit))

    def _find_in(self, folder: str) -> str | None:
        if (page := fetch_page(address := f"{folder}/vllm/metadata.json")) is None:
            return None
        try:
            listed = TypeAdapter(list[_Listed]).validate_json(page)
        except ValidationError:
            raise BuildError(f"{address} is not a list of wheels.", "Check --commit-wheels and the proxy.") from None
        ours = (wheel for wheel in listed if wheel.package_name == "vllm" and wheel.platform_tag.endswith(self.cpu))
        return next((urljoin(address, wheel.path) for wheel in ours), None)

    def _find_address(self, commit: str) -> str | None:
        require_network(f"the wheel of {commit}")
        folder = f"{quote_login(self.url).rstrip('/')}/{commit}"
        if address := self._find_in(folder):
            return address
        variants = sorted(_VARIANT.findall(fetch_page(f"{folder}/") or b""), reverse=True)
        return next(filter(None, (self._find_in(f"{folder}/{variant.decode()}") for variant in variants)), None)

    def _download(self, commit: str, known: str | None, folder: Path) -> None:
        if not (address := known or self._find_address(commit)):
            raise AbsentError(f"{self.url} no longer lists it.", "")
        name = name_wheel(address)
        if commit != NIGHTLY and not commit.startswith(read_commit_label(name)):
            raise BuildError(f"{self.url} lists {name} for another commit, {commit}.", "Check --commit-wheels.")
        download(address, folder / name)
        # With no hash to check, a proxy's page or half an upload would be kept for good.
        if not zipfile.is_zipfile(folder / name):
            raise BuildError(f"{address} is not a whole wheel.", "Check --commit-wheels and the proxy.")

    def fetch(self, commit: str) -> Path | None:
        """Fetch the wheel, or give None if the commit has none: not yet, or no longer."""
        address = None
        if not self.is_at_hand(commit) and not (address := self._find_address(commit)):
            return None
        # What `nightly` names moves, so it is kept by its address, and is never at hand.
        entry = self._name_entry(redact(address) if address and commit == NIGHTLY else commit)
        try:
            return next(self.cache.ensure_checked(entry, partial(self._download, commit, address)).glob("*.whl"))
        except AbsentError as error:
            get_reporter().warn(f"The wheel of {commit} has vanished. {error.message}")
            return None
