"""An update leaves the old environment or the new one, whatever happens, and the user's things in both."""

# ruff: noqa: F811

import multiprocessing
import os
import random
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import partial

import pytest
from small_index import (  # noqa: F401
    NEW,
    OLD,
    ask_script,
    find_site,
    list_generations,
    list_versions,
    publish,
    read_state,
    site,
)
from support import Warnings, kiln, wait_for, write_files
from typer import Exit

from vllm_kiln.base.errors import BuildError, InputError
from vllm_kiln.base.findings import Finding
from vllm_kiln.base.progress import Reporter, reporting_to
from vllm_kiln.cache.checksums import fingerprint_tree
from vllm_kiln.cli.install import install, write_lines
from vllm_kiln.cli.serve import describe_outcome
from vllm_kiln.diagnose.system import System
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.host.gpu import detect_hardware
from vllm_kiln.models.options import ServeOptions
from vllm_kiln.records.rehearsal import ModelResult, Rehearsal
from vllm_kiln.serve.generations import Generations
from vllm_kiln.serve.install import InstallOptions, require_room_for, staging
from vllm_kiln.serve.pylock import read_locked
from vllm_kiln.serve.record import RECORD, InstallRecord, ServedModel, read_record
from vllm_kiln.simulator.models import open_models
from vllm_kiln.workflows.install import Outcome, make_ready, roll_back
from vllm_kiln.workflows.setup.advice import Advice, Narrowing, Route
from vllm_kiln.workflows.setup.earlier import open_earlier
from vllm_kiln.workflows.setup.line import ServeLine, open_wanted
from vllm_kiln.workflows.setup.machine import Machine
from vllm_kiln.workflows.setup.planning import Goal, Plan
from vllm_kiln.workflows.setup.run import carry_out

CHANGES = ("os.rename", "os.symlink", "os.mkdir", "os.remove", "os.rmdir", "subprocess.Popen", "ctypes.dlsym")
EVERY_FINDING = ("",)


def run_killed(work, moment, delay=0.0):
    """Run `work` in a process that gets SIGKILL at its `moment`th change to the disk. List the changes that it made."""
    reader, writer = multiprocessing.Pipe(duplex=False)

    def run():
        events = []

        def watch(event, _):
            if event in CHANGES:
                events.append(event)
                writer.send(event)
                if len(events) == moment and event == "subprocess.Popen":
                    # While that tool is at work.
                    threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
                elif len(events) == moment:
                    os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(watch)
        work()
        if moment:
            signal.pause()

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    writer.close()
    events = []
    with suppress(EOFError):
        while True:
            events.append(reader.recv())
    process.join()
    assert process.exitcode == (-signal.SIGKILL if moment else 0)
    return events


# With the slow tests, since it makes 40 updates.
@pytest.mark.release
@pytest.mark.parametrize("kind", ["plain", "ours"])
def test_sigkill_at_ten_seeded_moments_leaves_the_old_or_the_new(site, kind):
    if kind == "plain":
        site.make_plain(site.old)
    else:
        site.install(site.make_vllm("0", "torch==1"))
        site.install(site.old)
    site.install(site.new, site.folder / "warms-the-cache")
    kept = shutil.copytree(site.venv, site.folder / "kept", symlinks=True)

    def update():
        site.install(site.new)

    events = dict(enumerate(run_killed(update, 0), 1))
    tools = [moment for moment, event in events.items() if event == "subprocess.Popen"]
    switch = max(moment for moment, event in events.items() if event == "os.rename")
    chance = random.Random(kind)
    # In the tools, while it is put in place, just before the last step of that, and after it.
    moments = [*chance.sample(tools, 4), *chance.sample(range(tools[-1] + 1, switch), 4), switch]
    moments.append(chance.randint(switch + 1, len(events)))
    states = []
    for moment in moments:
        shutil.rmtree(site.venv)
        shutil.copytree(kept, site.venv, symlinks=True)
        run_killed(update, moment, chance.uniform(0.02, 0.08))
        states.append(read_state(site.venv))
        update()
        assert (read_state(site.venv), len(list_generations(site.venv))) == ("new", 2)
        Generations(site.venv).roll_back()
        assert read_state(site.venv) == "old"
    assert set(states) == {"old", "new"}


