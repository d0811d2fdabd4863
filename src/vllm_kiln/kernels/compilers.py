"""Which compilers made a subject's machine code, and whether one of them is known to make wrong code."""

from collections import Counter
from collections.abc import Iterator, Sequence

from vllm_kiln.base.findings import Finding
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.kernels.coverage import Kernel
from vllm_kiln.policy.compilers import describe_faults


def count_by_compiler(kernels: Sequence[Kernel]) -> dict[str, int]:
    return dict(Counter(kernel.compiler for kernel in kernels if kernel.compiler).most_common())


def check_compilers(kernels: Sequence[Kernel], profile: Profile, build: str) -> Iterator[Finding]:
    for version, count in count_by_compiler(kernels).items():
        if faults := describe_faults("ptxas", version, [profile.gpu]):
            families = sorted({kernel.family for kernel in kernels if kernel.compiler == version})
            message = f"{faults} It made {count} kernels. None of vLLM's has been shown to trigger a fault."
            evidence = (", ".join(families),)
            # A build takes these from upstream as they are, so by default it can do nothing about them.
            if all(profile.catalogue[name].external for name in families):
                yield Finding.note("compiler-fault", message, f"To compile them: {build} --externals source", evidence)
            else:
                yield Finding.warning("compiler-fault", message, f"For a compiler without them: {build}", evidence)
