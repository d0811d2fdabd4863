"""The GitHub workflows: actionlint's verdict, and their scripts run on this machine."""

import hashlib
import http.server
import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
import threading
from functools import partial
from pathlib import Path

import pytest
from support import ROOT, write_files
from test_index import Quiet, built, commit_of, listed, nightly

from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.toolchain import conda
from vllm_kiln.workflows.index.catalogue import CATALOGUE, name_folder, read_catalogue

WORKFLOWS = sorted((ROOT / ".github/workflows").glob("*.yml"))
WHEEL = "vllm-0.35.0+thor.cu130-cp311-abi3-manylinux_2_28_aarch64.whl"


@pytest.fixture(scope="module")
def run(cache):
    def install(folder):
        wanted = ["actionlint >=1.7.8", "shellcheck", "jq", "curl"]
        conda.install(cache, conda.solve(cache, wanted, get_host_cpu()), folder, get_host_cpu())

    path = f"{cache.folder('tools/actionlint', install)}/bin:{Path(sys.executable).parent}:/usr/bin:/bin"

    def run(*command, cwd=ROOT, **env):
        env = os.environ | {"PATH": f"{cwd}/bin:{path}", "no_proxy": "127.0.0.1"} | env
        return subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True)

    return run


@pytest.fixture
def step(run, tmp_path):
    """Runs the script of the nightly step of this name, as a runner would."""

    def step(name, **env):
        text = (ROOT / ".github/workflows/nightly.yml").read_text()
        script = re.search(rf"- name: {name}\n.*?run: \|\n((?: {{10}}[^\n]*\n)+)", text, re.DOTALL)[1]
        command = ("bash", "-eo", "pipefail", "-c", textwrap.dedent(script))
        return run(*command, cwd=tmp_path, GITHUB_OUTPUT=str(tmp_path / "output"), **env)

    return step


def test_both_pass_actionlint(run):
    assert [path.name for path in WORKFLOWS] == ["nightly.yml", "tests.yml"]
    done = run("actionlint", *WORKFLOWS)
    assert done.returncode == 0, done.stdout + done.stderr


def test_actionlint_does_run_shellcheck(run, tmp_path):
    write_files(tmp_path, {"bad.yml": WORKFLOWS[1].read_text().replace("run: .ci/run", "run: .ci/run $UNQUOTED")})
    assert "SC2086" in run("actionlint", tmp_path / "bad.yml").stdout


@pytest.mark.parametrize("path", WORKFLOWS, ids=lambda path: path.name)
def test_no_expression_reaches_a_shell(path):
    scripts = [match[0] for match in re.finditer(r"^( +)(- )?run: .*\n(\1  .*\n)*", path.read_text(), re.MULTILINE)]
    assert len(scripts) == path.read_text().count(" run: ")
    assert [script for script in scripts if "${{" in script] == []


def test_a_listed_cell_can_be_run(step, tmp_path):
    write_files(tmp_path, {"matrix.toml": f'profiles = ["orin-jp6", "thor"]\nvllm = ["{ROOT}/tests/toy"]'})
    assert step("List the cells").returncode == 0
    assert step("Run the cell", CELL="orin-jp6@toy", MODE="plan-only").returncode == 0
    assert (tmp_path / "output").read_text() == 'cells=["orin-jp6@toy","thor@toy"]\nstatus=skipped\n'


@pytest.fixture
def pages(tmp_path):
    """Serves `published` on loopback, and gives its address."""
    handler = partial(Quiet, directory=tmp_path / "published")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_earlier_wheels_come_back_whole_or_nothing_is_published(step, pages, tmp_path):
    fetch = partial(step, "Fetch the published index", SITE=pages, STORE="pages")
    assert fetch().returncode == 0
    assert not (tmp_path / "site").exists()

    digest = hashlib.sha256(b"wheel").hexdigest()
    history = [{"sha256": "0" * 64, "name": "dropped.whl"}, {"sha256": digest, "name": WHEEL}]
    files = {f"{name_folder(digest)}/{name}": name for name in (f"{WHEEL}.metadata", "kiln.lock", "manifest.json")}
    files[CATALOGUE] = json.dumps({"history": history, "listed": {digest: {}}})
    files[wheel := f"{name_folder(digest)}/{WHEEL}"] = "wheel"
    write_files(tmp_path / "published", files)
    assert fetch().returncode == 0
    assert {name: (tmp_path / "site" / name).read_text() for name in files} == files

    write_files(tmp_path / "published", {wheel: "cut short"})
    assert fetch().returncode != 0


