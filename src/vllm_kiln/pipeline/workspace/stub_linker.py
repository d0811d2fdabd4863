"""Links a library of a partial build: `stub_linker.py FAMILIES LINKER ARGUMENTS...`.

Kernels that were left out still have callers. Each missing function becomes one that throws, so that
the library loads and a call says what to do. It runs isolated, so it imports only the standard library.
"""

import json
import re
import subprocess
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

_STUB = """\
#include <stdexcept>
extern "C" {{
static void left_out() {{ throw std::runtime_error({message}); }}
{aliases}
}}
"""


def _find_hidden(link: Sequence[str]) -> set[str]:
    """Find the missing functions that are hidden, as a kernel's launcher is. On x86-64, ld stops at the first."""
    readelf = [link[0].removesuffix("g++") + "readelf", "--syms", "--wide"]
    objects = [word for word in link if word.endswith(".o")]
    table = subprocess.run([*readelf, *objects], capture_output=True, text=True, check=True).stdout
    return {*re.findall(r"GLOBAL +HIDDEN +UND (_Z\w+)", table)} - {*re.findall(r" \d+ (_Z\w+)", table)}


def _add_stubs(link: Sequence[str], missing: Collection[str], families: str) -> Sequence[str]:
    if not missing:
        return link
    message = f"This vLLM wheel was built without {families}. Build it again without --families or --for-model."
    aliases = (f'[[gnu::alias("left_out"), gnu::visibility("hidden")]] void {name}();' for name in sorted(missing))
    stub = Path(link[link.index("-o") + 1] + ".left-out.cpp")
    stub.write_text(_STUB.format(message=json.dumps(message), aliases="\n".join(aliases)))
    return [link[0], "-fPIC", str(stub), *link[1:]]


def main(families: str, *link: str) -> int:
    hidden = _find_hidden(link)
    listing = [*_add_stubs(link, hidden, families), "-Wl,-z,defs,--warn-unresolved-symbols,--no-demangle"]
    printed = subprocess.run(listing, capture_output=True, text=True, check=False).stderr
    # Python's own functions come from the interpreter.
    others = re.findall(r"undefined reference to `((?!_?Py)\w+)'", printed)
    return subprocess.call(_add_stubs(link, {*hidden, *others}, families))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
