"""One tiny unit through the workers, which fails wherever they would fail the long build."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vllm_kiln.base.errors import BuildError
from vllm_kiln.base.process import read_tail, run
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.distribute.daemon import BuildFolder, Daemon, Statistics, running_daemon
from vllm_kiln.kernels.elf import read_library

_SOURCE = "__global__ void trial(float* x) { x[threadIdx.x] = rsqrtf(x[0]); }\n"


def _try_workers(daemon: Daemon) -> None:
    space = daemon.space
    arch = space.target.archs.core
    env = space.environment()
    (source := daemon.folder / "trial.cu").write_text(_SOURCE)
    output = source.with_suffix(".o")
    nvcc = [f"{env['CUDA_HOME']}/bin/nvcc", "-ccbin", env["NVCC_CCBIN"], arch.gencode]
    failure = "The workers cannot compile with this toolchain"
    remedy = f"Read what the workers print, and {daemon.log}; or build without --distribute."
    get_reporter().step("Trying the workers with one small unit; the first time, they are sent the compilers")

    def compile_once() -> Statistics:
        run([daemon.distributor, *nvcc, "-c", source, "-o", output], failure, remedy, cwd=space.build)
        counted = daemon.read_statistics()
        daemon.zero_statistics()
        return counted

    statistics = compile_once()
    if statistics.on_workers and statistics.fell_back:
        # The scheduler learns that a worker has just died from the first step that fails on it.
        statistics = compile_once()
    if statistics.fell_back or not statistics.on_workers:
        raise BuildError(f"{failure}: {statistics}.\n{read_tail(daemon.log, 3)}", remedy)
    made = read_library("the trial unit", output)
    found = (made.cpu, [image.arch for container in made.containers for image in container.images])
    if found != (space.target.profile.cpu, [arch]):
        raise BuildError(f"Asked for {space.target.profile.cpu} and {arch.sm}, the workers made {found}.", remedy)


@contextmanager
def using_workers(space: BuildFolder, cluster: Path, local_jobs: int) -> Iterator[Daemon]:
    """Run a daemon whose workers have passed the trial. At the end, say where the block's compiles ran."""
    with running_daemon(space, cluster, local_jobs) as daemon:
        _try_workers(daemon)
        yield daemon
        statistics = daemon.read_statistics()
        get_reporter().step(str(statistics))
        if statistics.dist_errors:
            get_reporter().warn(f"Why steps fell back is in {daemon.log}")
