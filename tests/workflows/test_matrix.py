"""`matrix`: its file, what it skips, and one real build of the toy that the later runs start from."""

import contextlib
import hashlib
import http.server
import io
import json
import re
import shutil
import threading
import zipfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote
from xml.etree import ElementTree

import pytest
from conftest import private_cache
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, TOY, Result, commit, git, kiln, write_files
from test_index import serving

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.files import hash_file
from vllm_kiln.base.values import Minor
from vllm_kiln.cache.store import Cache
from vllm_kiln.cli.main import Stopped, make_application
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.gpus.target import resolve
from vllm_kiln.pipeline.build import build_wheel
from vllm_kiln.pipeline.inputs.gathering import gather_inputs
from vllm_kiln.pipeline.options import Trait
from vllm_kiln.pipeline.request import OPTIONS, Request
from vllm_kiln.pipeline.workspace import folder as workspace
from vllm_kiln.records import code
from vllm_kiln.sources import index
from vllm_kiln.wheels.pack import relabel, write_wheel
from vllm_kiln.workflows.index.catalogue import read_catalogue
from vllm_kiln.workflows.matrix import run
from vllm_kiln.workflows.matrix.cells import choose_cells, read_cells
from vllm_kiln.workflows.matrix.file import MatrixFile, Override
from vllm_kiln.workflows.matrix.junit import render_junit
from vllm_kiln.workflows.matrix.outcome import CellOutcome
from vllm_kiln.workflows.matrix.tidy import tidy
from vllm_kiln.workflows.matrix.versions import Resolver, parse_entry

SIMPLE = 'profiles = ["thor", "spark"]\nvllm = ["0.35.0", "latest"]\n'


def cells_of(folder, text):
    write_files(folder, {"matrix.toml": text})
    return read_cells(folder / "matrix.toml")


def matrix(*arguments):
    """In this process, which spares the imports."""
    out = io.StringIO()
    err = io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = make_application("matrix")(["matrix", *map(str, arguments)], standalone_mode=False)
    return Result(status or 0, out.getvalue(), err.getvalue())


def by_name(result, key="status"):
    return {cell["name"]: cell[key] for cell in result.json["cells"]}


def contents(folder):
    return {path.relative_to(folder): hash_file(path) for path in folder.rglob("*") if path.is_file()}


def test_lists_with_no_cache_and_no_password(tmp_path):
    text = 'profiles = ["thor", "orin-jp6"]\nvllm = ["0.35.0", "https://me:secret@example.org/vllm.git@Fix/Thor"]'
    write_files(tmp_path, {"matrix.toml": text})
    result = kiln("matrix", "--list", "--json", "--cache-dir", "cache", cwd=tmp_path)
    assert by_name(result, "impossible") == {
        "thor@0.35.0": None,
        "orin-jp6@0.35.0": "vLLM 0.35.0 needs Python >=3.11,<3.15, not 3.10.",
        "thor@vllm-fix-thor": None,
        "orin-jp6@vllm-fix-thor": None,
    }
    assert "secret" not in result.out + result.err
    assert [path.name for path in tmp_path.iterdir()] == ["matrix.toml"]


def test_the_example_is_sound():
    assert {"thor@latest", "thor@vllm-main"} < by_name(matrix(ROOT / "matrix.toml", "--list", "--json"), "vllm").keys()


def test_the_manuals_files_are_sound(tmp_path):
    files = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/matrix.md").read_text(), re.DOTALL)
    _, pulls, retargeted = (cells_of(tmp_path, text) for text in files)
    assert {cell.name: cell.request.external for cell in pulls} == {
        "spark@vllm-pr-12345": (),
        "spark@vllm-main": (f"flash_attention={tmp_path}/flash-attention",),
    }
    assert [cell.name for cell in retargeted if not cell.retarget] == ["spark@latest"]


