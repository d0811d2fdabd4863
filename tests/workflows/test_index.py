"""`index`, read by real installers from servers on loopback."""

import hashlib
import html
import itertools
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

import pytest
from pypi_simple import ProjectPage
from support import ROOT, kiln, make_wheel, write_files
from uv import find_uv_bin

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.files import hash_file
from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.base.values import Minor
from vllm_kiln.pipeline.finish.deliver import deliver
from vllm_kiln.records.lock import BuildLock
from vllm_kiln.records.manifest import Manifest
from vllm_kiln.records.stored import read_lock
from vllm_kiln.toolchain import pypi
from vllm_kiln.wheels.pack import write_wheel
from vllm_kiln.workflows.index import store
from vllm_kiln.workflows.index.catalogue import read_catalogue
from vllm_kiln.workflows.index.publish import publish_index

SAMPLES = ROOT / "tests/data/formats/1"
CLOCK = itertools.count(1_700_000_000)


def built(out, vllm="0.35.0", profile="thor", code="", change=lambda lock, manifest: None, ending="", commit=""):
    """A small wheel, delivered as `build` does."""
    lock = json.loads(read_lock(SAMPLES / "kiln.lock").text())
    manifest = json.loads((SAMPLES / "manifest.json").read_text())
    lock["profile"]["name"] = manifest["profile"] = profile
    lock["vllm"] = manifest["vllm"] = vllm
    lock["compilation"]["commit"] = commit
    change(lock, manifest)
    version = f"{vllm}+{profile}.cu130{commit and '.g' + commit[:9]}{ending}"
    staging = out / ".staging"
    wheel = make_wheel(staging, get_host_cpu(), {"vllm/__init__.py": code}, version)
    shutil.unpack_archive(wheel, staging / "tree", "zip")
    metadata = staging / f"tree/vllm-{version}.dist-info/METADATA"
    metadata.write_text(metadata.read_text().replace("Requires-Dist", "Requires-Python: >=3.11,<4\nRequires-Dist"))
    write_wheel(staging / "tree", wheel)
    lock = BuildLock.model_validate(lock)
    manifest["wheel"] = {"name": wheel.name, "sha256": hash_file(wheel)}
    manifest["lock_sha256"] = hashlib.sha256(lock.text().encode()).hexdigest()
    delivered = deliver(wheel, lock, Manifest.model_validate(manifest), out)
    shutil.rmtree(staging)
    os.utime(delivered, (next(CLOCK),) * 2)
    return delivered


def commit_of(night):
    return hashlib.sha1(str(night).encode()).hexdigest()


def nightly(out, night, **options):
    return built(out, f"0.35.1.dev{night}", code=f"night {night}", commit=commit_of(night), **options)


def local(url):
    return Path(url2pathname(urlparse(url).path))


def listed(index, profile="thor", form="html"):
    """The files on a page, as another library reads it. Each must be there, with the bytes that the page names."""
    page = index / f"simple/{profile}/vllm/index.{form}"
    if form == "html":
        files = ProjectPage.from_html("vllm", page.read_text(), page.as_uri()).packages
    else:
        files = ProjectPage.from_json_data(json.loads(page.read_text()), page.as_uri()).packages
    for file in files:
        assert file.digests == {"sha256": hash_file(local(file.url))}
        assert file.metadata_digests == {"sha256": hash_file(local(file.metadata_url))}
        assert (file.filename, file.requires_python) == (local(file.url).name, ">=3.11,<4")
    return files


def versions(index, profile="thor"):
    return [file.version.partition("+")[0] for file in listed(index, profile)]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def require_whole(index):
    for page in index.glob("simple/**/vllm/index.*"):
        listed(index, page.parents[1].relative_to(index / "simple"), page.suffix[1:])
    for page in index.rglob("index.html"):
        for link in re.findall(r'href="(?!#|data:)([^"]*)', page.read_text()):
            assert (page.parent / local(html.unescape(link))).exists(), (page, link)


