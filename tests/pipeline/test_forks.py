"""Main, forks and pull requests: their versions, and the official wheels that their external projects come from."""

import http.server
import json
import re
import shutil
import subprocess
import tarfile
import threading
import zipfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.version import Version
from support import TOY, Warnings, appending, commit, git, kiln, make_wheel, name_upstream, write_files
from uv import find_uv_bin

from vllm_kiln.base.errors import BuildError, InputError
from vllm_kiln.base.files import hash_file
from vllm_kiln.base.network import using_network
from vllm_kiln.base.progress import reporting_to
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.target import resolve
from vllm_kiln.pipeline.inputs.gathering import gather_inputs
from vllm_kiln.pipeline.libraries.as_locked import find_locked_externals
from vllm_kiln.pipeline.libraries.choice import choose_externals
from vllm_kiln.pipeline.libraries.release import find_owner
from vllm_kiln.pipeline.libraries.whole_wheel import choose_whole_wheel
from vllm_kiln.pipeline.request import Request
from vllm_kiln.records.stored import read_lock
from vllm_kiln.sources import history
from vllm_kiln.sources.commits import CommitWheels
from vllm_kiln.sources.externals import list_project_names, read_declarations
from vllm_kiln.sources.index import Index
from vllm_kiln.sources.official import fetch_named_wheel
from vllm_kiln.sources.remote import fetch_source
from vllm_kiln.sources.vllm import open_source

ATTENTION = "cmake/external_projects/flash_attn.cmake"
DEEPGEMM = "cmake/external_projects/deepgemm.cmake"
TRITON = "cmake/external_projects/triton_kernels.cmake"
BINDINGS = "csrc/bindings.cpp"


def pin(digit, rest=""):
    return f"FetchContent_Declare(p GIT_REPOSITORY file:///nonexistent.git GIT_TAG {digit * 40})\n{rest}"


@contextmanager
def serving(folder):
    """A server on loopback. It fails for every path below a folder that holds a file `broken` or `cut`."""
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=folder)

        def do_GET(self):
            asked.append(self.path)
            if (folder / self.path.split("/")[1] / "broken").exists():
                self.send_error(500)
            elif (folder / self.path.split("/")[1] / "cut").exists():
                self.send_response(200)
                self.send_header("Content-Length", "9")
                self.end_headers()
            else:
                super().do_GET()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


@pytest.fixture(scope="module")
def upstream(tmp_path_factory):
    """The toy's main. After 0.35.0 it moves flash-attention's pin, and later a kernel and the Rust programs."""
    folder = shutil.copytree(TOY, tmp_path_factory.mktemp("upstream") / "vllm")
    write_files(
        folder,
        {
            ATTENTION: pin("a"),
            DEEPGEMM: pin("d"),
            TRITON: pin("e", f"set(SOURCES {BINDINGS})"),
            BINDINGS: "",
            "rust/main.rs": "1",
        },
    )
    with tarfile.open(sdist := folder.parent / "vllm-0.35.0.tar.gz", "w:gz") as tar:
        tar.add(folder, "vllm-0.35.0")
    (folder / "PKG-INFO").unlink()
    git(folder, "init", "--initial-branch=main")
    changes = {
        "old": {},
        "release": {"vllm/a.py": ""},
        "moved": {ATTENTION: pin("b")},
        "python": {"vllm/b.py": ""},
        "kernel": {"csrc/ops.h": (TOY / "csrc/ops.h").read_text() + "// Newer\n"},
        "rust": {"rust/main.rs": "2"},
        "head": {"vllm/c.py": ""},
    }
    commits = {name: commit(folder, files) for name, files in changes.items()}
    for tag, name in (("v0.22.1rc0", "old"), ("v0.35.0", "release")):
        git(folder, "tag", tag, commits[name])
    return SimpleNamespace(folder=folder, sdist=sdist, **commits)


