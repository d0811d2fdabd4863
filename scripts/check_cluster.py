"""Real vLLM units for Thor on a real cluster: `check_cluster.py [--cache-dir DIR]`, as root.

It plans the Thor build, starts a scheduler and two workers on loopback, has ninja compile some cheap units through
them, and kills one worker midway. Then it reads each object's kernels, and compares two with a local compile.
"""

import argparse
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from vllm_kiln.base.files import hash_file
from vllm_kiln.base.process import run, supervise
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.cache.store import Cache
from vllm_kiln.cli.output import reporting
from vllm_kiln.distribute.config import Address, Cluster, write_cluster
from vllm_kiln.distribute.trial import using_workers
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.kernels.cubin import read_cubin_kernels
from vllm_kiln.kernels.elf import read_library
from vllm_kiln.pipeline.planning import planning
from vllm_kiln.pipeline.request import Request
from vllm_kiln.pipeline.workspace.folder import Workspace
from vllm_kiln.pipeline.workspace.journal import read_journal
from vllm_kiln.pipeline.workspace.launcher import DISTRIBUTOR

# The end of each unit's path, and a kernel that its source defines.
UNITS = {
    "marlin/gptq_marlin_repack.cu": "gptq_marlin_repack_kernel",
    "marlin/awq_marlin_repack.cu": "awq_marlin_repack_kernel",
    "awq/gemm_kernels.cu": "dequantize_weights",
    "fp4/nvfp4_quant_kernels.cu": "cvt_fp16_to_fp4",
    "cutlass/moe/moe_data.cu": "compute_expert_offsets",
    "attention/merge_attn_states.cu": "merge_attn_states_kernel",
    "pos_encoding_kernels.cu": "rotary_embedding_kernel",
    "ngram_embedding_kernels.cu": "ComputeNGramIds",
    "nvfp4_ds_mla_cache_kernels.cu": "nvfp4",
    "gdn/fused_gdn_decode_16bit_kernel.cu": "gdn_decode",
    "moe/moe_wna16.cu": "moe_wna16_gemm_kernel",
}
COMPARED = ("marlin/gptq_marlin_repack.cu", "pos_encoding_kernels.cu")
JOBS = 3


def start_cluster(stack: ExitStack, folder: Path, cache: Cache) -> subprocess.Popen[bytes]:
    """Start a scheduler and two workers, and give the last worker's process."""
    with ExitStack() as held:
        ports = [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(3)]
    scheduler, *workers = (Address.parse(f"127.0.0.1:{port}") for port in ports)
    write_cluster(folder, cluster := Cluster(scheduler=scheduler, workers=tuple(workers), worker_memory_mib=8192))
    for name in cluster.members():
        log = folder / f"{name}.log"
        command = [sys.executable, "-m", "vllm_kiln", "cluster", str(folder), "--start", name]
        member = subprocess.Popen([*command, f"--cache-dir={cache.root}"], stderr=stack.enter_context(log.open("w")))
        stack.callback(member.wait)
        stack.callback(member.kill)
        while not re.search("Scheduler listening|connected to scheduler", log.read_text()):
            if member.poll() is not None:
                sys.exit(log.read_text())
            time.sleep(0.2)
    return member


def find_objects(space: Workspace) -> dict[str, str]:
    listed = re.findall(r"^build (\S+\.o): ", (space.build / "build.ninja").read_text(), re.MULTILINE)
    return {unit: next(name for name in listed if name.endswith(f"/{unit}.o")) for unit in UNITS}


def compile_on_workers(space: Workspace, objects: list[str], folder: Path, worker: subprocess.Popen[bytes]) -> bool:
    started = time.time()

    def kill_midway() -> None:
        done = sum(event.status == 0 for event in read_journal(space.journal, started).values())
        if done >= len(objects) // 2 and worker.poll() is None:
            worker.kill()
            get_reporter().step(f"Killed a worker after {done} of {len(objects)} units")

    with using_workers(space, folder, JOBS) as daemon, space.log.open("ab") as log:
        # RECACHE, so that an earlier run's objects are not taken from ccache.
        env = space.environment() | {DISTRIBUTOR: str(daemon.distributor), "CCACHE_RECACHE": "1"}
        if supervise(["ninja", f"-j{JOBS}", *objects], log, log, env, space.build, kill_midway):
            sys.exit(f"ninja failed; see {space.log}")
        statistics = daemon.read_statistics()
    # A unit has four steps, so this many prove that ten units' worth ran on the workers.
    return len(statistics.dist_compiles) == 2 and statistics.on_workers >= 4 * 10 and worker.poll() is not None


def has_its_kernels(unit: str, path: Path) -> bool:
    made = read_library(unit, path)
    images = [image for container in made.containers for image in container.images]
    with path.open("rb") as stream:
        cubins = [image.code(stream) for image in images if image.kind == "cubin"]
    kernels = [name for cubin in cubins for name, _ in read_cubin_kernels(cubin)]
    named = sum(UNITS[unit] in name for name in kernels)
    found = sorted({f"{image.kind} {image.arch.sm}" for image in images})
    print(f"{unit}: {made.cpu}, {', '.join(found)}, {len(kernels)} kernels, {named} with {UNITS[unit]}")
    return made.cpu == "aarch64" and found in (["cubin sm_110"], ["cubin sm_110f"]) and named > 0


def link_and_hash(space: Workspace, objects: list[str], library: Path) -> str:
    env = space.environment()
    run([env["CXX"], "-shared", "-s", *objects, "-o", library], "Linking failed", "", env, space.build)
    return hash_file(library)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache-dir", type=Path)
    with reporting(), ExitStack() as stack:
        cache = Cache.at(parser.parse_args().cache_dir)
        request = Request(find_profile("thor"), cutlass="bundled", skip_patches=("merge-small-units",))
        space = stack.enter_context(planning(request, cache)).workspace
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        objects = find_objects(space)
        for name in objects.values():
            (space.build / name).unlink(missing_ok=True)
        worker = start_cluster(stack, scratch / "cluster", cache)
        checks = {"ran on both workers": compile_on_workers(space, [*objects.values()], scratch / "cluster", worker)}
        sound = [has_its_kernels(unit, space.build / name) for unit, name in objects.items()]
        checks["hold their kernels as sm_110 SASS, and nothing else"] = all(sound)
        compared = [objects[unit] for unit in COMPARED]
        distributed = link_and_hash(space, compared, scratch / "units.so")
        for name in compared:
            (space.build / name).unlink()
        run(["ninja", *compared], "The local compile failed", "", space.environment(), space.build)
        local = link_and_hash(space, compared, scratch / "units.so")
        checks[f"link to the same bytes as local ones ({len(compared)} compared)"] = local == distributed
    for claim, held in checks.items():
        print(f"{'ok' if held else 'FAILED'}: the units {claim}")
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
