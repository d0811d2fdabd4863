"""Which CUDA toolkit wins, and whether it suits the GPU, the driver, torch and the host's compiler."""

import re
from collections.abc import Iterator

from vllm_kiln.base.findings import Finding, Severity, sample
from vllm_kiln.base.values import Minor
from vllm_kiln.diagnose.system import System
from vllm_kiln.host.compiler import find_newest_gcc, has_glibc_clash
from vllm_kiln.host.cuda_packages import MATCHED, STUB, choose_release, list_missing_links, plan_mend, read_releases
from vllm_kiln.host.environment import ask, read_or_empty, summarise_output
from vllm_kiln.host.toolkits import Toolkit, find_pip_home, list_toolkits
from vllm_kiln.policy.arch import Arch
from vllm_kiln.policy.compilers import describe_faults


def _advise_toolkit(system: System) -> str:
    """Say how to get the toolkit that belongs with this torch."""
    if (mend := plan_mend(system.environment, system.gpus)) and mend.list_steps():
        return f"{system.fix_command} && {system.env_command}"
    if system.best and not system.best.is_same(system.toolkit):
        return system.env_command
    return f"Make an environment with a matched toolkit: {system.install_command}"


def _check_choice(system: System) -> Iterator[Finding]:
    winner = system.winner
    found = list_toolkits(system.environment, system.variables)
    listed = tuple(f"{toolkit}{' wins' if toolkit.is_same(winner) else ''}" for toolkit in found)
    if system.own and not system.own.is_same(winner):
        taken = f"will take {winner}" if winner else "will find no toolkit"
        severity: Severity = "note" if winner and winner.is_named else "warning"
        message = f"The environment has its own CUDA toolkit, and the run-time compilers {taken}."
        yield Finding.of(severity, "cuda-not-selected", message, system.env_command, listed)
    elif winner and len(found) > 1:
        message = f"There are {len(found)} CUDA toolkits. The run-time compilers take {winner.home}."
        is_best = winner.is_same(system.best)
        remedy = "Nothing to do: it is the best match for torch." if is_best else _advise_toolkit(system)
        yield Finding.note("cuda-several", message, remedy, listed)


def _check_packages(system: System) -> Iterator[Finding]:
    """Check the environment's own CUDA packages, which `doctor --fix` mends."""
    environment = system.environment
    own = system.own
    if not own or own.home != find_pip_home(environment) or not choose_release(environment):
        return
    # They do no harm while a variable names another toolkit.
    severity: Severity = "error" if own.is_same(system.toolkit) else "warning"
    releases = read_releases(environment)
    versions = tuple(
        f"{name} {environment.packages[name].version}" if name in releases else f"{name} is not installed"
        for name in MATCHED
    )
    if len(set(releases.values())) > 1:
        mixed = " and ".join(map(str, sorted(set(releases.values()))))
        message = (
            f"The CUDA packages are from different releases, {mixed}. "
            "nvcc compiles only with an nvvm and headers of its own release."
        )
        yield Finding.of(severity, "cuda-packages-mixed", message, system.fix_command, versions)
    elif absent := [name for name in MATCHED if name not in releases]:
        message = f"nvcc is installed without {', '.join(absent)}."
        yield Finding.of(severity, "cuda-packages-missing", message, system.fix_command, versions)
    if not (runtime := own.home / "lib64/libcudart.so").exists():
        message = "The CUDA packages have no lib64/libcudart.so, so linking fails with `cannot find -lcudart`."
        yield Finding.of(severity, "no-libcudart", message, system.fix_command, [f"{runtime} does not exist"])
    elif links := list_missing_links(own.home):
        message = "Some CUDA libraries lack the libNAME.so name that the linker looks for."
        evidence = sample(f"{own.home / link} does not exist" for link in links)
        yield Finding.warning("cuda-links", message, system.fix_command, evidence)
    if not (own.home / STUB).exists() and not system.compiler.has_library("libcuda.so"):
        message = "There is no libcuda.so to link against, so linking fails with `cannot find -lcuda`."
        evidence = (f"{own.home / STUB} does not exist", f"{system.compiler} finds none either")
        yield Finding.of(severity, "no-libcuda", message, system.fix_command, evidence)


def _check_layout(system: System, toolkit: Toolkit, cuda: Minor) -> Iterator[Finding]:
    headers = toolkit.header_version
    if headers != cuda:
        message = f"nvcc {cuda} in {toolkit.home} has {f'CUDA {headers}' if headers else 'no'} headers."
        evidence = (str(toolkit), f"{toolkit.find_header('cuda_runtime_api.h')}: {headers or 'missing'}")
        yield Finding.error("cuda-headers", message, _advise_toolkit(system), evidence)
    for name, folders in (("cudart", ("lib64",)), ("cuda", ("lib64", "lib64/stubs"))):
        files = [toolkit.home / folder / f"lib{name}.so" for folder in folders]
        if not any(file.exists() for file in files) and not system.compiler.has_library(f"lib{name}.so"):
            message = f"{toolkit.home} has no lib{name}.so, so linking fails with `cannot find -l{name}`."
            evidence = (str(toolkit), f"{files[-1]} does not exist")
            yield Finding.error(f"no-lib{name}", message, _advise_toolkit(system), evidence)