@pytest.fixture
def world(upstream, tmp_path, monkeypatch):
    """A cache, with upstream's repository, its package index and its wheels for commits all in reach."""
    for name, value in name_upstream(upstream.folder).items():
        monkeypatch.setenv(name, value)
    site = tmp_path / "site"

    def release(version, sdist, wheel=None):
        files = [sdist, wheel or make_wheel(tmp_path, "aarch64", {}, version)]
        write_files(site / "simple/vllm", {file.name: file for file in files})
        links = (f'<a href="{quote(file.name)}#sha256={hash_file(file)}">{file.name}</a>' for file in files)
        with (site / "simple/vllm/index.html").open("a") as page:
            page.writelines(links)

    def publish(commit, wheel=None, variant=""):
        wheel = wheel or make_wheel(tmp_path, "aarch64", {}, f"0.35.1.dev1+g{commit[:9]}")
        path = "../" * bool(variant) + f"../{quote(wheel.name)}"
        listed = [{"package_name": "vllm", "platform_tag": "manylinux_2_28_aarch64", "path": path}]
        write_files(site / commit, {wheel.name: wheel, f"{variant or '.'}/vllm/metadata.json": json.dumps(listed)})
        return site / commit / wheel.name

    def fork(start, *changes):
        git(tmp_path, "clone", "--no-tags", upstream.folder, "fork")
        git(folder := tmp_path / "fork", "reset", "--hard", start)
        for files in changes:
            commit(folder, files)
        return folder

    def open_request(folder, profile="thor", **options):
        source = open_source(folder, cache)
        request = Request(profile, commit_wheels=url, **options)
        return request, cache, source, resolve(request.profile, source.version)

    def choose(*arguments, torch="2.14.0", **options):
        return choose_externals(*open_request(*arguments, **options), torch)

    cache = Cache(tmp_path / "cache")
    with serving(site) as (url, asked), reporting_to(heard := Warnings()):
        release("0.35.0", upstream.sdist)
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"{url}/simple/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        tools = {tool.__name__: tool for tool in (release, publish, fork, open_request, choose)}
        yield SimpleNamespace(cache=cache, site=site, url=url, asked=asked, warnings=heard.said, **tools)


def list_shares(externals):
    return {share.commit or share.wheel.name.split("-")[1]: share.projects for share in externals.shares}


@pytest.mark.parametrize("tags", [{}, {"v0.22.1rc0": "HEAD~3"}, {"v9.0": "HEAD"}])
def test_a_forks_version_is_upstreams_whatever_its_tags(world, upstream, tags):
    fork = world.fork(upstream.release, {"vllm/x.py": "1"}, {"vllm/x.py": "2"})
    for tag, place in tags.items():
        git(fork, "tag", tag, place)
    for source in (open_source(fork, world.cache), fetch_source(world.cache, fork.as_uri(), "HEAD")):
        assert (source.version, source.lineage.base) == ("0.35.1.dev2", upstream.release)
        assert source.lineage.committed == {"vllm/x.py"}
    assert (world.warnings, git(fork, "tag").split(), git(fork, "status", "--porcelain")) == ([], [*tags], "")


def test_a_shallow_clone_and_the_start_of_a_hash_are_placed_too(world, upstream, tmp_path):
    git(tmp_path, "clone", "--depth=1", "--no-tags", upstream.folder.as_uri(), "a:b")
    assert open_source(tmp_path / "a:b", world.cache).version == "0.35.1.dev5"
    assert fetch_source(world.cache, upstream.folder.as_uri(), upstream.moved[:8]).version == "0.35.1.dev1"
    with pytest.raises(BuildError, match=r"No branch of .* has the commit 1234567"):
        fetch_source(world.cache, upstream.folder.as_uri(), "1234567")


def test_a_refusal_for_want_of_upstream_does_not_outlast_it(world, upstream, monkeypatch):
    fork = world.fork(upstream.release, {"vllm/x.py": ""})
    with monkeypatch.context() as unreachable:
        unreachable.setenv("GIT_CONFIG_KEY_0", "url.file:///nonexistent.insteadOf")
        with pytest.raises(InputError, match="upstream is out of reach") as raised:
            fetch_source(world.cache, fork.as_uri(), "HEAD")
        assert "--vllm-version" in raised.value.remedy
        assert fetch_source(world.cache, fork.as_uri(), "HEAD", "0.35.0").version == "0.35.0"
        git(fork, "tag", "v0.22.1rc0", upstream.old)
        unreachable.setattr("vllm_kiln.sources.vllm._MOST_COMMITS_PAST_A_TAG", 1)
        with pytest.raises(InputError, match=r"v0\.22\.1rc0, is 2 commits old"):
            open_source(fork, world.cache)
    assert fetch_source(world.cache, fork.as_uri(), "HEAD").version == "0.35.1.dev1"
    with using_network(False):
        assert open_source(fork, world.cache).version == "0.35.1.dev1"