def test_options_overrides_and_exclusions(tmp_path):
    rules = """
        cutlass = "bundled"
        patches = ["fix.patch"]
        externals = "Source"
        families = "fp8"
        for_model = "models/config.json"
        [[override]]
        profiles = "Jetson Thor"
        python = "3.13"
        patches = []
        [[exclude]]
        profiles = ["spark"]
        vllm = "v0.35"
    """
    found = {cell.name: cell.request for cell in cells_of(tmp_path, SIMPLE + rules)}
    assert {name: (request.cutlass, request.python, request.patches) for name, request in found.items()} == {
        "thor@0.35.0": ("bundled", Minor(3, 13), ()),
        "thor@latest": ("bundled", Minor(3, 13), ()),
        "spark@latest": ("bundled", None, (tmp_path / "fix.patch",)),
    }
    assert {(request.externals, request.families, request.for_model) for request in found.values()} == {
        ("source", ("fp8",), (tmp_path / "models/config.json",))
    }


def test_every_key_is_an_option_of_the_request_and_means_the_same(tmp_path):
    written = {
        "cuda": "13.2",
        "python": "3.13",
        "release_wheel": "~/vllm.whl",
        "cutlass": "Pinned",
        "cutlass_url": "https://example.org/cutlass.git",
        "patches": ["/fix.patch"],
        "skip_patches": "Lean-Cub",
        "with_patches": ["thor-cutlass-moe"],
        "externals": "source",
        "families": ["fp8", "awq"],
        "for_model": "Qwen/Qwen3-8B",
        "pr": [1, "https://github.com/vllm-project/vllm/pull/2"],
        "pr_repo": "https://example.org/vllm.git",
        "external": ["flashmla=https://example.org/FlashMLA.git@fix", "qutlass=git@example.org:me/q.git", "a=/b"],
        "reuse_release": True,
        "torch": "2.14.1",
        "vllm_version": "0.35.1.dev3",
        "commit_wheels": "https://example.org/wheels",
        "rehearse": True,
        "compare": True,
    }
    assert {name for name, option in OPTIONS.items() if Trait.MATRIX in option.traits} == written.keys()
    assert Override.model_fields.keys() - written.keys() == {"profiles", "vllm", "retarget"}
    assert MatrixFile.model_fields.keys() - Override.model_fields.keys() == {"format", "exclude", "override"}
    keys = "".join(f"{key} = {json.dumps(value)}\n" for key, value in written.items())
    for text in (keys, f'[[override]]\nprofiles = "thor"\n{keys}'):
        assert cells_of(tmp_path, SIMPLE + text)[0].request == Request("thor", **written)
    assert cells_of(tmp_path, SIMPLE)[0].request == Request("thor")


def test_a_model_is_on_the_hub_only_if_it_is_written_as_a_name_and_is_not_beside_the_file(tmp_path):
    (tmp_path / "models/mine").mkdir(parents=True)
    cells = cells_of(tmp_path, SIMPLE + 'for_model = ["org/name", "models/mine", "./gone", "./org/name"]')
    local = (tmp_path / name for name in ("models/mine", "gone", "org/name"))
    assert cells[0].request.for_model == (Path("org/name"), *local)


def test_a_file_as_people_save_it(tmp_path):
    messy = '\ufeff\r\nprofiles = [" THOR", "agx_thor", "Spark"]\r\n\r\nvllm = ["v0.35.0", "0.35", "Latest"]\r\n'
    assert cells_of(tmp_path, messy + 'cutlass = "Pinned"') == cells_of(tmp_path, SIMPLE + 'cutlass = "pinned"')


