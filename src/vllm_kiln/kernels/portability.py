"""Whether libraries keep the promise of the wheel's manylinux tag."""

import re
from collections.abc import Iterator, Sequence

from vllm_kiln.base.findings import Finding, sample
from vllm_kiln.kernels.elf import Library
from vllm_kiln.kernels.linkage import check_symbol_versions
from vllm_kiln.policy.manylinux import read_our_policy

REBUILD_REMEDY = "Delete the work folder and build again. If that does not help, please report it with the log."
# The loader, and what torch, its CUDA packages and the driver bring.
_PROVIDED = re.compile(
    r"ld-linux[\w-]*\.so\.\d|lib(torch(_(cpu|cuda|python))?|c10(_cuda)?)\.so|lib(cuda|cudart|cublas(Lt)?|cudnn|cufft"
    r"|cufile|cupti|curand|cusolver|cusparse(Lt)?|nccl|nvJitLink|nvrtc|nvshmem_host|nvToolsExt|nvidia-ml)\.so\.[\d.]+"
)


def check_portability(libraries: Sequence[Library]) -> Iterator[Finding]:
    policy = read_our_policy()
    yield from check_symbol_versions(libraries, policy.versions, "the wheel's platform tag")
    rpaths = ((library.name, path) for library in libraries for path in library.rpath)
    if paths := sample(f"{name}: {path}" for name, path in rpaths if not path.startswith("$ORIGIN")):
        yield Finding.error("rpath", "A library's RPATH names a folder of the build machine.", REBUILD_REMEDY, paths)
    needs = ((library.name, name) for library in libraries for name in library.needed if name not in policy.libraries)
    if foreign := sample(f"{name}: {soname}" for name, soname in needs if not _PROVIDED.fullmatch(soname)):
        message = "A library needs one that the target may not have."
        yield Finding.error("foreign-dependency", message, REBUILD_REMEDY, foreign)
