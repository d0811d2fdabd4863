"""The external projects, fetched at their pins and compiled with vLLM's own sources."""

import json
import shlex

from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.target import Target
from vllm_kiln.pipeline.libraries.place import Place
from vllm_kiln.pipeline.request import Request
from vllm_kiln.pipeline.workspace.folder import Workspace
from vllm_kiln.sources.externals import fetch_external, parse_overrides, read_declarations
from vllm_kiln.sources.vllm import Source
from vllm_kiln.toolchain.provision import list_portable_link_flags, make_portable_link

# In the source, where the patch `externals-from-source` looks for them.
FOLDER = "kiln-externals"
_SCRIPT_COMPILER = "script-g++"


def _list_link_flags(space: Workspace) -> list[str]:
    return [*space.link_flags, *list_portable_link_flags(space.toolchain, space.root / "libstdc++")]


class FromSource(Place):
    route = "source"
    circumstance = "externals-compiled"

    def lay_out(self, space: Workspace) -> None:
        for project in self.projects:
            project.copy_to(space.source / FOLDER / project.pin.name)
        make_portable_link(space.toolchain, space.root / "libstdc++")
        settings = {
            "compiler": space.linked.gnu("g++"),
            "launcher": space.launcher,
            "link_flags": _list_link_flags(space),
            "toolchain": (space.toolchain.root, space.linked.root),
        }
        (file := space.root / "script_compiler.json").write_text(json.dumps(settings, default=str))
        command = shlex.join(map(str, (space.toolchain.python, "-I", "-S", file.with_suffix(".py"), file)))
        (space.root / _SCRIPT_COMPILER).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (space.root / _SCRIPT_COMPILER).chmod(0o755)

    def locate_copies(self, space: Workspace) -> dict[str, object]:
        copies = {project.cmake_variable: space.source / FOLDER / project.pin.name for project in self.projects}
        return {variable: copy for variable, copy in copies.items() if variable}

    def get_cmake_settings(self, space: Workspace) -> dict[str, object]:
        return {"CMAKE_MODULE_LINKER_FLAGS": " ".join(_list_link_flags(space)), **self.locate_copies(space)}

    def get_variables(self, space: Workspace) -> dict[str, str]:
        # CMake is told its compilers in the settings, so these reach only the projects' own scripts.
        compiler = str(space.root / _SCRIPT_COMPILER)
        return {"CXX": compiler, **dict.fromkeys(("LDSHARED", "LDCXXSHARED"), f"{compiler} -shared")}


def fetch_projects(request: Request, cache: Cache, source: Source, target: Target) -> FromSource:
    profile = target.profile
    declared = read_declarations(source)
    overrides = parse_overrides(request.external, declared)
    if request.locked and request.locked.compilation:
        used = {pin.name for pin in request.locked.compilation.externals}
    else:
        used = {project.name for project in declared if profile.uses_project(project.name, target.vllm)}
    if profile.cpu != get_host_cpu() and "deepgemm" in used:
        get_reporter().warn(
            "DeepGEMM's own build script cannot cross-compile, so it is left out. vLLM runs without it."
        )
        used.remove("deepgemm")
    for name in sorted(overrides.keys() - used):
        get_reporter().warn(f"--external {name} is ignored, since this build for {profile.name} does not use it.")
    wanted = (project for project in declared if project.name in used)
    return FromSource(projects=tuple(fetch_external(cache, project, overrides) for project in wanted))
