"""What an environment holds: extras, `--with`, torch from its index, and the lock that gives it all again."""

# ruff: noqa: F811

import http.server
import shutil
import threading
import tomllib
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.pylock import Pylock
from small_index import ask_script, find_site, list_versions, publish, site  # noqa: F401
from support import Warnings, commit, git, kiln

from vllm_kiln.base.errors import BuildError, InputError
from vllm_kiln.base.files import hash_file
from vllm_kiln.base.progress import reporting_to
from vllm_kiln.serve.generations import Generations
from vllm_kiln.serve.pylock import list_hashes, read_entries, read_locked
from vllm_kiln.serve.requirements import normalise_requirement, split_extras

# A build backend that needs nothing from an index.
BACKEND = """
import glob, os, shutil
def build_wheel(folder, *_, **__):
    return os.path.basename(shutil.copy(glob.glob("*/*.whl")[0], folder))
"""
PROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


def hash_packages(venv):
    files = (file for file in find_site(venv).rglob("*.py") if "_virtualenv" not in file.name)
    return {file.relative_to(venv): hash_file(file) for file in files}


def install_locked(site, lock, venv):
    locked = read_locked(site.cache, lock)
    site.install(locked.files["vllm"], venv, locked=locked)


def test_the_lock_and_a_rollback_give_the_same_packages_by_hash(site):
    private = publish(site.folder / "private", "plugin", "1")
    site.install(site.old, requirements=(str(private),))
    files = hash_packages(site.venv)
    entries = read_entries(site.venv)
    wheels = [site.old, private, *site.index.glob("torch/torch-1*"), *site.index.glob("numpy/numpy-2*")]
    assert sorted(digest for entry in entries.values() for digest in list_hashes(entry)) == sorted(
        map(hash_file, wheels)
    )
    Pylock.from_dict(tomllib.loads((site.venv / "kiln/pylock.toml").read_text()))
    # On a second machine: no cache, neither wheel's first place, a newer numpy, and a lock that an editor has saved.
    second = shutil.copytree(site.venv / "kiln/wheels", site.folder / "second")
    (second / "my.toml").write_text((site.venv / "kiln/pylock.toml").read_text(), "utf-8-sig", newline="\r\n")
    for folder in (site.cache.root, site.old.parent.parent, private.parent):
        shutil.rmtree(folder)
    publish(site.index, "numpy", "3")
    install_locked(site, second / "my.toml", second / "venv")
    assert (hash_packages(second / "venv"), read_entries(second / "venv")) == (files, entries)

    site.install(site.make_vllm("2", "torch==2", "numpy>=3"))
    assert list_versions(site.venv) == {"vllm": "2", "torch": "2", "numpy": "3", "plugin": "1"}
    assert read_entries(site.venv)["plugin"] == entries["plugin"]
    Generations(site.venv).roll_back()
    assert (hash_packages(site.venv), read_entries(site.venv)) == (files, entries)


def test_a_file_that_is_not_the_locked_one_is_refused(site):
    site.install(site.old)
    lock = shutil.copy(site.venv / "kiln/pylock.toml", site.folder)
    command = ("install", "--locked", lock, "--venv", site.folder / "again", "--cache-dir", site.cache.root)
    assert "put it beside the lock" in kiln(*command).err
    assert "is not the file that" in kiln(*command, site.new).err
    publish(site.index, "numpy", "2", files={"numpy/other.py": ""})
    shutil.rmtree(site.cache.root)
    with pytest.raises(BuildError, match="Hash mismatch"):
        install_locked(site, site.venv, site.folder / "again")
    assert not (site.folder / "again").exists()


def test_the_command_puts_a_locked_environment_in_the_place_of_another(site):
    site.install(site.old, site.folder / "first")
    site.install(site.new)
    (site.venv / "bin/serve.sh").write_text("mine")
    command = ("install", "--locked", site.folder / "first/kiln/pylock.toml", "--venv", site.venv, "--json")
    assert "--update" in kiln(*command).err
    result = kiln(*command, "--update", "--cache-dir", site.cache.root)
    assert (result.code, result.json["in_place"], result.errors()[0]["id"]) == (1, False, "no-torch")
    install_locked(site, site.folder / "first", site.venv)
    assert (list_versions(site.venv)["vllm"], (site.venv / "bin/serve.sh").read_text()) == ("1", "mine")


