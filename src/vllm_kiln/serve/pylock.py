"""An environment's pylock.toml: every package that is installed in it, by hash, and the way back from that."""

import os
import shutil
import tomllib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import tomli_w
from packaging.tags import parse_tag
from packaging.utils import parse_wheel_filename

from vllm_kiln.base.documents import read_toml, validate
from vllm_kiln.base.errors import BuildError, InputError, refusing
from vllm_kiln.base.files import hash_file, write_atomically
from vllm_kiln.base.network import get_index_url
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.base.redaction import quote_login, redact
from vllm_kiln.cache.store import Cache
from vllm_kiln.host.environment import Environment, read_or_empty
from vllm_kiln.serve.installer import Entry, Installer
from vllm_kiln.serve.packages import Package, parse_record, read_folder, read_packages
from vllm_kiln.serve.record import InstallRecord
from vllm_kiln.sources.links import fetch_wheel
from vllm_kiln.toolchain import pypi
from vllm_kiln.wheels.archive import open_wheel

PYLOCK = "kiln/pylock.toml"
# The wheels that were installed from files.
WHEELS = "kiln/wheels"
_TOOL = "vllm-kiln"
_FAILURE = "Looking up the packages' hashes for the lock failed"


def _list_files(entry: Entry) -> list[dict[str, Any]]:
    return [*entry.get("wheels", ()), *(entry[key] for key in ("sdist", "archive") if key in entry)]


def list_hashes(entry: Entry) -> set[str]:
    return {digest for file in _list_files(entry) for digest in file.get("hashes", {}).values()}


def _read_path(url: str) -> Path:
    return Path(unquote(urlsplit(url).path))


def read_entries(prefix: Path) -> dict[str, Entry]:
    """Read an environment's own lock. Without a sound one, the packages are looked up again."""
    with suppress(tomllib.TOMLDecodeError, LookupError, TypeError):
        return {entry["name"]: entry for entry in tomllib.loads(read_or_empty(prefix / PYLOCK))["packages"]}
    return {}


def _narrow(entry: Entry, package: Package, is_new: bool) -> Entry | None:
    """Keep the file that was installed, so that no other machine takes another."""
    lines = read_or_empty(package.info / "WHEEL").splitlines()
    tags = {tag for line in lines if line.startswith("Tag: ") for tag in parse_tag(line[5:].strip())}
    names = (
        (wheel, wheel.get("name") or _read_path(wheel.get("url") or wheel["path"]).name)
        for wheel in entry.get("wheels", ())
    )
    if wheels := [wheel for wheel, name in names if parse_wheel_filename(name)[3] & tags]:
        return {"name": entry["name"], "version": entry["version"], "wheels": wheels}
    # Such a tag means that the user compiled it. Some published wheels only misstate theirs.
    return entry if is_new or not any(tag.platform.startswith("linux_") for tag in tags) else None


def _name_index(entry: Entry, options: Sequence[str]) -> Entry:
    """Name the index, where that is sure. uv's cache goes by it, and would otherwise fetch every package again."""
    named = dict(option.partition("=")[::2] for option in options)
    if first := named.get("--index"):
        is_sure = all(file.get("url", "").startswith(redact(first)) for file in _list_files(entry))
    else:
        is_sure = not any(map(os.environ.get, ("UV_INDEX", "UV_EXTRA_INDEX_URL")))
    index = redact(first or named.get("--default-index") or get_index_url())
    return {"index": index} if is_sure and "archive" not in entry else {}


def _look_up_all(installer: Installer, requirements: Sequence[str], options: Sequence[str]) -> list[Entry]:
    """Look them up together, and by halves if the index lacks some."""
    if (entries := installer.look_up(requirements, *options, failure=_FAILURE)) or len(requirements) == 1:
        return entries
    half = len(requirements) // 2
    return _look_up_all(installer, requirements[:half], options) + _look_up_all(installer, requirements[half:], options)


@contextmanager
def _writing_lock(cache: Cache, entries: Sequence[Entry]) -> Iterator[Path]:
    with cache.scratch() as scratch:
        document = {"lock-version": "1.0", "created-by": _TOOL, "packages": list(entries)}
        write_atomically(scratch / "pylock.toml", tomli_w.dumps(document))
        yield scratch / "pylock.toml"


