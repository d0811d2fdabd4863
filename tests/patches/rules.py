"""Runs the shipped patches' CMake rules on a project with no compiler, in about a tenth of a second."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from cmake import CMAKE_BIN_DIR
from support import write_files

from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.gpus.target import resolve
from vllm_kiln.sources.shipped import choose_patches

_PROJECT = """\
cmake_minimum_required(VERSION 3.26)
project(x NONE)
set(CMAKE_NONE_CREATE_SHARED_MODULE true)

function(extension name)
  add_library(${name} MODULE ${ARGN})
  set_property(TARGET ${name} PROPERTY LINKER_LANGUAGE NONE)
endfunction()

function(report)
  kiln_targets_below("${CMAKE_SOURCE_DIR}" targets)
  foreach(target IN LISTS targets)
    foreach(property COMPILE_OPTIONS COMPILE_DEFINITIONS CUDA_ARCHITECTURES)
      get_property(value TARGET ${target} PROPERTY ${property})
      file(APPEND "${CMAKE_BINARY_DIR}/report" "${target}|${property}|${value}\\n")
    endforeach()
    get_property(folder TARGET ${target} PROPERTY SOURCE_DIR)
    get_property(sources TARGET ${target} PROPERTY SOURCES)
    foreach(source IN LISTS sources)
      cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY "${folder}")
      foreach(property COMPILE_OPTIONS INCLUDE_DIRECTORIES)
        get_property(value SOURCE "${source}" TARGET_DIRECTORY ${target} PROPERTY ${property})
        file(APPEND "${CMAKE_BINARY_DIR}/report" "${source}|${property}|${value}\\n")
      endforeach()
    endforeach()
  endforeach()
endfunction()
# Deferred three times, since a rule may be deferred twice.
cmake_language(DEFER CALL cmake_language DEFER CALL cmake_language DEFER CALL report)
"""


@dataclass
class Outcome:
    # By a target's name or a source's path, and then by the property's name.
    properties: dict[str, dict[str, list[str]]]
    # The patches that said that they had changed something.
    changed: set[str]

    @property
    def codes(self):
        """Each source's archs, such as "sm_80 compute_80"."""
        options = {name: found["COMPILE_OPTIONS"] for name, found in self.properties.items() if name.endswith(".cu")}
        return {name: " ".join(re.findall(r",code=(\w+)", ";".join(flags))) for name, flags in options.items()}


def make_flags(codes):
    return ";".join(f"-gencode=arch=compute_{code.partition('_')[2]},code={code}" for code in codes.split())


def run_rules(folder, profile, units, more="", files=None, vllm="0.36.0", when=(), only=None):
    """Configure a library `_C` whose `units` have these codes or flags, with the CMake code `more` after it.

    The patches are those of the release that hold always or `when`, or `only` the one of that name.
    """
    lines = [_PROJECT, f"extension(_C {' '.join(units)})"]
    for source, given in units.items():
        flags = given if "=" in given else make_flags(given)
        lines.append(f'set_property(SOURCE {source} PROPERTY COMPILE_OPTIONS "{flags}")')
    write_files(folder, dict.fromkeys(units, "") | {"CMakeLists.txt": "\n".join([*lines, more, ""])} | (files or {}))
    for patch in choose_patches(vllm):
        is_chosen = patch.name == only if only else patch.stated.when in (None, *when)
        if patch.name == "cmake-hooks" or (is_chosen and not patch.diff):
            patch.apply(folder, vllm)

    build = folder / "build"
    command = [Path(CMAKE_BIN_DIR, "cmake"), "-S", folder, "-B", build, f"-DCMAKE_MAKE_PROGRAM={shutil.which('true')}"]
    env = {"PATH": os.defpath} | resolve(find_profile(profile)).environment()
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    properties = {}
    for line in (build / "report").read_text().replace(f"{folder}/", "").splitlines():
        name, key, value = line.split("|")
        properties.setdefault(name, {})[key] = list(filter(None, value.split(";")))
    return Outcome(properties, set((build / "kiln-effects.txt").read_text().split()))
