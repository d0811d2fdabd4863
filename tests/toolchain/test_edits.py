"""An edit to an installed file stays where it was made."""

import sys

import pytest
from support import Warnings

from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.base.progress import reporting_to
from vllm_kiln.base.values import Minor
from vllm_kiln.cache.store import Cache
from vllm_kiln.toolchain import conda, pypi

PYTHON = Minor(*sys.version_info[:2])
pytestmark = pytest.mark.toolchain


def edit_in_place(file):
    with file.open("ab") as stream:
        stream.write(b"# Edited\n")


def test_an_environment_shares_no_file_with_a_toolchain_or_another_environment(tmp_path):
    cache = Cache(tmp_path / "cache")
    pins = pypi.pin(cache, ["six==1.16.0"], PYTHON, get_host_cpu())
    pypi.install_in_folder(cache, pins, PYTHON, get_host_cpu(), tmp_path / "toolchain")
    sound = (tmp_path / "toolchain/six.py").read_bytes()

    def install(name):
        venv = tmp_path / name
        pypi.run_uv(cache, "venv", "--no-project", "--python", sys.executable, venv, failure="")
        pypi.pip_install(cache, venv, "--python", venv / "bin/python", "six==1.16.0", failure="")
        return next(venv.glob("lib/*/site-packages/six.py"))

    first = install("first")
    second = install("second")
    edit_in_place(first)
    assert {file.read_bytes() for file in (second, tmp_path / "toolchain/six.py", install("third"))} == {sound}

    # A toolchain is linked to the cache's files.
    edit_in_place(tmp_path / "toolchain/six.py")
    with reporting_to(heard := Warnings()):
        assert install("fourth").read_bytes() == sound
    assert heard.said == ["Files of six were edited in the cache, so they are fetched again."]


def test_a_changed_toolchain_is_made_again_and_does_not_link_the_edit_back(tmp_path):
    cache = Cache(tmp_path / "cache")
    pins = pypi.pin(cache, ["six==1.16.0"], PYTHON, get_host_cpu())

    def provide():
        def fill(folder):
            pypi.install_in_folder(cache, pins, PYTHON, get_host_cpu(), folder)

        return cache.ensure_checked(f"toolchains/{'0' * 16}", fill, read=False) / "six.py"

    sound = provide().read_bytes()
    edit_in_place(provide())
    with reporting_to(heard := Warnings()):
        assert provide().read_bytes() == sound
    assert "is damaged, so it is made again" in heard.said[0]


def test_the_same_holds_for_conda_forges_packages(cache, tmp_path):
    packages = [package for package in conda.solve(cache, ["tzdata"], get_host_cpu()) if package.name == "tzdata"]
    own = Cache(tmp_path / "cache")

    def install(name, copied):
        conda.install(own, packages, tmp_path / name, get_host_cpu(), copied)
        return tmp_path / name / "share/zoneinfo/zone.tab"

    linked = install("toolchain", False)
    copy = install("environment", True)
    sound = linked.read_bytes()
    edit_in_place(copy)
    assert linked.read_bytes() == sound
    edit_in_place(linked)
    assert install("next", False).read_bytes() == sound