def test_namesakes_get_the_same_distinct_names_anywhere(tmp_path):
    text = 'profiles = "thor"\nvllm = ["a/vllm", "b/vllm", "./latest", "latest"]'
    here, there = ([cell.name for cell in cells_of(tmp_path / name, text)] for name in ("here", "there"))
    assert here == there
    assert len(set(here)) == 4


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('profile = ["thor"]\nvllm = ["latest"]', "'profile' is unknown. Did you mean 'profiles'?"),
        ('profiles = ["thro"]\nvllm = ["latest"]', "Did you mean 'thor'?"),
        ('profiles = ["thor"]\nvllm = ["lastest"]', "Did you mean 'latest'?"),
        ('profiles = ["thor"]\nvllm = [0.30]', "vllm.0: write it in quotes"),
        ('profiles = ["thor"]', "vllm: Field required"),
        ('profiles = ["thor"]\nvllm = ["https://me:secret@example.org"]', "is not a URL such as"),
        ('profiles = ["thor"]\nvllm = ["https://me:secret/x@example.org/vllm.git"]', "is not a URL such as"),
        (f'profiles = ["thor"]\nvllm = {[f"0.{minor}" for minor in range(1001)]}', "limit of 1000 cells"),
        (SIMPLE + "format = 2", "Upgrade vllm-kiln"),
        (SIMPLE + "python = 3.10", "in quotes"),
        (SIMPLE + 'python = "./venv"', "is not a version"),
        (SIMPLE + 'externals = "none"', "'release' or 'source'"),
        (SIMPLE + 'release_wheel = " "', "it is empty"),
        (SIMPLE + 'external = "https://me:secret@example.org/a.git"', "write NAME=URL or NAME=FOLDER"),
        (SIMPLE + "external = { flashmla = 1 }", "in quotes"),
        (SIMPLE + "retarget = true\npr = 1", "thor@0.35.0 is retargeted, so it cannot take pr"),
        ('profiles = "thor"\nvllm = "vllm@nightly"\npatches = "fix.patch"', "so it cannot take patches"),
        ('profiles = "thor"\nvllm = "./vllm"\nretarget = true', "has no official wheel"),
        ('profiles = "thor"\nvllm = "vllm@nighly"', "Did you mean 'vllm@nightly'?"),
        (SIMPLE + "jobs = 2", "'jobs' is unknown"),
        (SIMPLE + 'patches = ["https://me:secret@example.org/fix.patch"]', "give a path, not a URL"),
        (SIMPLE + 'with_patches = ["thor-cutlas-moe"]', "Did you mean 'thor-cutlass-moe'?"),
        (SIMPLE + '[[exclude]]\nvllm = "0.35.1"', "Did you mean '0.35.0'?"),
        (SIMPLE + '[[exclude]]\nprofiles = "orin"', "names 'orin', which the matrix does not list"),
        (SIMPLE + '[[exclude]]\nprofiles = ["thor", "spark"]', "Every cell is excluded"),
        (SIMPLE + '[[override]]\ncuda = "13.0"', "name the cells"),
    ],
    ids=lambda text: text[-24:],
)
def test_a_typo_is_refused_with_a_hint(tmp_path, text, said):
    with pytest.raises(InputError) as raised:
        cells_of(tmp_path, text)
    told = f"{raised.value.message} {raised.value.remedy}"
    assert said in told
    assert "secret" not in told


def test_an_entry_that_names_a_wheel_is_retargeted(tmp_path):
    url = "https://me:secret@example.org/vllm-0.34.0%2Bcu129-cp38-abi3-linux_aarch64.whl#sha256=00"
    entries = ["vLLM @ Nightly", "vllm@" + "1A" * 20, "dist/vllm-0.35.0-cp38-abi3-linux_aarch64.whl", url]
    cells = cells_of(tmp_path, f'profiles = "thor"\ncutlass = "pinned"\nvllm = {entries}')
    assert {cell.name: cell.wanted.value for cell in cells if cell.retarget} == {
        "thor@vllm-nightly": "vllm@nightly",
        "thor@vllm-1a1a1a1a1a1a": "vllm@" + "1a" * 20,
        "thor@vllm-0.35.0": str(tmp_path / entries[2]),
        "thor@vllm-0.34.0-cu129": url,
    }
    assert "secret" not in repr(cells) + matrix(tmp_path / "matrix.toml", "--list").out


