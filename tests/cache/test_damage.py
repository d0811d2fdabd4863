"""Whatever is damaged in the cache is noticed, and made again."""

import http.server
import os
import shutil
import tarfile
import threading
from functools import partial

import pytest
from pydantic import TypeAdapter
from support import CUTLASS_FILES, TOY, commit, git, make_wheel, write_files

from vllm_kiln.base.errors import BuildError, InputError
from vllm_kiln.base.files import hash_file, hash_text
from vllm_kiln.base.network import using_network
from vllm_kiln.cache.checksums import fingerprint_tree, locate_checksum
from vllm_kiln.cache.once import pin_once
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.pipeline.compile import costs
from vllm_kiln.pipeline.workspace.tree import read_tree
from vllm_kiln.records.plan import Unit
from vllm_kiln.sources.cutlass import fetch_cutlass
from vllm_kiln.sources.externals import Declaration, fetch_external
from vllm_kiln.sources.index import Index
from vllm_kiln.sources.remote import fetch_source
from vllm_kiln.sources.vllm import open_source
from vllm_kiln.toolchain.provision import name_toolchain_entry, provision


def flip(path):
    """With its size and times kept."""
    status = path.stat()
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.unlink()
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def cut(path):
    path.write_bytes(path.read_bytes()[:-9])


DAMAGES = (flip, cut, lambda path: path.write_bytes(b"\xff"), lambda path: path.unlink())
TREE_DAMAGES = (*DAMAGES, lambda path: path.with_name("extra.h").touch(), lambda path: shutil.rmtree(path.parent))


def archive_of(folder, path):
    with tarfile.open(path, "w:gz") as tar:
        tar.add(folder, "vllm-0.35.0")
    return path


@pytest.fixture
def empty(tmp_path):
    return Cache(tmp_path / "cache")


@pytest.fixture(params=["archive", "ref", "bundled", "pinned", "external"])
def fetch_tree(request, empty, tmp_path):
    source = open_source(TOY, empty)
    repository = shutil.copytree(TOY, tmp_path / "repository")
    commit(repository, CUTLASS_FILES)
    git(repository, "tag", "v1.0")
    url = repository.as_uri()
    archive = archive_of(TOY, tmp_path / "toy.tar.gz")
    wheel = make_wheel(tmp_path, "x86_64", {f"vllm/cutlass/{name}": text for name, text in CUTLASS_FILES.items()})
    return {
        "archive": lambda: open_source(archive, empty).tree,
        "ref": lambda: fetch_source(empty, url, "v1.0").tree,
        "bundled": lambda: fetch_cutlass(empty, source, wheel, "bundled", url, False).tree,
        "pinned": lambda: fetch_cutlass(empty, source, wheel, "pinned", url, False).tree,
        "external": lambda: fetch_external(empty, Declaration("fa", url, "v1.0", (".",), None), {}).tree,
    }[request.param]


def test_a_damaged_tree_is_made_again(fetch_tree, empty, request):
    def files():
        return fingerprint_tree(fetch_tree(), lambda name: name not in (".git", ".complete"))

    sound = files()
    victim = next(fetch_tree() / name for name in sound if name.endswith(("__init__.py", "cutlass.h")))
    # Every sort of damage where it is quick to mend, and one where git must run.
    for damage in TREE_DAMAGES if request.node.callspec.id in ("archive", "bundled") else [flip]:
        damage(victim)
        assert files() == sound
    [mark] = empty.root.glob("*/*/.complete")
    mark.write_text("")
    flip(victim)
    assert (files(), mark.read_text()[:9]) == (sound, "vllm-kiln")
    write_files(victim.parent, {"__pycache__/a.pyc": ""})
    assert (files(), (victim.parent / "__pycache__").exists()) == (sound, True)


def test_a_toolchain_is_checked_by_sizes_and_times_in_the_form_that_stored_checksums_have(empty):
    def fill(folder):
        write_files(folder, {"bin/gcc": "gcc", "bin-old": "", "lib/__pycache__/a.pyc": "", ".notes/probed": ""})
        (folder / "cc").symlink_to("bin")
        for name in ("bin/gcc", "bin-old", "cc"):
            os.utime(folder / name, (1, 1000.5), follow_symlinks=False)

    folder = empty.ensure_checked("toolchains/a", fill, read=False)
    checksum = hash_text("{'bin-old': '0 1000', 'bin/gcc': '3 1000', 'cc': '3 1000'}")
    assert (folder / ".complete").read_text() == f"vllm-kiln {checksum}\n"
    empty.ensure_checked("toolchains/a", pytest.fail, read=False)
    (folder / "bin/gcc").write_text("g++")
    assert (empty.ensure_checked("toolchains/a", fill, read=False) / "bin/gcc").read_text() == "gcc"