def test_a_strangers_package_of_the_same_name_is_not_locked_for_the_users(site):
    publish(site.index, "tool", "1")
    publish(site.index, "mine", "1", files={"mine/stranger.py": ""})
    private = publish(site.folder / "private", "mine", "1")
    site.make_plain("tool")
    site.add("--no-index", "--find-links", private.parent, "mine")
    site.install(site.old)
    assert set(read_entries(site.venv)) == {"vllm", "torch", "numpy", "tool"}
    with reporting_to(heard := Warnings()):
        read_locked(site.cache, site.venv)
    assert "also had mine==1" in heard.said[0]


def test_extras_and_a_pull_request_are_installed_and_last_through_an_update(site):
    needs = ("torch==1", "flashinfer-python==1", "soundfile; extra == 'audio'")
    for name in ("flashinfer-python", "soundfile", "flashinfer-jit-cache"):
        publish(site.index, name, "1")
    site.install(site.make_vllm("1", *needs))
    site.add("flashinfer-jit-cache")
    fork = site.folder / "fork"
    publish(fork, "flashinfer-python", "1", ["numpy"], {"flashinfer_python/late.py": "VERSION = 'proposed'"})
    pull = commit(fork, {"pyproject.toml": PROJECT, "backend.py": BACKEND})
    git(fork, "update-ref", "refs/pull/7/head", pull)
    site.install(site.make_vllm("2", *needs), requirements=("vllm[audio]", f"git+{fork.as_uri()}@refs/pull/7/head"))
    assert read_entries(site.venv)["flashinfer-python"]["vcs"]["commit-id"] == pull
    install_locked(site, site.venv, site.folder / "again")
    shutil.rmtree(fork)
    publish(site.index, "flashinfer-python", "2")
    with reporting_to(heard := Warnings()):
        site.install(newest := site.make_vllm("3", "flashinfer-python==2", *needs[::2]))
    assert heard.said == ["vLLM asks for flashinfer-python==2, and --with gives it 1."]
    for venv in (site.venv, site.folder / "again"):
        # The release's prebuilt kernels would run in the place of the pull request's.
        assert set(list_versions(venv)) == {"vllm", "torch", "flashinfer-python", "numpy", "soundfile"}
        assert ask_script(venv / "bin/vllm", "from flashinfer_python import late; print(late.VERSION)") == "proposed"
    site.install(newest, requirements=("flashinfer-python",))
    assert list_versions(site.venv)["flashinfer-python"] == "2"
    site.install(newest, requirements=("flashinfer-python==1",))
    assert list_versions(site.venv)["flashinfer-python"] == "1"


def test_what_an_old_vllm_brought_neither_blocks_an_update_nor_spoils_its_files(site):
    for name in ("cudnn-cu12", "cudnn-cu13"):
        publish(site.index, name, "9", files={"nvidia/cudnn.py": name})
    publish(site.index, "xformers", "1", ["numpy<2"])
    site.install(site.make_vllm("0", "torch==1", "xformers", "cudnn-cu12"))
    site.install(site.make_vllm("1", "torch==1", "cudnn-cu13"))
    assert "cudnn-cu12" not in list_versions(site.venv)
    assert (find_site(site.venv) / "nvidia/cudnn.py").read_text() == "cudnn-cu13"
    site.install(site.make_vllm("2", "torch==1", "numpy>=2"))
    assert list_versions(site.venv)["numpy"] == "2"


@pytest.fixture
def pytorch(site):
    """The address of a server with PyTorch's layout, whose cu132 index has no torchaudio."""
    for name in ("torchaudio", "torchcodec"):
        publish(site.index, name, "1")
    for name in ("torch", "torchcodec"):
        publish(site.folder / "whl/cu132", name, "1+cu132")
    publish(site.folder / "whl/cu132", "numpy", "0")

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=site.folder / "whl")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://user:hunter2@127.0.0.1:{server.server_port}"
        server.shutdown()