def test_a_release_on_a_branch_that_starts_at_the_next_versions_tag_keeps_its_version(world, upstream, monkeypatch):
    folder = world.fork(upstream.python)
    git(folder, "tag", "v0.36.1rc0")
    git(folder, "checkout", "-b", "release")
    git(folder, "tag", "v0.36.0", commit(folder, {"vllm/picked.py": ""}))
    git(folder, "checkout", "main")
    commit(folder, {"vllm/next.py": ""})
    monkeypatch.setenv("GIT_CONFIG_KEY_0", name_upstream(folder)["GIT_CONFIG_KEY_0"])
    versions = [fetch_source(world.cache, folder.as_uri(), ref).version for ref in ("v0.36.0", "main")]
    assert versions == ["0.36.0", "0.36.1rc1.dev1"]


def test_rust_that_upstream_changed_on_a_releases_branch_does_not_stop_its_candidate(world, upstream, monkeypatch):
    git(folder := world.fork(upstream.release), "checkout", "-b", "release")
    git(folder, "tag", "v0.35.1rc1", commit(folder, {"rust/main.rs": "picked"}))
    git(folder, "checkout", "main")
    git(folder, "worktree", "add", candidate := folder.with_name("candidate"), "release")
    monkeypatch.setenv("GIT_CONFIG_KEY_0", name_upstream(folder)["GIT_CONFIG_KEY_0"])
    world.publish(upstream.release)
    assert dict(world.choose(candidate).decisions)["rust"].origin == "left out"


def test_a_commit_is_fetched_and_traced_once_and_an_old_copy_of_upstream_is_owned_up_to(world, upstream, monkeypatch):
    fork = world.fork(upstream.release, {"vllm/x.py": ""})
    first = fetch_source(world.cache, fork.as_uri(), "main")
    moved = fork.rename(fork.with_name("moved"))
    monkeypatch.setenv("GIT_CONFIG_KEY_0", "url.file:///nonexistent.insteadOf")
    for is_online in (True, False):
        with using_network(is_online):
            assert fetch_source(world.cache, fork.as_uri(), first.lineage.commit) == first
    assert (open_source(moved, world.cache).version, world.warnings) == ("0.35.1.dev1", [])
    commit(moved, {"vllm/y.py": ""})
    assert open_source(moved, world.cache).version == "0.35.1.dev2"
    assert ["Upstream is out of reach" in text for text in world.warnings] == [True]


@given(st.sampled_from(["0.35.0", "0.35.1rc0", "0.35.1rc9", "1.0"]), st.integers(1, 5000))
def test_commits_sort_in_their_order_between_two_tags(tag, distance):
    names = [history.Tag(Version(tag), count).name_version() for count in (0, distance, distance + 1)]
    versions = list(map(Version, names))
    assert versions[0] == Version(tag) < versions[1] < versions[2] < Version(versions[2].public.partition(".dev")[0])


def test_a_changed_kernel_takes_every_project_from_the_release(world, upstream):
    externals = world.choose(world.fork(upstream.release, {"csrc/new.cu": ""}))
    assert list_shares(externals) == {"0.35.0": ("deepgemm", "flash_attn", "rust", "triton_kernels")}
    assert not [path for path in world.asked if not path.startswith("/simple/")]


def test_a_pin_that_a_fork_took_from_later_on_main_comes_from_that_commits_wheel(world, upstream):
    world.publish(upstream.moved, variant="cu132")
    externals = world.choose(world.fork(upstream.release, {ATTENTION: "# Ours\n" + pin("b")}))
    assert list_shares(externals) == {"0.35.0": ("deepgemm", "rust", "triton_kernels"), upstream.moved: ("flash_attn",)}
    assert dict(externals.decisions)["flash_attn"].reason == f"commit {upstream.moved[:9]} has the same pin"


def test_late_and_vanished_wheels_give_way_to_an_earlier_one_which_is_then_kept(world, upstream):
    for name in ("moved", "python"):
        world.publish(getattr(upstream, name))
    world.publish(upstream.kernel).unlink()
    expected = {"0.35.0": ("deepgemm", "triton_kernels"), upstream.python: ("flash_attn",)}
    assert list_shares(externals := world.choose(upstream.folder)) == expected
    assert dict(externals.decisions)["rust"].origin == "left out"
    assert [("vllm-rs" in text, "has vanished" in text) for text in world.warnings] == [(True, False), (False, True)]
    world.publish(upstream.rust)
    shutil.rmtree(world.site / upstream.python)
    expected = {"0.35.0": ("deepgemm", "triton_kernels"), upstream.rust: ("flash_attn", "rust")}
    assert list_shares(world.choose(upstream.folder)) == expected
    with using_network(False):
        assert list_shares(world.choose(upstream.folder)) == expected