def test_a_moved_toolchain_is_made_again_unless_a_link_leads_from_its_old_place(x86, tmp_path):
    pins = x86.toolchain.pins

    def fill(root):
        """Only its Python, linked as in the real one."""
        write_files(root, {"compilers/bin/python": "", "venv/bin/activate": ""})
        assert x86.toolchain.python.readlink().is_absolute()
        (root / "venv/bin/python").symlink_to(root / "compilers/bin/python")

    Cache(tmp_path / "old").ensure_checked(name_toolchain_entry(pins), fill, read=False)
    (tmp_path / "old").rename(tmp_path / "new")
    (tmp_path / "old").symlink_to("new")
    with using_network(False):
        assert provision(Cache(tmp_path / "new"), pins).python.exists()
        (tmp_path / "old").unlink()
        with pytest.raises(BuildError, match="--offline was given"):
            provision(Cache(tmp_path / "new"), pins)


def test_a_damaged_clone_is_made_again(empty, toy):
    commit(toy)
    text = fetch_source(empty, toy.as_uri(), "HEAD").text("setup.py")
    shutil.rmtree(empty.root / "sources")
    for file in filter(os.path.isfile, empty.root.glob("git/*/objects/*/*")):
        flip(empty.root / file)
    assert fetch_source(empty, toy.as_uri(), "HEAD").text("setup.py") == text


@pytest.fixture
def releases(tmp_path, monkeypatch):
    """An index on loopback. Each of its files comes with another that could pass for it."""
    folder = tmp_path / "index/vllm"
    wheel = make_wheel(folder, "x86_64", {"vllm/a.py": "a"})
    files = [wheel, archive_of(TOY, folder / "vllm-0.35.0.tar.gz")]
    links = (f'<a href="{file.name}#sha256={hash_file(file)}">{file.name}</a>' for file in files)
    write_files(folder, {"index.html": "".join(links)})
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=folder.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder
        server.shutdown()


def test_a_damaged_or_swapped_download_is_fetched_again(releases, empty, tmp_path):
    index = Index(empty)
    other = make_wheel(tmp_path / "other", "x86_64", {}, "0.34.0")
    for fetch in (partial(index.fetch_wheel, "vllm", "0.35.0", "x86_64"), partial(index.fetch_sdist, "vllm", "0.35.0")):
        path = fetch()
        for recorded in (True, False):
            for damage in (*DAMAGES, lambda path: shutil.copy(other, path)):
                if not recorded:
                    locate_checksum(path).unlink()
                damage(path)
                assert fetch().read_bytes() == (releases / path.name).read_bytes()
        shutil.copy(other, path.with_name(other.name.replace("0.34", "0.99")))
        with using_network(False):
            assert fetch() == path
            for damage in (cut, lambda path: shutil.copy(other, path)):
                damage(path)
                with pytest.raises(BuildError, match="--offline was given"):
                    fetch()


def test_a_pin_is_kept_and_a_damaged_one_is_chosen_again(empty):
    pin = partial(pin_once, empty, "ptxas-13.0", TypeAdapter(list[str]))
    first = pin(lambda: ["13.0.88-13.0.88"])
    for damage in DAMAGES:
        damage(path := empty.root / "pins/ptxas-13.0.json")
        assert pin(lambda: first) == first
    assert pin(pytest.fail) == first
    locate_checksum(path).unlink()
    assert pin(lambda: ["13.0.99"]) == ["13.0.99"]


@pytest.mark.parametrize("rows", [b"\xff\xfe", b"a.cu\t1", b"a.cu\tnan\t5", b"a.cu\t1\t" + b"9" * 400, b"a.cu\t1\t-5"])
def test_damaged_costs_give_way_to_the_shipped_ones(empty, warnings_offline, rows):
    unit = Unit(source="a.cu", library="_C.abi3.so", family="core", cuda=True)
    estimate = partial(costs.estimate, [unit], find_profile("thor"), empty, "thor-0.35.0.tsv")
    shipped = estimate()
    costs.remember({}, empty, "thor-0.35.0.tsv")
    (empty.root / "costs/thor-0.35.0.tsv").write_bytes(b"source\tcpu_seconds\tpeak_mib\n" + rows)
    assert (estimate(), "is damaged" in warnings_offline[0]) == (shipped, True)
    costs.remember(measured := {"a.cu": costs.Cost(1, 2)}, empty, "thor-0.35.0.tsv")
    assert estimate() == measured


def test_a_folder_edited_between_its_hash_and_its_copy_is_refused(toy, empty, tmp_path):
    source = open_source(toy, empty)
    write_files(toy, {"vllm/__init__.py": ""})
    with pytest.raises(InputError, match="changed as the build started"):
        read_tree(source, []).write(tmp_path / "copy", ["vllm/__init__.py"])
