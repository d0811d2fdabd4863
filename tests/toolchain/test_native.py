"""Choosing the tools that run on an Arm machine, from small local channels that the real solver reads."""

import hashlib
import json

import pytest
from packaging.requirements import Requirement

from vllm_kiln.base.errors import BuildError
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.gpus.target import resolve
from vllm_kiln.toolchain import conda, pins

GXX = "gxx_impl_linux-aarch64"
OTHERS = ("sysroot_linux-aarch64 2.28", "python 3.12.13", "ccache 4.11", "patch 2.8")
SPARK = resolve(find_profile("spark"), "0.35.0")


@pytest.fixture
def choose(tmp_path, monkeypatch):
    """Solves in a channel of the given packages, each written `NAME VERSION [needs SPEC]`."""
    monkeypatch.setattr(pins, "get_host_cpu", lambda: "aarch64")
    monkeypatch.setenv("VLLM_KILN_CONDA_CHANNEL", (tmp_path / "channel").as_uri())

    def solve(*packages, newest=15, others=OTHERS):
        records = {}
        for text in (*packages, *others):
            package, *depends = text.split(" needs ")
            name, version = package.split()
            records[f"{name}-{version}-0.conda"] = {
                "name": name,
                "version": version,
                "build": "0",
                "build_number": 0,
                "depends": depends,
                "subdir": "linux-aarch64",
                "sha256": hashlib.sha256(text.encode()).hexdigest(),
            }
        for subdir, listed in (("linux-aarch64", records), ("noarch", {})):
            (folder := tmp_path / "channel" / subdir).mkdir(parents=True, exist_ok=True)
            (folder / "repodata.json").write_text(json.dumps({"info": {"subdir": subdir}, "packages.conda": listed}))
        return pins.pin_compilers(Cache(tmp_path / "cache"), SPARK, pins.list_gcc_versions(newest))

    return solve


def versions(packages):
    return {package.name: package.version for package in packages}


def without(name):
    return [package for package in OTHERS if not package.startswith(name)]


@pytest.mark.parametrize(
    ("offered", "newest", "chosen"),
    [
        (["13.4.0", "14.2.0", "14.3.0", "15.2.0"], 15, "14.3.0"),
        (["12.4.0", "13.4.0", "15.2.0", "16.2.0"], 15, "13.4.0"),
        (["12.4.0", "15.2.0", "16.2.0"], 15, "15.2.0"),
        (["13.4.0", "14.3.0 needs gcc_impl_linux-aarch64"], 15, "13.4.0"),
        (["12.4.0", "13.4.0", "14.3.0"], 13, "13.4.0"),
        (["12.4.0", "13.4.0", "14.3.0"], 12, "12.4.0"),
    ],
)
def test_the_best_gcc_on_offer_is_taken(choose, offered, newest, chosen):
    found = versions(choose(*(f"{GXX} {version}" for version in offered), newest=newest))
    assert found[GXX] == chosen
    assert "patch" in found


@pytest.mark.parametrize(("offered", "newest"), [(["12.4.0", "16.2.0"], 15), (["15.2.0"], 14), (["14.3.0"], 13)])
def test_no_gcc_outside_the_range_of_vllm_and_nvcc_is_taken(choose, offered, newest):
    with pytest.raises(BuildError, match=f"no usable build of: {GXX}"):
        choose(*(f"{GXX} {version}" for version in offered), newest=newest)


def test_patch_gives_way_before_gcc_does(choose):
    offered = (f"{GXX} 13.4.0", f"{GXX} 14.3.0", f"patch 2.8 needs {GXX} 13.*")
    found = versions(choose(*offered, others=without("patch")))
    assert (found[GXX], "patch" in found) == ("14.3.0", False)


def test_only_the_tool_that_cannot_be_had_is_blamed(choose):
    with pytest.raises(BuildError) as caught:
        choose(f"{GXX} 13.4.0", others=OTHERS[:2])
    assert caught.value.message.splitlines()[0].endswith("has no usable build of: ccache")
    assert "linux-aarch64" in caught.value.message
    assert "An x86-64 machine" in caught.value.remedy


def test_tools_that_exclude_each_other_are_not_called_missing(choose):
    with pytest.raises(BuildError, match=r"(?s)no builds that fit together.*python 3\.13"):
        choose(f"{GXX} 14.3.0", "python 3.13.1", "ccache 4.11 needs python 3.13.*", others=without("ccache"))


def test_an_unreadable_channel_is_not_taken_for_a_missing_package(choose, tmp_path):
    choose(f"{GXX} 14.3.0")
    (tmp_path / "channel/linux-aarch64/repodata.json").write_text("<html>")
    with pytest.raises(BuildError) as caught:
        pins.pin_compilers(Cache(tmp_path / "cache"), SPARK, pins.list_gcc_versions(15))
    assert not isinstance(caught.value, conda.UnsolvableError)
    assert "Check the network" in caught.value.remedy


@pytest.mark.parametrize("installed", [True, False])
def test_a_missing_patch_is_reported_only_if_the_machine_lacks_it_too(choose, tmp_path, monkeypatch, installed):
    monkeypatch.setattr(pins, "make_environment", lambda: {"PATH": str(tmp_path)})
    if installed:
        (tmp_path / "patch").touch(0o755)
    warnings = list(pins.list_substitutions(choose(f"{GXX} 14.3.0", others=without("patch")), 14))
    assert ["apt install patch" in warning for warning in warnings] == ([] if installed else [True])


@pytest.mark.parametrize(("host", "key"), [("x86_64", "bb74585ea0b34108"), ("aarch64", "76c83b32f9959197")])
@pytest.mark.parametrize(
    ("gcc", "said"),
    [("14.3.0", []), ("13.4.0", ["Using GCC 13.4.0, since conda-forge had no usable GCC 14 for linux-aarch64."])],
)
def test_a_remembered_choice_is_kept_and_a_substitute_is_named(
    warnings_offline, choose, tmp_path, monkeypatch, host, key, gcc, said
):
    remembered = pins.ToolchainPins(
        host_cpu=host,
        target_cpu="aarch64",
        python="3.12",
        cuda="13.0",
        **dict.fromkeys(("build_packages", "cuda_compiler", "target_packages", "target_python"), ()),
        compilers=choose(f"{GXX} {gcc}"),
    )
    # Under this key stands the choice of a version that took nvcc 13.0, which must not be kept.
    (tmp_path / "pins").mkdir()
    (tmp_path / f"pins/{key}.json").write_text(remembered.model_copy(update={"compilers": ()}).model_dump_json())
    monkeypatch.setattr(pins, "get_host_cpu", lambda: host)
    choices = [remembered]
    monkeypatch.setattr(pins, "_choose", lambda *_: choices.pop())
    for _ in range(2):
        assert pins.pin_toolchain(Cache(tmp_path), SPARK, [Requirement("torch==2.14.0")]) == remembered
    assert warnings_offline == said * 2