def test_after_an_error_no_other_revision_stands_in(world, upstream):
    write_files(world.site / upstream.python, {"broken": ""})
    with pytest.raises(BuildError, match=r"(?s)Could not fetch flash_attn.*no official wheel .* pins bbbbbbbbb"):
        world.choose(world.fork(upstream.python))
    assert ["500" in text for text in world.warnings] == [True]
    assert {path.split("/")[1] for path in world.asked} == {"simple", upstream.python}


def test_a_page_that_is_no_list_and_a_wheel_of_another_commit_are_refused(world, upstream, tmp_path):
    wheels = CommitWheels(world.cache, "aarch64", world.url)
    world.publish(upstream.head, make_wheel(tmp_path, "aarch64", {}, f"0.35.1.dev1+g{upstream.old[:9]}"))
    with pytest.raises(BuildError, match="for another commit"):
        wheels.fetch(upstream.head)
    write_files(world.site, {f"{upstream.head}/vllm/metadata.json": "<html>"})
    with pytest.raises(BuildError, match="is not a list of wheels"):
        wheels.fetch(upstream.head)
    write_files(world.site, {f"{upstream.head}/cut": ""})
    with pytest.raises(BuildError, match="Could not download"):
        wheels.fetch(upstream.head)
    world.publish(upstream.moved).write_text("<html>")
    with pytest.raises(BuildError, match="is not a whole wheel"):
        wheels.fetch(upstream.moved)
    assert hash_file(world.publish(upstream.moved)) == hash_file(wheels.fetch(upstream.moved))


def test_the_release_in_the_cache_serves_while_the_index_is_down(world, upstream):
    fork = world.fork(upstream.release, {ATTENTION: pin("a").replace("a" * 40, "a" * 9)})
    expected = list_shares(world.choose(fork))
    write_files(world.site, {"simple/broken": ""})
    assert (
        list_shares(world.choose(fork)) == expected == {"0.35.0": ("deepgemm", "flash_attn", "rust", "triton_kernels")}
    )


def test_an_archive_of_main_is_held_against_the_release_before_it(world, upstream, tmp_path):
    folder = shutil.copytree(open_source(upstream.sdist, world.cache).tree, tmp_path / "unpacked")
    write_files(folder, {"PKG-INFO": "Version: 0.35.1.dev4+gabcdef123\n"})
    assert [*list_shares(world.choose(folder))] == ["0.35.0"]


def test_a_lock_is_held_against_its_own_release_when_a_newer_one_has_come(world, upstream, tmp_path):
    request, cache, source, target = world.open_request(world.fork(upstream.release, {"vllm/x.py": ""}))
    first = choose_externals(request, cache, source, target, "2.14.0")
    with tarfile.open(sdist := tmp_path / "vllm-0.35.0.post1.tar.gz", "w:gz") as tar:
        tar.add(TOY, "vllm-0.35.0.post1")
    world.release("0.35.0.post1", sdist)
    taken = first.shares[0].pin()
    lock = SimpleNamespace(release_wheel=taken, compilation=SimpleNamespace(taken=(taken,), externals=()))
    again = find_locked_externals(request, lock, cache, source, target)
    assert (again.shares, again.changes, again.declared) == (first.shares, first.changes, first.declared)


def test_a_later_release_serves_a_pin_too(world, upstream, tmp_path):
    later = shutil.copytree(TOY, tmp_path / "later")
    write_files(later, {ATTENTION: pin("c"), "PKG-INFO": "Version: 0.36.0\n"})
    with tarfile.open(sdist := tmp_path / "vllm-0.36.0.tar.gz", "w:gz") as tar:
        tar.add(later, "vllm-0.36.0")
    world.release("0.36.0", sdist)
    assert list_shares(world.choose(world.fork(upstream.release, {ATTENTION: pin("c")})))["0.36.0"] == ("flash_attn",)


