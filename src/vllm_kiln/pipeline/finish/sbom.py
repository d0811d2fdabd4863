"""The lock as a CycloneDX bill of materials, for tools that do not read our lock."""

import json
import re
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from packaging.utils import canonicalize_name

from vllm_kiln.base.files import hash_text
from vllm_kiln.records.lock import Compilation, Lock, Pinned, read_commit_label
from vllm_kiln.records.pins import CondaPackage, OwnPin
from vllm_kiln.wheels.package import PythonPackage

_SBOM = "sboms/vllm-kiln.cdx.json"
_GITHUB = re.compile(r"(?:git\+)?https://github\.com/([\w.-]+/[\w.-]+?)(?:\.git)?/?(?:@.*)?", re.IGNORECASE)
_Json = dict[str, Any]
_Package = CondaPackage | PythonPackage | OwnPin


def _make_purl(path: str, version: str, **qualifiers: str) -> str:
    query = "&".join(f"{key}={quote(value, safe=':')}" for key, value in sorted(qualifiers.items()))
    return f"pkg:{quote(path)}@{quote(version, safe=':')}" + (f"?{query}" if query else "")


def _list_hashes(*digests: str) -> list[_Json]:
    return [{"alg": "SHA-256", "content": digest} for digest in digests]


def _list_properties(*pairs: tuple[str, str]) -> list[_Json]:
    return [{"name": f"vllm-kiln:{name}", "value": value} for name, value in pairs]


def _describe_content(reference: str, name: str, version: str, purl: str, origin: str) -> _Json:
    identity = {"bom-ref": reference, "type": "library", "scope": "required", "name": name, "version": version}
    return identity | {"purl": purl, "properties": _list_properties(("origin", origin))}


def _describe_vllm(reference: str, pin: Pinned, version: str) -> _Json:
    """Describe a release's file, or else a checkout or a commit's wheel, which only its hash identifies."""
    if pin.name.endswith((".whl", ".tar.gz")) and not read_commit_label(pin.name):
        purl = _make_purl("pypi/vllm", version, file_name=pin.name)
    else:
        purl = _make_purl("generic/vllm", version, checksum=f"sha256:{pin.sha256}")
    return _describe_content(reference, "vllm", version, purl, pin.name) | {"hashes": _list_hashes(pin.sha256)}


def _describe_source(compilation: Compilation, version: str) -> _Json:
    changes = ({"type": "enhancement", "name": pin.name, "id": f"sha256:{pin.sha256}"} for pin in compilation.patches)
    patches = [{"type": "unofficial", "resolves": [change]} for change in changes]
    pedigree = {"ancestors": [_describe_vllm("upstream-source", compilation.source, version)], "patches": patches}
    return _describe_vllm("source", compilation.source, version) | {"pedigree": pedigree}


def _describe_project(reference: str, name: str, origin: str, revision: str) -> _Json:
    """Describe code whose `revision` is a commit, or the SHA-256 of the folder or archive that it came from."""
    if len(revision) == 64:
        purl = _make_purl(f"generic/{name}", revision, checksum=f"sha256:{revision}")
        return _describe_content(reference, name, revision, purl, origin) | {"hashes": _list_hashes(revision)}
    github = _GITHUB.fullmatch(origin)
    purl = _make_purl(f"github/{github[1].lower()}" if github else f"generic/{name}", revision)
    return _describe_content(reference, name, revision, purl, origin)


def _list_contents(lock: Lock) -> Iterator[_Json]:
    if compilation := lock.compilation:
        yield _describe_source(compilation, lock.vllm)
        yield _describe_project("cutlass", "cutlass", compilation.cutlass.origin, compilation.cutlass.revision)
        for external in compilation.externals:
            yield _describe_project(f"external:{external.name}", external.name, external.origin, external.revision)
    if lock.release_wheel:
        yield _describe_vllm("release-wheel", lock.release_wheel, lock.vllm)
    for wheel in compilation.taken if compilation else ():
        if not lock.release_wheel or wheel.sha256 != lock.release_wheel.sha256:
            yield _describe_vllm(f"official-wheel:{wheel.sha256[:12]}", wheel, wheel.name.split("-")[1])


def _describe_tool(package: _Package) -> _Json:
    if isinstance(package, CondaPackage):
        purl = _make_purl(f"conda/{package.name}", package.version, build=package.build, subdir=package.subdir)
    elif isinstance(package, OwnPin):
        # No index is known to hold it, and the hash is the lock's fingerprint of its files.
        purl = _make_purl(f"generic/{package.name}", package.version)
    else:
        purl = _make_purl(f"pypi/{canonicalize_name(package.name)}", package.version)
    # A Python package has one for each file of the release that the installer may take.
    digests = package.sha256 if isinstance(package, PythonPackage) else [package.sha256]
    identity = {"bom-ref": purl, "type": "library", "scope": "excluded", "name": package.name}
    return identity | {"version": package.version, "purl": purl, "hashes": _list_hashes(*digests)}


def _list_tools(lock: Lock) -> list[_Json]:
    """List each package once, with every part that it played in the build."""
    groups: dict[str, Iterable[_Package]] = {"assembler": lock.assembler}
    if lock.compilation:
        pins = lock.compilation.toolchain
        groups |= {
            "host compiler": pins.compilers,
            "build environment": pins.build_packages,
            "CUDA compiler": pins.cuda_compiler,
            "compiled against": (*pins.target_packages, *pins.target_python),
            "brought by the user": pins.own,
        }
    tools: dict[str, _Json] = {}
    for role, packages in groups.items():
        for tool in map(_describe_tool, packages):
            known = tools.setdefault(tool["purl"], tool | {"properties": []})
            known["hashes"] += [digest for digest in tool["hashes"] if digest not in known["hashes"]]
            known["properties"] += _list_properties(("role", role))
    return [tools[purl] for purl in sorted(tools)]


def write_sbom(lock: Lock, info: Path) -> None:
    """Write it where PEP 770 says in `info`, the wheel's .dist-info folder, which already has its final name."""
    name, _, version = info.name.removesuffix(".dist-info").partition("-")
    purl = _make_purl(f"pypi/{canonicalize_name(name)}", version)
    contents = list(_list_contents(lock))
    lock_sha256 = hash_text(lock.text())
    facts = [("profile", lock.profile.name), ("cpu", lock.profile.cpu), ("lock-sha256", lock_sha256)]
    facts += [("left-out", name) for name in lock.left_out.names]
    wheel = {"bom-ref": "wheel", "type": "library", "name": name, "version": version, "purl": purl}
    document = {
        "$schema": "http://cyclonedx.org/schema/bom-1.6.schema.json",
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        # Derived, since a random number or a time stamp would make every build's wheel differ.
        "serialNumber": uuid.uuid5(uuid.NAMESPACE_URL, f"{purl}#{lock_sha256}").urn,
        "version": 1,
        "metadata": {
            "lifecycles": [{"phase": "build"}],
            "tools": {"components": [{"type": "application", "name": "vllm-kiln", "version": lock.kiln}]},
            "component": wheel | {"properties": _list_properties(*facts)},
        },
        "components": contents + _list_tools(lock),
        "dependencies": [{"ref": "wheel", "dependsOn": [component["bom-ref"] for component in contents]}],
    }
    (info / _SBOM).parent.mkdir(exist_ok=True)
    (info / _SBOM).write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")
