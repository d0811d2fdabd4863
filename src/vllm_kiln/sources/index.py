"""Release files from the package index, checked by hash and kept in the cache.

The index's client is imported at its first use, since it would add a fifth to the start of every command.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.version import InvalidVersion, Version

from vllm_kiln.base.errors import BuildError, InputError
from vllm_kiln.base.files import replacing
from vllm_kiln.base.network import OFFLINE, get_index_url, require_network, using_network
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.cache.checksums import is_sound, record_checksum
from vllm_kiln.cache.store import Cache

if TYPE_CHECKING:
    import pypi_simple

_TIMEOUT_SECONDS = 60


def _parse_version(text: str | None) -> Version | None:
    try:
        return Version(text or "")
    except InvalidVersion:
        return None


def _is_named_for(path: Path, project: str, version: str) -> bool:
    import pypi_simple

    try:
        return path.is_file() and Version(pypi_simple.parse_filename(path.name, project)[1]) == Version(version)
    except ValueError:
        return False


@contextmanager
def _connecting(action: str) -> Iterator[pypi_simple.PyPISimple]:
    import requests
    from pypi_simple import NoSuchProjectError, PyPISimple, UnsupportedRepoVersionError

    session = requests.Session()
    session.verify = os.environ.get("SSL_CERT_FILE") or True
    try:
        with PyPISimple(get_index_url(), session=session) as client:
            yield client
    # A ValueError is a wrong or missing hash, a page that is not an index's, or an address that is not a URL.
    except (requests.RequestException, ValueError, NoSuchProjectError, UnsupportedRepoVersionError) as error:
        remedy = "Check the network, the proxy and UV_DEFAULT_INDEX, then run the same command again."
        raise BuildError(f"Could not {action} from {get_index_url()}: {error}", remedy) from None


@dataclass(frozen=True)
class Index:
    cache: Cache

    def fetch_sdist(self, project: str, version: str) -> Path:
        return self._fetch(project, version, "source release", lambda name: name.endswith(".tar.gz"))

    def fetch_wheel(self, project: str, version: str, cpu: str) -> Path:
        return self._fetch(project, version, f"{cpu} wheel", lambda name: name.endswith(f"_{cpu}.whl"))

    def find_latest(self, project: str) -> str:
        versions = (
            _parse_version(package.version) for package in self._list_packages(project) if not package.is_yanked
        )
        if not (releases := [version for version in versions if version and not version.is_prerelease]):
            raise InputError(f"The index has no release of {project}.", "Check UV_DEFAULT_INDEX, or name a version.")
        return str(max(releases))

    def find_newest_wheel(self, project: str, at_most: str, cpu: str) -> str:
        """Find the newest version up to `at_most` that has a wheel: offline, among those in the cache."""
        if any(self.cache.root.glob(f"downloads/{project}-{Version(at_most)}/*_{cpu}.whl")):
            return str(Version(at_most))
        try:
            # A yanked release serves only the source that is that very release.
            releases = self.list_wheel_releases(project, cpu, Version(at_most))
        except BuildError as error:
            with using_network(False):
                releases = self.list_wheel_releases(project, cpu)
            if not releases or releases[0] > Version(at_most):
                raise
            get_reporter().warn(f"Only the releases in the cache are looked at. {error.message}")
        if not (earlier := [release for release in releases if release <= Version(at_most)]):
            require_network(f"a wheel of {project} up to {at_most}")
            raise InputError(f"The index has no {cpu} wheel of {project} up to {at_most}.", "Choose a newer source.")
        return str(max(earlier))

    def list_wheel_releases(self, project: str, cpu: str, even_if_yanked: Version | None = None) -> list[Version]:
        """List the releases that have a wheel, in their order: offline, those in the cache."""
        files = self.cache.root.glob(f"downloads/{project}-[0-9]*/*_{cpu}.whl")
        names: list[str | None] = [file.parent.name.removeprefix(f"{project}-") for file in files]
        if not OFFLINE.get():
            wheels = (package for package in self._list_packages(project) if package.filename.endswith(f"_{cpu}.whl"))
            names = [wheel.version for wheel in wheels if not wheel.is_yanked or wheel.version == str(even_if_yanked)]
        return sorted({version for version in map(_parse_version, names) if version})

    def _list_packages(self, project: str) -> list[pypi_simple.DistributionPackage]:
        require_network(f"this release of {project}")
        with _connecting(f"list the releases of {project}") as client:
            return client.get_project_page(project, timeout=_TIMEOUT_SECONDS).packages

    def _fetch(self, project: str, version: str, what: str, wanted: Callable[[str], bool]) -> Path:
        with self.cache.locked(f"downloads/{project}-{Version(version)}") as folder:
            cached = (file for file in folder.glob("*") if wanted(file.name) and _is_named_for(file, project, version))
            for path in sorted(cached, reverse=True):
                if is_sound(path):
                    return path
                get_reporter().warn(f"{path} is damaged, so it is downloaded again.")
            packages = [package for package in self._list_packages(project) if wanted(package.filename)]
            # A later upload for the same version is a rebuild that replaces the first.
            by_version = {found: package for package in packages if (found := _parse_version(package.version))}
            if not (package := by_version.get(Version(version))):
                raise InputError(
                    f"The index has no {what} of {project} {version}.",
                    f"Choose another release; the newest are {', '.join(map(str, sorted(by_version)[-3:])) or 'none'}.",
                )
            path = folder / Path(package.filename).name
            get_reporter().step(f"Downloading {path.name}")
            with _connecting(f"download {path.name}") as client, replacing(path) as partial:
                client.download_package(package, partial, verify=True, timeout=_TIMEOUT_SECONDS)
            record_checksum(path)
            return path