def test_only_the_project_that_no_wheel_has_is_compiled(world, upstream, tmp_path):
    revision = commit(mirror := tmp_path / "mirror", {"README": ""})
    own = f"FetchContent_Declare(p GIT_REPOSITORY {mirror.as_uri()} GIT_TAG {revision})\n"
    externals = world.choose(world.fork(upstream.release, {TRITON: own, DEEPGEMM: pin("f")}))
    origins = {name: decision.origin for name, decision in externals.decisions}
    assert origins == {"deepgemm": "left out", "flash_attn": "wheel", "rust": "wheel", "triton_kernels": "compiled"}
    assert (externals.route, [project.pin.revision for project in externals.projects]) == ("mixed", [revision])


def test_a_forks_own_edits_are_never_lost_to_a_wheel(world, upstream):
    world.publish(upstream.moved)
    fork = world.fork(upstream.moved, {ATTENTION: pin("b", "set(FAST ON)")})
    with pytest.raises(BuildError, match=f"since the source changes {ATTENTION}"):
        world.choose(fork)
    write_files(fork, {"rust/new.rs": ""})
    with pytest.raises(InputError, match=r"changes rust/new\.rs"):
        world.choose(fork)


def test_an_edit_to_a_source_of_vllms_that_goes_into_a_project_is_not_lost(world, upstream):
    world.publish(upstream.release)
    with pytest.raises(BuildError, match=f"(?s)Could not fetch triton_kernels.*the source changes {BINDINGS}"):
        world.choose(world.fork(upstream.release, {BINDINGS: "// Ours"}))


def test_a_named_official_wheel_does_not_stand_in_for_a_forks_commits(world, upstream, tmp_path):
    fork = world.fork(upstream.release, {ATTENTION: pin("b")})
    with pytest.raises(BuildError, match="pins bbbbbbbbb"):
        world.choose(fork, release_wheel=(release := make_wheel(tmp_path, "aarch64", {})))
    with pytest.raises(InputError, match=f"compiled inputs differ: {ATTENTION}"):
        choose_whole_wheel(*world.open_request(fork, release_wheel=release), [])
    for version, warnings in ((f"0.35.1.dev1+g{upstream.moved[:9]}", 0), ("0.35.1.dev1+thor.cu130", 1)):
        externals = world.choose(fork, release_wheel=make_wheel(tmp_path, "aarch64", {}, version))
        assert (externals.route, len(world.warnings)) == ("release", warnings)


def test_a_cross_build_takes_deepgemm_from_a_wheel_or_stops(world, upstream, tmp_path, monkeypatch):
    monkeypatch.setattr("vllm_kiln.pipeline.libraries.choice.get_host_cpu", lambda: "x86_64")
    write_files(tmp_path, {"own/README": ""})
    options = {
        "externals": "source",
        "external": [f"{name}={tmp_path / 'own'}" for name in ("flash_attn", "triton_kernels")],
    }
    externals = world.choose(fork := world.fork(upstream.release), "spark", **options)
    assert (list_shares(externals), externals.wheel) == ({"0.35.0": ("deepgemm",)}, None)
    commit(fork, {DEEPGEMM: pin("f")})
    for given_options in (options, {}):
        with pytest.raises(InputError, match="needs DeepGEMM on spark, and it cannot be cross-compiled"):
            world.choose(fork, "spark", **given_options)


@pytest.mark.parametrize(("call", "fits"), [("aoti_torch_device_type_cuda", True), ("_ZN3c104half4loadEv", False)])
def test_with_another_torch_only_libraries_on_the_stable_abi_are_taken(world, upstream, arm, tmp_path, call, fits):
    (code := tmp_path / "a.c").write_text(f"void {call}(void); void f(void) {{ {call}(); }}")
    arm.run(arm.toolchain.gnu("gcc"), "-shared", "-fPIC", code, "-o", library := tmp_path / "a.so")
    shutil.rmtree(world.site / "simple")
    world.release("0.35.0", upstream.sdist, make_wheel(tmp_path, "aarch64", {"vllm/vllm_flash_attn/a.so": library}))
    fork = world.fork(upstream.release)
    assert {world.choose(fork, torch=torch).route for torch in ("2.14.1", "2.14.0a0+nv26.1")} == {"release"}
    whole = replace((opened := world.open_request(fork))[0], torch="2.13.0"), *opened[1:]
    if fits:
        assert world.choose(fork, torch="2.13.0").route == "release"
        assert choose_whole_wheel(*whole, []).route == "release"
    else:
        with pytest.raises(BuildError, match=r"do not load with torch 2\.13\.0"):
            world.choose(fork, torch="2.13.0")
        with pytest.raises(InputError, match=r"do not load with torch 2\.13\.0"):
            choose_whole_wheel(*whole, [])


