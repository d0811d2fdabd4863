"""Which packages an environment gets: the wheel's, its extras' and `--with`'s, around those of the user."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from packaging.requirements import Requirement

from vllm_kiln.base.errors import BuildError
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.host.cuda_packages import MATCHED
from vllm_kiln.serve import flashinfer, torch
from vllm_kiln.serve.installer import Installer
from vllm_kiln.serve.packages import Package, find_closure, is_met, list_pins, name_of, select_needed
from vllm_kiln.serve.pylock import read_entries
from vllm_kiln.serve.record import InstallRecord
from vllm_kiln.serve.requirements import is_clash, pin_requirement
from vllm_kiln.serve.wheel import WheelNeeds
from vllm_kiln.toolchain import pypi

_OWN_REMEDY = "Remove it, or have it upgraded too with --with 'NAME>=VERSION', or make a new environment."


@dataclass(frozen=True)
class Contents:
    wheel: WheelNeeds
    extras: tuple[str, ...]
    # What vLLM needs with those extras.
    needs: tuple[Requirement, ...]
    # From `--with`, now or earlier, by name.
    additions: Mapping[str, Requirement]
    # Those of them that an earlier install took from a URL. They stay as they are, since their source may be gone.
    held: frozenset[str]
    # Those whose version may be the same, and whose source is not.
    renewed: frozenset[str]
    # The user's own packages, and the limits that each sets on others.
    own: frozenset[str]
    pins: tuple[tuple[str, Requirement], ...]


def choose_contents(
    installer: Installer, wheel: WheelNeeds, extras: Collection[str], wanted: Sequence[str], old: InstallRecord | None
) -> Contents:
    python = installer.environment.version
    packages = installer.read_packages()
    old_extras = set(old.extras if old else ())
    if gone := old_extras - wheel.extras:
        get_reporter().warn(f"{wheel.path.name} no longer has the extra {', '.join(sorted(gone))}.")
    extras = tuple(sorted({*extras, *(old_extras - gone)}))
    needs = select_needed(wheel.requires, python, extras)
    # One that the user has since removed stays away.
    earlier = {
        name: need for need in map(Requirement, old.requirements if old else ()) if (name := name_of(need)) in packages
    }
    given = {
        name_of(need): need for need in select_needed((pin_requirement(installer, text) for text in wanted), python)
    }
    held = frozenset(name for name, need in earlier.items() if need.url and name not in given)
    renewed = frozenset(name for name, need in given.items() if need.url or (name in earlier and earlier[name].url))
    roots = [Requirement(f"vllm[{','.join(old_extras)}]"), *needs, *earlier.values(), *given.values()]
    needed = find_closure(packages, roots, python)
    ours = {*needed, *MATCHED, *filter(flashinfer.is_prebuilt, packages), *(old.brought if old else ())}
    own = frozenset(find_closure(packages, map(Requirement, packages.keys() - ours), python) - needed)
    return Contents(
        wheel, extras, tuple(needs), earlier | given, held, renewed, own, tuple(list_pins(packages, own, python))
    )


def _list_torch_needs(contents: Contents) -> dict[str, str]:
    """Give the requirement for each of torch's family that the user has not chosen otherwise."""
    wanted = {"torch": "torch"} | {
        name: f"{name}{need.specifier}" for need in contents.needs if (name := name_of(need)) in torch.FAMILY
    }
    for package in contents.wheel.toolchain.target_packages if contents.wheel.toolchain else ():
        if package.name == "torch":
            wanted["torch"] = f"torch=={package.version.partition('+')[0]}"
    chosen = contents.additions.get("torch")
    wanted = {name: requirement for name, requirement in wanted.items() if name not in contents.additions}
    return wanted | ({"torch": str(chosen)} if chosen and not chosen.url else {})


def _install_wheel(installer: Installer, contents: Contents, index: str | None, stack: ExitStack) -> None:
    def write(option: str, lines: Collection[object]) -> list[str]:
        return [option, stack.enter_context(pypi.writing_list(map(str, lines)))] if lines else []

    environment = installer.environment
    wheel = contents.wheel
    family = _list_torch_needs(contents)
    own_pins = write("--constraints", [pin for _, pin in contents.pins])
    renewed = {"vllm", *contents.renewed}
    left_out: list[str] = []
    if index and "torch" in family:
        versions = torch.install_from_index(installer, family, index, read_entries(environment.prefix), own_pins)
        family = {name: f"{name}=={version}" for name, version in versions.items() if version}
        installer.remove(left_out := [name for name in versions if name not in family])
    elif environment.torch_cuda and wheel.cuda and environment.torch_cuda.major != wheel.cuda.major:
        renewed |= family.keys()
    added = [need for name, need in contents.additions.items() if name not in contents.held]
    # The user's choice wins over vLLM's pin.
    overrides = [
        need
        for need in added
        if need.url or any(is_clash(need, other) for other in contents.needs if name_of(other) == name_of(need))
    ]
    packages = installer.read_packages()
    for name in sorted(contents.held):
        added += select_needed(packages[name].requires, environment.version, contents.additions[name].extras)
    get_reporter().step(f"Installing {wheel.path.name} and its dependencies (several GB the first time)")
    installer.install(
        *own_pins,
        *write("--constraints", family.values()),
        *write("--overrides", overrides),
        *write("--excludes", [*left_out, *contents.held]),
        *write("--requirements", [f"vllm[{','.join(contents.extras)}] @ {wheel.path.as_uri()}", *added]),
        *(f"--reinstall-package={name}" for name in sorted(renewed)),
        failure="Installing the wheel failed",
    )


def install_contents(installer: Installer, contents: Contents, index: str | None) -> set[str]:
    """Install the packages, and name those that vLLM and `--with` need."""
    try:
        with ExitStack() as stack:
            _install_wheel(installer, contents, index, stack)
    except pypi.UnsatisfiableError as error:
        words = set(re.findall(r"[\w-]+", error.message.partition("No solution found")[2]))
        if blamed := [f"{owner} needs {pin}" for owner, pin in contents.pins if name_of(pin) in words]:
            raise BuildError(error.message, f"Your own package {'; '.join(blamed)}. {_OWN_REMEDY}") from None
        raise
    packages = installer.read_packages()
    for need in contents.needs:
        if (name := name_of(need)) in contents.additions and name in packages and not is_met(need, packages):
            get_reporter().warn(f"vLLM asks for {need}, and --with gives it {packages[name].version}.")
    roots = [Requirement(f"vllm[{','.join(contents.extras)}]"), *contents.additions.values()]
    needed = find_closure(packages, roots, installer.environment.version)
    installer.remove(_find_overwritten(installer, packages, packages.keys() - needed - contents.own))
    return needed


def _find_overwritten(installer: Installer, packages: Mapping[str, Package], unneeded: Collection[str]) -> list[str]:
    """Find what an earlier vLLM brought and a new package has written over, as CUDA 13's cuDNN does CUDA 12's."""
    if not unneeded:
        return []
    written = {row[0] for name in installer.origins.keys() & packages.keys() for row in packages[name].rows}
    old = (name for name in unneeded if name not in installer.origins)
    return [name for name in old if any(row[0] in written for row in packages[name].rows)]


def require_own_pins(installer: Installer, contents: Contents) -> None:
    """Check the user's packages once more, since a toolkit and FlashInfer's kernels are installed without them."""
    packages = installer.read_packages() if contents.pins else {}
    for owner, pin in contents.pins:
        if not is_met(pin, packages):
            raise BuildError(f"Your own package {owner} needs {pin}, which this install would change.", _OWN_REMEDY)