def test_a_first_install_that_is_killed_is_no_obstacle(site):
    events = run_killed(lambda: site.install(site.old, site.folder / "other"), 0)
    switch = max(moment for moment, event in enumerate(events, 1) if event == "os.rename")
    run_killed(lambda: site.install(site.old), events.index("subprocess.Popen") + 1)
    # As conda's threads go on writing after Ctrl-C.
    write_files(site.venv, {"kiln/base/lib/half.so": ""})
    assert require_room_for(site.venv, site.order(site.old).profile, update=False)
    run_killed(lambda: site.install(site.old), switch - 12)
    assert require_room_for(site.venv, site.order(site.old).profile, update=False)
    site.install(site.old)
    assert (read_state(site.venv), (site.venv / "kiln/base").exists()) == ("old", False)


def test_an_update_that_fails_a_check_changes_nothing_and_is_not_called_ready(site):
    site.install(site.old)
    outcome = make_ready(site.cache, site.order(site.new), None)
    assert "no-torch" in [finding.id for finding in outcome.findings]
    assert (outcome.in_place, read_state(site.venv), list_generations(site.venv)) == (False, "old", ["1"])
    assert "is as it was" in describe_outcome(outcome, site.venv, [])
    assert (f"{site.venv}/bin/python" in str(outcome.findings), "generations" in str(outcome.findings)) == (True, False)
    outcome = make_ready(site.cache, site.order(site.new), None, passed_over=EVERY_FINDING)
    assert (describe_outcome(outcome, site.venv, []), read_state(site.venv)) == ("It is ready. To serve:", "new")


def test_a_running_server_keeps_its_own_files_through_two_updates(site):
    site.install(site.old)
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([site.venv / "bin/vllm"], text=True, bufsize=1, **pipes) as server:
        server.stdin.write("print(flush=True)\n")
        server.stdout.readline()
        site.install(site.new)
        site.install(site.make_vllm("3", "torch==2"))
        assert (
            server.communicate("import torch.late, vllm.late as late; print(late.VERSION, torch.late.VERSION)")[0]
            == "1 1\n"
        )
    site.install(site.new)
    assert list_generations(site.venv) == ["3", "4"]


def test_a_second_install_waits_and_the_failure_of_the_first_does_not_touch_it(site):
    waiting = threading.Event()

    class Listener(Reporter):
        def step(self, text):
            if text.startswith("Waiting for another"):
                waiting.set()

    def install_new():
        with reporting_to(Listener()):
            site.install(site.new)

    with pytest.raises(InputError), staging(site.cache, site.order(site.old)):
        (second := threading.Thread(target=install_new)).start()
        wait_for(waiting.is_set)
        raise InputError("It fails.", "")
    second.join()
    assert read_state(site.venv) == "new"


def test_a_package_that_the_user_installs_during_an_update_is_not_lost(site):
    site.install(site.old)
    with pytest.raises(BuildError, match="Something else changed"), staging(site.cache, site.order(site.new)) as staged:
        site.add(publish(site.folder, "mine", "1"))
        staged.put_in_place()
    assert list_versions(site.venv) == OLD | {"mine": "1"}


