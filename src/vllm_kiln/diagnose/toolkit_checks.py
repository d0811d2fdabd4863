"""Which CUDA toolkit wins, and whether it suits the GPU, the driver, torch and the host's compiler."""

import re
from collections.abc import Iterator

from vllm_kiln.base.findings import Finding, Severity
from vllm_kiln.base.values import Minor
from vllm_kiln.diagnose.case import Case
from vllm_kiln.host.compiler import glibc_clashes, newest_gcc
from vllm_kiln.host.cuda_packages import plan_mend, wanted_release
from vllm_kiln.host.environment import ask, first_line, text_of
from vllm_kiln.host.toolkits import Toolkit, best_toolkit, every_toolkit, pip_home
from vllm_kiln.policy.arch import Arch
from vllm_kiln.policy.compilers import describe_faults


def _replace(case: Case) -> str:
    """How to get the toolkit that belongs with this torch."""
    mend, best = plan_mend(case.environment, case.gpus), best_toolkit(case.environment, case.variables)
    if mend and mend.steps():
        return f"{case.fix_command} && {case.env_command}"
    if best and not best.same(case.toolkit):
        return case.env_command
    return f"Make an environment with a matched toolkit: {case.install_command()}"


def _choice_findings(case: Case) -> Iterator[Finding]:
    winner, own = case.winner, case.own
    found = every_toolkit(case.environment, case.variables)
    listed = tuple(f"{it}{' wins' if it.same(winner) else ''}" for it in found)
    if own and not own.same(winner):
        taken = f"will take {winner}" if winner else "will find no toolkit"
        severity: Severity = "note" if winner and winner.named else "warning"
        message = f"The environment has its own CUDA toolkit, and the run-time compilers {taken}."
        yield Finding.of(severity, "cuda-not-selected", message, case.env_command, listed)
    elif winner and len(found) > 1:
        right = winner.same(best_toolkit(case.environment, case.variables))
        message = f"There are {len(found)} CUDA toolkits. The run-time compilers take {winner.home}."
        remedy = "Nothing to do: it is the best match for torch." if right else _replace(case)
        yield Finding.note("cuda-several", message, remedy, listed)


def _layout_findings(case: Case, toolkit: Toolkit, cuda: Minor) -> Iterator[Finding]:
    headers = toolkit.header_version
    if headers != cuda:
        message = f"nvcc {cuda} in {toolkit.home} has {f'CUDA {headers}' if headers else 'no'} headers."
        evidence = (str(toolkit), f"{toolkit.header('cuda_runtime_api.h')}: {headers or 'missing'}")
        yield Finding.error("cuda-headers", message, _replace(case), evidence)
    for name, folders in (("cudart", ("lib64",)), ("cuda", ("lib64", "lib64/stubs"))):
        files = [toolkit.home / folder / f"lib{name}.so" for folder in folders]
        if not any(file.exists() for file in files) and not case.compiler.finds(f"lib{name}.so"):
            message = f"{toolkit.home} has no lib{name}.so, so linking fails with `cannot find -l{name}`."
            yield Finding.error(f"no-lib{name}", message, _replace(case), (str(toolkit), f"{files[-1]} does not exist"))