def test_reuse_release_takes_the_nearest_commit_with_the_same_compiled_inputs(world, upstream):
    fork = world.fork(upstream.python, {"vllm/fix.py": ""})
    world.publish(upstream.kernel)
    with pytest.raises(InputError, match="Neither a release nor a commit near"):
        choose_whole_wheel(*world.open_request(fork), [])
    world.publish(upstream.moved)
    assert [*list_shares(choose_whole_wheel(*world.open_request(fork), []))] == [upstream.moved]
    write_files(fork, {"csrc/new.cu": ""})
    with pytest.raises(InputError, match=r"compiled inputs differ: csrc/new\.cu"):
        choose_whole_wheel(*world.open_request(fork), [])


def test_a_commits_wheel_can_be_named(world, upstream):
    def fetch(name):
        return fetch_named_wheel(world.cache, name, "aarch64", world.url).name

    wheel = world.publish(upstream.moved)
    assert fetch(f"vllm@{upstream.moved[:8].upper()}") == wheel.name
    for newest in (wheel, world.publish(upstream.head)):
        world.publish("nightly", newest)
        assert fetch("vllm@nightly") == newest.name
    with pytest.raises(InputError, match=f"no aarch64 wheel of {upstream.old}"):
        fetch(f"vllm@{upstream.old}")
    with pytest.raises(InputError, match="not a commit's hash"):
        fetch("vllm@../main")


@pytest.fixture(scope="module")
def provisioned(profiles, arm_wheel):
    """The toolchain and the assembler, fetched before the tests' own index takes the real one's place."""
    result = kiln("plan", "-p", profiles["thor"], "--vllm", TOY, "--release-wheel", arm_wheel, "--cutlass", "bundled")
    assert result.code == 0, result.err


@pytest.mark.usefixtures("provisioned")
def test_a_fork_builds_from_two_wheels_and_again_from_its_lock(world, upstream, arm_wheel, profiles, cache, tmp_path):
    shutil.rmtree(world.site / "simple")
    world.release("0.35.0", upstream.sdist, arm_wheel)
    # The tests' shared downloads may hold the real 0.35.0.
    (root := tmp_path / "own-cache").mkdir()
    for name in ("toolchains", "assemblers", "tools", "pins", "uv", "conda"):
        (root / name).symlink_to((cache.root / name).resolve())
    files = {
        name: Path(zipfile.ZipFile(arm_wheel).extract(name, tmp_path / "x"))
        for name in zipfile.ZipFile(arm_wheel).namelist()
        if name.startswith("vllm/")
    }
    files |= {"vllm/vllm_flash_attn/newer.py": "", "vllm/third_party/triton_kernels/newer.py": ""}
    wheel = world.publish(upstream.moved, make_wheel(tmp_path, "aarch64", files, f"0.35.1.dev1+g{upstream.moved[:9]}"))
    fork = world.fork(upstream.release, {ATTENTION: pin("b")}, {"csrc/ops.h": (TOY / "csrc/ops.h").read_text() + "\n"})
    head = git(fork, "rev-parse", "HEAD")
    common = ["--commit-wheels", world.url, "--cache-dir", root, "--json"]
    options = ["-p", profiles["thor"], "--cutlass", "bundled", *common]
    built = kiln("build", *options, "--vllm", f"{fork.as_uri()}@main", "--out", tmp_path / "out")
    assert built.code == 0, built.err
    assert built.json["manifest"]["wheel"]["name"].startswith(f"vllm-0.35.1.dev2+thor.cu130.g{head[:9]}-")
    names = zipfile.ZipFile(built.json["wheel"]).namelist()
    assert [name for name in names if name.endswith(("newer.py", "vllm-rs"))] == [
        "vllm/vllm-rs",
        "vllm/vllm_flash_attn/newer.py",
    ]
    lock = read_lock(tmp_path / "out/kiln.lock")
    assert (lock.commit, [taken.commit for taken in lock.compilation.taken]) == (head, ["", upstream.moved])
    assert lock.compilation.taken[1].sha256 == hash_file(wheel)
    again = kiln("build", "--locked", tmp_path / "out/kiln.lock", *common, "--out", tmp_path / "again")
    assert again.json["manifest"]["wheel"] == built.json["manifest"]["wheel"], again.err
    verified = kiln("verify", f"vllm@{upstream.moved}", "-p", profiles["thor"], *common)
    assert verified.json["subject"] == wheel.name