def test_only_takes_known_names(tmp_path):
    cells = cells_of(tmp_path, SIMPLE)
    assert [cell.name for cell in choose_cells(cells, ["Spark@Latest"])] == ["spark@latest"]
    with pytest.raises(InputError) as raised:
        choose_cells(cells, ["thor-latest"])
    assert "Did you mean 'thor@latest'?" in raised.value.remedy


@settings(max_examples=50)
@given(ref=st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1))
def test_any_ref_gives_a_plain_label(ref):
    wanted = parse_entry(f"https://me:hunter2@example.org/vllm.git@{ref}", ROOT)
    assert set(wanted.label) <= set("abcdefghijklmnopqrstuvwxyz0123456789._-")
    assert "hunter2" not in repr(wanted)


@settings(max_examples=50)
@given(text=st.text(st.characters(exclude_categories=[])))
def test_junit_is_xml_whatever_a_log_holds(text):
    outcome = CellOutcome(name="a@b", profile="a", vllm="b").record_failure(InputError(f"\x1b[31m<]]>{text}", text))
    suite = ElementTree.fromstring(render_junit([outcome.copy_with(reason=text)], outcome.findings).encode())[0]
    assert (suite.get("tests"), suite.get("failures")) == ("2", "2")
    assert "<]]>" in suite.find("testcase/failure").text


@pytest.fixture
def releases(tmp_path, monkeypatch):
    """An index on loopback, with a login, whose newest release is too old for Thor. Gives the paths asked for."""
    page = f'<a href="vllm-0.10.0.tar.gz#sha256={hashlib.sha256(b"old").hexdigest()}">vllm-0.10.0.tar.gz</a>'
    write_files(tmp_path / "pypi/vllm", {"index.html": page, "vllm-0.10.0.tar.gz": "old"})
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "pypi")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://me:secret@127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield asked
        server.shutdown()


def run_in(folder, text, *options):
    write_files(folder, {"matrix.toml": text})
    return matrix(folder / "matrix.toml", "--out", folder / "out", "--cache-dir", folder / "cache", *options)


def test_impossible_pairs_are_skipped_and_latest_is_asked_for_once(releases, tmp_path):
    result = run_in(tmp_path, 'profiles = ["thor", "spark", "orin"]\nvllm = "latest"', "--json")
    assert (result.code, result.json["ok"]) == (0, True)
    assert {(cell["status"], cell["vllm"], cell["version"], cell["reason"]) for cell in result.json["cells"]} == {
        ("skipped", "latest", "0.10.0", "vLLM 0.10.0 is too old.")
    }
    assert releases == ["/vllm/", "/vllm/", "/vllm/vllm-0.10.0.tar.gz"]


def test_what_does_not_exist_fails_even_where_it_would_be_skipped(releases, tmp_path):
    result = run_in(tmp_path, 'profiles = "thor"\nvllm = ["0.3.5", "./gone", "0.10.0"]')
    assert result.code == 1
    assert "The index has no source release of vllm 0.3.5" in result.out
    assert f"{tmp_path}/gone does not exist" in result.out
    assert result.out.endswith("2 failed, 1 skipped\n")


def test_a_network_failure_fails_and_tells_no_password(releases, tmp_path):
    shutil.rmtree(tmp_path / "pypi/vllm")
    text = 'profiles = "orin-jp6"\nvllm = ["latest", "0.35.0"]'
    result = run_in(tmp_path, text, "--json", "--junit", tmp_path / "junit.xml")
    assert (result.code, set(by_name(result).values())) == (1, {"failed"})
    assert "secret" not in result.out + result.err + (tmp_path / "junit.xml").read_text()


def test_an_option_that_makes_a_pair_impossible_fails(tmp_path):
    result = run_in(tmp_path, f'profiles = "thor"\nvllm = "{TOY}"\npython = "3.1"', "--json")
    assert by_name(result) == {"thor@toy": "failed"}
    assert "not 3.1" in by_name(result, "reason")["thor@toy"]