def test_the_command_publishes_dist_and_again_changes_nothing(tmp_path):
    first = built(tmp_path / "dist/thor", "0.34.0")
    built(tmp_path / "dist/thor")
    built(tmp_path / "dist/matrix/spark/0.35.0", profile="spark")
    stranger = make_wheel(tmp_path / "dist", get_host_cpu(), {})
    report = kiln("index", "--json", "--base-url", "https://example.org/w", cwd=tmp_path).json
    index = tmp_path / "dist/index"
    assert (len(report["added"]), report["skipped"]) == (3, [f"dist/{stranger.name}"])
    assert report["profiles"]["spark"]["url"] == "https://example.org/w/simple/spark/"
    assert (versions(index), versions(index, "spark")) == (["0.35.0", "0.34.0"], ["0.35.0"])
    in_json = listed(index, form="json")
    assert [file.url for file in in_json] == [file.url for file in listed(index)]
    assert in_json[1].size == first.stat().st_size
    metadata = zipfile.ZipFile(first).read("vllm-0.34.0+thor.cu130.dist-info/METADATA")
    assert local(in_json[1].metadata_url).read_bytes() == metadata
    require_whole(index)
    before = contents(index)
    again = kiln("index", cwd=tmp_path).out
    assert ("no new wheel" in again, "https://example.org/w/" in again) == (True, True)
    assert contents(index) == before


def test_retention(tmp_path):
    index = tmp_path / "index"
    results = tmp_path / "thor"
    publish_index([built(tmp_path / "spark", f"0.3{minor}.0", "spark") for minor in range(3)], index)
    write_files(index, {"files/mine/notes.txt": "mine", "robots.txt": ""})
    for minor in (5, 3, 4):
        done = publish_index([built(results, f"0.3{minor}.0")], index, keep=2)
    assert (versions(index), len(versions(index, "spark"))) == (["0.34.0", "0.33.0"], 3)
    dropped = index / done.dropped[0].folder / done.dropped[0].name
    assert dropped.exists()
    # The result folder still holds the dropped wheel, which must not come back as the newest.
    assert not publish_index([results], index, keep=2, grace_minutes=0).added
    assert not dropped.parent.exists()
    assert (index / "files/mine/notes.txt").exists()
    publish_index([results], index, keep=3)
    assert versions(index) == ["0.34.0", "0.33.0", "0.35.0"]
    local(listed(index)[0].url).unlink()
    publish_index([], index)
    assert versions(index) == ["0.33.0", "0.35.0"]


def test_a_name_is_never_given_to_other_bytes(tmp_path):
    index = tmp_path / "index"
    names = []
    for night in range(3):
        publish_index([built(tmp_path / "thor", code=f"# {night}")], index, keep=1, grace_minutes=0)
        names += [file.filename.split("-")[2] for file in listed(index)]
    assert names == ["cp38", "2", "3"]


