"""The GPU in this machine, and the profile that fits it."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import psutil

from vllm_kiln.base.documents import parse_minor
from vllm_kiln.base.errors import InputError
from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.base.values import Minor
from vllm_kiln.gpus.combining import combine_profiles
from vllm_kiln.gpus.matching import find_profile, fit_profile
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.host.driver import Gpu, ask_driver, keep_visible
from vllm_kiln.host.wsl import Release, ask_wsl_release, parse_release
from vllm_kiln.policy.arch import Arch

_TEGRA = {
    "tegra194": ("Jetson Xavier", "7.2"),
    "tegra234": ("Jetson Orin", "8.7"),
    "tegra264": ("Jetson Thor", "11.0"),
}
# The first Jetson Linux release of each JetPack, and the CUDA of its driver.
_JETPACKS = (
    ((35, 1, 0), "5", "11.4"),
    ((36, 2, 0), "6.0", "12.2"),
    ((36, 4, 0), "6.1", "12.6"),
    ((36, 4, 3), "6.2", "12.6"),
    ((38, 2, 0), "7.0", "13.0"),
    ((38, 4, 0), "7.1", "13.0"),
    ((39, 2, 0), "7.2", "13.2"),
)


@dataclass(frozen=True)
class Hardware:
    cpu: str
    # The visible ones, or all if all are hidden: the machine may still be the one to build for.
    gpus: tuple[Gpu, ...]
    visible: tuple[Gpu, ...]
    driver_cuda: Minor | None
    jetpack: str | None
    spark: bool
    wsl: bool
    # Why the driver named no GPU.
    trouble: str
    # There is a driver, which was too slow to name its GPUs, or crashed.
    is_silent: bool
    kernel: Release = ()
    wsl_release: Release = ()

    def has_gpu_for(self, profile: Profile) -> bool:
        return any(profile.find_member(gpu.arch) for gpu in self.gpus)

    def may_have_gpu_for(self, profile: Profile) -> bool:
        return self.has_gpu_for(profile) or (self.is_silent and profile.cpu == self.cpu)

    def describe(self) -> str:
        system = f"JetPack {self.jetpack}" if self.jetpack else "DGX Spark" if self.spark else "Linux"
        driver = f", with a driver for CUDA {self.driver_cuda}" if self.driver_cuda else ""
        gpus = " and ".join(dict.fromkeys(map(str, self.gpus))) or "No GPU"
        return f"{gpus} on {self.cpu} {'WSL2' if self.wsl else system}{driver}"


def _read_if_allowed(path: Path) -> str:
    return path.read_text(errors="replace") if os.access(path, os.R_OK) else ""


def list_visible_gpus(profile: Profile, hardware: Hardware) -> tuple[Gpu, ...]:
    """List the GPUs of this profile that vLLM will see, in CUDA's order. A memory of 0 is not known."""
    gpus = tuple(gpu for gpu in hardware.visible if profile.find_member(gpu.arch))
    if not profile.platform.shared_memory:
        return gpus
    # WSL2 gives Linux only a part of the memory, so there the driver knows better.
    total = {"memory_gib": psutil.virtual_memory().total / (1 << 30)}
    return tuple(gpu if hardware.wsl and gpu.memory_gib else gpu.model_copy(update=total) for gpu in gpus)


def choose_driver(profile: Profile, asked: str | None = None, hardware: Hardware | None = None) -> Minor:
    """Take the CUDA that the user gave, or that of the `hardware` if it has this GPU, or else the platform's."""
    if given := parse_minor("--driver-cuda", asked):
        return given
    if not hardware or not hardware.may_have_gpu_for(profile):
        return profile.platform.driver_cuda
    if hardware.is_silent and not hardware.driver_cuda:
        remedy = "Run the command again, or give the CUDA version that `nvidia-smi` shows with --driver-cuda."
        raise InputError(f"The driver's version is not known: {hardware.trouble}.", remedy)
    return hardware.driver_cuda or profile.platform.driver_cuda


