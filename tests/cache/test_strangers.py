"""Files of the user's, in every folder that a command writes to, are there unchanged when it has run."""

import json
import os
import shutil
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import write_files
from test_clean import printed
from test_index import built

from vllm_kiln.base.errors import InputError
from vllm_kiln.cache.kinds import BORROWED, KINDS
from vllm_kiln.cache.ownership import SUBFOLDER, TAG
from vllm_kiln.cache.store import Cache
from vllm_kiln.distribute.config import Cluster, write_cluster
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.gpus.target import resolve
from vllm_kiln.host.cuda_packages import STUB, MendPlan
from vllm_kiln.pipeline.workspace.folder import name_work_folder
from vllm_kiln.serve.mend import apply_mend
from vllm_kiln.workflows.index.publish import publish_index
from vllm_kiln.workflows.matrix.outcome import CellOutcome
from vllm_kiln.workflows.matrix.state import State, write_state
from vllm_kiln.workflows.matrix.tidy import tidy

HASH = "0123456789abcdef"
THOR = resolve(find_profile("thor"), "0.35.0")
# Each is the files of one stranger.
LOOK_ALIKES = [
    ("notes.txt",),
    ("thesis/draft.tex", "thesis.lock"),
    ("thesis-1.0/draft.tex", "thesis-1.0.lock"),
    ("data/table.csv", "data/.complete"),
    ("tmp_results/run.csv",),
    (f"{HASH}/record.json",),
    (".kiln-trash-notes/a",),
    (".draft.partial",),
    ("vllm-0.1.0/notes.txt",),
    ("uv.lock",),
]
RESULT_NAMES = (
    *("kiln.lock", "manifest.json", "cell.json", "build.log", "timeline.json", "index.html", "index.json"),
    *(".nojekyll", ".gitignore", "worker-2.toml", "worker-7.toml", "client.toml", "cluster.toml", "libmine.so"),
)
CONTENTS = ["mine\n", '{"wheel": {"name": "mine.whl"}, "format": 1}', 'public_addr = "mine"\n']
FEW = settings(max_examples=15)


def strangers(names):
    return st.lists(st.tuples(st.integers(0, 200), st.sampled_from(names), st.sampled_from(CONTENTS)), max_size=12)


def place(folders, chosen):
    """The files that were put in, with their texts. None takes the place of a file that is there."""
    placed = {}
    for number, names, text in chosen:
        folder = folders[number % len(folders)]
        if not any(os.path.lexists(folder / name.partition("/")[0]) for name in names):
            empty = ("thesis.lock", "thesis-1.0.lock", "data/.complete")
            write_files(folder, files := {name: "" if name in empty else text for name in names})
            placed |= {folder / name: text for name, text in files.items()}
    return placed


def changed(placed):
    return [path for path, text in placed.items() if not path.is_file() or path.read_text() != text]


@contextmanager
def new_folder():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder).resolve()


def use(cache):
    """What a build leaves."""
    cache.ensure_checked(f"sources/{'a' * 16}", lambda folder: write_files(folder, {"setup.py": ""}))
    with cache.locked(name_work_folder(THOR, cache)) as work:
        write_files(work, {"build.log": f"# vllm-kiln, in {work}/src\n", "timeline.json": '{"traceEvents": []}'})
    for name in BORROWED:
        write_files(cache.place(name), {"0/entry": ""})
    return work


def cleaned(folder):
    report = json.loads(printed(folder, "--all", "--json"))
    return {os.path.relpath(path, report["cache"]) for path in report["removed"]}


OURS = {f"sources/{'a' * 16}", "work/thor-0.35.0", *BORROWED}
OWN_WORK = [("thor-0.35.0/build.log",)]


