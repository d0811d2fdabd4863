"""A disk that is too small is named before the work begins, and one that fills up costs nothing."""

# ruff: noqa: F811

import errno
import os
import shutil
import subprocess

import pytest
from small_index import ask_vllm, list_generations, read_state, site  # noqa: F401
from support import kiln, write_files

from vllm_kiln.cache.store import Cache
from vllm_kiln.serve.disk import require_disk_for_environment
from vllm_kiln.serve.generations import Generations
from vllm_kiln.toolchain.pypi import DiskFullError

LARGE = {"vllm/large.py": "#" * (1 << 20)}


@pytest.fixture
def mount(tmp_path):
    """Mounts a tmpfs, which takes memory only for what is written to it."""
    disk = tmp_path / "disk"

    def make(size):
        disk.mkdir()
        if subprocess.run(
            ["mount", "-t", "tmpfs", "-o", f"size={size}", "small", disk], capture_output=True
        ).returncode:
            pytest.skip("needs the right to mount a tmpfs")
        return disk

    yield make
    if disk.is_mount():
        subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk, free_kib):
    (disk / "filler").unlink(missing_ok=True)
    (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - (free_kib << 10)))


def test_a_full_disk_leaves_the_old_environment_and_is_named(site, mount):
    venv = (disk := mount("8m")) / "venv"
    new = site.make_vllm("2", "torch==2", "numpy", files=LARGE)
    site.make_plain(site.old, venv=venv)
    write_files(venv, {f"share/{number}.txt": "notes" for number in range(100)})
    failures = set()
    # It runs out at once, in the copy, in uv, and as the wheel is kept.
    for free_kib in (0, 300, 1100, 2100):
        fill(disk, free_kib)
        with pytest.raises(DiskFullError) as raised:
            site.install(new, venv)
        assert "Free some space" in raised.value.remedy and "network" not in raised.value.remedy
        assert raised.value.message.count(os.strerror(errno.ENOSPC)) <= 1
        assert (read_state(venv), list_generations(venv)) == ("old", [])
        failures.add(raised.value.message[:30])
    assert len(failures) == 4
    (disk / "filler").unlink()
    site.install(new, venv)
    assert read_state(venv) == "new"
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        (disk / "filler").write_bytes(bytes(8 << 20))
    Generations(venv).roll_back()
    assert read_state(venv) == "old"


def test_an_update_without_room_for_its_copy_is_refused_until_room_is_made(site, mount):
    venv = (disk := mount("16m")) / "venv"
    site.install(site.old, venv)
    site.install(site.make_vllm("2", "torch==2", files=LARGE), venv)
    fill(disk, 900)
    with pytest.raises(DiskFullError, match="for the copy that an update works on") as raised:
        site.install(site.old, venv)
    assert f"delete {venv}/kiln/generations/1," in raised.value.remedy
    with pytest.raises(DiskFullError, match="for the copy that an update works on"):
        require_disk_for_environment(site.cache, venv)

    # What a killed update left is room, since the next one removes it.
    (venv / "kiln/generations/3").mkdir()
    (disk / "filler").rename(venv / "kiln/generations/3/half.so")
    require_disk_for_environment(site.cache, venv)
    site.install(site.old, venv)
    assert ask_vllm(venv) == "1 1"


def test_the_downloads_count_where_they_are_still_to_come_to_the_same_disk(site, mount):
    disk = mount("12g")
    require_disk_for_environment(site.cache, disk / "venv")
    beside = Cache(disk / "cache")
    with pytest.raises(DiskFullError, match=r"needs 16.0 GiB for its packages and their downloads .* has 12.0 GiB"):
        require_disk_for_environment(beside, disk / "venv")
    (disk / "cache/uv/archive-v0/any/torch").mkdir(parents=True)
    require_disk_for_environment(beside, disk / "venv")


def test_setup_refuses_a_small_disk_before_it_fetches_anything(mount, tmp_path):
    venv = mount("4g") / "venv"
    result = kiln("setup", "-p", "rtx5090", "--venv", venv, "--cache-dir", tmp_path / "cache")
    assert (result.code, "needs 8.0 GiB for its packages, and has 4.0 GiB free" in result.err) == (1, True)
    assert (venv.exists(), (tmp_path / "cache").exists()) == (False, False)
