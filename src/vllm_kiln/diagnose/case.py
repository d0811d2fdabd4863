"""What `doctor` examines, and the commands that its findings offer."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from vllm_kiln.base.values import Minor
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.host.compiler import HostCompiler, host_compiler
from vllm_kiln.host.environment import Environment, quote
from vllm_kiln.host.gpu import Hardware, choose_driver
from vllm_kiln.host.toolkits import Toolkit, own_toolkit, winning_toolkit
from vllm_kiln.policy.arch import Arch


@dataclass(frozen=True)
class Case:
    environment: Environment
    hardware: Hardware
    variables: Mapping[str, str]
    profile: Profile | None
    # As the user would type it, where the environment does not record it.
    profile_option: str | None = None

    @property
    def gpu(self) -> Arch | None:
        return self.profile.gpu if self.profile else next((gpu.arch for gpu in self.hardware.gpus), None)

    @property
    def gpus(self) -> list[Arch]:
        """All that the profile is for."""
        return self.profile.gpus if self.profile else [self.gpu] if self.gpu else []

    @property
    def present(self) -> bool:
        """Whether a GPU in question is in this machine."""
        return self.hardware.has(self.profile) if self.profile else bool(self.hardware.gpus)

    @property
    def driver(self) -> Minor | None:
        if self.profile:
            return choose_driver(self.profile, hardware=self.hardware)
        return self.hardware.driver_cuda if self.present else None

    @cached_property
    def compiler(self) -> HostCompiler:
        return host_compiler(self.variables)

    @cached_property
    def winner(self) -> Toolkit | None:
        return winning_toolkit(self.variables)

    @cached_property
    def own(self) -> Toolkit | None:
        return own_toolkit(self.environment)

    @property
    def toolkit(self) -> Toolkit | None:
        """The one meant for this environment: that which a variable names, else its own, else the winner."""
        return self.winner if self.winner and self.winner.named else self.own or self.winner

    def _profile_flag(self) -> str:
        return f" --profile {quote(self.profile_option)}" if self.profile_option else ""

    @property
    def fix_command(self) -> str:
        return f"vllm-kiln doctor --python {quote(self.environment.python)}{self._profile_flag()} --fix"

    @property
    def env_command(self) -> str:
        profile = self._profile_flag() if self.profile else " --profile PROFILE"
        return f'eval "$(vllm-kiln env --python {quote(self.environment.python)}{profile})"'

    def install_command(self, *options: str) -> str:
        profile = quote(self.profile_option or "auto")
        return " ".join([f"vllm-kiln install WHEEL --venv NEW_FOLDER --profile {profile}", *options])

    def uv_install(self, *arguments: str) -> str:
        return " ".join(["uv pip install --python", *map(quote, (self.environment.python, *arguments))])