@FEW
@given(strangers(LOOK_ALIKES + OWN_WORK))
@example([(number, names, "mine") for number in range(len(KINDS) + 2) for names in LOOK_ALIKES + OWN_WORK])
def test_a_folder_of_the_users_loses_nothing_even_after_a_build_has_used_it(chosen):
    with new_folder() as home:
        placed = place([home / name for name in ("", "conda/packages", *KINDS)], chosen)
        assert cleaned(home) == set()
        use(cache := Cache.at(home))
        assert (cache.root, (home / TAG).exists()) == ((home / SUBFOLDER, False) if placed else (home, True))
        assert (cleaned(home), changed(placed)) == (OURS, [])


@FEW
@given(strangers(LOOK_ALIKES))
@example([(number, names, "mine") for number in range(len(KINDS)) for names in LOOK_ALIKES])
def test_strangers_in_our_own_cache_stay(chosen):
    with new_folder() as root:
        use(Cache.at(root))
        placed = place([root / name for name in ("", *KINDS) if name not in BORROWED], chosen)
        use(Cache.at(root))
        assert (cleaned(root), changed(placed)) == (OURS, [])


def test_a_stranger_under_the_very_name_of_an_entry_is_refused_every_time(tmp_path):
    cache = Cache.at(tmp_path)
    cache.place("work")
    placed = place([tmp_path], [(0, ("work/thor-0.35.0/thesis.tex", "tools/bubblewrap/README"), "mine")])
    for name in ("work/thor-0.35.0", "tools/bubblewrap") * 2:
        with pytest.raises(InputError, match="did not make what is there"):
            cache.folder(name, Path.touch)
    assert (cleaned(tmp_path), changed(placed)) == (set(), [])


UNTAGGED = {
    **dict.fromkeys((f"toolchains/{HASH}.lock", f"toolchains/{HASH}/.complete", f"toolchains/{HASH}/nvcc"), ""),
    **dict.fromkeys(("work/thor-0.35.0.lock", "work/thor-0.35.0/launcher.py", "work/compile.lock"), ""),
    **dict.fromkeys(("pins/ptxas-13.0.json", "pins/ptxas-13.0.json.lock", "uv/wheels-v5/a", "ccache/0/a"), ""),
}


@pytest.mark.parametrize(
    ("files", "removed"), [(UNTAGGED, OURS), ({f"{SUBFOLDER}/uv/wheels-v5/a": ""}, OURS - {*BORROWED})]
)
def test_an_untagged_folder_is_the_users_even_if_it_looks_like_a_cache(tmp_path, files, removed):
    write_files(tmp_path, files)
    placed = {tmp_path / name: text for name, text in files.items()}
    assert cleaned(tmp_path) == set()
    use(cache := Cache.at(tmp_path))
    assert (cache.root, (tmp_path / TAG).exists()) == (tmp_path / SUBFOLDER, False)
    assert (cleaned(tmp_path), changed(placed)) == (removed, [])