@pytest.mark.usefixtures("provisioned")
def test_what_is_not_a_plain_release_says_so_in_its_version(world, upstream, arm_wheel, profiles, cache, tmp_path):
    fork = world.fork(upstream.release)
    git(fork, "update-ref", "refs/pull/7/head", commit(fork, {"vllm/fix.py": ""}))
    git(fork, "reset", "--hard", upstream.release)
    request = Request(profiles["thor"], fork, release_wheel=arm_wheel, cutlass="bundled")

    def name(**options):
        return gather_inputs(replace(request, **options), cache).compilation.environment["VLLM_VERSION_OVERRIDE"]

    patches = [appending(tmp_path, TOY, file, "# Ours") for file in ("vllm/engine.py", "vllm/__init__.py")]
    patched = [name(pr=["#7"], pr_repo=fork.as_uri()), *(name(patches=[patch]) for patch in patches)]
    assert name() == "0.35.0+thor.cu130"
    assert len({*patched}) == 3 and all(re.fullmatch(r"0\.35\.0\+thor\.cu130\.p\w{7}", text) for text in patched)
    write_files(fork, {"vllm/new.py": ""})
    assert re.fullmatch(rf"0\.35\.0\+thor\.cu130\.g{upstream.release[:9]}\.s\w{{7}}", name())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--pr", "https://example.org/me/vllm/issues/7"], "a pull request's number or URL"),
        (["--vllm-version", "main"], "--vllm-version"),
        (["--vllm-version", "0.36.0"], "has no use with the release"),
        (["--torch", "newest"], "--torch"),
    ],
)
def test_a_wrong_value_is_refused_by_name(options, cause):
    result = kiln("plan", "-p", "thor", "--offline", *options)
    assert (result.code, cause in result.err) == (2, True), result.err


@pytest.mark.release
@pytest.mark.parametrize("version", ["0.22.0", "0.36.0"])
def test_each_file_that_a_real_wheel_adds_to_its_source_has_an_owner(cache, version):
    source = open_source(Index(cache).fetch_sdist("vllm", version), cache)
    added = {*zipfile.ZipFile(Index(cache).fetch_wheel("vllm", version, "x86_64")).namelist()} - {*source.files()}
    projects = list_project_names(source)
    helpers = {name for project in read_declarations(source) for name in project.helpers}
    assert version < "0.36" or helpers == {"csrc/flashkda_registration.cpp", "tools/build_deepgemm_C.py"}
    orphans = [name for name in added if re.match(r"vllm/.*[^/]$", name) and not find_owner(name, projects)]
    assert all(
        re.fullmatch(r"vllm/(_C\w*|_moe_C\w*|cumem_allocator|spinloop|fs_io_C)\.abi3\.so", name) for name in orphans
    )


@pytest.mark.release
def test_an_index_from_upstreams_own_generator_gives_the_real_wheel(cache, x86, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    revision = "ab" * 20
    real = Index(cache).fetch_wheel("vllm", "0.36.0", "x86_64")
    names = [real.name.replace("0.36.0", f"0.36.1.dev3+g{revision[:9]}{variant}") for variant in ("", ".cpu", ".cu129")]
    write_files(tmp_path, {"objects.json": json.dumps({"Contents": [{"Key": f"{revision}/{name}"} for name in names]})})
    run = [find_uv_bin(), "run", "--no-project", "--with=regex", f"--python={x86.toolchain.compilers / 'bin/python'}"]
    generator = [".buildkite/scripts/generate-nightly-index.py", f"--version={revision}", "--alias-to-default=cu132"]
    folders = [f"--current-objects={tmp_path / 'objects.json'}", f"--output-dir={tmp_path / revision}"]
    source = open_source(Index(cache).fetch_sdist("vllm", "0.36.0"), cache)
    subprocess.run([*run, *generator, *folders], cwd=source.tree, check=True)
    (tmp_path / revision / names[0]).symlink_to(real)
    with serving(tmp_path) as (url, _):
        assert CommitWheels(Cache(tmp_path / "cache"), "aarch64", url).fetch(revision) is None
        wheel = CommitWheels(Cache(tmp_path / "cache"), "x86_64", url).fetch(revision)
    assert (wheel.name, hash_file(wheel)) == (names[0], hash_file(real))
    wheel.unlink()