def _version_findings(case: Case, toolkit: Toolkit, cuda: Minor) -> Iterator[Finding]:
    def finding(id_: str, severity: Severity, problem: str, *evidence: str, remedy: str = "") -> Finding:
        message, remedy = f"The CUDA {cuda} toolkit {problem}.", remedy or _replace(case)
        return Finding.of(severity, id_, message, remedy, (str(toolkit), *evidence))

    for gpu in case.gpus:
        known = re.findall(r"compute_\d{2,3}\b", ask([toolkit.nvcc, "--list-gpu-arch"]).stdout)
        if gpu.capability not in {Arch.parse(name).capability for name in known}:
            yield finding("toolkit-too-old", "error", f"cannot compile for {gpu.sm}", f"nvcc knows {' '.join(known)}")
        elif gpu.major == 12 and cuda < Minor(12, 9):
            yield finding("toolkit-too-old", "warning", f"is older than the 12.9 that FlashInfer wants for {gpu.sm}")
    if faults := describe_faults("nvcc", toolkit.nvcc_version or str(cuda), case.gpus):
        remedy = _replace(case) if cuda.major >= 13 else "No compiler of CUDA 12.8 or 12.9 has the fix. CUDA 13 has."
        yield Finding.warning("compiler-fault", faults, remedy, (str(toolkit),))
    if (driver := case.driver) and cuda > driver:
        said = f"the driver is for CUDA {driver}"
        if cuda.major > driver.major:
            remedy = f"Upgrade the driver, or use a wheel for CUDA {driver.major}: {case.install_command()}"
            yield finding("toolkit-too-new", "error", "makes code that the driver does not load", said, remedy=remedy)
        else:
            problem = "is newer than the driver, which loads its SASS and cannot compile its PTX"
            yield finding("toolkit-too-new", "note", problem, said, remedy=f"Compile SASS alone: {case.env_command}")
    if (torch := case.environment.torch_cuda) and torch.major != cuda.major:
        yield finding("toolkit-not-torchs", "warning", "is of another major than torch's", f"torch has CUDA {torch}")


def _compiler_findings(case: Case, toolkit: Toolkit, cuda: Minor) -> Iterator[Finding]:
    compiler, header = case.compiler, toolkit.header("crt/host_config.h")
    own_gcc = case.install_command("--own-gcc")
    stated = re.search(r"#if __GNUC__ > (\d+)\s+#error", text_of(header))
    limit = int(stated[1]) if stated else newest_gcc(cuda)
    if compiler.gcc and compiler.gcc > limit:
        message = f"nvcc {cuda} accepts GCC up to {limit}, and is given GCC {compiler.gcc}."
        remedy = f"sudo apt install g++-{limit} && export CC=gcc-{limit} CXX=g++-{limit}, or with no root: {own_gcc}"
        evidence = (f"{compiler}: __GNUC__ is {compiler.gcc}", f"{header}: __GNUC__ > {limit} is an error")
        yield Finding.error("gcc-too-new", message, remedy, evidence)
    if glibc_clashes(compiler.glibc, cuda):
        message = f"The math headers of glibc {compiler.glibc} clash with those of CUDA {cuda}."
        remedy = f"Use a GCC that has older headers of its own: {own_gcc}"
        yield Finding.error("glibc-clash", message, remedy, (f"{compiler}: glibc {compiler.glibc}", str(toolkit)))


def toolkit_findings(case: Case) -> Iterator[Finding]:
    yield from _choice_findings(case)
    toolkit = case.toolkit
    if toolkit is None or toolkit.version is None:
        evidence = ("CUDA_HOME and CUDA_PATH are unset, nvcc is not on PATH, and /usr/local/cuda does not exist",)
        if toolkit:
            broken = toolkit.nvcc.exists() and first_line(ask([toolkit.nvcc, "--version"]))
            evidence = (f"{toolkit.nvcc} ({toolkit.origin}): {broken or 'does not exist'}",)
        severity: Severity = "error" if toolkit or "flashinfer-python" in case.environment.packages else "warning"
        message = "The run-time compilers find no working nvcc, so FlashInfer's kernels fail or are left out."
        yield Finding.of(severity, "no-nvcc", message, _replace(case), evidence)
        return
    # The environment's packages have a check of their own, which knows them by name.
    packages = pip_home(case.environment) if wanted_release(case.environment) else None
    if not packages or packages.resolve() != toolkit.home.resolve():
        yield from _layout_findings(case, toolkit, toolkit.version)
    yield from _version_findings(case, toolkit, toolkit.version)
    yield from _compiler_findings(case, toolkit, toolkit.version)