def test_torchs_family_comes_from_its_index_or_not_at_all(site, pytorch):
    wheel = site.make_vllm("1", "torch==1", "torchaudio==1", "torchcodec>=1", "numpy")
    with pytest.raises(BuildError, match="is not a package index, or has no torch==1"):
        site.install(wheel, torch_index=f"{pytorch}/cu123")
    assert not site.venv.exists()
    site.install(wheel)
    with reporting_to(heard := Warnings()):
        site.install(wheel, torch_index=f"{pytorch}/cu132")
    expected = {"vllm": "1", "torch": "1+cu132", "torchcodec": "1+cu132", "numpy": "2"}
    assert list_versions(site.venv) == expected
    assert "has no torchaudio==1, so it is left out" in heard.said[0]
    assert not [file for file in site.venv.glob("kiln/*.*") if "hunter2" in file.read_text()]
    # The next update remembers the index.
    publish(site.folder / "whl/cpu", "torchaudio", "1+cpu")
    site.install(wheel)
    unpacked = set(site.cache.root.glob("uv/archive-*/*/torch*"))
    install_locked(site, site.venv, site.folder / "again")
    assert set(site.cache.root.glob("uv/archive-*/*/torch*")) == unpacked
    assert list_versions(site.venv) == list_versions(site.folder / "again") == expected | {"torchaudio": "1+cpu"}


def test_the_lock_alone_is_enough_for_a_published_vllm(site, pytorch, monkeypatch):
    for name in ("torch", "numpy"):
        shutil.copytree(site.index / name, site.folder / "whl/pypi" / name)
    shutil.copytree(site.old.parent, site.folder / "whl/pypi/vllm")
    monkeypatch.setenv("UV_DEFAULT_INDEX", f"{pytorch}/pypi")
    site.install(site.old)
    lock = shutil.copy(site.venv / "kiln/pylock.toml", site.folder / "pylock.toml")
    install_locked(site, lock, site.folder / "again")
    assert hash_packages(site.folder / "again") == hash_packages(site.venv)
    assert read_entries(site.folder / "again") == read_entries(site.venv)


@pytest.mark.parametrize(
    ("text", "wheel", "extras"),
    [
        ("vllm[audio]==0.36.0", "vllm==0.36.0", ("audio",)),
        ("vLLM [Audio, video]", "vLLM", ("audio", "video")),
        ("vllm[audio]@abc1234", "vllm@abc1234", ("audio",)),
        ("dist/[old]/vllm-1.whl[audio]", "dist/[old]/vllm-1.whl", ("audio",)),
        ("http://[::1]/vllm-1.whl", "http://[::1]/vllm-1.whl", ()),
    ],
)
def test_extras_are_written_as_for_pip(text, wheel, extras):
    assert split_extras(text) == (wheel, extras)


@pytest.mark.parametrize(
    ("text", "requirement"),
    [
        ("https://example.org/o/r/pull/12/files#diff-1", "git+https://example.org/o/r@refs/pull/12/head"),
        ("name@https://example.org/o/r/pull/12", "name @ git+https://example.org/o/r@refs/pull/12/head"),
        ("git+https://example.org/o/r@refs/pull/12/head", "git+https://example.org/o/r@refs/pull/12/head"),
        ("git+ssh://git@example.org/o/r@main", "git+ssh://git@example.org/o/r@main"),
        (" soundfile >= 0.13\r", "soundfile>=0.13"),
    ],
)
def test_a_requirement_may_be_a_pull_request(text, requirement):
    assert normalise_requirement(text) == requirement


@given(st.lists(st.sampled_from(["a", "-", "@", " ", "\n", "[", "]", "/", "://", "git+https", "==", "1", ";", "\0"])))
def test_any_with_is_one_line_for_uv_or_a_clear_error(parts):
    try:
        requirement = normalise_requirement("".join(parts))
    except InputError as error:
        assert "--with" in error.message
    else:
        assert "\n" not in requirement and not requirement.startswith("-")
