"""A real sccache scheduler and two workers on loopback, compiling the toy for Thor."""

import json
import re
import shlex
import shutil
import socket
import subprocess
import time
import tomllib
import zipfile
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import psutil
import pytest
from support import KILN, TOY, kiln, wait_for

from vllm_kiln.base.errors import BuildError, InputError, KilnError
from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.base.values import Minor
from vllm_kiln.cache.store import Cache
from vllm_kiln.distribute.client import fetch_offer, probe_cluster
from vllm_kiln.distribute.config import Address, Cluster, read_cluster, write_cluster
from vllm_kiln.distribute.daemon import running_daemon
from vllm_kiln.distribute.member import require_sandbox
from vllm_kiln.distribute.programs import require_readable_nvcc
from vllm_kiln.distribute.trial import using_workers
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.pipeline.compile.stage import run_compile_stage
from vllm_kiln.pipeline.planning import planning
from vllm_kiln.pipeline.request import Request
from vllm_kiln.pipeline.workspace.journal import read_journal
from vllm_kiln.pipeline.workspace.launcher import DISTRIBUTOR

PATIENCE_SECONDS = 900
PATH_DEPENDENT = """
namespace { __global__ void named_after_its_path(float* x) { x[0] = 1; } }
const char* launch_here(float* x) { named_after_its_path<<<1, 1>>>(x); return __FILE__; }
"""
pytestmark = pytest.mark.skipif(get_host_cpu() != "x86_64", reason="sccache-dist runs only on x86-64")


def on_free_ports():
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        scheduler, *workers = (f"127.0.0.1:{server.getsockname()[1]}" for server in held)
    return Cluster(scheduler=scheduler, workers=workers, worker_memory_mib=32 << 10)


def secrets_of(folder):
    settings = tomllib.loads((folder / "scheduler.toml").read_text())
    return {settings[side]["token"] for side in ("client_auth", "server_auth")}


def start(stack, folder, name, ready):
    log = folder.parent / f"{name}.log"
    member = subprocess.Popen([*KILN, "cluster", folder, "--start", name], stderr=stack.enter_context(log.open("w")))
    stack.callback(member.wait)
    stack.callback(member.kill)
    wait_for(lambda: ready in log.read_text() or member.poll() is not None, PATIENCE_SECONDS)
    assert member.poll() is None, log.read_text()
    return member


def daemons_in(folder):
    found = psutil.process_iter(["name", "cwd", "cmdline"])
    return [process for process in found if process.info["name"] == "sccache" and process.info["cwd"] == str(folder)]


def moe_library(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return archive.read("vllm/_moe_C.abi3.so")


def test_cluster_writes_private_fresh_secrets_and_prints_none(tmp_path):
    folder = tmp_path / "my cluster"
    first = kiln("cluster", folder, "--workers", 2, "--json")
    old = secrets_of(folder)
    assert [member["address"] for member in first.json["members"].values()] == [
        f"127.0.0.1:{10600 + step}" for step in range(3)
    ]
    assert shlex.split(first.json["members"]["worker-2"]["start"])[2:] == [str(folder), "--start", "worker-2"]
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o600}
    assert (folder / ".gitignore").read_text() == "*\n"
    with pytest.raises(InputError, match="already describes"):
        write_cluster(folder, read_cluster(folder))
    assert secrets_of(folder) == old
    second = kiln("cluster", folder, "--force", "--address", "192.0.2.1", "--worker", "192.0.2.2")
    assert "plain HTTP" in second.err
    assert [str(address) for address in read_cluster(folder).workers] == ["192.0.2.2:10501"]
    assert not (folder / "worker-2.toml").exists()
    assert len(both := old | secrets_of(folder)) == 4
    assert not any(secret in first.out + first.err + second.out + second.err for secret in both)


