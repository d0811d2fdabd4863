"""The SBOM of a real build's lock, against CycloneDX's own schema."""

import json

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from packageurl import PackageURL
from support import ROOT

from vllm_kiln.pipeline.finish.sbom import write_sbom
from vllm_kiln.records.lock import BuildLock, RetargetLock
from vllm_kiln.records.stored import read_lock

VERSION = "0.35.0+thor.cu130"
COMMIT = "0123456789abcdef0123456789abcdef01234567"


@pytest.fixture
def lock():
    return json.loads(read_lock(ROOT / "tests/data/formats/1/kiln.lock").text())


def sbom_text(lock, folder, version=VERSION):
    (info := folder / f"vllm-{version}.dist-info").mkdir(parents=True)
    write_sbom((BuildLock if lock["kind"] == "build" else RetargetLock).model_validate(lock), info)
    (file,) = (info / "sboms").iterdir()
    return file.read_text()


def components(lock, folder):
    """Those in the wheel and the build tools, each by reference, from an SBOM that was found valid."""
    text = sbom_text(lock, folder)
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(text) is None
    document = json.loads(text)
    assert PackageURL.from_string(document["metadata"]["component"]["purl"]).version == VERSION
    found = {"required": {}, "excluded": {}}
    for component in document["components"]:
        assert PackageURL.from_string(component["purl"]).version == component["version"]
        found[component["scope"]][component["bom-ref"]] = component
    assert len(found["required"] | found["excluded"]) == len(document["components"])
    assert document["dependencies"] == [{"ref": "wheel", "dependsOn": list(found["required"])}]
    return found["required"], found["excluded"]


def digests(component):
    return {item["content"] for item in component["hashes"]}


def test_contents_are_told_from_tools_and_every_pin_is_there(lock, tmp_path):
    inside, tools = components(lock, tmp_path)
    compilation = lock["compilation"]
    assert {name: digests(component) for name, component in inside.items()} == {
        "source": {compilation["source"]["sha256"]},
        "cutlass": {compilation["cutlass"]["revision"]},
        "release-wheel": {lock["release_wheel"]["sha256"]},
    }
    patches = [patch["resolves"][0] for patch in inside["source"]["pedigree"]["patches"]]
    assert patches
    assert [(patch["name"], patch["id"]) for patch in patches] == [
        (pin["name"], f"sha256:{pin['sha256']}") for pin in compilation["patches"]
    ]
    groups = [lock["assembler"], *(group for group in compilation["toolchain"].values() if isinstance(group, list))]
    assert {(tool["name"], tool["version"], digest) for tool in tools.values() for digest in digests(tool)} == {
        (pin["name"], pin["version"], digest)
        for group in groups
        for pin in group
        for digest in (pin["sha256"] if isinstance(pin["sha256"], list) else [pin["sha256"]])
    }


def test_a_retargeted_wheel_has_the_release_and_the_assembler_alone(lock, tmp_path):
    shared = {key: value for key, value in lock.items() if key in RetargetLock.model_fields}
    inside, tools = components(shared | {"kind": "retarget", "compilation": None}, tmp_path)
    assert list(inside) == ["release-wheel"]
    assert [tool["name"] for tool in tools.values()] == [pin["name"] for pin in lock["assembler"]]


def test_sources_from_git_and_folders(lock, tmp_path):
    lock["compilation"] |= {
        "source": {"name": "my vllm", "sha256": "a" * 64},
        "cutlass": {"route": "pinned", "origin": "https://github.com/NVIDIA/cutlass.git@v4.2.1", "revision": COMMIT},
    }
    inside, _ = components(lock, tmp_path)
    assert inside["source"]["purl"] == f"pkg:generic/vllm@0.35.0?checksum=sha256:{'a' * 64}"
    assert inside["cutlass"]["purl"] == f"pkg:github/nvidia/cutlass@{COMMIT}"


def test_externals_from_source_and_the_users_own_torch(lock, tmp_path):
    lock["compilation"]["externals"] = [
        {"name": "fa", "origin": "https://github.com/vllm-project/flash-attention.git@main", "revision": COMMIT},
        {"name": "qutlass", "origin": "folder", "revision": "b" * 64},
    ]
    lock["compilation"]["toolchain"]["own"] = [{"name": "torch", "version": "2.8.0+cu126", "sha256": "c" * 64}]
    inside, tools = components(lock | {"release_wheel": None}, tmp_path)
    assert list(inside) == ["source", "cutlass", "external:fa", "external:qutlass"]
    assert inside["external:fa"]["purl"] == f"pkg:github/vllm-project/flash-attention@{COMMIT}"
    assert digests(inside["external:qutlass"]) == {"b" * 64}
    assert digests(tools["pkg:generic/torch@2.8.0%2Bcu126"]) == {"c" * 64}


def test_the_bytes_follow_the_lock_and_the_version_alone(lock, tmp_path):
    text = sbom_text(lock, tmp_path / "one")
    assert sbom_text(lock, tmp_path / "another/folder") == text
    assert "timestamp" not in text
    others = [sbom_text(lock | {"driver_cuda": "13.2"}, tmp_path / "two"), sbom_text(lock, tmp_path, "0.35.0+x")]
    assert len({json.loads(document)["serialNumber"] for document in (text, *others)}) == 3


def test_every_official_wheel_that_gives_a_project_is_listed_once(lock, tmp_path):
    other = {"name": "vllm-0.36.1.dev3+g123456789-cp38-abi3-linux_aarch64.whl", "sha256": "a" * 64}
    lock["compilation"]["taken"] = [wheel | {"projects": ["fa"]} for wheel in (lock["release_wheel"], other)]
    inside, _ = components(lock, tmp_path)
    [added] = (component for name, component in inside.items() if name.startswith("official-wheel"))
    assert (added["version"], digests(added)) == ("0.36.1.dev3+g123456789", {other["sha256"]})
    assert added["purl"].startswith("pkg:generic/")
