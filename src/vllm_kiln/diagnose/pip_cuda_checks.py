"""The environment's own CUDA packages: what `doctor --fix` mends."""

from collections.abc import Iterator

from vllm_kiln.base.findings import Finding, Severity, sample
from vllm_kiln.diagnose.case import Case
from vllm_kiln.host.cuda_packages import MATCHED, STUB, missing_links, package_releases, wanted_release
from vllm_kiln.host.toolkits import pip_home


def pip_cuda_findings(case: Case) -> Iterator[Finding]:
    environment, own = case.environment, case.own
    cuda = wanted_release(environment)
    if not own or own.home != pip_home(environment) or cuda is None:
        return
    # They do no harm while a variable names another toolkit.
    severity: Severity = "error" if own.same(case.toolkit) else "warning"
    releases = package_releases(environment)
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
        yield Finding.of(severity, "cuda-packages-mixed", message, case.fix_command, versions)
    elif absent := [name for name in MATCHED if name not in releases]:
        message = f"nvcc is installed without {', '.join(absent)}."
        yield Finding.of(severity, "cuda-packages-missing", message, case.fix_command, versions)
    links = [str(own.home / name) for name in missing_links(own.home)]
    if not (runtime := own.home / "lib64/libcudart.so").exists():
        message = "The CUDA packages have no lib64/libcudart.so, so linking fails with `cannot find -lcudart`."
        yield Finding.of(severity, "no-libcudart", message, case.fix_command, [f"{runtime} does not exist"])
    elif links:
        message = "Some CUDA libraries lack the libNAME.so name that the linker looks for."
        evidence = sample(f"{link} does not exist" for link in links)
        yield Finding.warning("cuda-links", message, case.fix_command, evidence)
    if not (own.home / STUB).exists() and not case.compiler.finds("libcuda.so"):
        message = "There is no libcuda.so to link against, so linking fails with `cannot find -lcuda`."
        evidence = (f"{own.home / STUB} does not exist", f"{case.compiler} finds none either")
        yield Finding.of(severity, "no-libcuda", message, case.fix_command, evidence)