def test_bad_settings_are_refused(tmp_path):
    for text in ("builder.local", "0.0.0.0", "10.0.0.1:0", "10.0.0.1:70000", "10.0.0.1:", ""):
        with pytest.raises(ValueError, match="is not an"):
            Address.parse(text, 10501)
    for worker, cause in (("127.0.0.1:1", "twice"), ("192.0.2.2:1", "loopback")):
        with pytest.raises(InputError, match=cause):
            write_cluster(tmp_path / "new", Cluster(scheduler="127.0.0.1:1", workers=[worker], worker_memory_mib=1))
    (tmp_path / "notes.txt").touch()
    with pytest.raises(InputError, match="holds other files"):
        write_cluster(tmp_path, on_free_ports(), force=True)
    require_readable_nvcc(Minor(13, 0))
    with pytest.raises(InputError, match=r"cannot distribute nvcc 13\.4"):
        require_readable_nvcc(Minor(13, 4))


def test_the_probe_names_what_is_wrong(cache, tmp_path):
    folder = tmp_path / "cluster"
    other = tmp_path / "other"
    described = on_free_ports()
    with pytest.raises(InputError, match="does not describe a cluster"):
        probe_cluster(folder, cache)
    write_cluster(folder, described)
    write_cluster(other, described)
    with ExitStack() as stack:
        scheduler = start(stack, folder, "scheduler", "listening")
        with pytest.raises(BuildError, match="has no worker"):
            probe_cluster(folder, cache)
        with pytest.raises(InputError, match="refuses the token"):
            probe_cluster(other, cache)
        started = psutil.Process(scheduler.pid).children(recursive=True)
    wait_for(lambda: not started[-1].is_running(), PATIENCE_SECONDS)
    with pytest.raises(BuildError, match="No sccache scheduler answers"):
        probe_cluster(folder, cache)


