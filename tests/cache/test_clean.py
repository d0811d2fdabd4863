"""`clean`, on small caches made through the product's own Cache."""

import fcntl
import json
import os
import shutil
import subprocess
import time

import pytest
from support import kiln, write_files
from typer.testing import CliRunner

from vllm_kiln.base.errors import InputError
from vllm_kiln.cache import prune
from vllm_kiln.cache.ownership import TAG
from vllm_kiln.cache.store import Cache
from vllm_kiln.cli.main import make_application

MIB = 1 << 20
CUBIN = f"cubins/{'0' * 64}.fatbin"


@pytest.fixture
def small(tmp_path):
    cache = Cache(tmp_path / "cache")
    write_files(cache.place(""), {"ccache/0/unit": "o", CUBIN: "c", "conda/packages/gcc/bin": "g", "uv/.lock": ""})
    (cache.root / "uv/torch.so").write_bytes(os.urandom(MIB))
    tools = cache.folder("toolchains/a", lambda folder: (folder / "torch.so").hardlink_to(cache.root / "uv/torch.so"))
    cache.folder("sources/s", lambda folder: write_files(folder, {"setup.py": "s"}))
    for name in ("work/thor-0.35.0", "work/spark-0.35.0"):
        with cache.locked(name) as work:
            write_files(work, {"build.log": "log"})
            (work / "toolchain").symlink_to(tools)
    return cache


def printed(root, *options):
    """In this process, since starting another costs more than all the rest."""
    result = CliRunner().invoke(
        make_application("clean"), ["clean", "--cache-dir", str(root), *map(str, options)], catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return result.stdout


def clean(cache, *options):
    return json.loads(printed(cache.root, "--json", *options))


def removed(report):
    return {os.path.relpath(path, report["cache"]) for path in report["removed"]}


def listing(folder):
    return {os.path.relpath(f"{top}/{name}", folder) for top, *names in os.walk(folder) for name in names[0] + names[1]}


def removable(root):
    entries, _ = prune.survey(root)
    kept = prune.find_in_use(root, entries)
    return {str(entry.path.relative_to(root)) for entry in entries if entry.path not in kept}


def age(path, days):
    then = time.time() - days * 86_400
    for name in (".", *listing(path)):
        os.utime(path / name, (then, then), follow_symlinks=False)


def test_sizes_are_those_of_du_and_nothing_goes_unasked(small):
    before = listing(small.root)
    assert "Freed" not in printed(small.root)
    report = clean(small, "--all", "--dry-run")
    assert listing(small.root) == before
    du = subprocess.run(["du", "-csB1", *report["removed"]], capture_output=True, text=True, check=True)
    assert report["bytes"] == report["freed"] == int(du.stdout.split()[-2]) < 2 * MIB
    for kind in ("uv", "toolchains"):
        assert report["kinds"][kind]["frees"] < MIB <= report["kinds"][kind]["bytes"]


def test_a_kind_goes_and_what_it_links_to_stays(small):
    assert "removed from work: spark-0.35.0, thor-0.35.0" in printed(small.root, "Work/")
    assert listing(small.root / "work") == {"thor-0.35.0.lock", "spark-0.35.0.lock"}
    assert (small.root / "toolchains/a/torch.so").stat().st_size == MIB


def test_age_counts_from_the_last_read_or_write(small):
    age(small.root, 40)
    os.utime(small.root / "sources/s/setup.py", (time.time(), 0))
    (small.root / "work/thor-0.35.0/build.log").write_text("again")
    prune.survey(small.root)  # Looking is not using.
    old = {"work/spark-0.35.0", "toolchains/a", "uv", "ccache", "conda/packages", CUBIN}
    assert removed(clean(small, "--older-than", 30)) == old
    assert removable(small.root) == {"sources/s", "work/thor-0.35.0"}
    assert not small.has("toolchains/a")


def test_a_running_build_keeps_all_that_it_may_use(small):
    with small.locked("work/thor-0.35.0"):
        report = clean(small, "--all")
    assert removed(report) == {"work/spark-0.35.0"}
    assert "work/thor-0.35.0" in report["in_use"][str(small.root / "toolchains/a")]
    assert removable(small.root) >= {"work/thor-0.35.0", "toolchains/a", "uv", "ccache", "sources/s", CUBIN}


@pytest.mark.parametrize("lock", ["toolchains/b", "reproduce/r", "bench/b"])
def test_other_locks_keep_the_shared_kinds_too(small, lock):
    with small.locked(lock):
        assert removable(small.root) == {"work/thor-0.35.0", "work/spark-0.35.0"}


def test_what_uv_and_verify_are_using_stays(small):
    stale = f"scratch/kiln-{'0' * 32}"
    write_files(small.root, {f"{stale}/a.so": "", f"scratch/kiln-{'1' * 32}/a.so": ""})
    age(small.root / stale, 1)
    everything = removable(small.root)
    assert {name for name in everything if "scratch" in name} == {stale}
    with (small.root / "uv/.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        assert everything - removable(small.root) == {"uv"}


def test_links_out_of_the_cache_are_not_followed(small, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    for name in ("toolchains", "uv", "sources/s"):
        (small.root / name).symlink_to(shutil.move(small.root / name, shared))
    before = listing(shared)
    report = clean(small, "--all")
    assert listing(shared) == before
    assert (len(report["left_alone"]), set(report["kinds"])) == (3, {"work", "ccache", "cubins", "conda"})
    assert small.has("toolchains/a")


def test_a_home_folder_loses_nothing(tmp_path):
    files = {f"{kind}/mine/notes.txt": "mine" for kind in prune.KINDS}
    files |= {".bashrc": "", "git/uv/README": "", "git/uv.lock": "version = 1", "conda/packages/list": ""}
    write_files(tmp_path, files | {"scratch/tmp_keep_it/data": ""})
    age(tmp_path, 1)
    before = listing(tmp_path)
    result = kiln("clean", "--all", "--cache-dir", "~", "--json", env={"HOME": str(tmp_path)})
    assert (result.code, result.json["cache"], listing(tmp_path)) == (0, str(tmp_path), before)


def test_a_stopped_clean_leaves_no_half_entry_and_is_finished_later(small, monkeypatch):
    def stop(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "rmtree", stop)
        prune.remove(prune.survey(small.root)[0])
    assert not small.has("toolchains/a")
    prune.remove(prune.survey(small.root)[0])
    assert all(path.suffix == ".lock" or path.name in (*prune.KINDS, TAG) for path in small.root.rglob("*"))


def test_bad_input_and_a_missing_cache(tmp_path):
    with pytest.raises(InputError, match="no kind") as refusal:
        printed(tmp_path, "toolchain")
    assert "Did you mean 'toolchains'" in refusal.value.remedy
    with pytest.raises(InputError, match="both"):
        printed(tmp_path, "work", "--all")
    assert prune.survey(tmp_path / "none") == ([], [])
