"""A wheel from an index that `vllm-kiln index` has published."""

from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from vllm_kiln.base.errors import BuildError, InputError
from vllm_kiln.base.files import expand_user, hash_file
from vllm_kiln.base.redaction import quote_login
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.policy.reports import find_ptx_reports
from vllm_kiln.sources.links import fetch_page, fetch_wheel
from vllm_kiln.workflows.index.pages import make_index_url


def _locate_page(index: str, profile: Profile) -> str:
    """Take the front page's address, a profile's own, or the folder that `index` wrote."""
    url = quote_login(index.strip()) if "://" in index else expand_user(index).absolute().as_uri()
    url = url.removesuffix("index.html").rstrip("/") + "/"
    return (url if "/simple/" in url else make_index_url(url, profile.name)) + "vllm/"


def _convert_to_path(url: str) -> Path | None:
    return Path(unquote(urlsplit(url).path)) if url.startswith("file:") else None


def _read_page(url: str) -> bytes:
    if folder := _convert_to_path(url):
        return page.read_bytes() if (page := folder / "index.html").is_file() else b""
    return fetch_page(url) or b""


def fetch_published_wheel(cache: Cache, index: str, profile: Profile, release: str | None) -> Path:
    """Fetch the newest whole wheel for the profile, of this release or of any."""
    from pypi_simple import ProjectPage

    url = _locate_page(index, profile)
    reports = find_ptx_reports(profile.gpus)
    unwanted = {"partial", "retargeted"} if reports else {"partial"}
    offered = {}
    for package in ProjectPage.from_html("vllm", _read_page(url), url).packages:
        with suppress(InvalidWheelFilename):
            _, version, build, _ = parse_wheel_filename(package.filename)
            is_wanted = not release or Version(version.public) == Version(release)
            if is_wanted and unwanted.isdisjoint((version.local or "").split(".")):
                offered[Version(version.public), build] = package
    if not offered:
        passed_over = f" A retargeted one is passed over, since {reports[0]}." if reports else ""
        raise InputError(
            f"{url} lists no whole wheel of vLLM{f' {release}' if release else ''}.{passed_over}",
            "Give --index the address of the index's front page, or leave it out.",
        )
    package = offered[max(offered)]
    digest = package.digests.get("sha256")
    # A page on the web may not point to this machine's files.
    if not (_convert_to_path(url) and (path := _convert_to_path(package.url))):
        return fetch_wheel(cache, package.url + (f"#sha256={digest}" if digest else ""))
    if hash_file(path) != digest:
        raise BuildError(f"{path} does not have the SHA-256 that the index states.", "Run `vllm-kiln index` again.")
    return path
