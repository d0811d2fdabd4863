"""From a profile and options to versions, arch sets and environment. Pure and instant."""

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.values import Frozen, Minor, MinorField
from vllm_kiln.gpus.profile import ArchSets, Profile
from vllm_kiln.policy.manylinux import GLIBC
from vllm_kiln.policy.releases import find_release, parse_release

ARCH_SETS = ("cutlass", "fa2", "fa3", "marlin")
VERSION_VARIABLE = "VLLM_VERSION_OVERRIDE"


class Target(Frozen):
    profile: Profile
    vllm: str
    cuda: MinorField
    python: MinorField

    @property
    def members(self) -> tuple["Target", ...]:
        return tuple(self.model_copy(update={"profile": member}) for member in self.profile.members)

    @property
    def archs(self) -> ArchSets:
        """With several GPUs, each list has the archs of all, and `core` is the oldest's."""
        each = [choose_arch_sets(member, self.cuda) for member in self.profile.members]
        lists = {name: tuple(arch for sets in each for arch in sets.named(name)) for name in ARCH_SETS}
        return each[0].model_copy(update=lists)

    @property
    def torch_cuda_arch_list(self) -> str:
        return ";".join(str(member.archs.core) for member in self.members)

    @property
    def wheel_version(self) -> str:
        public = Version(self.vllm).public
        return str(Version(f"{public}+{self.profile.version_label}.cu{self.cuda.major}{self.cuda.minor}"))

    @property
    def platform_tag(self) -> str:
        return f"manylinux_{GLIBC.major}_{GLIBC.minor}_{self.profile.cpu}"

    def environment(self) -> dict[str, str]:
        """Give the variables that vLLM's build, and our patches to it, read."""
        # The patch `several-gpus` finds each GPU's lists by its core arch.
        each = [member.archs for member in self.members if self.profile.combines]
        by_ending = {"": self.archs} | {archs.core.sm.removeprefix("sm"): archs for archs in each}
        return {
            "TORCH_CUDA_ARCH_LIST": self.torch_cuda_arch_list,
            **{
                f"KILN_{name.upper()}_ARCHS{ending}": ";".join(map(str, archs.named(name)))
                for ending, archs in by_ending.items()
                for name in ARCH_SETS
            },
            "VLLM_TARGET_DEVICE": "cuda",
            VERSION_VARIABLE: self.wheel_version,
            "VLLM_DISABLE_SCCACHE": "1",
            "NVCC_THREADS": "1",
        }


def choose_arch_sets(profile: Profile, cuda: Minor) -> ArchSets:
    usable = [sets for sets in profile.archs if sets.since_cuda <= cuda]
    if not usable:
        oldest = min(sets.since_cuda for sets in profile.archs)
        raise InputError(
            f"CUDA {cuda} cannot compile for {profile.name} ({profile.gpu.sm}), which needs CUDA {oldest} or newer.",
            f"Choose CUDA {profile.platform.driver_cuda} with --cuda or --cuda-home, "
            "or leave them out and choose a recent --vllm.",
        )
    return max(usable, key=lambda sets: sets.since_cuda)


def require_python(vllm: str, specifier: str, python: Minor) -> None:
    if not SpecifierSet(specifier).contains(str(python)):
        raise InputError(
            f"vLLM {vllm} needs Python {specifier}, not {python}.",
            "Choose another Python with --python, or another release with --vllm.",
        )


def resolve(
    profile: Profile, vllm: str | None = None, cuda: Minor | None = None, python: Minor | None = None
) -> Target:
    version = parse_release(vllm or profile.vllm)
    release = find_release(version)
    if gpu := next((gpu for gpu in profile.gpus if gpu in release.unknown_gpus), None):
        raise InputError(
            f"vLLM {version} cannot be built for {profile.name}: its list of supported archs lacks {gpu}, "
            f"so it would go on with no arch at all and compile no {gpu.sm} kernel.",
            f"Choose a newer release with --vllm, such as {profile.vllm}.",
        )
    platform = profile.platform
    target = Target(
        profile=profile, vllm=str(version), cuda=cuda or platform.cuda or release.cuda, python=python or platform.python
    )
    for member in profile.members:
        choose_arch_sets(member, target.cuda)  # It refuses a CUDA that is too old.
    require_python(target.vllm, release.python, target.python)
    if target.cuda.major > platform.driver_cuda.major:
        raise InputError(
            f"Code from CUDA {target.cuda} does not load with {profile.name}'s CUDA {platform.driver_cuda} driver.",
            f"Choose CUDA {platform.driver_cuda} with --cuda, or with --cuda-home and --python, "
            "or choose the profile of a newer platform.",
        )
    return target


def make_pytorch_index_url(cuda: Minor) -> str:
    return f"https://download.pytorch.org/whl/cu{cuda.major}{cuda.minor}"