def test_the_users_own_packages_files_and_links_survive_and_no_edit_reaches_back(site):
    site.make_plain(site.old, mine := publish(site.folder / "private", "mine", "1", ["numpy<2"], script=True))
    mine.unlink()
    packages = find_site(site.venv).relative_to(site.venv)
    files = {"notes.txt": "top", f"{packages}/vllm/tuned.json": "{}", f"{packages}/mine.pth": "#", "../outside": "far"}
    write_files(site.venv, files)
    (site.venv / "bin/relative").symlink_to("../../outside")
    (site.venv / "bin/absolute").symlink_to(site.venv / packages / "torch/late.py")
    with reporting_to(heard := Warnings()):
        site.install(site.new)
    assert list_versions(site.venv) == NEW | {"numpy": "1", "mine": "1"}
    assert heard.said == ["No source was found for mine==1, so `--locked` cannot install that."]
    assert {name: (site.venv / name).read_text() for name in files} == files
    assert (site.venv / "bin/relative").read_text() == "far"
    assert ask_script(site.venv / "bin/mine", "import torch; print(torch.VERSION)") == "2"
    for name in ("bin/absolute", f"{packages}/numpy/late.py"):
        assert (site.venv / name).stat().st_nlink == 1
        (site.venv / name).write_text("edited")
    Generations(site.venv).roll_back()
    assert [(site.venv / name).read_text() for name in ("bin/absolute", "bin/relative")] == ["VERSION = '1'\n", "far"]
    assert (site.venv / packages / "numpy/late.py").read_text() == "VERSION = '1'\n"
    assert ask_script(site.venv / "bin/mine", "import torch; print(torch.VERSION)") == "1"

    with pytest.raises(BuildError) as raised:
        site.install(site.make_vllm("3", "torch==2", "numpy>=2"))
    assert "Your own package mine needs numpy<2." in raised.value.remedy
    assert f"{site.venv} is as it was." in raised.value.remedy


def test_a_file_that_only_a_removed_generation_had_is_kept(site):
    site.install(site.old)
    site.install(site.new)
    (site.venv / "bin/serve.sh").write_text("mine")
    Generations(site.venv).roll_back()
    site.install(site.make_vllm("3", "torch==2"))
    saved = [path for path in site.venv.glob("kiln/saved/**/*") if path.is_file()]
    assert [(path.name, path.read_text()) for path in saved] == [("serve.sh", "mine")]


def test_the_command_goes_back_and_forth_and_activate_follows(site):
    site.install(site.old)
    site.install(site.new)
    for state in ("old", "new"):
        result = kiln("install", "--rollback", "--venv", site.venv, "--json")
        assert (result.json["python"], read_state(site.venv)) == (str(site.venv / "bin/python"), state)
    script = '. "$0/bin/activate"; echo "$VIRTUAL_ENV"; command -v vllm'
    said = subprocess.run(["bash", "-c", script, site.venv], capture_output=True, text=True).stdout
    assert said.split() == [str(site.venv), str(site.venv / "bin/vllm")]


@pytest.fixture
def verdicts(site, monkeypatch):
    """Set a model's verdict by its name and options. The models that were rehearsed last are under "heard"."""
    verdicts = {}

    def rehearse(_cache, _python, setting, models, _compile_ahead):
        verdicts["heard"] = models
        said = {model.name: verdicts.get((model.name, *model.serve_options), "starts") for model in models}
        empty = {"layers": 1, "kernels": (), "flashinfer": {}, "error": ""}
        results = {
            name: ModelResult(started=verdict == "starts", verdict=verdict, **empty) for name, verdict in said.items()
        }
        facts = {"subject": "vllm", "profile": "ampere", "driver_cuda": setting.driver, "eager": False, "findings": ()}
        return Rehearsal(ok="fails" not in said.values(), models=results, **facts)

    monkeypatch.setattr("vllm_kiln.workflows.install.rehearse", rehearse)
    for name in ("broken", "first", "second"):
        write_files(site.folder / name, {"config.json": '{"model_type": "toy"}', "model.safetensors": ""})
    return verdicts