def test_a_foreign_index_folder_is_refused_before_any_cell(tmp_path):
    with pytest.raises(InputError, match="is not an index"):
        run_in(tmp_path, 'profiles = "thor"\nvllm = "./gone"', "--index", tmp_path)


def repository_of_toy(path):
    shutil.copytree(TOY, path)
    for command in (["init", "--initial-branch=main"], ["add", "."], ["commit", "-m", "toy"]):
        git(path, *command)
    return path


def test_a_ref_stays_on_one_commit_for_a_whole_run(tmp_path):
    repository = repository_of_toy(tmp_path / "vllm")
    cache = Cache(tmp_path / "cache")
    wanted = parse_entry(f"{repository.as_uri()}@main", tmp_path)
    resolver = Resolver(cache)
    first = resolver.resolve(wanted)
    git(repository, "commit", "--allow-empty", "-m", "later")
    assert resolver.resolve(wanted).value == f"{repository.as_uri()}@{git(repository, 'rev-parse', 'HEAD~')}"
    assert Resolver(cache).resolve(wanted).commit == git(repository, "rev-parse", "HEAD") != first.commit


def test_a_source_with_no_version_takes_the_files(tmp_path):
    repository = repository_of_toy(tmp_path / "vllm")
    git(repository, "rm", "PKG-INFO")
    commit(repository)
    text = f'profiles = "orin-jp6"\nvllm = ["./vllm", "{repository.as_uri()}@main"]\nvllm_version = "0.35.1.dev4"'
    assert list(by_name(run_in(tmp_path, text, "--json"), "version").values()) == ["0.35.1.dev4"] * 2


def test_the_folder_of_a_stopped_build_is_kept_and_a_log_loses_its_password(tmp_path):
    cache = Cache(tmp_path)
    target = resolve(find_profile("thor"))
    with cache.locked(workspace.name_work_folder(target, cache)) as root:
        write_files(root, {workspace.UNFINISHED: "bundled", "build.log": "from https://me:secret@example.org/\n"})
    outcome = CellOutcome(name="thor@toy", profile="thor", vllm="toy", status="planned")
    assert tidy(outcome, target, cache, tmp_path / "plan.log", 0).log.read_text() == "from https://example.org/\n"
    assert root.exists()
    tidy(outcome.copy_with(status="failed"), target, cache, tmp_path / "build.log", 0)
    assert not root.exists()


GOOD = "thor@vllm-main"
BROKEN = "thor@broken"


@pytest.fixture(scope="module")
def night(cache, profiles, arm_wheel, tmp_path_factory):
    """The first run, with an empty compiler cache: a source that CMake refuses, then a git ref that builds."""
    folder = tmp_path_factory.mktemp("night")
    (folder / "cache").mkdir()
    (private_cache(folder / "cache") / "sources").unlink()
    repository = repository_of_toy(folder / "vllm")
    lists = shutil.copytree(TOY, folder / "broken") / "CMakeLists.txt"
    lists.write_text('message(FATAL_ERROR "upstream broke")\n' + lists.read_text())
    text = f"""
        profiles = ["{profiles["thor"]}", "orin-jp6"]
        vllm = ["./broken", "{repository.as_uri()}@main"]
        release_wheel = "{arm_wheel}"
        cutlass = "bundled"
    """
    result = run_in(folder, text, "--json", "--index", folder / "index", "--junit", folder / "junit.xml")
    cells = {cell["name"]: cell for cell in result.json["cells"]}
    assert cells[GOOD]["status"] == "built", result.err
    return SimpleNamespace(folder=folder, repository=repository, result=result, cells=cells)


