"""Links a library of a partial build: `stub_linker.py FAMILIES LINKER ARGUMENTS...`.

Kernels that were left out still have callers. Each missing function becomes one that throws, so that
the library loads and a call says what to do. It runs isolated, so it imports only the standard library.
"""

import json
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

_STUB = """\
#include <stdexcept>
extern "C" {{
static void left_out() {{ throw std::runtime_error({message}); }}
{aliases}
}}
"""


def _list_missing_hidden(link: Sequence[str]) -> set[str]:
    """List the hidden functions that no object defines, as nvcc makes kernels. The linker stops at the first."""
    command = [link[0].removesuffix("g++") + "readelf", "-sW", *(word for word in link if word.endswith(".o"))]
    table = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    symbols = re.findall(r"(?m) (GLOBAL|WEAK|UNIQUE) +(\w+) +(?:\[.*\] +)?(\w+) (_Z\w+)$", table)
    wanted = {name for *kind, name in symbols if kind == ["GLOBAL", "HIDDEN", "UND"]}
    return wanted - {name for _, _, section, name in symbols if section != "UND"}


def _add_stub(link: Sequence[str], families: str, missing: set[str]) -> list[str]:
    if not missing:
        return list(link)
    message = f"This vLLM wheel was built without {families}. Build it again without --families or --for-model."
    aliases = (f'[[gnu::alias("left_out"), gnu::visibility("hidden")]] void {name}();' for name in sorted(missing))
    stub = Path(link[link.index("-o") + 1] + ".left-out.cpp")
    stub.write_text(_STUB.format(message=json.dumps(message), aliases="\n".join(aliases)))
    return [link[0], "-fPIC", str(stub), *link[1:]]


def main(families: str, *link: str) -> int:
    missing = _list_missing_hidden(link)
    listing = [*_add_stub(link, families, missing), "-Wl,-z,defs,--warn-unresolved-symbols,--no-demangle"]
    printed = subprocess.run(listing, capture_output=True, text=True, check=False).stderr
    # Python's own functions come from the interpreter.
    missing |= set(re.findall(r"undefined reference to `((?!_?Py)\w+)'", printed))
    return subprocess.call(_add_stub(link, families, missing))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