def _check_version(system: System, toolkit: Toolkit, cuda: Minor) -> Iterator[Finding]:
    def report(id_: str, severity: Severity, problem: str, *evidence: str, remedy: str = "") -> Finding:
        message = f"The CUDA {cuda} toolkit {problem}."
        return Finding.of(severity, id_, message, remedy or _advise_toolkit(system), (str(toolkit), *evidence))

    for gpu in system.gpus:
        known = re.findall(r"compute_\d{2,3}\b", ask([toolkit.nvcc, "--list-gpu-arch"]).stdout)
        if gpu.capability not in {Arch.parse(name).capability for name in known}:
            yield report("toolkit-too-old", "error", f"cannot compile for {gpu.sm}", f"nvcc knows {' '.join(known)}")
        elif gpu.major == 12 and cuda < Minor(12, 9):
            yield report("toolkit-too-old", "warning", f"is older than the 12.9 that FlashInfer wants for {gpu.sm}")
    if faults := describe_faults("nvcc", toolkit.nvcc_version or str(cuda), system.gpus):
        unfixed = "No compiler of CUDA 12.8 or 12.9 has the fix. CUDA 13 has."
        remedy = _advise_toolkit(system) if cuda.major >= 13 else unfixed
        yield Finding.warning("compiler-fault", faults, remedy, (str(toolkit),))
    if (driver := system.driver) and cuda > driver:
        said = f"the driver is for CUDA {driver}"
        if cuda.major > driver.major:
            remedy = f"Upgrade the driver, or use a wheel for CUDA {driver.major}: {system.install_command}"
            yield report("toolkit-too-new", "error", "makes code that the driver does not load", said, remedy=remedy)
        else:
            problem = "is newer than the driver, which loads its SASS and cannot compile its PTX"
            yield report("toolkit-too-new", "note", problem, said, remedy=f"Compile SASS alone: {system.env_command}")
    if (torch := system.environment.torch_cuda) and torch.major != cuda.major:
        yield report("toolkit-not-torchs", "warning", "is of another major than torch's", f"torch has CUDA {torch}")


def _check_compiler(system: System, toolkit: Toolkit, cuda: Minor) -> Iterator[Finding]:
    compiler = system.compiler
    header = toolkit.find_header("crt/host_config.h")
    own_gcc = f"{system.install_command} --own-gcc"
    stated = re.search(r"#if __GNUC__ > (\d+)\s+#error", read_or_empty(header))
    limit = int(stated[1]) if stated else find_newest_gcc(cuda)
    if compiler.gcc and compiler.gcc > limit:
        message = f"nvcc {cuda} accepts GCC up to {limit}, and is given GCC {compiler.gcc}."
        remedy = f"sudo apt install g++-{limit} && export CC=gcc-{limit} CXX=g++-{limit}, or with no root: {own_gcc}"
        evidence = (f"{compiler}: __GNUC__ is {compiler.gcc}", f"{header}: __GNUC__ > {limit} is an error")
        yield Finding.error("gcc-too-new", message, remedy, evidence)
    if has_glibc_clash(compiler.glibc, cuda):
        message = f"The math headers of glibc {compiler.glibc} clash with those of CUDA {cuda}."
        remedy = f"Use a GCC that has older headers of its own: {own_gcc}"
        yield Finding.error("glibc-clash", message, remedy, (f"{compiler}: glibc {compiler.glibc}", str(toolkit)))


def check_toolkit(system: System) -> Iterator[Finding]:
    yield from _check_packages(system)
    yield from _check_choice(system)
    toolkit = system.toolkit
    if toolkit is None or toolkit.version is None:
        evidence = ("CUDA_HOME and CUDA_PATH are unset, nvcc is not on PATH, and /usr/local/cuda does not exist",)
        if toolkit:
            broken = toolkit.nvcc.exists() and summarise_output(ask([toolkit.nvcc, "--version"]))
            evidence = (f"{toolkit.nvcc} ({toolkit.origin}): {broken or 'does not exist'}",)
        severity: Severity = "error" if toolkit or "flashinfer-python" in system.environment.packages else "warning"
        message = "The run-time compilers find no working nvcc, so FlashInfer's kernels fail or are left out."
        yield Finding.of(severity, "no-nvcc", message, _advise_toolkit(system), evidence)
        return
    # The environment's packages have a check of their own, which knows them by name.
    packages = find_pip_home(system.environment) if choose_release(system.environment) else None
    if not packages or packages.resolve() != toolkit.home.resolve():
        yield from _check_layout(system, toolkit, toolkit.version)
    yield from _check_version(system, toolkit, toolkit.version)
    yield from _check_compiler(system, toolkit, toolkit.version)