def test_a_folder_with_only_links_to_shared_kinds_becomes_a_tagged_cache(tmp_path):
    write_files(shared := tmp_path / "shared", UNTAGGED)
    (root := tmp_path / "cache").mkdir()
    for name in ("toolchains", "pins", "uv"):
        (root / name).symlink_to(shared / name)
    assert (Cache.at(root).folder(f"toolchains/{HASH}", pytest.fail) / "nvcc").exists()
    use(Cache.at(root))
    assert (cleaned(root), Cache.at(root).root) == (OURS - {"uv"}, root)
    assert changed({shared / name: text for name, text in UNTAGGED.items()}) == []
    assert (root / TAG).read_text().startswith("Signature: 8a477f597d28d172789f06886806bc55\n")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Folders that each command has written to once, and a newer wheel."""
    root = tmp_path_factory.mktemp("results")
    old = built(root / "out", "0.34.0")
    publish_index([old], root / "index")
    write_state(root / "out", state_of(old.name))
    write_cluster(root / "cluster", cluster_of(1))
    write_files(root / "cuda", {"lib/libcudart.so.13": "", "lib/stubs/libcuda.so": ""})
    (root / "cuda/lib64").symlink_to("lib")
    new = tmp_path_factory.mktemp("new")
    return SimpleNamespace(root=root, old=old.name, new=[built(new / name, profile=name) for name in ("thor", "orin")])


def state_of(wheel):
    return State(inputs=None, source="", version="", units=0, wheel=wheel, sha256="")


def cluster_of(workers):
    addresses = [f"127.0.0.1:{port}" for port in range(2, 2 + workers)]
    return Cluster(scheduler="127.0.0.1:1", workers=addresses, worker_memory_mib=1)


@FEW
@given(st.data())
def test_no_command_touches_a_stranger_among_its_results(results, data):
    wheel = results.new[0].name
    names = [*RESULT_NAMES, wheel, f"{results.old}.kiln.lock", f"{results.old}.manifest.json"]
    with new_folder() as top:
        root = shutil.copytree(results.root, top / "results", symlinks=True)
        (root / "fresh").mkdir()
        (root / "index/simple/orin/vllm").mkdir(parents=True)
        folders = sorted(path for path in root.rglob("*") if path.is_dir() and not path.is_symlink())
        # Every name everywhere, but for a few: a refusal for one would hide what happens to the others.
        blocking = data.draw(st.sets(st.sampled_from(names), max_size=4))
        text = data.draw(st.sampled_from(CONTENTS))
        everywhere = [*LOOK_ALIKES[:1], *LOOK_ALIKES[5:8], *((name,) for name in blocking)]
        placed = place(folders, [(number, files, text) for number in range(len(folders)) for files in everywhere])
        cache = Cache(top / "cache")
        outcome = CellOutcome(name="cell", profile="thor", vllm="", status="built")
        use(cache)
        for command in (
            lambda: built(root / "out"),
            lambda: built(root / "fresh"),
            lambda: [write_state(root / name, state_of(wheel)) for name in ("out", "fresh")],
            lambda: tidy(outcome, THOR, cache, root / "out/build.log", 0),
            lambda: publish_index(results.new, root / "index", keep=1, grace_minutes=0),
            lambda: write_cluster(root / "cluster", cluster_of(2), force=True),
            lambda: write_cluster(root / "fresh", cluster_of(2), force=True),
            lambda: apply_mend(cache, MendPlan(None, root / "cuda", {}), {}),
        ):
            with suppress(InputError):
                command()
        assert changed(placed) == []


@pytest.mark.parametrize("name", ["kiln.lock", "manifest.json", "wheel"])
def test_a_stranger_in_the_way_of_a_result_is_named(results, tmp_path, name):
    name = results.new[0].name if name == "wheel" else name
    write_files(tmp_path, {name: CONTENTS[1]})
    with pytest.raises(InputError, match="is not vllm-kiln's") as refusal:
        built(tmp_path)
    assert (name in refusal.value.message, (tmp_path / name).read_text()) == (True, CONTENTS[1])


def test_what_is_removed_is_listed(results, tmp_path):
    root = shutil.copytree(results.root, tmp_path / "results", symlinks=True)
    stored = set((root / "index/files").glob("*/*"))
    assert set(publish_index(results.new, root / "index", keep=1, grace_minutes=0).removed) == stored
    write_cluster(root / "cluster", cluster_of(2), force=True)
    assert root / "cluster/worker-2.toml" in write_cluster(root / "cluster", cluster_of(1), force=True)


def test_doctor_removes_only_a_stale_link_that_it_lists(results, tmp_path):
    home = shutil.copytree(results.root / "cuda", tmp_path / "cuda", symlinks=True)
    mend = MendPlan(None, home, {})
    link = home / "lib/libcudart.so"
    (home / "lib/libmine.so").symlink_to("libmine.so.1")
    link.symlink_to("/mnt/away/libcudart.so")
    with pytest.raises(InputError, match="did not make it"):
        apply_mend(None, mend, {})
    link.unlink()
    link.symlink_to("libcudart.so.12")
    assert [step for step in mend.list_steps() if step.startswith("remove")] == [
        f"remove {link}, a link to the missing libcudart.so.12"
    ]
    apply_mend(None, mend, {})
    assert (link.exists(), (home / STUB).exists(), (home / "lib/libmine.so").is_symlink()) == (True, True, True)
