"""Stands as CXX for an external project's own build script: `script_compiler.py SETTINGS ARGUMENTS...`.

Such a script takes its flags from Python and torch, and not from CMake. Here its compiles go through the launcher, and
its links get the flags of every other library. It runs isolated, so it imports only the standard library.
"""

import json
import subprocess
import sys
from pathlib import Path

_SOURCES = (".cpp", ".cc", ".cxx")
_FOR_THE_LINKER = ("-l", "-L", "-Wl,", "-shared")


def main(settings_file: str, *arguments: str) -> int:
    settings = json.loads(Path(settings_file).read_bytes())
    compiler = settings["compiler"]
    # Through the work folder's link, so that a header's path is the same in every cache.
    words = [word.replace(*settings["toolchain"]) for word in arguments]
    sources = [word for word in words if word.endswith(_SOURCES)]
    if "-o" not in words or not ("-shared" in words or ("-c" in words and sources)):
        return subprocess.call([compiler, *words])
    place = words.index("-o")
    output = words[place + 1]
    flags = [*words[:place], *words[place + 2 :]]
    compile_flags = [word for word in flags if word not in (*sources, "-c") and not word.startswith(_FOR_THE_LINKER)]
    objects = {source: output if "-c" in flags else f"{output}.{number}.o" for number, source in enumerate(sources)}
    for source, made in objects.items():
        if status := subprocess.call([*settings["launcher"], compiler, *compile_flags, "-c", source, "-o", made]):
            return status
    if "-c" in flags:
        return 0
    link = [objects.get(word, word) for word in flags if not word.startswith(("-Wl,-rpath", "-Wl,-R"))]
    return subprocess.call([compiler, *settings["link_flags"], *link, "-o", output])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
