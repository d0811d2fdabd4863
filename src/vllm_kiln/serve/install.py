"""A serving environment: the wheel, its torch, its dependencies and one toolkit, made beside the one that serves."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_kiln.base.errors import BuildError, InputError, KilnError, convert_error
from vllm_kiln.base.files import write_atomically
from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.base.redaction import redact
from vllm_kiln.base.values import Minor
from vllm_kiln.cache.store import Cache
from vllm_kiln.diagnose.package_checks import find_wrong_owners
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.host.cuda_packages import plan_mend
from vllm_kiln.host.environment import Environment, open_environment
from vllm_kiln.host.toolkits import choose_toolkit
from vllm_kiln.records.lock import redact_profile
from vllm_kiln.serve import flashinfer, pylock
from vllm_kiln.serve.base import provide_base
from vllm_kiln.serve.contents import choose_contents, install_contents, require_own_pins
from vllm_kiln.serve.disk import require_disk_for_copy
from vllm_kiln.serve.generations import Generations
from vllm_kiln.serve.installer import Entry, Installer
from vllm_kiln.serve.mend import apply_mend
from vllm_kiln.serve.moving import is_same_file, redirect_activation
from vllm_kiln.serve.nvcc import provide_cuda12, read_nvcc_pins
from vllm_kiln.serve.packages import has_packages_of, read_packages
from vllm_kiln.serve.record import RECORD, InstallRecord, ServedModel, merge_models, read_record
from vllm_kiln.serve.requirements import parse_requirements, require_extras
from vllm_kiln.serve.wheel import WheelNeeds
from vllm_kiln.toolchain import pypi
from vllm_kiln.toolchain.edits import find_installed_records
from vllm_kiln.wheels.package import Pins

# FlashInfer writes paths into its commands without quotes, nvcc splits them at a comma, and PATH at a colon.
_UNSAFE_IN_PATH = re.compile(r"[^\w/.+@~=-]")
_Filled = tuple[InstallRecord, dict[str, Entry]]


@dataclass(frozen=True)
class InstallOptions:
    wheel: WheelNeeds
    profile: Profile
    venv: Path
    python: Minor | None = None
    torch_index: str | None = None
    own_gcc: bool = False
    update: bool = False
    # An update adds the next three to those of the earlier installs.
    extras: tuple[str, ...] = ()
    # Each `--with`, as the user wrote it. `vllm[audio]` is an extra.
    requirements: tuple[str, ...] = ()
    models: tuple[ServedModel, ...] = ()
    # Where the wheel was downloaded from.
    wheel_url: str | None = None
    # With this, the packages are the lock's and no others.
    locked: pylock.Locked | None = None
    # Of the driver that the wheel was chosen for, where that need not be the platform's.
    driver_cuda: Minor | None = None


def _require_python(wheel: WheelNeeds, python: Minor) -> None:
    if not wheel.requires_python.contains(str(python)) or wheel.only_python not in (None, python):
        needed = wheel.only_python or wheel.requires_python
        raise InputError(
            f"{wheel.path.name} needs Python {needed}, not {python}.", "Choose another with --python, in a new --venv."
        )


def require_room_for(venv: Path, profile: Profile, update: bool) -> bool:
    """Check that the environment can be made or updated here, and say whether it will be a new one."""
    if profile.cpu != get_host_cpu():
        raise InputError(
            f"{profile.name} has an {profile.cpu} CPU, and this machine is {get_host_cpu()}.",
            "Run this on the machine that will serve, or pass --profile auto.",
        )
    folder = Generations(venv)
    folder.require_whole()
    if folder.has_environment:
        if not update:
            raise InputError(
                f"{venv} is already an environment.", "Pass --update to change it, or choose a new folder."
            )
        return False
    if not folder.is_vacant:
        raise InputError(f"{venv} exists and is not a virtual environment.", "Give --venv a new or empty folder.")
    for path in (venv.absolute(), folder.root):
        if unsafe := _UNSAFE_IN_PATH.search(str(path)):
            raise InputError(
                f"The path {path} has {'a space' if unsafe[0] == ' ' else repr(unsafe[0])}, "
                "with which vLLM cannot compile its kernels as it starts.",
                "Choose a folder whose whole path has only letters, digits and any of / . _ - + @ ~ =",
            )
    return True


def _normalise(order: InstallOptions) -> InstallOptions:
    extras, requirements = parse_requirements(order.requirements)
    require_extras(order.wheel, extras := (*order.extras, *extras))
    return replace(order, extras=extras, requirements=requirements)


def _make_venv(cache: Cache, order: InstallOptions, python: Path, generation: Path) -> None:
    options = ("--no-project", "--allow-existing", f"--prompt={order.venv.name}", "--python", python)
    pypi.run_uv(cache, "venv", *options, generation, failure="Making a virtual environment failed")
    redirect_activation(generation, order.venv)


def _start_new(cache: Cache, order: InstallOptions, folder: Generations, generation: Path) -> None:
    wheel = order.wheel
    built_for = wheel.toolchain.python if wheel.toolchain else None
    python = order.python or wheel.only_python or built_for or order.profile.platform.python
    _require_python(wheel, python)
    cuda = wheel.cuda or order.profile.platform.driver_cuda
    _make_venv(cache, order, provide_base(cache, folder.base, python, cuda, order.own_gcc), generation)


def _start_update(cache: Cache, order: InstallOptions, folder: Generations, generation: Path) -> None:
    if order.own_gcc and not any(folder.base.glob("bin/*-g++")):
        raise InputError("--own-gcc needs a new environment, since it brings its Python.", "Choose a new folder.")
    old = open_environment(order.venv)
    if order.python not in (None, old.version):
        raise InputError(f"{order.venv} has Python {old.version}, not {order.python}.", "Choose a new folder.")
    _require_python(order.wheel, old.version)
    if not order.locked:
        require_disk_for_copy(folder)
        get_reporter().step(f"Copying {order.venv}, which stays as it is until the copy has passed every check")
        folder.copy_current(generation)
        return
    _make_venv(cache, order, old.python, generation)
    if others := read_packages(old).keys() - order.locked.entries.keys():
        get_reporter().warn(f"The lock lacks {', '.join(sorted(others))}, which only `--rollback` will bring back.")
    folder.copy_loose_files(generation)


def _install_toolkit(cache: Cache, environment: Environment, profile: Profile, nvcc: Pins = ()) -> None:
    if mend := plan_mend(environment, profile.gpus):
        get_reporter().step("Setting up the CUDA toolkit for the run-time compilers")
        apply_mend(cache, mend, os.environ, nvcc)
    elif cuda := environment.torch_cuda:
        toolkit = choose_toolkit(environment, os.environ)
        if not toolkit or toolkit.version != cuda:
            provide_cuda12(cache, environment, cuda)


def _find_harmed(python: Path) -> dict[str, str]:
    """Find the packages whose files another has overwritten, as happens by chance when uv installs both at once."""
    return {pin.partition("==")[0]: pin for pin in find_wrong_owners(open_environment(python))}


def _fill_from_lock(installer: Installer, order: InstallOptions, locked: pylock.Locked) -> _Filled:
    python = installer.environment.python
    index = order.torch_index or order.profile.platform.torch_index
    get_reporter().step(f"Installing the lock's {len(locked.entries)} packages (several GB the first time)")
    pylock.install_locked(installer, locked, locked.entries, index)
    if harmed := _find_harmed(python).keys() & locked.entries.keys():
        pylock.install_locked(installer, locked, harmed, index)
    _install_toolkit(installer.cache, open_environment(python), order.profile, locked.record.nvcc)
    return locked.record, pylock.list_entries(installer, locked.entries)


def _fill(installer: Installer, order: InstallOptions, old: InstallRecord | None, prebuilt: str | None) -> _Filled:
    wheel = order.wheel
    profile = order.profile
    environment = installer.environment
    old_cuda = environment.torch_cuda
    is_same_gpu = old is not None and old.profile.gpus == profile.gpus
    named_index = order.torch_index or (old.torch_index if old and is_same_gpu and old.cuda == wheel.cuda else None)
    contents = choose_contents(installer, wheel, order.extras, order.requirements, old)
    ours = installer.read_packages().keys() - contents.own
    needed = install_contents(installer, contents, named_index or profile.platform.torch_index or wheel.torch_index)
    for name, pin in _find_harmed(environment.python).items():
        if name in needed - contents.additions.keys():
            again = ("--no-deps", f"--reinstall-package={name}", pin)
            installer.install(*again, index=installer.origins.get(name, ()), failure=f"Installing {pin} again failed")
    cuda = environment.torch_cuda
    if cuda != old_cuda:
        shutil.rmtree(environment.extras / "cuda", ignore_errors=True)
    if not is_same_gpu or installer.origins.keys() & flashinfer.INTERFACES:
        flashinfer.remove_modules(environment)
    _install_toolkit(installer.cache, open_environment(environment.python), profile)
    flashinfer.remove_stale_prebuilt(installer, cuda, contents.additions)
    is_chosen = any(map(flashinfer.is_prebuilt, contents.additions))
    if prebuilt and cuda and flashinfer.PACKAGE in needed and not is_chosen:
        flashinfer.install_prebuilt(installer, cuda, profile.gpus, prebuilt)
    require_own_pins(installer, contents)
    get_reporter().step("Looking up each package's hash for the lock")
    known = pylock.read_entries(environment.prefix)
    may_be_published = order.wheel_url or not wheel.lock
    if may_be_published and (found := pylock.find_published(installer, wheel.path, wheel.version, order.wheel_url)):
        known["vllm"] = found
    record = InstallRecord(
        wheel=wheel.path.name,
        profile=profile,
        torch_index=named_index and redact(named_index),
        extras=contents.extras,
        requirements=tuple(redact(str(need)) for need in contents.additions.values()),
        driver_cuda=old.driver_cuda if old and is_same_gpu else None,
        models=old.models if old else (),
        brought=tuple(sorted(needed | (ours & installer.read_packages().keys()))),
    )
    return record, pylock.list_entries(installer, known, contents.own)


@dataclass(frozen=True)
class Staged:
    """This is a whole environment that does not serve yet."""

    environment: Environment
    # With the models of earlier installs.
    record: InstallRecord
    is_first: bool
    _entries: dict[str, Entry]
    _folder: Generations
    # The old environment's packages as the work began.
    _snapshot: dict[Path, int]

    def put_in_place(self, models: Iterable[ServedModel] = ()) -> None:
        """Write its record, with these models added, and its lock, and make it the one that serves."""
        folder = self._folder
        generation = self.environment.prefix
        if find_installed_records(folder.root) != self._snapshot:
            raise BuildError(f"Something else changed the packages of {folder.venv}.", "Run the same command again.")
        added = (model.prepare_for_storing() for model in models)
        record = self.record.model_copy(update={"models": merge_models([*self.record.models, *added])})
        write_atomically(generation / RECORD, record.model_dump_json(indent=1) + "\n")
        pylock.write_pylock(self.environment, self._entries, record)
        # The same command a second time must not cost the way back.
        is_same = is_same_file(generation / pylock.PYLOCK, folder.root / pylock.PYLOCK)
        is_same = is_same and has_packages_of(generation, folder.root)
        folder.switch_to(generation, folder.find_previous() if is_same else None)


@contextmanager
def _explaining_failure(cache: Cache, venv: Path, is_first: bool) -> Iterator[None]:
    try:
        yield
    except (KilnError, OSError) as raised:
        error = convert_error(raised)
        if pypi.is_disk_full(error.message):
            room = "An environment takes about 9 GiB" + ("." if is_first else ", and an update as much again.")
            remedy = f"Free some space for {venv} and {cache.root}, then run the same command again. {room}"
            error = pypi.DiskFullError(f"The disk is full. {pypi.shorten_disk_full(error.message)}", remedy)
        if not is_first and not isinstance(error, InputError):
            error.remedy += f"\n{venv} is as it was."
        raise error from None


@contextmanager
def staging(cache: Cache, order: InstallOptions, prebuilt: str | None = None) -> Iterator[Staged]:
    """Make the environment beside the present one. It goes with the block, unless that has put it in place.

    `prebuilt` is the index of FlashInfer's kernels, if they are wanted.
    """
    order = _normalise(order)
    folder = Generations(order.venv)
    is_first = require_room_for(order.venv, order.profile, order.update)
    with _explaining_failure(cache, order.venv, is_first), folder.holding():
        # Again, since another install may have had the folder first.
        is_first = require_room_for(order.venv, order.profile, order.update)
        snapshot = find_installed_records(folder.root)
        with folder.adding() as generation:
            (_start_new if is_first else _start_update)(cache, order, folder, generation)
            installer = Installer(cache, open_environment(generation))
            if installer.environment.prefix != generation:
                raise InputError(f"A copy of {order.venv} does not run as an environment.", "Choose a new folder.")
            if order.locked:
                record, entries = _fill_from_lock(installer, order, order.locked)
            else:
                record, entries = _fill(installer, order, read_record(generation), prebuilt)
            environment = open_environment(generation)
            facts = {"profile": redact_profile(order.profile), "python": environment.version, "cuda": order.wheel.cuda}
            facts |= {"driver_cuda": order.driver_cuda or record.driver_cuda, "nvcc": read_nvcc_pins(environment)}
            record = record.model_copy(update=facts)
            yield Staged(environment, record, is_first, entries, folder, snapshot)
