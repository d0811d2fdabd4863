"""What `doctor` examines, and the commands that its findings offer."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from vllm_kiln.base.values import Minor
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.host.compiler import HostCompiler, probe_compiler
from vllm_kiln.host.environment import Environment, quote
from vllm_kiln.host.gpu import Hardware
from vllm_kiln.host.toolkits import Toolkit, choose_toolkit, find_own_toolkit, search_toolkits
from vllm_kiln.policy.arch import Arch


@dataclass(frozen=True)
class System:
    environment: Environment
    hardware: Hardware
    variables: Mapping[str, str]
    profile: Profile | None
    # As the user would type it, where the environment does not record it.
    profile_option: str | None = None

    @property
    def gpus(self) -> list[Arch]:
        """These are the profile's GPUs, or else the machine's first."""
        return self.profile.gpus if self.profile else [gpu.arch for gpu in self.hardware.gpus[:1]]

    @property
    def driver(self) -> Minor | None:
        if self.profile:
            measured = self.hardware.driver_cuda if self.hardware.may_have_gpu_for(self.profile) else None
            return measured or self.profile.platform.driver_cuda
        return self.hardware.driver_cuda if self.hardware.gpus else None

    @cached_property
    def compiler(self) -> HostCompiler:
        return probe_compiler(self.variables)

    @cached_property
    def winner(self) -> Toolkit | None:
        return next(iter(search_toolkits(self.variables)), None)

    @cached_property
    def own(self) -> Toolkit | None:
        return find_own_toolkit(self.environment)

    @cached_property
    def best(self) -> Toolkit | None:
        return choose_toolkit(self.environment, self.variables)

    @property
    def toolkit(self) -> Toolkit | None:
        """This is the one meant for the environment: that which a variable names, else its own, else the winner."""
        return self.winner if self.winner and self.winner.is_named else self.own or self.winner

    @property
    def _profile_flag(self) -> str:
        return f" --profile {quote(self.profile_option)}" if self.profile_option else ""

    @property
    def fix_command(self) -> str:
        return f"vllm-kiln doctor --python {quote(self.environment.python)}{self._profile_flag} --fix"

    @property
    def env_command(self) -> str:
        profile = self._profile_flag if self.profile else " --profile PROFILE"
        return f'eval "$(vllm-kiln env --python {quote(self.environment.python)}{profile})"'

    @property
    def install_command(self) -> str:
        return f"vllm-kiln install WHEEL --venv NEW_FOLDER --profile {quote(self.profile_option or 'auto')}"

    def format_uv_install(self, *arguments: str) -> str:
        return " ".join(["uv pip install --python", *map(quote, (self.environment.python, *arguments))])
