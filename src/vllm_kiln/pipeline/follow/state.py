"""The work folder follows the source in place, unless CMake has to run again. Then it starts from nothing.

CMake's cache and its generators' files remember earlier runs, so only a new folder is sure to give a cold build's
bytes. ccache refills it.
"""

import json
from contextlib import suppress
from pathlib import Path

from vllm_kiln.base.files import hash_text
from vllm_kiln.base.findings import sample
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.base.values import Frozen
from vllm_kiln.pipeline.follow.configuration import Configuration, configure_apart, regroup
from vllm_kiln.pipeline.follow.packaging import Packaging, package
from vllm_kiln.pipeline.inputs.gathering import Inputs
from vllm_kiln.pipeline.merge.groups import Group, locate_group
from vllm_kiln.pipeline.workspace.folder import UNFINISHED, Workspace
from vllm_kiln.pipeline.workspace.journal import carry_over, read_journal
from vllm_kiln.pipeline.workspace.tree import Changes, Tree
from vllm_kiln.records.code import hash_code
from vllm_kiln.records.plan import Plan
from vllm_kiln.sources.compiled import is_compiled_input


class State(Frozen):
    """This is what a work folder holds."""

    # A hash of all that it was made from, but for the source and its version.
    setting: str
    files: dict[str, str]
    # None with --reuse-release, which runs no CMake.
    configuration: Configuration | None
    packaging: Packaging

    @property
    def plan(self) -> Plan:
        return self.configuration.plan if self.configuration else Plan(targets=(), units=())

    def list_read_by_cmake(self) -> dict[str, str]:
        """List the fingerprints of the files that CMake may have read although they are not compiled inputs by name."""
        opened = self.configuration.reading.opened if self.configuration else frozenset()
        names = self.files.keys() if opened is None else self.files.keys() & opened
        return {name: self.files[name] for name in sorted(names) if not is_compiled_input(name)}


def _hash_setting(space: Workspace, inputs: Inputs) -> str:
    compilation = inputs.compilation
    parts = (
        hash_code(),
        space.target.profile.digest(),
        space.describe_setting(),
        compilation.model_dump_json(include={"cutlass", "toolchain", "externals", "left_out", "reuse_release"}),
        inputs.externals.route,
        space.list_header_wheels(compilation.taken),
    )
    return hash_text(repr(parts))


def _get_pinned_groups(inputs: Inputs) -> tuple[Group, ...] | None:
    return inputs.repeated_lock.merged if inputs.repeated_lock else None


def _find_outdated(space: Workspace, plan: Plan, changed: set[Path]) -> list[Path]:
    """Find the objects and libraries made of these files. ninja goes by times, and a clock may be set back."""
    if not changed:
        return []
    objects = [object_ for object_, read in space.read_dependencies().items() if changed & read]
    sources = {event.unit for event in read_journal(space.journal).values() if space.build / event.object in objects}
    libraries = {unit.library for unit in plan.units if unit.source in sources}
    return [*objects, *(file for file in space.build.rglob("*.so") if file.name in libraries)]


def _follow_edits(
    space: Workspace, inputs: Inputs, tree: Tree, earlier: Configuration, changes: Changes
) -> Configuration:
    """Follow changes that leave CMake's own choices as they are."""
    edited = [name for name in changes.edited if is_compiled_input(name)]
    configuration = regroup(space, tree, earlier, edited, _get_pinned_groups(inputs))
    # A group may keep its name with other members.
    regrouped = (locate_group(space.source, group) for group in earlier.groups if group not in configuration.groups)
    outdated = _find_outdated(space, earlier.plan, {*(space.source / name for name in edited), *regrouped})
    if changes.names or configuration.groups != earlier.groups:
        carry_over(space.journal, space.build, {unit.source for unit in configuration.plan.units}, outdated)
    return configuration


def _update(space: Workspace, inputs: Inputs, tree: Tree, earlier: State) -> State | None:
    """Bring the folder up to date, or give None if that takes a new one."""
    changes = tree.find_changes(earlier.files)
    if changes.names:
        # They speak of another source.
        for file in (space.log, space.root / UNFINISHED):
            file.unlink(missing_ok=True)
    space.refill()
    tree.write(space.source, changes.names)
    configuration = earlier.configuration
    if configuration and (upsetting := configuration.reading.find_upsetting(space.source, changes)):
        get_reporter().step(f"CMake has to run again, for {', '.join(sample(upsetting))}")
        return None
    packaging = earlier.packaging if earlier.packaging.holds_after(space, changes) else package(space, tree)
    if configuration and packaging.cmake_command != earlier.packaging.cmake_command:
        get_reporter().step("CMake has to run again, since setup.py gives it other settings")
        return None
    configuration = configuration and _follow_edits(space, inputs, tree, configuration, changes)
    return State(setting=earlier.setting, files=tree.fingerprints, configuration=configuration, packaging=packaging)


def _start(space: Workspace, inputs: Inputs, tree: Tree, setting: str) -> State:
    space.prepare(tree)
    configuration = None
    if not inputs.compilation.reuse_release:
        configuration = regroup(space, tree, configure_apart(space, tree), (), _get_pinned_groups(inputs))
    # It comes after CMake, as on a later run, since that may add files to the package.
    packaging = package(space, tree)
    return State(setting=setting, files=tree.fingerprints, configuration=configuration, packaging=packaging)


def _read_state(space: Workspace) -> State | None:
    with suppress(OSError, ValueError):
        return State.model_validate(json.loads(space.state.read_bytes()))
    return None


def _write_state(space: Workspace, state: State) -> None:
    # Not by pydantic, which cannot write a file name that is not UTF-8.
    space.state.write_text(json.dumps(state.model_dump(), default=list))


def forget_failed_groups(space: Workspace) -> None:
    """Have the next build try them again."""
    if (state := _read_state(space)) and state.configuration:
        configuration = state.configuration.model_copy(update={"failed": ()})
        with suppress(OSError):  # The next build then starts from nothing.
            _write_state(space, state.model_copy(update={"configuration": configuration}))


def follow(space: Workspace, inputs: Inputs, tree: Tree) -> State:
    """Leave the work folder with this source, configured and packaged. Only what has changed is done again."""
    setting = _hash_setting(space, inputs)
    state = _read_state(space)
    # If this is cut short, nothing says what the folder holds.
    space.forget()
    if state:
        state = _update(space, inputs, tree, state) if state.setting == setting else None
    state = state or _start(space, inputs, tree, setting)
    _write_state(space, state)
    return state