def _read_jetpack(root: Path) -> tuple[str | None, Minor | None]:
    text = _read_if_allowed(root / "etc/nv_tegra_release")
    match = re.search(r"R(\d+) \(release\), REVISION: (\d+)(?:\.(\d+))?", text)
    release = tuple(int(number or 0) for number in match.groups()) if match else ()
    known = [(name, Minor.parse(cuda)) for first, name, cuda in _JETPACKS if first <= release]
    return known[-1] if known else (None, None)


def detect_hardware(root: Path = Path("/"), cpu: str | None = None) -> Hardware:
    driver = ask_driver(root)
    jetpack, jetpack_cuda = _read_jetpack(root)
    spark = "dgx spark" in _read_if_allowed(root / "sys/class/dmi/id/product_name").lower().replace("_", " ")
    board = _read_if_allowed(root / "proc/device-tree/compatible")
    # A Jetson's GPU works with no NVML, or with one that cannot say what it is.
    on_board = (Gpu(name=name, arch=Arch.parse(arch)) for chip, (name, arch) in _TEGRA.items() if chip in board)
    gpus = driver.gpus or tuple(on_board)
    visible = keep_visible(gpus)
    kernel = _read_if_allowed(root / "proc/sys/kernel/osrelease")
    wsl = "microsoft" in kernel.lower()
    return Hardware(
        cpu=cpu or get_host_cpu(),
        gpus=visible or gpus,
        visible=visible,
        driver_cuda=(driver.cuda if driver.gpus or driver.is_silent else None) or jetpack_cuda,
        jetpack=jetpack,
        spark=spark or any("GB10" in gpu.name for gpu in gpus),
        wsl=wsl,
        trouble="" if gpus else driver.trouble,
        is_silent=driver.is_silent and not gpus,
        kernel=parse_release(kernel),
        wsl_release=ask_wsl_release(root) if wsl else (),
    )


def advise_on_driver(hardware: Hardware) -> str:
    if hardware.wsl:
        return "Install NVIDIA's driver in Windows, never inside WSL2, then run `wsl --shutdown` there."
    if hardware.spark:
        return "Restore the driver with `sudo apt update && sudo apt dist-upgrade`, and reboot."
    if "mismatch" in hardware.trouble:
        return "Reboot, since the driver was updated after its kernel module was loaded."
    return "Install NVIDIA's driver (Ubuntu: `sudo ubuntu-drivers install`), or start the container with `--gpus all`."


def replace_driver(profile: Profile, driver: Minor | None) -> Profile:
    platform = profile.platform.model_copy(update={"driver_cuda": driver or profile.platform.driver_cuda})
    return profile.model_copy(update={"platform": platform})


def match_profile(hardware: Hardware) -> Profile:
    if not hardware.gpus:
        raise InputError(
            f"No NVIDIA GPU was found: {hardware.trouble}.",
            f"Name the target with --profile; `vllm-kiln profiles` lists them. {advise_on_driver(hardware)}",
        )
    found = (fit_profile(gpu.arch, hardware.cpu, hardware.driver_cuda) for gpu in hardware.gpus)
    if not (fitting := [profile for profile in found if profile]):
        upgrade = "Upgrade JetPack, or see" if hardware.jetpack else "See"
        raise InputError(
            f"No profile fits this machine: {hardware.describe()}.",
            f"{upgrade} how to write one for --profile FILE.toml in docs/profiles.md.",
        )
    try:
        return replace_driver(combine_profiles(fitting), hardware.driver_cuda)
    except InputError as error:
        raise InputError(error.message, "Choose one with --profile, or with CUDA_VISIBLE_DEVICES.") from None


def is_auto(name: str) -> bool:
    return name.strip().lower() == "auto"


def find_target(profile: str | Path | Profile) -> Profile:
    """Take a profile itself, whatever `find_profile` takes, or `auto` for this machine's."""
    if isinstance(profile, Profile):
        return profile
    return match_profile(detect_hardware()) if is_auto(str(profile)) else find_profile(str(profile))
