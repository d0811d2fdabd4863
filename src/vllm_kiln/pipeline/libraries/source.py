"""External projects that are fetched at their pins and compiled with vLLM's own sources."""

import json
import shlex
from dataclasses import dataclass

from vllm_kiln.pipeline.libraries.place import Place
from vllm_kiln.pipeline.workspace.folder import Workspace
from vllm_kiln.sources.externals import External
from vllm_kiln.toolchain.provision import list_portable_link_flags, make_portable_link

# In the source, where the patch `externals-from-source` looks for them.
FOLDER = "kiln-externals"
_SCRIPT_COMPILER = "script-g++"


def _list_link_flags(space: Workspace) -> list[str]:
    return [*space.link_flags, *list_portable_link_flags(space.toolchain, space.root / "libstdc++")]


@dataclass(frozen=True)
class FromSource(Place):
    projects: tuple[External, ...]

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