def test_earlier_models_are_rehearsed_again_and_their_verdicts_decide(site, verdicts):
    def update(wheel, name=None, *options):
        models = open_models([site.folder / name], options) if name else ()
        outcome = make_ready(site.cache, site.order(wheel), None, passed_over=EVERY_FINDING, models=models)
        return describe_outcome(outcome, site.venv, []), read_state(site.venv)

    verdicts[(str(site.folder / "broken"),)] = "fails"
    assert update(site.old, "broken") == ("It is installed. Mend the errors above, then serve:", "old")
    assert update(site.old, "first", "--dtype", "half") == ("It is ready. To serve:", "old")
    verdicts[first := (str(site.folder / "first"), "--dtype", "half")] = "fails"
    assert update(site.new)[1] == "old"
    verdicts[first] = "not-shown"
    assert update(site.new, "second") == (
        "It is installed, but the checks could not show that it starts here. To try it:",
        "new",
    )
    shutil.rmtree(site.folder / "first")
    assert "could not show" in update(site.new)[0]


def test_the_printed_line_is_rehearsed_and_is_stored_for_any_folder_without_keys(site, verdicts, monkeypatch, capsys):
    monkeypatch.setattr("vllm_kiln.workflows.install.examine", lambda _: [])
    monkeypatch.chdir(site.folder)
    write_files(site.folder, {"first/quantize_config.json": '{"bits": 4}', "serve.yaml": ""})
    keys = ("--api-key", "hunter1", "hunter2", "-tp", "2", "--hf_token=hunter3", "--loader.s3_secret_key", "hunter4")
    paths = ("--config=serve.yaml", "-sc", '{"model": "second"}')
    options = {"profile": "ampere", "cache_dir": site.cache.root, "model": ["first/config.json"], "no_kernels": True}
    with pytest.raises(Exit):
        install(venv=site.venv, words=[str(site.old), *keys, *paths], **options)
    said = capsys.readouterr()
    assert said.out.endswith(
        f'  vllm serve {site.folder}/first --quantization gptq --api-key "${{VLLM_API_KEY:?}}" -tp 2 '
        f'--hf_token "${{HF_TOKEN:?}}" --loader.s3_secret_key "${{S3_SECRET_KEY:?}}" {shlex.join(paths)}\n'
    )
    assert [model.serve_options for model in verdicts["heard"]] == [(*keys, *paths)]
    [model] = read_record(site.venv).models
    assert (model.name, model.options[:4], model.options[-3:]) == (
        f"{site.folder}/first",
        ("--api-key", "***", "-tp", "2"),
        (f"{site.folder}/serve.yaml", "-sc", f'{{"model":"{site.folder}/second"}}'),
    )
    assert "hunter" not in said.out + said.err + (site.venv / "kiln/pylock.toml").read_text()


def test_setups_whole_line_is_rehearsed_with_its_driver_and_again_by_a_later_install(site, verdicts, monkeypatch):
    drivers = []
    monkeypatch.setattr("vllm_kiln.workflows.install.examine", lambda system: drivers.append(str(system.driver)) or [])
    machine = Machine.describe_from("rtx5090", detect_hardware(), "13.2", 1, 32)
    wanted = open_wanted(str(site.folder / "first"), ())
    variables = {"FAST": "1", "CUDA_VISIBLE_DEVICES": "GPU-1"}
    line = ServeLine(wanted, ServeOptions.parse(["--moe-backend", "marlin"]), variables)
    doubt = Finding.warning("model-size-unknown", "It is assumed to fit.")
    plan = Plan(None, [line], Narrowing(), Advice(Route.OFFICIAL, "", wheel=site.old), 0, [doubt])
    order = partial(InstallOptions, profile=machine.profile, venv=site.venv)
    outcome, _ = carry_out(site.cache, Goal(machine, None, [wanted]), plan, order, None)
    assert (outcome.ok, outcome.is_ready, drivers) == (True, False, ["13.2"])
    assert outcome.rehearsal.subject == str(site.venv)
    [first] = verdicts.pop("heard")
    assert (first.serve_options, first.variables, str(first.folder)) == (line.options.words, {"FAST": "1"}, wanted.name)
    assert make_ready(site.cache, site.order(site.new, profile="rtx5090"), None).is_ready
    assert verdicts["heard"] == [first]
    roll_back(site.venv)
    locked = read_locked(site.cache, site.venv)
    make_ready(site.cache, site.order(site.old, site.folder / "again", "rtx5090", locked=locked), None)
    assert (drivers, str(machine.profile.platform.driver_cuda)) == (["13.2"] * 4, "13.0")
    # An update for another GPU keeps the models, and not the driver.
    assert make_ready(site.cache, site.order(site.new), None).is_ready
    assert (verdicts["heard"], drivers[-1]) == ([first], "13.0")


