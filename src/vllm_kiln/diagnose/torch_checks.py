"""Whether the installed torch has CUDA, has code for the GPU, and is the one that vLLM asks for."""

import re
from collections.abc import Iterator

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from vllm_kiln.base.findings import Finding, Severity
from vllm_kiln.base.values import Minor
from vllm_kiln.diagnose.system import System
from vllm_kiln.gpus.target import make_pytorch_index_url
from vllm_kiln.host.environment import Environment, read_or_empty
from vllm_kiln.host.torch import ARCH_HEADER, LACKS, judge_torch_codes, read_torch_codes
from vllm_kiln.policy.arch import Arch, Status

# The releases that PyTorch keeps an index for.
_INDEXED = (Minor(12, 6), Minor(12, 8), Minor(13, 0))
_ARCH_DETECTION = "torch/share/cmake/Caffe2/Modules_CUDA_fix/upstream/FindCUDA/select_compute_arch.cmake"
# It is meant for Fermi's 2.1, and also takes the end of 12.1.
_FERMI_REWRITE = 'string(REPLACE "2.1" "2.1(2.0)"'


def _read_vllm_pin(environment: Environment) -> SpecifierSet | None:
    vllm = environment.packages.get("vllm")
    metadata = read_or_empty(vllm.info / "METADATA") if vllm else ""
    match = re.search(r"^Requires-Dist: torch *\(?([=<>~!][^;)\n]+)\)?$", metadata, re.MULTILINE)
    try:
        return SpecifierSet(match[1]) if match else None
    except InvalidSpecifier:
        return None


def _advise_reinstall(system: System, newer: bool = False) -> str:
    """Give the command that reinstalls torch, from an index that has no CPU-only build to fall back on."""
    cuda = max((cuda for cuda in _INDEXED if system.driver is None or cuda <= system.driver), default=_INDEXED[0])
    index = (system.profile and system.profile.platform.torch_index) or make_pytorch_index_url(cuda)
    version = (system.environment.read_torch_fact("__version__") or "").partition("+")[0]
    pin = _read_vllm_pin(system.environment) or (f"=={version}" if version and not newer else "")
    return system.format_uv_install("--reinstall-package", "torch", "--index", index, f"torch{pin}")


def _check_archs(system: System, gpu: Arch, name: str, cuda: Minor) -> Iterator[Finding]:
    header = system.environment.find(ARCH_HEADER)
    if not (codes := read_torch_codes(system.environment)):
        message = f"{name} does not record its archs in its files, so they were not checked."
        remedy = "List them on the GPU: python -c 'import torch; print(torch.cuda.get_arch_list())'"
        yield Finding.note("torch-archs-unknown", message, remedy, (f"no -gencode in {header or ARCH_HEADER}",))
    elif (status := judge_torch_codes(codes, gpu, cuda, system.driver)) in LACKS:
        severity: Severity = "warning" if status == Status.JIT else "error"
        message = f"{name} has {LACKS[status]} for {gpu.sm}."
        evidence = (f"it is built for {' '.join(codes)}", str(header))
        yield Finding.of(severity, "torch-lacks-arch", message, _advise_reinstall(system, newer=True), evidence)


def check_torch(system: System) -> Iterator[Finding]:
    environment = system.environment
    if not (module := environment.find("torch/version.py")):
        severity: Severity = "error" if "vllm" in environment.packages else "note"
        message = "torch is not installed in this environment."
        yield Finding.of(severity, "no-torch", message, _advise_reinstall(system), (str(environment.python),))
        return
    version = environment.read_torch_fact("__version__") or "0"
    name = f"torch {version}"
    cuda = environment.torch_cuda
    evidence = (f"{module}: cuda = {cuda}",)
    if (pin := _read_vllm_pin(environment)) and not pin.contains(version, prereleases=True):
        message = f"vLLM asks for torch{pin}, and {name} is installed."
        files = (str(environment.packages["vllm"].info / "METADATA"), str(module))
        yield Finding.warning("torch-version", message, _advise_reinstall(system), files)
    if cuda is None:
        build = "is built for ROCm" if environment.read_torch_fact("hip") else "is CPU-only"
        message = f"{name} {build}: it cannot use an NVIDIA GPU."
        yield Finding.error("torch-cpu-only", message, _advise_reinstall(system), evidence)
        return
    if system.driver and cuda.major > system.driver.major:
        message = f"{name} needs a driver for CUDA {cuda.major}, and the driver is for CUDA {system.driver}."
        remedy = f"Upgrade the driver, or take a torch and a vLLM for CUDA {system.driver.major}"
        yield Finding.error("torch-too-new", message, f"{remedy}: {_advise_reinstall(system)}", evidence)
    yield from dict.fromkeys(finding for gpu in system.gpus for finding in _check_archs(system, gpu, name, cuda))


def check_arch_detection(system: System) -> Iterator[Finding]:
    """Warn where a stock build is likely to come next. Once vLLM is installed, its kernels themselves are checked."""
    environment = system.environment
    if "vllm" in environment.packages or system.variables.get("TORCH_CUDA_ARCH_LIST") or Arch(12, 1) not in system.gpus:
        return
    if _FERMI_REWRITE in environment.read(_ARCH_DETECTION):
        message = "This torch's CMake takes sm_121 for arch 2.0, so a stock build of vLLM here would lack its kernels."
        remedy = "Build with `vllm-kiln build --profile spark`, or first run: export TORCH_CUDA_ARCH_LIST=12.1a"
        evidence = ("TORCH_CUDA_ARCH_LIST is not set", f"{_ARCH_DETECTION}: {_FERMI_REWRITE}")
        yield Finding.warning("torch-misdetects-arch", message, remedy, evidence)