@pytest.fixture
def again(night, tmp_path):
    """Runs the good cell again, on a copy of the first run's results and index."""
    for name in ("out", "index"):
        shutil.copytree(night.folder / name, tmp_path / name)
    options = ["--out", tmp_path / "out", "--cache-dir", night.folder / "cache", "--only", GOOD, "--json"]
    return partial(matrix, night.folder / "matrix.toml", *options)


def replace_build(monkeypatch, error):
    def build(*_):
        raise error

    monkeypatch.setattr(run, "build_wheel", build)


def test_a_failing_cell_does_not_stop_the_next(night):
    assert (night.result.code, night.result.json["ok"]) == (1, False)
    assert list(by_name(night.result).values()) == ["failed", "skipped", "built", "skipped"]
    good = night.cells[GOOD]
    assert (good["version"], good["commit"]) == ("0.35.0", git(night.repository, "rev-parse", "main"))
    assert (good["units_planned"], good["units_compiled"]) == (6, 6)
    (listed,) = (night.folder / "index").rglob("*.whl")
    assert hash_file(listed) == hash_file(night.folder / "out" / GOOD / listed.name) == good["sha256"]
    page = (night.folder / "index/simple/thor/nightly/vllm/index.html").read_text()
    assert (good["sha256"] in page, good["commit"] in page) == (True, True)
    assert ".whl" not in (night.folder / "index/simple/thor/vllm/index.html").read_text()


def test_work_folders_go_and_logs_stay(night):
    assert [path for path in (night.folder / "cache/work").iterdir() if path.is_dir()] == []
    log = night.folder / "out" / BROKEN / "build.log"
    assert "upstream broke" in log.read_text()
    assert str(log) in night.cells[BROKEN]["findings"][-1]["remedy"]


def test_junit_has_a_case_for_each_cell(night):
    suite = ElementTree.parse(night.folder / "junit.xml").find("testsuite")
    assert [case[0].tag for case in suite] == ["failure", "skipped", "system-out", "skipped"]
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["4", "1", "0", "2"]
    assert "upstream broke" in suite.find("testcase/failure").text


def test_a_second_run_compiles_nothing(again, night, tmp_path):
    before = contents(tmp_path)
    compiler_cache = contents(night.folder / "cache/ccache")
    for options in ([], ["--offline"]):
        result = again("--index", tmp_path / "index", *options)
        (cell,) = result.json["cells"]
        assert (result.code, cell["status"], cell["units_planned"], cell["units_compiled"]) == (0, "unchanged", 6, 0)
    assert contents(tmp_path) == before
    assert contents(night.folder / "cache/ccache") == compiler_cache


def test_a_crash_on_a_new_commit_leaves_the_last_wheel_and_the_index_whole(again, night, tmp_path, monkeypatch):
    before = contents(tmp_path)
    replace_build(monkeypatch, RuntimeError("at https://me:secret@example.org/"))
    git(night.repository, "commit", "--allow-empty", "-m", "later")
    try:
        result = again("--index", tmp_path / "index")
    finally:
        git(night.repository, "reset", "--hard", "HEAD~")
    assert (result.code, by_name(result, "reason")) == (1, {GOOD: "RuntimeError: at https://example.org/"})
    assert "secret" not in result.out + result.err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("damaged", ["*.whl", "kiln.lock", "cell.json"])
def test_a_cell_with_a_damaged_result_is_not_unchanged(again, tmp_path, monkeypatch, damaged):
    next((tmp_path / "out" / GOOD).glob(damaged)).write_text("damaged")
    replace_build(monkeypatch, InputError("Asked to build.", ""))
    assert by_name(again(), "reason") == {GOOD: "Asked to build."}


@pytest.mark.parametrize("check", ["rehearse", "compare"])
def test_a_built_cell_is_built_again_once_the_file_asks_for_a_check(again, night, monkeypatch, check):
    file = night.folder / "matrix.toml"
    before = file.read_text()
    replace_build(monkeypatch, InputError("Asked to build.", ""))
    file.write_text(f"{check} = true\n{before}")
    try:
        assert by_name(again(), "reason") == {GOOD: "Asked to build."}
    finally:
        file.write_text(before)