@pytest.fixture(scope="module")
def built(cache, profiles, arm_wheel, tmp_path_factory):
    """A distributed build, in which one of two workers is killed as soon as it takes a step of the second unit."""
    try:
        require_sandbox(cache)
    except KilnError as error:
        pytest.skip(f"A worker cannot run here: {error.message}")
    root = tmp_path_factory.mktemp("distributed")
    toy = shutil.copytree(TOY, root / "toy")
    folder = root / "cluster"
    work = cache.root / "work/thor-0.35.0"
    for source in (toy / "csrc").rglob("*.c*"):
        source.write_text(f"// Never cached before: {root}\n{source.read_text()}")
    with (toy / "csrc/moe/topk.cu").open("a") as source:
        source.write(PATH_DEPENDENT)
    shutil.rmtree(work, ignore_errors=True)
    (costs := cache.root / "costs/thor-0.35.0.tsv").unlink(missing_ok=True)
    write_cluster(folder, described := on_free_ports())
    options = ["--profile", profiles["thor"], "--release-wheel", arm_wheel, "--cutlass", "bundled", "--vllm", toy]
    options += ["--out", root / "out", "--distribute", "--cluster", folder, "--json"]

    def assigned():
        return re.findall(r"assigned to server ServerId\((.*)\)", (root / "scheduler.log").read_text())

    with ExitStack() as stack:
        start(stack, folder, "scheduler", "listening")
        names = {str(address): name for name, address in described.members().items() if name != "scheduler"}
        workers = {address: start(stack, folder, name, "connected") for address, name in names.items()}
        offer = fetch_offer(folder)
        build = subprocess.Popen(
            [*KILN, "build", *map(str, options)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )
        stack.callback(build.kill)
        wait_for(
            lambda: build.poll() is not None or any(event.end for event in read_journal(work / "units.jsonl").values()),
            PATIENCE_SECONDS,
        )
        before = len(assigned())
        wait_for(lambda: build.poll() is not None or len(assigned()) > before, PATIENCE_SECONDS)
        assert build.poll() is None, build.stderr.read()
        *earlier, killed = assigned()
        workers[killed].kill()
        out, err = build.communicate()
        assert build.returncode == 0, err
        for worker in workers.values():
            worker.kill()
        yield SimpleNamespace(
            request=Request(find_profile(str(profiles["thor"])), str(toy), release_wheel=arm_wheel, cutlass="bundled"),
            root=root,
            cluster=folder,
            offer=offer,
            steps_of_the_survivor=[address for address in assigned()[len(earlier) :] if address != killed],
            result=json.loads(out),
            err=err,
            wheel=next((root / "out").glob("*.whl")),
            events=read_journal(work / "units.jsonl"),
            costs=costs.read_text(),
            texts=[path.read_text() for path in (*work.glob("*.log"), *root.glob("*.log"), root / "out/manifest.json")],
            left_running=daemons_in(work / "build"),
        )


def test_the_build_outlives_a_worker_and_passes_gate_2(built):
    assert built.result["ok"]
    assert built.offer.workers == 2
    assert f"Compiling with {min(built.offer.cores, len(built.events))} jobs" in built.err
    counts = re.search(r"(\d+) compile steps ran on workers .*, and (\d+) fell back", built.err)
    assert int(counts[1]) > len(built.events)
    # How many fall back depends on timing: the scheduler tries the dead worker whenever the other is busy.
    assert int(counts[2]) > 0
    assert built.steps_of_the_survivor
    assert all(event.distributed and not event.cached for event in built.events.values())


def test_the_build_leaves_no_daemon_secret_or_false_cost(built):
    assert not built.left_running
    assert built.costs.splitlines() == ["source\tcpu_seconds\tpeak_mib"]
    assert not any(secret in text for secret in secrets_of(built.cluster) for text in (built.err, *built.texts))


@pytest.fixture(scope="module")
def local(built, cache):
    """One library of that build again, in the same folder, without workers."""
    with planning(built.request, Cache(cache.root)) as ready:
        plan = ready.plan.model_copy(update={"targets": ("_moe_C",)})
        run_compile_stage(ready.workspace, plan, ready.costs, ready.supply.rewrite, built.request)
        yield SimpleNamespace(space=ready.workspace, events=read_journal(ready.workspace.journal))


def test_a_local_build_takes_nothing_from_workers_and_gives_the_same_library(built, local):
    [kept] = (event for event in local.events.values() if (local.space.build / event.object).exists())
    assert (kept.unit, kept.distributed, kept.cached) == ("csrc/moe/topk.cu", False, False)
    assert b"../src/csrc/moe/topk.cu\0" in moe_library(built.wheel)
    assert (local.space.installed / "vllm/_moe_C.abi3.so").read_bytes() == moe_library(built.wheel)


def test_a_unit_that_a_local_build_cached_never_leaves_the_machine(local):
    space = local.space
    unit = "csrc/moe/topk.cu"
    (space.build / local.events[unit].object).unlink()
    env = space.environment() | {DISTRIBUTOR: "false"}
    subprocess.run(["ninja", local.events[unit].object], cwd=space.build, env=env, check=True)
    again = read_journal(space.journal)[unit]
    assert (again.cached, again.distributed) == (True, False)


def test_with_every_worker_dead_fall_backs_keep_to_their_jobs_and_get_no_credential(built, local, monkeypatch):
    monkeypatch.setenv("UV_INDEX_PRIVATE_PASSWORD", "hunter2")
    space = local.space
    running = []
    with running_daemon(space, built.cluster, local_jobs=1) as daemon:
        assert "hunter2" not in daemon.distributor.read_text()
        [server] = daemons_in(space.build)
        compilers = []
        for number in range(3):
            (source := daemon.folder / f"{number}.cpp").write_text(f"#include <string>\nstd::string text{number};\n")
            command = [daemon.distributor, space.environment()["CXX"], "-c", source, "-o", source.with_suffix(".o")]
            compilers.append(subprocess.Popen(command, cwd=space.build))
        while any(compiler.poll() is None for compiler in compilers):
            with suppress(psutil.NoSuchProcess):
                running.append(sum(child.name() == "cc1plus" for child in server.children(recursive=True)))
            time.sleep(0.05)
        assert [compiler.returncode for compiler in compilers] == [0, 0, 0]
        assert (daemon.read_statistics().on_workers, daemon.read_statistics().fell_back, max(running)) == (0, 3, 1)
        server.kill()
        with pytest.raises(BuildError, match="daemon stopped"):
            wait_for(daemon.require_alive, PATIENCE_SECONDS)


def test_workers_that_cannot_compile_stop_the_build_before_it_starts(built, local):
    with (
        pytest.raises(BuildError, match=r"workers cannot compile with this toolchain: 0 compile steps"),
        using_workers(local.space, built.cluster, local_jobs=1),
    ):
        pass