def test_narrow_is_refused_where_the_earlier_models_are_not_known():
    with pytest.raises(InputError, match="did not record its models"):
        open_earlier(InstallRecord(wheel="/dist/vllm.whl", profile=find_profile("ampere")), [], [], narrow=True)


@pytest.mark.parametrize("change", ["package", "edit", None])
def test_an_update_to_the_same_lock_can_be_undone_if_the_user_had_changed_the_packages(site, change):
    site.install(site.old)
    site.install(site.new)
    if change == "package":
        site.add(publish(site.folder, "mine", "1"))
    elif change:
        (find_site(site.venv) / "vllm/late.py").write_text("mine")
    locked = read_locked(site.cache, site.venv)
    site.install(locked.files["vllm"], locked=locked)
    assert list_generations(site.venv) == (["2", "3"] if change else ["1", "3"])


@pytest.mark.parametrize("linked", ["vllm", "."])
def test_an_update_writes_through_no_link_to_the_users_folder(site, linked):
    site.make_plain(site.old)
    folder = find_site(site.venv) / linked
    folder.symlink_to(elsewhere := folder.rename(site.folder / "elsewhere"))
    before = fingerprint_tree(elsewhere)
    site.install(site.new)
    assert fingerprint_tree(elsewhere) == before
    assert read_state(site.venv) == "new"
    Generations(site.venv).roll_back()
    assert read_state(site.venv) == "old"


def test_deleting_the_wrong_generation_does_not_cost_the_other(site):
    site.install(site.old)
    site.install(site.new)
    with pytest.raises(InputError, match=f"is a part of {site.venv}\\.$"):
        site.install(site.new, site.venv / "kiln/current")
    shutil.rmtree(site.venv / "kiln/generations/2")
    with pytest.raises(InputError, match="is gone"):
        site.install(site.new)
    Generations(site.venv).roll_back()
    assert read_state(site.venv) == "old"
    shutil.rmtree(site.venv / "kiln/generations/1")
    site.install(site.new)
    assert read_state(site.venv) == "new"


@pytest.mark.parametrize("warning", ["other-gpu", "no-gpu", "gpus-hidden", "wsl-too-old", "packages-overlap"])
def test_an_environment_is_not_called_ready_on_a_machine_that_is_likely_to_fail(warning):
    outcome = Outcome(None, [Finding.warning(warning, "")])
    assert (outcome.ok, outcome.is_ready, Outcome(None, [Finding.note(warning, "")]).is_ready) == (True, False, True)


@pytest.mark.parametrize(("profile", "room"), [("ampere", ""), ("spark", " --gpu-memory-utilization 0.8")])
def test_install_prints_the_recorded_lines_and_leaves_room_in_a_shared_memory(tmp_path, profile, room):
    system = System(None, detect_hardware(), {}, find_profile(profile))
    assert write_lines(system, tmp_path, []) == [f"vllm serve MODEL{room}"]
    models = [
        ServedModel(name="org/a", line=("--api-key", "***"), variables={"FAST": "1"}),
        ServedModel(name="org/b", options=("--dtype", "half")),
    ]
    write_files(tmp_path, {RECORD: InstallRecord(wheel="", profile=system.profile, models=models).model_dump_json()})
    assert write_lines(system, tmp_path, []) == [
        'FAST=1 vllm serve org/a --api-key "${VLLM_API_KEY:?}"',
        f"vllm serve org/b{room} --dtype half",
    ]