# GitHub's `gh release`, with a folder for each release where the server on loopback finds it.
GH = r"""#!/bin/bash -e
cd "$(dirname "$0")/.."
releases=published/me/kiln/releases/download
mkdir -p $releases
case $2 in
  list) ls $releases | jq --raw-input '{tagName: ., isDraft: false}' | jq --slurp ;;
  create) mkdir "$releases/$3"; for file in "${@:4}"; do
    if [[ -f $file ]]; then cp "$file" "$releases/$3/$(basename "${file//+/${PLUS:-+}}")"; fi; done ;;
  delete) rm -r "$releases/$3" ;;
esac
"""


@pytest.fixture
def publish(step, pages, tmp_path):
    """Runs the jobs that follow the cells, on runners that have only `results`. Gives the step that failed, if any."""
    write_files(tmp_path, {"bin/gh": GH, "published/me/kiln/releases/download/v1.0/notes": "The user's own."})
    (tmp_path / "bin/gh").chmod(0o755)
    settings = {"SITE": f"{pages}/site", "GITHUB_SERVER_URL": pages, "GH_REPO": "me/kiln", "KEEP": "1"}

    def publish(store="releases", **env):
        run = partial(step, STORE=store, **settings, **env)
        for name in ("site", "stored"):
            shutil.rmtree(tmp_path / name, ignore_errors=True)
        write_files(tmp_path, {"output": "dropped="})
        for name in ("Fetch the published index", "Add the wheels", "Put each new wheel in a release"):
            if (store == "releases" or "release" not in name) and (done := run(name)).returncode:
                print(done.stdout, done.stderr)
                return name
        shutil.rmtree(tmp_path / "published/site", ignore_errors=True)
        shutil.copytree(tmp_path / "site", tmp_path / "published/site")
        shutil.rmtree(tmp_path / "results")
        dropped = (tmp_path / "output").read_text().rpartition("=")[2]
        return run("Delete the releases of dropped wheels", DROPPED=dropped).stderr or None

    return publish


def test_wheels_move_to_releases_and_back_and_only_dropped_nightlies_are_deleted(publish, tmp_path):
    site = tmp_path / "published/site"
    releases = tmp_path / "published/me/kiln/releases/download"

    def find_stored():
        return {wheel.name.split("-")[1].partition("+")[0]: wheel.parent for wheel in releases.glob("*/*.whl")}

    built(tmp_path / "results/thor@latest")
    assert publish("pages") is None
    for night in (1, 2):
        nightly(tmp_path / "results/thor@main", night)
        assert publish() is None
    # The dropped one outlives its listing, for those who have an older page.
    assert (find_stored().keys(), list(site.rglob("*.whl"))) == ({"0.35.0", "0.35.1.dev1", "0.35.1.dev2"}, [])
    record = json.loads((site / CATALOGUE).read_text())
    record["leaving"] = dict.fromkeys(record["leaving"], "2020-01-01T00:00:00Z")
    (site / CATALOGUE).write_text(json.dumps(record))
    built(tmp_path / "results/spark@latest", "0.34.0", "spark")
    assert publish() is None
    assert find_stored().keys() == {"0.34.0", "0.35.0", "0.35.1.dev2"}
    assert (releases / "v1.0").exists()

    shutil.rmtree(find_stored()["0.34.0"])
    nightly(tmp_path / "results/thor@main", 2)
    assert publish() is None
    assert [facts.commit for facts in read_catalogue(site).listed.values()] == ["", commit_of(2)]

    nightly(tmp_path / "results/thor@main", 3)
    assert publish("pages") is None
    assert [file.version for file in listed(site)] == ["0.35.0+thor.cu130"]


def test_no_page_is_deployed_that_links_to_a_file_that_github_has_renamed(publish, tmp_path):
    built(tmp_path / "results/thor@latest")
    # curl would try again for half a minute.
    write_files(tmp_path, {".curlrc": "retry-delay = 1\nretry-max-time = 1\n"})
    assert publish(PLUS=".", CURL_HOME=str(tmp_path)) == "Put each new wheel in a release"