def _find_namesakes(installer: Installer, entries: Sequence[Entry], packages: Mapping[str, Package]) -> list[str]:
    """Find the user's packages that share only a name and a version with the index's."""
    with _writing_lock(installer.cache, entries) as lock:
        options = ("--python", installer.environment.python, "--no-build", "--target", lock.parent / "packages")
        pypi.run_uv(installer.cache, "pip", "install", *options, "--requirements", lock, failure=_FAILURE)
        published = read_folder(lock.parent / "packages").values()
        return [package.name for package in published if not packages[package.name].has_files_of(package.rows)]


def _is_installed_from(package: Package, wheel: Path) -> bool:
    if not wheel.is_file() or wheel.suffix != ".whl":
        return False
    with open_wheel(wheel) as archive:
        records = (name for name in archive.namelist() if name.endswith(".dist-info/RECORD") and name.count("/") == 1)
        return all(package.has_files_of(parse_record(archive.read(name).decode())) for name in records)


def _keep_file(installer: Installer, package: Package, known: Entry) -> Entry | None:
    """Copy the wheel into the environment, unless it is there already."""
    original = _read_path(package.direct_url["url"])
    kept = installer.environment.prefix / WHEELS / original.name
    if package.name in installer.origins or not _is_installed_from(package, kept):
        if package.name not in installer.origins and not _is_installed_from(package, original):
            return None
        kept.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(original, kept)
    archive = {"path": f"{kept.parent.name}/{kept.name}", "hashes": {"sha256": (digest := hash_file(kept))}}
    urls = [file["url"] for file in _list_files(known) if "url" in file and digest in file["hashes"].values()]
    return {"archive": archive | ({"url": urls[0]} if urls else {})}


def _describe_direct(installer: Installer, package: Package, known: Entry) -> Entry | None:
    """Describe a package that came from git, a folder or a file on this machine."""
    source = package.direct_url
    inner = {"subdirectory": source["subdirectory"]} if "subdirectory" in source else {}
    if vcs := source.get("vcs_info"):
        return {"vcs": {"type": vcs["vcs"], "url": source["url"], "commit-id": vcs["commit_id"], **inner}}
    if "dir_info" in source:
        editable = source["dir_info"].get("editable", False)
        return {"directory": {"path": str(_read_path(source["url"])), "editable": editable, **inner}}
    found = _keep_file(installer, package, known)
    return found and {"version": package.version, **found}


def list_entries(installer: Installer, known: Mapping[str, Entry], own: Collection[str] = ()) -> dict[str, Entry]:
    """Describe each installed package whose source can be found. What is `known` holds unless it has been replaced."""
    packages = installer.read_packages()
    entries: dict[str, Entry] = {}
    wanted = defaultdict(list)
    for name, package in packages.items():
        source = package.direct_url
        old = known.get(name, {})
        is_new = name in installer.origins
        if source and ("vcs_info" in source or source["url"].startswith("file:")):
            if found := _describe_direct(installer, package, old):
                entries[name] = {"name": name, **found}
        elif not is_new and old.get("version") == package.version and bool(source) == ("archive" in old):
            entries[name] = old
        else:
            # A stranger may have published code under the name of a private package, and it must not be run.
            options = installer.origins.get(name, ("--no-build",))
            wanted[options].append(f"{name} @ {source['url']}" if source else f"{name}==={package.version}")
    doubtful = []
    for options, requirements in wanted.items():
        for entry in _look_up_all(installer, requirements, options):
            is_new = (name := entry["name"]) in installer.origins
            if narrowed := entry if "archive" in entry else _narrow(entry, packages[name], is_new):
                entries[name] = narrowed | _name_index(narrowed, options)
                doubtful += [narrowed] if name in own and not is_new else []
    for name in _find_namesakes(installer, doubtful, packages) if doubtful else ():
        del entries[name]
    return dict(sorted(entries.items()))


def find_published(installer: Installer, wheel: Path, version: object, url: str | None) -> Entry:
    """Find where else the vLLM wheel can be had, so that the lock is enough on another machine."""
    if url:
        return {"archive": {"url": url.partition("#")[0], "hashes": {"sha256": hash_file(wheel)}}}
    with suppress(BuildError):
        return next(iter(installer.look_up([f"vllm==={version}"], "--no-build", failure=_FAILURE)), {})
    return {}