def test_the_front_page_says_what_changed_and_keeps_text_as_text(tmp_path):
    def change(lock, manifest):
        lock["profile"]["title"] = "<script>alert(1)</script>"
        lock["compilation"]["patches"][1] = {"name": "a<b", "sha256": "ab" * 32}
        next(pin for pin in lock["compilation"]["toolchain"]["build_packages"] if pin["name"] == "torch")["version"] = (
            "3"
        )
        families = manifest["verification"]["families"]
        families["marlin"] |= {"kernels": 500, "status": "compatible"}
        del families["hadacore"]

    index = tmp_path / "index"
    publish_index([built(tmp_path / "thor", "0.34.0")], index)
    larger = built(tmp_path / "thor", code=os.urandom(200_000).hex(), change=change)
    [build] = publish_index([larger], index, keep=1, base_url="https://example.org/it's").added
    assert {row.what: (row.before, row.after) for row in build.changes} == {
        "vLLM": ("0.34.0", "0.35.0"),
        "size": ("0.0 MB", "0.2 MB"),
        "family marlin": ("native, 484 kernels", "compatible, 500 kernels"),
        "family hadacore": ("native, 62 kernels", "none"),
        "torch": ("2.14.0", "3"),
        "patch a<b": ("none", "abababab"),
        "patch marlin-native": ("89939083", "none"),
    }
    page = (index / "index.html").read_text()
    assert all(text in page for text in ("compatible, 500 kernels", "patch a&lt;b", "2,671", "&lt;script&gt;"))
    assert "<script" not in page
    assert not re.search(r'(href|src)="(https?:)?//|url\(|@import', page)
    assert install_line(index, "pip")[-2] == "https://example.org/it's/simple/thor/"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("*.whl", b"other", "its manifest says"),
        ("manifest.json", b"{", "damaged"),
        ("manifest.json", None, "no manifest beside it"),
        ("kiln.lock", (SAMPLES / "kiln.lock").read_bytes(), "not the lock"),
        ("kiln.lock", None, "missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_result_is_refused_and_nothing_is_published(tmp_path, name, content, cause):
    index = tmp_path / "index"
    publish_index([built(tmp_path / "old", "0.33.0")], index)
    before = contents(index)
    good = built(tmp_path / "good")
    bad = built(tmp_path / "bad", "0.34.0")
    file = next(bad.parent.glob(name))
    file.write_bytes(content) if content else file.unlink()
    with pytest.raises(InputError, match=cause):
        publish_index([good, bad], index)
    assert contents(index) == before


def test_a_folder_that_is_not_ours_and_other_bad_input(tmp_path):
    wheel = built(tmp_path / "thor")
    site = tmp_path / "site"
    write_files(site, {"index.html": "mine", f"files/{'0' * 16}/mine": "mine"})
    before = contents(site)
    with pytest.raises(InputError, match="not an index"):
        publish_index([wheel], site)
    assert contents(site) == before
    for results, cause in ((tmp_path / "none", "does not exist"), (site, "no wheel")):
        with pytest.raises(InputError, match=cause):
            publish_index([results], tmp_path / "new")
    for url in ("example.org", "https://me:secret@example.org/", "https://example.org/a b"):
        with pytest.raises(InputError, match="base URL") as refusal:
            publish_index([wheel], tmp_path / "new", base_url=url)
        assert "secret" not in refusal.value.message
    assert not (tmp_path / "new").exists()
    write_files(tmp_path / "pages", {".git/HEAD": "", "CNAME": "example.org"})
    assert publish_index([wheel], tmp_path / "pages").added


def test_records_saved_with_crlf_give_the_same_pages(tmp_path):
    wheel = built(tmp_path / "thor")
    clean = publish_index([wheel], tmp_path / "a").catalogue.listed
    for name in ("kiln.lock", "manifest.json"):
        wheel.with_name(name).write_bytes(wheel.with_name(name).read_bytes().replace(b"\n", b"\r\n"))
    assert publish_index([wheel], tmp_path / "b").catalogue.listed == clean


def killed_at(step, work):
    """Do `work` in a child that gets SIGKILL before its `step`th change to the disk. False if it ended first."""
    if (child := os.fork()) == 0:
        steps = itertools.count()

        def watch(event, _):
            if event in ("os.rename", "os.remove", "os.rmdir") and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(watch)
            work()
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("first_run", [True, False])
def test_a_kill_at_any_step_leaves_it_whole_and_the_next_run_ends_the_job(tmp_path, first_run):
    (start := tmp_path / "start").mkdir()
    if not first_run:
        publish_index([built(tmp_path / "old", "0.34.0")], start)
    wheel = built(tmp_path / "new")
    expected = contents(publish_index([wheel], shutil.copytree(start, tmp_path / "whole"), 1, grace_minutes=0).out)
    for step in itertools.count():
        index = shutil.copytree(start, tmp_path / str(step))
        publish = partial(publish_index, [wheel], index, 1, grace_minutes=0)
        if not killed_at(step, publish):
            break
        require_whole(index)
        publish()
        assert (versions(index), set(contents(index))) == (["0.35.0"], set(expected))
    assert step > 10


def test_writers_take_turns(tmp_path):
    index = tmp_path / "index"
    names = ("thor", "spark", "orin")
    wheels = [built(tmp_path / name, profile=name) for name in names]
    with ThreadPoolExecutor() as pool:
        with store.holding(index):
            runs = [pool.submit(publish_index, [wheel], index) for wheel in wheels]
            with pytest.raises(TimeoutError):
                runs[0].result(timeout=0.5)
        assert all(run.result().added for run in runs)
    assert set(read_catalogue(index).group_by_profile()) == set(names)
    require_whole(index)


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def serving(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def install_line(index, tool):
    line = re.search(rf"<dt>{tool}</dt><dd><code>(.*?)</code>", (index / "index.html").read_text())[1]
    return shlex.split(html.unescape(line))


def upstream(folder):
    """Another index, with the same release, a newer one, and the torch that they all need."""
    for version in ("0.35.0", "0.36.0"):
        make_wheel(folder / "vllm", get_host_cpu(), {"vllm/__init__.py": "upstream"}, version)
    (folder / "torch").mkdir()
    with zipfile.ZipFile(folder / "torch/torch-2.14.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("torch-2.14.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: torch\nVersion: 2.14.0\n")
        wheel.writestr("torch-2.14.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("torch-2.14.0.dist-info/RECORD", "")
    return folder


@pytest.fixture
def pip(cache):
    def install(folder):
        python = Minor(*sys.version_info[:2])
        pypi.install_in_folder(cache, pypi.pin(cache, ["pip"], python, get_host_cpu()), python, get_host_cpu(), folder)

    return [sys.executable, cache.folder("tools/pip", install) / "pip"]


@pytest.fixture(params=["uv", pytest.param("pip", marks=pytest.mark.toolchain)])
def tool(request):
    return request.param


@pytest.fixture
def installed(tool, tmp_path, request):
    """Runs an install line, with another index as the default, and gives the code of the vLLM that it brought."""
    program = [find_uv_bin()] if tool == "uv" else request.getfixturevalue("pip")
    with serving(upstream(tmp_path / "other")) as other:
        # Nothing of this machine's settings, and one cache for every install.
        env = {"HOME": str(tmp_path), "PIP_CONFIG_FILE": os.devnull, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
        env |= {"UV_NO_CONFIG": "1", "UV_PYTHON": sys.executable, "UV_DEFAULT_INDEX": other, "PIP_INDEX_URL": other}

        def installed(name, words):
            command = [*program, *words[1:], "--target", tmp_path / name]
            done = subprocess.run(command, env=env, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
            assert (tmp_path / name / "torch-2.14.0.dist-info").is_dir()
            return (tmp_path / name / "vllm/__init__.py").read_text()

        yield installed


def test_the_install_line_takes_our_newest_wheel_ahead_of_another_index(tmp_path, tool, installed):
    index = tmp_path / "index"
    with serving(index) as ours:
        for night in ("monday", "tuesday"):
            publish_index([built(tmp_path / "thor", code=night)], index, base_url=ours)
            os.utime(index / "simple/thor/vllm/index.html", (next(CLOCK),) * 2)  # HTTP's dates are in whole seconds.
            assert installed(night, install_line(index, tool)) == night
        if tool == "pip":  # Why the line has a pin.
            assert installed("unpinned", [*install_line(index, tool)[:-1], "vllm"]) == "upstream"


def test_wheels_that_are_stored_elsewhere_install_and_a_nightly_never_takes_the_place_of_a_release(
    tmp_path, tool, installed
):
    index = tmp_path / "index"
    (storage := tmp_path / "storage").mkdir()
    with serving(index) as ours, serving(storage) as elsewhere:
        wheel_url = elsewhere + "wheel-{hash}"
        # With no new tag, a commit's version may be the release's, and sort above it.
        past_the_tag = partial(built, code="a commit", commit=commit_of(0))
        for make in (partial(built, code="release"), past_the_tag, partial(nightly, night=7)):
            [build] = publish_index([make(tmp_path / "thor")], index, base_url=ours, wheel_url=wheel_url).added
            (index / build.folder).rename(storage / f"wheel-{build.sha256[:16]}")
            shutil.rmtree(tmp_path / "thor")
            wheel_url = None
        line = install_line(index, tool)
        assert installed("release", line) == "release"
        assert installed("unpinned", [*line[:-1], "--pre", "vllm<0.36"]) == "release"
        report = kiln("index", "--out", index, "--gone", build.sha256, "--json").json
        assert report["dropped"] == [build.name]
        assert installed("nightly", shlex.split(report["profiles"]["thor"]["nightly"]["install"][tool])) == "a commit"


def test_nightlies_are_pruned_apart_from_releases_and_name_their_commits(tmp_path):
    index = tmp_path / "index"
    publish_index([built(tmp_path / "release")], index)
    for night in (9, 10, 11):
        done = publish_index([nightly(tmp_path / "main", night)], index, keep=2, grace_minutes=0)
    assert (versions(index), versions(index, "thor/nightly")) == (["0.35.0"], ["0.35.1.dev11", "0.35.1.dev10"])
    assert {row.what: row.after for row in done.added[0].changes} == {
        "vLLM": "0.35.1.dev11",
        "commit": commit_of(11)[:12],
    }
    require_whole(index)
    for page in ("index.html", "simple/thor/nightly/vllm/index.html", "simple/thor/nightly/vllm/index.json"):
        assert [night for night in (9, 10, 11) if commit_of(night) in (index / page).read_text()] == [10, 11]
    command = partial(kiln, "index", tmp_path / "release", "--out", index)
    thor = command("--json").json["profiles"]["thor"]
    assert [build["commit"] for build in thor["builds"]] == [None, commit_of(11), commit_of(10)]
    assert thor["install"]["pip"].endswith("/simple/thor/ vllm==0.35.0+thor.cu130")
    assert f"thor nightly, of commit {commit_of(11)[:12]}" in command().out


def test_the_wheel_that_a_cell_stands_at_outlasts_newer_ones_until_the_cell_goes(tmp_path):
    cells = tmp_path / "matrix"
    index = tmp_path / "index"
    nightly(cells / "thor@branch", 1)
    write_files(cells, {"thor@branch/cell.json": "{}", "thor@main/cell.json": "{}"})
    for night in (2, 3):
        nightly(cells / "thor@main", night)
        publish_index([cells], index, keep=1)
    assert versions(index, "thor/nightly") == ["0.35.1.dev3", "0.35.1.dev1"]
    shutil.rmtree(cells / "thor@branch")
    publish_index([cells], index, keep=1)
    assert versions(index, "thor/nightly") == ["0.35.1.dev3"]


@pytest.mark.parametrize("pattern", ["*.whl", "*.metadata"])
@pytest.mark.parametrize("spoil", [lambda data: data[:-1], lambda data: data[::-1]], ids=["truncated", "changed"])
def test_a_damaged_stored_wheel_is_stored_again_or_leaves_the_pages(tmp_path, pattern, spoil):
    index = tmp_path / "index"
    publish_index([built(tmp_path / "old", "0.34.0"), built(tmp_path / "new")], index)
    for file in index.glob(f"files/*/{pattern}"):
        file.write_bytes(spoil(file.read_bytes()))
    said = kiln("index", tmp_path / "new", "--out", index).err
    assert (said.count("It is stored again."), said.count("It is no longer listed.")) == (1, 1)
    assert versions(index) == ["0.35.0"]
    assert not publish_index([tmp_path / "new"], index).damaged


def test_a_stored_record_that_was_cut_short_is_stored_again(tmp_path):
    wheel = built(tmp_path / "thor")
    before = contents(publish_index([wheel], tmp_path / "index").out)
    next(tmp_path.glob("index/files/*/kiln.lock")).write_text("{")
    assert contents(publish_index([wheel], tmp_path / "index").out) == before


def test_wheels_that_are_stored_elsewhere_are_not_lost_by_a_change_of_address(tmp_path):
    index = tmp_path / "index"
    [build] = publish_index([built(tmp_path / "thor")], index, wheel_url="https://example.org/files/").added
    link = f"https://example.org/files/{build.sha256[:16]}/{build.name.replace('+', '%2B')}#sha256={build.sha256}"
    assert link in (index / "simple/thor/vllm/index.html").read_text()
    (index / "files").rename(tmp_path / "files")
    before = contents(index)
    refusals = [
        ({"wheel_url": ""}, "would be lost"),
        ({"wheel_url": "https://me:secret@example.org/{hash}"}, "no password"),
        ({"wheel_url": "https://example.org/{name}"}, "braces"),
        ({"gone": ["0123"]}, "no wheel with that hash"),
    ]
    for options, cause in refusals:
        with pytest.raises(InputError, match=cause):
            publish_index([], index, **options)
    assert contents(index) == before
    (tmp_path / "files").rename(index / "files")
    publish_index([], index, wheel_url="")
    assert versions(index) == ["0.35.0"]


def test_a_whole_wheel_wins_over_partial_ones_which_do_not_replace_each_other(tmp_path):
    index = tmp_path / "index"
    endings = ["", ".partial", ".partial.k1a", ".partial.k2b"]
    for ending in endings:
        publish_index([built(tmp_path / "thor", code=ending or "whole", ending=ending)], index, keep=1)
    assert [file.version for file in listed(index)] == ["0.35.0+thor.cu130"]
    assert {file.version for file in listed(index, "thor/partial")} == {
        f"0.35.0+thor.cu130{ending}" for ending in endings[1:]
    }
    line = kiln("index", tmp_path / "thor", "--out", index, "--keep", 1, "--json").json["profiles"]["thor"]["install"]
    assert line["pip"].endswith("/simple/thor/ vllm==0.35.0+thor.cu130")
    assert install_line(index, "pip")[-1] == "vllm==0.35.0+thor.cu130"
    uv = [find_uv_bin(), "pip", "install", "--no-config", "--no-cache", "--no-deps", "--python", sys.executable]
    subprocess.run(
        [*uv, "--default-index", index / "simple/thor", "--target", tmp_path / "site", "vllm==0.35.0"], check=True
    )
    assert (tmp_path / "site/vllm/__init__.py").read_text() == "whole"
    require_whole(index)


def test_a_family_left_out_on_purpose_is_not_shown_as_absent(tmp_path):
    def leave_out(lock, manifest):
        manifest["verification"]["families"]["marlin"] = {"status": "absent", "kernels": 0, "verdict": "left out"}

    publish_index([built(tmp_path / "thor", change=leave_out)], tmp_path / "index")
    page = (tmp_path / "index/index.html").read_text()
    assert ('data-status="left out"' in page, 'data-status="absent"' in page) == (True, False)