def test_a_built_cell_is_built_again_by_other_code(again, tmp_path, monkeypatch):
    replace_build(monkeypatch, InputError("Asked to build.", ""))
    edited = shutil.copytree(code.PACKAGE, tmp_path / "vllm_kiln", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(code, "PACKAGE", edited)
    try:
        code.hash_code.cache_clear()
        assert by_name(again()) == {GOOD: "unchanged"}
        (edited / "pipeline/rule.py").write_text("NEW = True\n")
        code.hash_code.cache_clear()
        assert by_name(again(), "reason") == {GOOD: "Asked to build."}
    finally:
        code.hash_code.cache_clear()


def test_a_stopped_run_reports_its_unfinished_cell_and_keeps_the_state(again, tmp_path, monkeypatch):
    replace_build(monkeypatch, Stopped(15))
    with pytest.raises(Stopped):
        again("--force", "--junit", tmp_path / "junit.xml")
    assert ElementTree.parse(tmp_path / "junit.xml").find("testsuite").get("errors") == "1"
    assert by_name(again()) == {GOOD: "unchanged"}


def test_a_folder_edited_as_its_build_starts_is_not_recorded_as_built(night, tmp_path, monkeypatch):
    """The earlier wheel goes too, once the new one is in place."""
    source = shutil.copytree(TOY, tmp_path / "vllm-main")
    results = shutil.copytree(night.folder / "out" / GOOD, tmp_path / "out" / GOOD)
    state = json.loads((results / "cell.json").read_text())
    write_files(results, {"cell.json": json.dumps(state | {"wheel": "earlier.whl"}), "earlier.whl": ""})

    def edit_and_build(request, cache, out):
        (source / "README.md").write_text("edited")
        return build_wheel(request, cache, out)

    monkeypatch.setattr(run, "build_wheel", edit_and_build)
    text = (night.folder / "matrix.toml").read_text().replace(f"{night.repository.as_uri()}@main", str(source))
    result = run_in(tmp_path, text, "--json", "--only", GOOD, "--cache-dir", night.folder / "cache")
    assert (by_name(result), by_name(result, "units_compiled")) == ({GOOD: "built"}, {GOOD: 0})
    assert json.loads((results / "cell.json").read_text())["inputs"] is None
    assert not (results / "earlier.whl").exists()


def test_plan_only_plans_a_built_cell_and_records_nothing(again, tmp_path):
    before = contents(tmp_path)
    (cell,) = again("--plan-only").json["cells"]
    assert (cell["status"], cell["units_planned"], cell["wheel"]) == ("planned", 6, None)
    (tmp_path / "out" / GOOD / "plan.log").unlink()
    assert contents(tmp_path) == before


def test_a_cell_follows_its_pull_request_and_nothing_else(cache, profiles, arm_wheel, tmp_path):
    repository = repository_of_toy(tmp_path / "vllm")

    def push(text):
        git(repository, "checkout", "--detach", "main")
        git(repository, "update-ref", "refs/pull/7/head", commit(repository, {"vllm/fix.py": text}))
        git(repository, "checkout", "main")

    def run_cell():
        (cell,) = run_in(tmp_path, text, "--json", "--cache-dir", cache.root).json["cells"]
        assert cell["wheel"], cell["reason"]
        return cell["status"], zipfile.ZipFile(cell["wheel"]).read("vllm/fix.py")

    text = f"""
        profiles = "{profiles["thor"]}"
        vllm = "{TOY}"
        release_wheel = "{arm_wheel}"
        reuse_release = true
        pr = 7
        pr_repo = "{repository.as_uri()}"
    """
    push("FIX = 1")
    assert run_cell() == ("built", b"FIX = 1")
    commit(repository, {"vllm/other.py": ""})
    assert run_cell() == ("unchanged", b"FIX = 1")
    push("FIX = 2")
    assert run_cell() == ("built", b"FIX = 2")
    assert len(list(tmp_path.glob("out/*/*.whl"))) == 1


@pytest.mark.parametrize("where", ["./attention", "{url}@main"])
def test_a_cells_inputs_move_with_its_external_project(cache, profiles, arm_wheel, toy, tmp_path, where):
    write_files(toy, {"cmake/external_projects/flash_attn.cmake": "FetchContent_Declare(p GIT_TAG v1.0)"})
    git(tmp_path, "init", "--initial-branch=main", project := tmp_path / "attention")
    commit(project, {"fa2.cu": "// One"})
    text = f"""
        profiles = "{profiles["thor"]}"
        vllm = "./toy"
        release_wheel = "{arm_wheel}"
        cutlass = "bundled"
        external.flash_attn = "{where.format(url=project.as_uri())}"
    """
    (cell,) = cells_of(tmp_path, text)
    gather = partial(gather_inputs, replace(cell.request, vllm=cell.wanted.value), cache)
    before = gather().digest()
    assert gather().digest() == before
    commit(project, {"fa2.cu": "// Two"})
    assert gather().digest() != before


def test_retargeted_cells_follow_the_official_wheels(cache, profiles, arm_wheel, tmp_path, monkeypatch):
    repository = repository_of_toy(tmp_path / "vllm")
    site = tmp_path / "site"
    link = f'<a href="{arm_wheel.name}#sha256={hash_file(arm_wheel)}">{arm_wheel.name}</a>'
    write_files(site / "simple/vllm", {"index.html": link, arm_wheel.name: arm_wheel})

    def publish_head():
        head = git(repository, "rev-parse", "HEAD")
        shutil.unpack_archive(arm_wheel, tree := tmp_path / head, "zip")
        relabel(tree, version := f"0.35.1.dev1+g{head[:9]}", ["cp38-abi3-manylinux_2_28_aarch64"])
        name = arm_wheel.name.replace("0.35.0", version)
        listed = [{"package_name": "vllm", "platform_tag": "linux_aarch64", "path": f"../../{head}/{quote(name)}"}]
        write_files(site, {f"{folder}/vllm/metadata.json": json.dumps(listed) for folder in (head, "nightly")})
        write_wheel(tree, site / head / name)
        return head[:9]

    # With downloads of its own, or this wheel would stand in for the real 0.35.0.
    (tmp_path / "cache").mkdir()
    (private_cache(tmp_path / "cache") / "downloads").unlink()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(site) as url:
        monkeypatch.setattr(index, "get_index_url", lambda: f"{url}simple/")
        text = f"""
            profiles = "{profiles["thor"]}"
            vllm = ["latest", "vllm@nightly", "{repository.as_uri()}@main"]
            retarget = true
            commit_wheels = "{url}"
        """
        run_cells = partial(run_in, tmp_path, text, "--json")
        first = publish_head()
        assert set(by_name(run_cells("--plan-only")).values()) == {"skipped"}
        result = run_cells("--index", tmp_path / "index")
        assert set(by_name(result).values()) == {"built"}, result.out
        assert list(by_name(result, "commit").values()) == [None, first, first]
        listed = read_catalogue(tmp_path / "index").group_by_profile()["thor"]
        assert [(build.index, facts.commit) for build, facts in listed] == [("thor", ""), ("thor/nightly", first)]

        commit(repository, {"vllm/later.py": ""})
        result = run_cells()
        assert list(by_name(result).values()) == ["unchanged", "unchanged", "failed"]
        assert "has no aarch64 wheel of" in by_name(result, "reason")[GOOD]
        second = publish_head()
        result = run_cells("--only", "thor@vllm-nightly")
        assert (by_name(result), by_name(result, "commit")) == (
            {"thor@vllm-nightly": "built"},
            {"thor@vllm-nightly": second},
        )