def write_pylock(environment: Environment, entries: Mapping[str, Entry], record: InstallRecord) -> None:
    prefix = environment.prefix
    listed = deepcopy(list(entries.values()))
    places = [place for entry in listed for place in (*_list_files(entry), entry.get("vcs", {}))]
    for place in (place for place in places if "url" in place):
        # ssh's user is no secret, and a server may need it.
        place["url"] = place["url"] if place["url"].startswith("ssh://git@") else redact(place["url"])
    needed = {Path(place["path"]).name for place in places if "path" in place}
    for file in (file for file in (prefix / WHEELS).glob("*") if file.name not in needed):
        file.unlink()
    packages = read_packages(environment)
    if unlocked := [f"{name}=={package.version}" for name, package in packages.items() if name not in entries]:
        get_reporter().warn(f"No source was found for {', '.join(unlocked)}, so `--locked` cannot install that.")
    document = {
        "lock-version": "1.0",
        "created-by": _TOOL,
        "requires-python": f"=={environment.version}.*",
        "packages": listed,
        "tool": {_TOOL: {"unlocked": unlocked, "install": record.model_dump(mode="json", exclude_none=True)}},
    }
    write_atomically(prefix / PYLOCK, tomli_w.dumps(document))


@dataclass(frozen=True)
class Locked:
    record: InstallRecord
    # As the lock has them.
    entries: Mapping[str, Entry]
    # Each package that was installed from a file, and that file on this machine.
    files: Mapping[str, Path]


def _find_file(cache: Cache, lock: Path, archive: Mapping[str, Any], given: Path | None) -> Path:
    name = Path(archive["path"]).name
    digest = archive["hashes"]["sha256"]
    places = [given] if given else [lock.parent / archive["path"], lock.parent / name]
    if not (file := next((place for place in places if place.is_file()), None)):
        if given or "url" not in archive:
            raise InputError(
                f"{lock} needs {name}, which is not at {places[0]}.",
                f"Copy it from {WHEELS} in the first environment, and put it beside the lock.",
            )
        return fetch_wheel(cache, f"{archive['url']}#sha256={digest}")
    if hash_file(file) != digest:
        raise InputError(
            f"{file} is not the file that {lock} records.", f"Copy {name} again from the first environment."
        )
    return file.absolute()


def read_locked(cache: Cache, lock: Path, wheel: Path | None = None) -> Locked:
    """Read a lock that `install` wrote, and find its files. `wheel` is vLLM's, if it does not lie with the lock."""
    lock = lock / PYLOCK if lock.is_dir() else lock
    document = read_toml(lock)
    remedy = f"Give the {PYLOCK} of an environment that `install` or `setup` made."
    with refusing((LookupError, TypeError, AttributeError), f"{lock} is not a lock that vllm-kiln wrote.", remedy):
        tool = document["tool"][_TOOL]
        record = validate(InstallRecord, tool["install"], lock, remedy)
        entries = {entry["name"]: entry for entry in document["packages"]}
        missing = list(tool["unlocked"])
        for name, entry in list(entries.items()):
            if "directory" in entry and not Path(folder := entry["directory"]["path"]).is_dir():
                if name in record.brought:
                    raise InputError(f"{lock} takes {name} from {folder}, which is not here.", "Copy that folder too.")
                missing.append(entries.pop(name)["name"])
            elif not list_hashes(entry) and not entry.keys() & {"vcs", "directory"}:
                raise InputError(f"{lock} has no hash for {name}.", remedy)
        archives = {name: entry["archive"] for name, entry in entries.items() if "path" in entry.get("archive", ())}
        files = {"vllm": _find_file(cache, lock, archives.pop("vllm"), wheel)}
        files |= {name: _find_file(cache, lock, archive, None) for name, archive in archives.items()}
    if missing:
        get_reporter().warn(f"The first environment also had {', '.join(missing)}, which this lock cannot supply.")
    return Locked(record, entries, files)


def install_locked(installer: Installer, locked: Locked, names: Collection[str], index: str | None) -> None:
    """Install these of the lock's packages. uv checks each hash. A lock holds no login, so `index` may give one."""
    entries = deepcopy(dict(locked.entries))
    for name, file in locked.files.items():
        entries[name]["archive"] = {"path": str(file), "hashes": entries[name]["archive"]["hashes"]}
    options = [f"--reinstall-package={name}" for name in installer.read_packages().keys() & names]
    options += [f"--index={quote_login(index)}"] if index else []
    with _writing_lock(installer.cache, [entries[name] for name in names]) as lock:
        installer.install(*options, "--requirements", lock, failure="Installing the lock's packages failed")
    for name in entries.keys() - locked.files.keys():
        installer.origins.pop(name, None)
