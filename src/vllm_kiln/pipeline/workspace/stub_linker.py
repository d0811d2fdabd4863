"""Links a library of a partial build: `stub_linker.py FAMILIES LINKER ARGUMENTS...`.

Kernels that were left out still have callers. Each missing function becomes one that throws, so that
the library loads and a call says what to do. It runs isolated, so it imports only the standard library.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

_STUB = """\
#include <stdexcept>
extern "C" {{
static void left_out() {{ throw std::runtime_error({message}); }}
{aliases}
}}
"""


def main(families: str, *link: str) -> int:
    listing = ["-Wl,-z,defs,--warn-unresolved-symbols,--no-demangle"]
    printed = subprocess.run([*link, *listing], capture_output=True, text=True, check=False).stderr
    # Python's own functions come from the interpreter.
    missing = sorted(set(re.findall(r"undefined reference to `((?!_?Py)\w+)'", printed)))
    if not missing:
        return subprocess.call(link)
    message = f"This vLLM wheel was built without {families}. Build it again without --families or --for-model."
    aliases = (f'[[gnu::alias("left_out"), gnu::visibility("hidden")]] void {name}();' for name in missing)
    stub = Path(link[link.index("-o") + 1] + ".left-out.cpp")
    stub.write_text(_STUB.format(message=json.dumps(message), aliases="\n".join(aliases)))
    return subprocess.call([link[0], "-fPIC", stub, *link[1:]])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
